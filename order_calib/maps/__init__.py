"""What a fit returns and a file holds. Each map is built whole, and knows nothing of fitting."""
