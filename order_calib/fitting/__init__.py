"""How a calibrator is fitted. fit.py gives the steps, and docs/fitting.md the reasons."""
