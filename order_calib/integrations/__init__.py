"""One module for each outside library. Only importing that module imports the library."""
