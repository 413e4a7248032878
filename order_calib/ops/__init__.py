"""The differentiable ops, one a file, over the dispatcher that they share."""
