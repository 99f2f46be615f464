"""Image classifiers whose confidence holds up when their inputs shift."""

from fgr_accel.training import DCTLowPass, GradientRectifier

__version__ = "0.1.0"
__all__ = ["DCTLowPass", "GradientRectifier"]
