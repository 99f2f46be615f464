"""FGR training: augmentations of a batch, and gradient rectification."""

from fgr_accel.training._lowpass import DCTLowPass
from fgr_accel.training._perturbation import RandomPerturbation
from fgr_accel.training._rectifier import GradientRectifier
from fgr_accel.training._rules import CAGrad, PCGrad, WeightedSum, rectify

__all__ = ["CAGrad", "DCTLowPass", "GradientRectifier", "PCGrad", "RandomPerturbation", "WeightedSum", "rectify"]
