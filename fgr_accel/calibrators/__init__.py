"""Post-hoc calibrators: fit one on held-out logits, apply it to new ones, save it as safetensors."""

from fgr_accel.calibrators._base import FILE_NAME as FILE_NAME, Calibrator, Folded as Folded, load_calibrator
from fgr_accel.calibrators._cord import CORD
from fgr_accel.calibrators._histogram import HistogramBinning
from fgr_accel.calibrators._isotonic import Isotonic, hardest_mixture as hardest_mixture
from fgr_accel.calibrators._linear import (
    Dirichlet,
    MatrixScaling,
    StructuredMatrixScaling,
    StructuredVectorScaling,
    VectorScaling,
)
from fgr_accel.calibrators._pseudocal import PseudoCal
from fgr_accel.calibrators._registry import FOLDABLE as FOLDABLE, METHODS as METHODS, worth_trying as worth_trying
from fgr_accel.calibrators._selection import select_model
from fgr_accel.calibrators._shift import ShiftAwareTemperature
from fgr_accel.calibrators._shift._layers import find_layers as find_layers, observe as observe
from fgr_accel.calibrators._shift._observations import FEWEST as FEWEST, Observer as Observer, Views as Views
from fgr_accel.calibrators._temperature import EnsembleTemperature, TemperatureScaling
from fgr_accel.calibrators._validation import (
    apply_to as apply_to,
    cross_validate,
    fit_on as fit_on,
    full_scores as full_scores,
)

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
