"""Split conformal prediction, with the score that gives the smallest sets (Sadinle et al., arXiv 1609.00451)."""

import math
from fractions import Fraction

import torch
from torch import Tensor

from fgr_accel._core.devices import to_device
from fgr_accel.decisions._base import Decision, checked_share, percent


class PredictionSets(Decision):
    """For each row, a set of classes that holds the true one with a stated probability.

    Call it on logits [N, K] to get a mask [N, K]. The probability is an average over new rows and over the rows of the
    fit, which must come from the same traffic. A set may be empty.

    This is split conformal prediction with each class's probability as its score, which gives the smallest sets. A
    class with too few rows for `per_class`, nine at 90%, is in every set.

    Args:
        coverage: That probability.
        per_class: Keep it within each true class, and so under any change of the class shares.

    Examples:
        >>> logits = torch.tensor([[2.0, 0.0, -9.0]] * 100)
        >>> sets = PredictionSets(coverage=0.9).fit(logits, [0] * 80 + [1] * 20)
        >>> sets(torch.tensor([[2.0, 0.0, -9.0], [0.0, 0.0, 9.0]])).tolist()
        [[True, True, False], [False, False, True]]
    """

    kind = "sets"
    _counts_no_class = False

    def __init__(self, coverage: float = 0.9, per_class: bool = False) -> None:
        super().__init__(coverage=checked_share("coverage", coverage, 0.9), per_class=bool(per_class))

    def summary(self) -> str:
        self._require_fitted()
        whose = "each class's" if self.settings["per_class"] else "the"
        return (
            f"The sets hold the true class for {percent(self.settings['coverage'])} of {whose} images or more, on "
            f"average. On the {self.measured['rows']:,} images of the fit, a set has "
            f"{self.measured['mean_size']:.2f} classes on average."
        )

    def _fit(self, logits: Tensor, labels: Tensor, familiar: Tensor | None) -> None:
        scores = -logits.log_softmax(1)
        own = scores.gather(1, labels[:, None])[:, 0]
        groups = [own[labels == k] for k in range(logits.shape[1])] if self.settings["per_class"] else [own]
        self._thresholds = torch.tensor([_conformal_quantile(group, self._coverage) for group in groups])
        self.measured = {"rows": len(own), "mean_size": float((scores <= self._thresholds).sum()) / len(own)}

    def _shortfall(self) -> str | None:
        if not (unbounded := int(self._thresholds.isinf().sum())):
            return None
        needs = f"This coverage needs at least {math.ceil(self._coverage / (1 - self._coverage))} labelled rows"
        if self.settings["per_class"]:
            return f"{needs} of a class. {unbounded} of the {self.num_classes} classes are in every set. Label more."
        return f"{needs}, with a probability above 0 for their class. Every set holds every class. Label more."

    @property
    def _coverage(self) -> Fraction:
        return Fraction(str(self.settings["coverage"]))  # in floats, a rank could round up to the next

    def _decide(self, logits: Tensor, familiar: Tensor | None) -> Tensor:
        return -logits.log_softmax(1) <= to_device(self._thresholds, logits.device)


def _conformal_quantile(scores: Tensor, coverage: Fraction) -> float:
    rank = math.ceil((len(scores) + 1) * coverage)
    return float(scores.kthvalue(rank).values) if rank <= len(scores) else math.inf
