"""Measures speed, memory and calibration. docs/benchmarks.md gives the method and the results."""
