"""FGR training: the DCT low-pass filter and gradient rectification."""

from fgr_accel.training._lowpass import DCTLowPass
from fgr_accel.training._projection import rectify
from fgr_accel.training._rectifier import GradientRectifier

__all__ = ["DCTLowPass", "GradientRectifier", "rectify"]
