"""The calibrators by the names that the command line gives them."""

from collections.abc import Callable
from functools import partial

from fgr_accel.calibrators._base import Calibrator
from fgr_accel.calibrators._histogram import HistogramBinning
from fgr_accel.calibrators._isotonic import Isotonic
from fgr_accel.calibrators._linear import (
    Dirichlet,
    MatrixScaling,
    StructuredMatrixScaling,
    StructuredVectorScaling,
    VectorScaling,
)
from fgr_accel.calibrators._temperature import EnsembleTemperature, TemperatureScaling

METHODS: dict[str, Callable[[], Calibrator]] = {
    "temperature": TemperatureScaling,
    "ensemble_temperature": EnsembleTemperature,
    "vector": VectorScaling,
    "matrix": MatrixScaling,
    "dirichlet": Dirichlet,
    "structured_vector": StructuredVectorScaling,
    "structured_matrix": StructuredMatrixScaling,
    "isotonic": Isotonic,
    "isotonic_temperature": partial(Isotonic, after_temperature=True),
    "pooled_isotonic": partial(Isotonic, pooled=True),
    "histogram": HistogramBinning,
    "robust_temperature": partial(TemperatureScaling, robust=True),
    "robust_isotonic": partial(Isotonic, robust=True),
}
FOLDABLE = ("temperature", "robust_temperature", "pseudocal", "vector", "matrix")


def worth_trying(rows: int, classes: int) -> list[str]:
    """The methods that so many rows can support, simplest first."""
    names = ["temperature", "ensemble_temperature", "pooled_isotonic", "structured_vector"]
    if rows >= 20 * classes:
        names += ["vector", "isotonic_temperature"]
    if classes <= 128:
        names.append("structured_matrix")
    if rows >= 10 * classes**2:
        names += ["dirichlet", "matrix"]
    return names
