"""Image classifiers whose confidence holds up when their inputs shift."""

from fgr_accel.hub import Calibrated, load_calibrated, save_calibrated
from fgr_accel.training import DCTLowPass, GradientRectifier, RandomPerturbation

__version__ = "0.1.0"
__all__ = ["Calibrated", "DCTLowPass", "GradientRectifier", "RandomPerturbation", "load_calibrated", "save_calibrated"]
