"""Post-hoc calibrators: fit one on held-out logits, apply it to new ones, save it as safetensors."""

from fgr_accel.calibrators._base import Calibrator, load_calibrator
from fgr_accel.calibrators._cord import CORD
from fgr_accel.calibrators._histogram import HistogramBinning
from fgr_accel.calibrators._isotonic import Isotonic
from fgr_accel.calibrators._linear import (
    Dirichlet,
    MatrixScaling,
    StructuredMatrixScaling,
    StructuredVectorScaling,
    VectorScaling,
)
from fgr_accel.calibrators._pseudocal import PseudoCal
from fgr_accel.calibrators._selection import select_model
from fgr_accel.calibrators._shift import ShiftAwareTemperature
from fgr_accel.calibrators._temperature import EnsembleTemperature, TemperatureScaling
from fgr_accel.calibrators._validation import cross_validate

__all__ = [
    "CORD",
    "Calibrator",
    "Dirichlet",
    "EnsembleTemperature",
    "HistogramBinning",
    "Isotonic",
    "MatrixScaling",
    "PseudoCal",
    "ShiftAwareTemperature",
    "StructuredMatrixScaling",
    "StructuredVectorScaling",
    "TemperatureScaling",
    "VectorScaling",
    "cross_validate",
    "load_calibrator",
    "select_model",
]
