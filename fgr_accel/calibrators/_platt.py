"""Platt scaling, for one risk or for several labels."""

import warnings
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fgr_accel._core.arrays import IGNORE, Array, Values
from fgr_accel._core.devices import beside
from fgr_accel._core.logistic import finite_logits, fit_logistic
from fgr_accel._core.tasks import Risks, label_scores
from fgr_accel.calibrators._base import Calibrator, Rows, describe_values

_LEAST_SCALE = 1e-3
# The standard deviations of a label's pair about the shared one: of its scale as a share, and of its bias. A weighted
# loss moves each label's bias by the logarithm of its own weight, so biases are held loosely.
_SCALE_SPREAD, _BIAS_SPREAD = 0.3, 1.5


class PlattScaling(Calibrator, kind="platt"):
    """sigmoid(a z + b) with a > 0, for the log-odds z of class 1 or of each label. It can be folded into a head.

    Unlike a temperature, the bias b repairs a risk that is too high throughout, as after a weighted loss or
    resampling. For a binary task the targets are smoothed as Platt and scikit-learn do, so the fit is always finite.

    Args:
        task: "binary" takes one column or two classes. "multilabel" takes logits and labels [N, K], and gives the
            logarithm of each label's own probability. Each label's pair is shrunk towards one that all share, the
            more so the fewer positives it has. A label with one outcome takes the shared pair.

    Examples:
        A model that says 50% where one sample in ten is positive:

        >>> logits, labels = torch.linspace(-1, 1, 1000), torch.arange(1000) % 10 == 9
        >>> round(float(PlattScaling().fit(logits, labels).predict_proba(logits)[:, 1].mean()), 2)
        0.1
    """

    scale: Tensor
    bias: Tensor

    def __init__(self, task: Literal["binary", "multilabel"] = "binary") -> None:
        if task not in ("binary", "multilabel"):
            raise ValueError(f'task must be "binary" or "multilabel", got {task!r}.')
        super().__init__(task=task)
        self.task = task
        if task == "binary":
            self.max_classes = 2

    def _fit_scores(self, logits: Tensor, labels: Tensor, from_logits: bool, domains: Values | None) -> Tensor:
        if self.task == "binary":
            return super()._fit_scores(logits, labels, from_logits, domains)
        risks = Risks.of(logits, labels, from_logits, self.task).require_rows()
        self.check_size(*risks.logit.shape)
        scale, bias = _fit_labels(risks._replace(logit=finite_logits(risks.logit))).T
        self.set_fitted({"scale": torch.tensor(scale), "bias": torch.tensor(bias)}, len(scale))
        return label_scores(logits, from_logits)

    def check_size(self, rows: int, classes: int) -> None:
        if self.task == "binary" and classes > 2:
            raise ValueError(
                f"PlattScaling takes two classes, got {classes}. Use vector scaling for more or, if each column has a "
                'sigmoid of its own, task="multilabel".'
            )
        super().check_size(rows, classes)

    def fit_values(self, rows: Rows) -> dict[str, Tensor | float]:
        pairs, present = rows.logits.cpu().double().numpy(), rows.labels.cpu().numpy() == 1
        scale, bias = _fit_pair(finite_logits(pairs[:, 1] - pairs[:, 0]), _smoothed(present))
        if scale == _LEAST_SCALE:
            warnings.warn(
                "Higher scores do not go with class 1 in these samples, so every sample gets about the same risk. "
                "Check which class the scores are for.",
                stacklevel=2,
            )
        return {"scale": scale, "bias": bias}

    def log_proba(self, logits: Tensor) -> Tensor:
        scale, bias = beside(self.scale, logits), beside(self.bias, logits)
        if self.task == "multilabel":
            return F.logsigmoid(logits * scale + bias)
        log_odds = (logits[:, 1:] - logits[:, :1]) * scale + bias
        return F.logsigmoid(torch.cat([-log_odds, log_odds], dim=1))

    def affine(self) -> tuple[Tensor, Tensor]:
        if self.task == "multilabel":
            return self.scale, self.bias
        return self.scale.expand(2), torch.stack([torch.zeros_like(self.bias), self.bias])

    def summary(self) -> str:
        self.require_fitted()
        names = ("scales", "biases") if self.task == "multilabel" else ("scale", "bias")
        return ", ".join(map(describe_values, names, (self.scale, self.bias)))


def _smoothed(present: Array) -> Array:
    return np.where(present, 1 - 1 / (present.sum() + 2), 1 / ((~present).sum() + 2))


def _fit_pair(logit: Array, targets: Array, centre: Array | None = None) -> Array:
    """The scale and the bias, shrunk towards `centre` if it is given."""
    prior, ridge = np.array([1.0, 0.0]), np.array([1e-9, 0.0])  # constant scores leave the scale at 1
    if centre is not None:
        prior, ridge = centre, np.array([_SCALE_SPREAD * centre[0], _BIAS_SPREAD]) ** -2
    inputs = np.stack([logit, np.ones_like(logit)], axis=1)
    pair = fit_logistic(inputs, targets, centre=prior, ridge=ridge).coefficients
    if pair[0] >= _LEAST_SCALE:
        return pair
    fit = fit_logistic(inputs[:, 1:], targets, offset=_LEAST_SCALE * logit, centre=prior[1:], ridge=ridge[1:])
    return np.array([_LEAST_SCALE, *fit.coefficients])


def _fit_labels(risks: Risks) -> Array:
    """Each label's scale and bias, [K, 2]."""
    known = risks.outcome != IGNORE
    shared = _fit_pair(risks.logit[known], _smoothed(risks.outcome[known] == 1))
    pairs, one_outcome = np.tile(shared, (known.shape[1], 1)), []
    for column, label in enumerate(map(risks.label, range(len(pairs)))):
        if label.present.any() and not label.present.all():
            pairs[column] = _fit_pair(label.logit, label.present, shared)
        else:
            one_outcome.append(column)
    if one_outcome:
        warnings.warn(
            f"{len(one_outcome)} of the {len(pairs)} labels (columns {one_outcome[:10]}, from 0) are never or always "
            "present in these samples, so they take the scale and the bias that all labels share.",
            stacklevel=4,
        )
    return pairs
