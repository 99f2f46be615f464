"""The post-hoc methods that `--compare` can name: every calibrator, and some that are fitted for each test set."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fgr_accel._core.plugins import is_plugin_name
from fgr_accel.calibrators import Calibrator, PseudoCal, TemperatureScaling, list_calibrators
from fgr_accel.calibrators._registry import CalibratorInfo, calibrator_info, inside_cord
from fgr_accel.experiments import _importance

if TYPE_CHECKING:
    from fgr_accel.experiments._post_hoc import Fitter
    from fgr_accel.experiments._task import TestSet


@dataclasses.dataclass(frozen=True)
class PostHocMethod:
    """What a post-hoc method needs, and how it is fitted.

    Attributes:
        title: What tables call it.
        calibrator: Its record in the calibrators' registry, if it has one.
        fit_for_test_set: Fits it anew from a `Fitter`, a test set and the model's predictions on that set. None for a
            calibrator that is fitted once, on the validation set.
        needs_validation: Whether it reads the validation set.
    """

    title: str
    calibrator: CalibratorInfo | None = None
    fit_for_test_set: "Callable[[Fitter, TestSet, Any], Calibrator | None] | None" = None
    needs_validation: bool = True


def _oracle(_: "Fitter", __: "TestSet", predictions: Any) -> Calibrator:
    with warnings.catch_warnings(action="ignore"):
        return TemperatureScaling().fit(predictions.logits, predictions.labels)


def _cpcs(fitter: "Fitter", test_set: "TestSet", _: Any) -> Calibrator:
    logits, labels = fitter.validation.logits, fitter.validation.labels
    return _with_temperature(_importance.cpcs(logits, labels, fitter.importance_weights(test_set)), logits.shape[1])


def _transcal(fitter: "Fitter", test_set: "TestSet", predictions: Any) -> Calibrator:
    logits, labels = fitter.validation.logits, fitter.validation.labels
    weights = fitter.importance_weights(test_set)
    temperature = _importance.transcal(predictions.logits, logits, labels, weights, fitter.calibrated_confidence)
    return _with_temperature(temperature, logits.shape[1])


def _with_temperature(temperature: float, classes: int) -> Calibrator:
    calibrator = TemperatureScaling()
    calibrator.set_fitted({"inverse_temperature": 1 / temperature}, classes)
    return calibrator


_BASELINES = {
    "cpcs": PostHocMethod("CPCS", fit_for_test_set=_cpcs),
    "transcal": PostHocMethod("TransCal", fit_for_test_set=_transcal),
    "oracle": PostHocMethod("Oracle temperature", fit_for_test_set=_oracle, needs_validation=False),
}


def post_hoc_method(name: str) -> PostHocMethod:
    """The record of a name that the user gave. A "module:Name" is imported."""
    if name in _BASELINES:
        return _BASELINES[name]
    try:
        info = _pseudocal_with_share(name) or calibrator_info(name)
    except ValueError as error:
        raise ValueError(f"{error} --compare also takes {', '.join(_BASELINES)} and pseudocal_0.7.") from None
    if info.needs_labels:
        return PostHocMethod(info.title, info)
    return PostHocMethod(
        info.title, info, lambda fitter, test_set, _: fitter.fit_unlabelled(info, test_set), needs_validation=False
    )


def post_hoc_title(name: str) -> str:
    """What tables call a method. It imports nothing, so `name` may come from a file. An unknown name stays as it is."""
    if is_plugin_name(name):
        title = name.partition(":")[2]
        return title if inside_cord(name) is None else f"{title} + CORD"
    try:
        return post_hoc_method(name).title
    except ValueError:
        return name


def post_hoc_baseline(name: str) -> str | None:
    """The simpler method that tables set a method against, if there is one. It imports nothing."""
    if name in list_calibrators(reads_model=True):
        return "temperature"
    return inside_cord(name)


def _pseudocal_with_share(name: str) -> CalibratorInfo | None:
    """The record for a name such as "pseudocal_0.7", whose number is λ."""
    match = re.fullmatch(r"pseudocal_(0\.\d+)", name)
    if match is None or float(match[1]) <= 0.5:
        return None
    share = float(match[1])
    factory = functools.partial(PseudoCal, share)
    return dataclasses.replace(calibrator_info("pseudocal"), title=f"PseudoCal, λ = {share:g}", factory=factory)
