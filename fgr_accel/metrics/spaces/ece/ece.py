"""Expected calibration error. `evaluate.load` takes the metric class that it finds here."""

from fgr_accel.metrics.evaluate_modules import ECE

__all__ = ["ECE"]
