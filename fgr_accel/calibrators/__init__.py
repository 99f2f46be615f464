"""Post-hoc calibrators: fit one on held-out logits, apply it to new ones, save it as safetensors."""

from fgr_accel.calibrators._base import CalibratedOutput, Calibrator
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
from fgr_accel.calibrators._on_images import ImageCalibrator
from fgr_accel.calibrators._platt import PlattScaling
from fgr_accel.calibrators._prior_shift import PriorShift
from fgr_accel.calibrators._pseudocal import PseudoCal
from fgr_accel.calibrators._registry import create_calibrator, list_calibrators
from fgr_accel.calibrators._selection import select_model
from fgr_accel.calibrators._shift import ShiftAwareTemperature
from fgr_accel.calibrators._storage import load_calibrator
from fgr_accel.calibrators._temperature import EnsembleTemperature, TemperatureScaling
from fgr_accel.calibrators._validation import cross_validate

__all__ = [
    "CORD",
    "CalibratedOutput",
    "Calibrator",
    "Dirichlet",
    "EnsembleTemperature",
    "HistogramBinning",
    "ImageCalibrator",
    "Isotonic",
    "MatrixScaling",
    "PlattScaling",
    "PriorShift",
    "PseudoCal",
    "ShiftAwareTemperature",
    "StructuredMatrixScaling",
    "StructuredVectorScaling",
    "TemperatureScaling",
    "VectorScaling",
    "create_calibrator",
    "cross_validate",
    "list_calibrators",
    "load_calibrator",
    "select_model",
]
