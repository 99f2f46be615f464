"""The two ways in which a temperature is found here. Both return 1 / T."""

import math

from torch import Tensor
from torch.nn import functional as F

_LOG_LIMIT = math.log(1000)


def scale_for_labels(logits: Tensor, labels: Tensor, prior_deviation: float = 3.0) -> float:
    """The most probable factor for `logits` [N, K], under a normal prior on its logarithm.

    The prior keeps it finite when every label is predicted, and near 1 when there are few.
    """
    from scipy.optimize import minimize_scalar

    def loss(log_scale: float) -> float:
        nll = F.cross_entropy(logits.double() * math.exp(log_scale), labels, reduction="sum")
        return float(nll) + (log_scale / prior_deviation) ** 2 / 2

    return math.exp(minimize_scalar(loss, bounds=(-_LOG_LIMIT, _LOG_LIMIT), options={"xatol": 1e-3}).x)


def scale_for_accuracy(logits: Tensor, accuracy: float) -> float:
    """The factor for `logits` [N, K] that makes their mean confidence equal `accuracy`, or else comes nearest."""
    from scipy.optimize import brentq

    def excess(log_scale: float) -> float:
        return float((logits.double() * math.exp(log_scale)).softmax(1).amax(1).mean()) - accuracy

    if excess(-_LOG_LIMIT) >= 0:
        return math.exp(-_LOG_LIMIT)
    if excess(_LOG_LIMIT) <= 0:
        return math.exp(_LOG_LIMIT)
    return math.exp(brentq(excess, -_LOG_LIMIT, _LOG_LIMIT, xtol=1e-4))
