"""Post-hoc calibrators: fit one on held-out logits, apply it to new ones, save it as safetensors."""

from fgr_accel.calibrators._auto import Comparison as Comparison, compare_calibrators as compare_calibrators
from fgr_accel.calibrators._base import CalibratedOutput, Calibrator, Folded as Folded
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
from fgr_accel.calibrators._on_images import ImageCalibrator, NothingToFitError as NothingToFitError
from fgr_accel.calibrators._platt import PlattScaling
from fgr_accel.calibrators._prior_shift import PriorShift, em_round as em_round, estimate_shares as estimate_shares
from fgr_accel.calibrators._pseudocal import PseudoCal
from fgr_accel.calibrators._registry import (
    CalibratorInfo as CalibratorInfo,
    calibrator_info as calibrator_info,
    create_calibrator,
    inside_cord as inside_cord,
    list_calibrators,
)
from fgr_accel.calibrators._selection import select_model
from fgr_accel.calibrators._shift import ShiftAwareTemperature
from fgr_accel.calibrators._shift._layers import find_layers as find_layers, observe as observe
from fgr_accel.calibrators._storage import FILE_NAME as FILE_NAME, load_calibrator
from fgr_accel.calibrators._temperature import EnsembleTemperature, TemperatureScaling
from fgr_accel.calibrators._validation import (
    apply_to as apply_to,
    cross_validate,
    fit_on as fit_on,
    full_scores as full_scores,
    was_fitted_on as was_fitted_on,
    with_logits as with_logits,
)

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
