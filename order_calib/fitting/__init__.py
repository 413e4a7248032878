"""How a calibrator is fitted: collect, temperature, method, report. See docs/fitting.md."""
