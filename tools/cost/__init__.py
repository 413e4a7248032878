"""Counts what the CUDA kernels execute. `make cost` runs it."""
