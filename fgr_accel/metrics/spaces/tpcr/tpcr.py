"""Top-1 prediction change rate. `evaluate.load` takes the metric class that it finds here."""

from fgr_accel.metrics.evaluate_modules import TPCR

__all__ = ["TPCR"]
