"""The calibrators by name or from a file, with what each needs and offers."""

import dataclasses
import difflib
import fnmatch
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch

from fgr_accel._core.files import StrPath
from fgr_accel._core.plugins import is_plugin_name, load_plugin, source_digest
from fgr_accel.calibrators._base import Calibrator
from fgr_accel.calibrators._cord import CORD
from fgr_accel.calibrators._linear import (
    Dirichlet,
    MatrixScaling,
    StructuredMatrixScaling,
    StructuredVectorScaling,
    VectorScaling,
)
from fgr_accel.calibrators._nonparametric import HistogramBinning, Isotonic
from fgr_accel.calibrators._on_images import PseudoCal
from fgr_accel.calibrators._platt import PlattScaling
from fgr_accel.calibrators._prior_shift import PriorShift
from fgr_accel.calibrators._shift._perturb import PerturbedTemperature
from fgr_accel.calibrators._shift._shift_aware import ShiftAwareTemperature
from fgr_accel.calibrators._storage import read_calibrator
from fgr_accel.calibrators._temperature import EnsembleTemperature, TemperatureScaling, Uncalibrated

SizeRule = Callable[[int, int], bool]
_CORD_PREFIX = "cord_"


@dataclasses.dataclass(frozen=True)
class CalibratorInfo:
    """What a calibrator needs and offers. The fields that `Calibrator` documents are copied from an instance.

    Attributes:
        name: what `create_calibrator` and the commands call it.
        title: what tables call it.
        factory: makes an unfitted instance.
        auto: given the numbers of samples and classes, whether `auto` tries it. None if it never does.
        source_digest: for a user's own calibrator, a hash of its source. None for a built-in one.
    """

    name: str
    title: str
    factory: Callable[..., Calibrator]
    needs_images: bool
    needs_labels: bool
    needs_domains: bool
    reads_model: bool
    min_rows: int
    foldable: bool
    preserves_prediction: bool
    gives_unfamiliarity: bool
    auto: SizeRule | None = None
    source_digest: str | None = None

    def create(self, **context: Any) -> Calibrator:
        """An unfitted instance. Of `context` (`mean`, `std`, `seed`) it gets what its constructor names."""
        accepted = inspect.signature(self.factory).parameters
        return self.factory(**{name: value for name, value in context.items() if name in accepted})

    def with_cord(self) -> "CalibratorInfo":
        """The record of this calibrator inside `CORD`."""
        if self.needs_images:
            raise ValueError(f"CORD wraps calibrators that are fitted on logits, and {self.name} is fitted on images.")
        return dataclasses.replace(
            self,
            name=_CORD_PREFIX + self.name,
            title=f"{self.title} + CORD",
            factory=lambda **settings: CORD(self.factory(**settings)),
            foldable=False,
            preserves_prediction=True,
        )


def _record(name: str, title: str, factory: Callable[..., Any], auto: SizeRule | None = None) -> CalibratorInfo:
    calibrator = factory()
    if not isinstance(calibrator, Calibrator):
        raise ValueError(f"{name} is not a calibrator. It must be a subclass of fgr_accel.calibrators.Calibrator.")
    fields = [field.name for field in dataclasses.fields(CalibratorInfo) if hasattr(Calibrator, field.name)]
    copied = {field: getattr(calibrator, field) for field in fields}
    return CalibratorInfo(name, title, factory, auto=auto, **copied)


def _sizes(
    min_rows: int = 0, rows_per_class: int = 0, max_classes: float = float("inf"), max_scores: float = float("inf")
) -> SizeRule:
    """The lower limits keep a method from overfitting, and the upper ones keep `auto` quick."""

    def suits(rows: int, classes: int) -> bool:
        enough = rows >= max(min_rows, rows_per_class * classes)
        return enough and classes <= max_classes and rows * classes <= max_scores

    return suits


def _ten_rows_per_coefficient(rows: int, classes: int) -> bool:
    return rows >= 10 * classes**2 and rows * classes <= 1e7


# Of two candidates with the same held-out NLL, `auto` takes the one that comes first here.
_RECORDS = [
    _record("none", "Uncalibrated", Uncalibrated, auto=_sizes()),
    _record("temperature", "Temperature", TemperatureScaling, auto=_sizes()),
    _record("ensemble_temperature", "Ensemble temperature", EnsembleTemperature, auto=_sizes()),
    _record("platt", "Platt", PlattScaling, auto=_sizes(max_classes=2)),
    _record("pooled_isotonic", "Pooled isotonic", partial(Isotonic, pooled=True), auto=_sizes(1000, max_scores=6e7)),
    _record("structured_vector", "Structured vector", StructuredVectorScaling, auto=_sizes()),
    _record("vector", "Vector", VectorScaling, auto=_sizes(rows_per_class=20, max_scores=1e7)),
    _record(
        "isotonic_temperature",
        "Isotonic temperature",
        partial(Isotonic, after_temperature=True),
        auto=_sizes(1000, rows_per_class=20, max_scores=1e7),
    ),
    _record(
        "structured_matrix",
        "Structured matrix",
        StructuredMatrixScaling,
        auto=_sizes(rows_per_class=10, max_classes=128, max_scores=1e7),
    ),
    _record("dirichlet", "Dirichlet", Dirichlet, auto=_ten_rows_per_coefficient),
    _record("matrix", "Matrix", MatrixScaling, auto=_ten_rows_per_coefficient),
    _record("isotonic", "Isotonic", Isotonic),
    _record("histogram", "Histogram", HistogramBinning),
    _record("prior_shift", "Prior shift", PriorShift),
    _record("robust_temperature", "Robust temperature", partial(TemperatureScaling, robust=True)),
    _record("robust_isotonic", "Robust isotonic", partial(Isotonic, robust=True)),
    _record("pseudocal", "PseudoCal, λ = 0.65", PseudoCal),
    _record("shift_aware", "Shift-aware", ShiftAwareTemperature),
    _record("perturbed_temperature", "Perturbed-set temperature", PerturbedTemperature),
]
_BY_NAME = {record.name: record for record in _RECORDS}


def calibrator_info(name: str) -> CalibratorInfo:
    """The record of any name that `create_calibrator` takes. A "module:Name" is imported."""
    if name in _BY_NAME:
        return _BY_NAME[name]
    inner = name.removeprefix(_CORD_PREFIX)
    if inner in _BY_NAME:
        return _BY_NAME[inner].with_cord()
    if is_plugin_name(name):
        record = _plugin_record(inner)
        return record if inner == name else record.with_cord()
    close = difflib.get_close_matches(name.lower(), _BY_NAME, n=1)
    suggestion = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(
        f"There is no calibrator {name!r}.{suggestion} Choose from {', '.join(_BY_NAME)}; put cord_ before one of "
        "them; or name your own as my_package:MyCalibrator."
    )


def inside_cord(name: str) -> str | None:
    """The name of the calibrator that `name` wraps in CORD, if it does. It imports nothing."""
    return name.removeprefix(_CORD_PREFIX) if name.startswith(_CORD_PREFIX) else None


def _plugin_record(name: str) -> CalibratorInfo:
    factory = load_plugin(name)
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise ValueError(
            f"{name} must be a subclass of Calibrator that can be made without arguments, or a function that returns "
            f"one ({error})."
        ) from None
    return dataclasses.replace(_record(name, name.partition(":")[2], factory), source_digest=source_digest(name))


def create_calibrator(name: str, **settings: Any) -> Calibrator:
    """Make an unfitted calibrator from its name.

    Args:
        name: one of `list_calibrators()`, or "my_package:MyCalibrator" for a subclass of `Calibrator` that is
            installed or lies in the current directory, and has a default for every argument. "cord_" before either
            wraps it in `CORD`.
        **settings: arguments for the calibrator's constructor.

    Returns:
        The calibrator.

    Examples:
        >>> create_calibrator("temperature", objective="ece")
        TemperatureScaling(objective='ece', robust=False)
        >>> create_calibrator("cord_vector").base
        VectorScaling()
    """
    return calibrator_info(name).factory(**settings)


def load_calibrator(path: StrPath) -> Calibrator:
    """Read a calibrator. No code from the file is run, and no module that it names is imported.

    Args:
        path: a file that `Calibrator.save` wrote, or a checkpoint folder.

    Returns:
        The fitted calibrator, on the CPU, as an instance of the class that was saved.

    Raises:
        ValueError: if the file is damaged, or holds a subclass whose module has not been imported.

    Examples:
        >>> import tempfile
        >>> from fgr_accel.calibrators import TemperatureScaling
        >>> calibrator = TemperatureScaling().fit([[4.0, 0.0]] * 4, [0, 0, 0, 1])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     calibrator.save(f"{folder}/calibrator.safetensors")
        ...     print(load_calibrator(folder).summary())
        temperature 3.641
    """
    return cast(Calibrator, read_calibrator(path))


def no_calibrator(task: str, classes: int) -> Calibrator:
    """A fitted calibrator that leaves the probabilities of this task as they are."""
    if task == "multilabel":
        calibrator = create_calibrator("platt", task=task)
        calibrator.set_fitted({"scale": torch.ones(classes), "bias": torch.zeros(classes)}, classes)
    else:
        calibrator = create_calibrator("none")
        calibrator.set_fitted({"inverse_temperature": 1.0}, classes)
    return calibrator


def list_calibrators(pattern: str = "*", **required: bool) -> list[str]:
    """List the built-in calibrators.

    Args:
        pattern: keep the names that match this wildcard pattern.
        **required: keep the calibrators for which these attributes of `Calibrator` have these values. They are
            `foldable`, `preserves_prediction`, `needs_images`, `needs_labels`, `needs_domains`, `reads_model` and
            `gives_unfamiliarity`.

    Returns:
        Names that `create_calibrator` takes.

    Examples:
        >>> list_calibrators("robust_*")
        ['robust_temperature', 'robust_isotonic']
        >>> list_calibrators(foldable=True, preserves_prediction=False)
        ['platt', 'vector', 'matrix', 'prior_shift']
    """
    return [
        record.name
        for record in _RECORDS
        if fnmatch.fnmatchcase(record.name, pattern)
        and all(getattr(record, field) == value for field, value in required.items())
    ]
