"""Post-hoc calibrators: fit one on held-out logits, apply it to new ones, save it as safetensors."""

from fgr_accel.calibrators._base import Calibrator, load_calibrator
from fgr_accel.calibrators._temperature import TemperatureScaling

__all__ = ["Calibrator", "TemperatureScaling", "load_calibrator"]
