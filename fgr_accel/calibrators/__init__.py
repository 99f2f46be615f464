"""Post-hoc calibrators: fit one on held-out logits, apply it to new ones, save it as safetensors."""

from fgr_accel.calibrators._base import CalibratedOutput, Calibrator
from fgr_accel.calibrators._cord import CORD
from fgr_accel.calibrators._linear import (
    Dirichlet,
    MatrixScaling,
    StructuredMatrixScaling,
    StructuredVectorScaling,
    VectorScaling,
)
from fgr_accel.calibrators._nonparametric import HistogramBinning, Isotonic
from fgr_accel.calibrators._on_images import ImageCalibrator, PseudoCal
from fgr_accel.calibrators._platt import PlattScaling
from fgr_accel.calibrators._prior_shift import PriorShift
from fgr_accel.calibrators._registry import create_calibrator, list_calibrators, load_calibrator
from fgr_accel.calibrators._shift._shift_aware import ShiftAwareTemperature
from fgr_accel.calibrators._temperature import EnsembleTemperature, TemperatureScaling
from fgr_accel.calibrators._validation import cross_validate, select_model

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
