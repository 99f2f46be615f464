"""The post-hoc methods that `--compare` can name: every calibrator, and the baselines of the PseudoCal paper."""

import dataclasses
import functools
import re

import numpy as np
import torch
from scipy import optimize
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional as F

from fgr_accel._core.plugins import is_plugin_name
from fgr_accel.calibrators import PseudoCal, list_calibrators
from fgr_accel.calibrators._registry import CalibratorInfo, calibrator_info, inside_cord


@dataclasses.dataclass(frozen=True)
class PostHocMethod:
    """What a post-hoc method needs.

    Attributes:
        title: What tables call it.
        calibrator: Its record in the calibrators' registry, if it has one.
        for_each_test_set: Whether it is fitted anew for each test set, and not once on the validation set.
        needs_validation: Whether it reads the validation set.
    """

    title: str
    calibrator: CalibratorInfo | None = None
    for_each_test_set: bool = False
    needs_validation: bool = True


_BASELINES = {
    "cpcs": PostHocMethod("CPCS", for_each_test_set=True),
    "transcal": PostHocMethod("TransCal", for_each_test_set=True),
    "oracle": PostHocMethod("Oracle temperature", for_each_test_set=True, needs_validation=False),
}


def post_hoc_method(name: str) -> PostHocMethod:
    """The record of a name that the user gave. A "module:Name" is imported."""
    if name in _BASELINES:
        return _BASELINES[name]
    try:
        info = _pseudocal_with_share(name) or calibrator_info(name)
    except ValueError as error:
        raise ValueError(f"{error} --compare also takes {', '.join(_BASELINES)} and pseudocal_0.7.") from None
    return PostHocMethod(info.title, info, not info.needs_labels, info.needs_labels)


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


def importance_weights(source: Tensor, target: Tensor, held_out: Tensor) -> Tensor:
    """P(target) / P(source) for the features `held_out`, from a logistic regression that weighs the two equally."""
    side = np.repeat([0, 1], [len(source), len(target)])
    model = LogisticRegression(class_weight="balanced", max_iter=1000).fit(torch.cat([source, target]).numpy(), side)
    return torch.from_numpy(model.decision_function(held_out.numpy())).double().clamp(-30, 30).exp()


def cpcs(logits: Tensor, labels: Tensor, weights: Tensor) -> float:
    """The temperature with the least weighted Brier score on source rows (Park et al., AISTATS 2020)."""
    truth, weights = F.one_hot(labels, logits.shape[1]), weights / weights.sum()

    def brier(log_temperature: float) -> float:
        return float(weights @ ((logits.double() / np.exp(log_temperature)).softmax(1) - truth).square().sum(1))

    return float(np.exp(optimize.minimize_scalar(brier, bounds=(-3, 4)).x))


def transcal(target_logits: Tensor, logits: Tensor, labels: Tensor, weights: Tensor, confidence: float) -> float:
    """The T ≥ 1 at which the target's mean confidence meets an estimate of its accuracy (Wang et al., NeurIPS 2020).

    The estimate weighs the source's errors by a power of `weights`, which is fitted too. It has two control variates:
    the weights, whose mean should be 1, and correctness, whose mean should be the calibrated source `confidence`.
    """
    right = (logits.argmax(1) == labels).double().numpy()

    def gap(point: np.ndarray) -> float:
        powered = weights.numpy() ** point[1]
        errors = _controlled(_controlled(powered * (1 - right), powered, 1), right, confidence)
        return abs(float((target_logits.double() / point[0]).softmax(1).amax(1).mean()) - (1 - errors.mean()))

    return float(optimize.minimize(gap, np.array([2, 0.5]), method="SLSQP", bounds=[(1, None), (0, 1)]).x[0])


def _controlled(values: np.ndarray, control: np.ndarray, known_mean: float) -> np.ndarray:
    covariance, variance = np.cov(values, control)[1]
    return values - covariance / max(variance, 1e-300) * (control - known_mean)
