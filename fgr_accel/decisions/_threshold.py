"""A threshold with a guaranteed precision, by Learn-then-Test (Angelopoulos et al., arXiv 2110.01052).

Each candidate threshold gets an exact binomial test of "its error rate is too high". The candidates are tested from
strict to loose by the fallback procedure (Wiens, 2003): a few of them start with a part of `delta`, a test that passes
hands all that it had on to the next, and one that fails loses it. One row in twenty places the candidates and is not
tested, for the guarantee needs candidates that do not depend on the tested rows.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgr_accel._core.arrays import Array
from fgr_accel._core.devices import to_device
from fgr_accel.decisions._base import Decision, checked_share, percent

_PLACING_SHARE = 0.05
_SHARES = np.arange(1, 201) / 200  # of the rows that each candidate accepts
# The shares at which a part of delta starts, and its weight. A strict start alone would stall for lack of rows.
_STARTS = {0.05: 1, 0.1: 1, 0.2: 4, 0.3: 4, 0.4: 4, 0.5: 2, 0.7: 1, 1.0: 0.5}
_MOST_LABELS = 1_000_000
_NEVER = np.float32(-1)  # the margin of an unfamiliar image


class AcceptThreshold(Decision):
    """Accepts the predictions that are safe to act on, so that the others can go to review.

    Call it on logits [N, K] to get a mask [N]. It accepts a row if its two largest logits lie `margin` apart or more.
    With probability 1 − `delta` over the rows of the fit, at least `precision` of the accepted predictions on the same
    traffic are right. If the rows cannot show that for any threshold, it warns and accepts nothing.

    If it was fitted with `familiar=`, as `threshold` does for a model with a reference, call it with that mask too, as
    `Calibrated.decide` does. It then accepts familiar images alone. Called on logits alone, it uses a second margin,
    which was fitted without the mask. So each of the two calls has the guarantee.

    A margin does not round to 1 as a confidence does. The method is Learn-then-Test (arXiv 2110.01052). One row in
    twenty places 200 candidates. The other rows give each an exact binomial test, from the strictest to the loosest,
    with `delta` shared among eight starts. The error rate need not rise as the threshold loosens.

    Args:
        precision: The least share of accepted predictions that must be right.
        delta: The probability that the guarantee fails.

    Examples:
        Sure predictions that are all right, and unsure ones that are right half of the time:

        >>> logits = torch.tensor([[5.0, 0.0]] * 500 + [[1.0, 0.0]] * 500)
        >>> accept = AcceptThreshold(precision=0.95).fit(logits, [0] * 750 + [1] * 250)
        >>> accept(torch.tensor([[0.0, 6.0], [0.5, 0.0]])).tolist()
        [True, False]
    """

    kind = "accept"
    _counts_no_class = True

    def __init__(self, precision: float = 0.95, delta: float = 0.1) -> None:
        super().__init__(
            precision=checked_share("precision", precision, 0.95), delta=checked_share("delta", delta, 0.1)
        )

    @property
    def margin(self) -> float:
        """The least accepted difference between the two largest logits. Infinite if the target is out of reach."""
        self._require_fitted()
        return float(self._thresholds[-1])

    @property
    def reachable(self) -> bool:
        """Whether any threshold could be shown to have the precision."""
        return self.margin < math.inf

    def summary(self) -> str:
        self._require_fitted()
        target, rows = percent(self.settings["precision"]), self.measured["rows"]
        if self.reachable:
            which = "prediction for a familiar image" if self.joint else "prediction"
            rule = f"Every {which} is accepted."
            if self.margin > 0:
                odds = math.exp(min(self.margin, 700))
                rule = f"A {which} is accepted if its class is {odds:.3g} times as probable as the next, or more."
            return (
                f"{rule} Of {rows:,} labelled images that accepts {self.measured['accepted']:.1%}, and "
                f"{self.measured['precision']:.1%} of those are right. With {percent(1 - self.settings['delta'])} "
                f"confidence, the precision on the same traffic is at least {target}."
            )
        problem = f"A precision of {target} is out of reach with {rows:,} labelled images, so nothing is accepted."
        if self.measured["labels_needed"] is None:
            return (
                f"{problem} Even the model's surest predictions are wrong too often, and more labels are unlikely to "
                "help. Lower the precision, or improve the model."
            )
        return f"{problem} About {self.measured['labels_needed']:,} would do, if these are typical."

    def _fit(self, logits: Tensor, labels: Tensor, familiar: Tensor | None) -> None:
        margins, wrong = _margins(logits).numpy(), (logits.argmax(1) != labels).numpy()
        risk, delta = 1 - self.settings["precision"], self.settings["delta"]
        thresholds = [_loosest(margins, wrong, risk, delta)]
        if familiar is not None:
            margins = np.where(familiar.numpy(), margins, _NEVER)
            thresholds.append(_loosest(margins, wrong, risk, delta))
        self._thresholds, self.joint = torch.tensor(thresholds), familiar is not None

        accepted = margins >= thresholds[-1]
        measured: dict[str, Any] = {"rows": len(labels), "accepted": float(accepted.mean())}
        if accepted.any():
            self.measured = measured | {"precision": 1 - float(wrong[accepted].mean()), "labels_needed": None}
        else:
            self.measured = measured | {"precision": None, "labels_needed": _labels_needed(margins, wrong, risk, delta)}

    def _shortfall(self) -> str | None:
        return None if self.reachable else self.summary()

    def _decide(self, logits: Tensor, familiar: Tensor | None) -> Tensor:
        margins, thresholds = _margins(logits), to_device(self._thresholds, logits.device)
        return margins >= thresholds[0] if familiar is None else (margins >= thresholds[-1]) & familiar


def _loosest(margins: Array, wrong: Array, risk: float, delta: float) -> float:
    """The lowest margin that is shown to have an error rate of at most `risk`, or infinity."""
    placing, tested = np.split(np.random.default_rng(0).permutation(len(wrong)), [_placing_rows(len(wrong))])
    candidates = _candidates(margins[placing])
    passed = _passes(*_counts(margins[tested], wrong[tested], candidates), len(tested), risk, delta)
    return float(candidates[passed].min()) if passed.any() else math.inf


def _candidates(margins: Array) -> Array:
    candidates = np.quantile(margins, 1 - _SHARES).astype(np.float32).clip(0)
    candidates[-1] = 0
    return candidates


def _margins(logits: Tensor) -> Tensor:
    """Finite even where all other logits are −inf, so that an infinite threshold accepts nothing."""
    first, second = logits.topk(2).values.unbind(1)
    return (first - second).clamp_max(1e30)


def _placing_rows(rows: int) -> int:
    return math.ceil(_PLACING_SHARE * rows)


def _counts(margins: Array, wrong: Array, candidates: Array) -> tuple[Array, Array]:
    """The rows that each candidate accepts, and the errors among them."""
    accepted, errors = (len(part) - np.searchsorted(np.sort(part), candidates) for part in (margins, margins[wrong]))
    return accepted, errors


def _passes(accepted: Array, errors: Array, rows: int, risk: float, delta: float) -> Array:
    """Which candidates the fallback procedure shows to have an error rate of at most `risk`."""
    from scipy.stats import binom

    p_values = binom.cdf(errors, accepted, risk)
    budgets, passed, held = _budgets(rows, risk, delta), np.zeros(len(p_values), bool), 0.0
    for index, p_value in enumerate(p_values):
        held += budgets[index]
        passed[index] = held > 0 and p_value <= held
        if not passed[index]:
            held = 0
    return passed


def _budgets(rows: int, risk: float, delta: float) -> Array:
    """Each candidate's part of `delta`. A start with too few rows to pass even without an error gets none."""
    starts = dict(_STARTS)
    for share in list(_STARTS)[:-1]:
        if (1 - risk) ** (share * rows) > delta * starts[share] / sum(starts.values()):
            del starts[share]
    budgets = np.zeros(len(_SHARES))
    budgets[np.searchsorted(_SHARES, list(starts))] = list(starts.values())
    return delta * budgets / budgets.sum()


def _labels_needed(margins: Array, wrong: Array, risk: float, delta: float) -> int | None:
    """About how many rows would pass, if each threshold kept its share of rows and its error rate; or None."""
    accepted, errors = _counts(margins, wrong, _candidates(margins))
    # A few rows without an error show little, so a threshold must accept a tenth of them to count.
    rates = np.where(_SHARES >= 0.1, errors / accepted.clip(1), 1)
    rows = 1.25 * len(margins)
    while rows < _MOST_LABELS:
        tested = int(rows) - _placing_rows(int(rows))
        expected = np.floor(accepted / len(margins) * tested)
        if _passes(expected, np.ceil(rates * expected), tested, risk, delta).any():
            return int(float(f"{rows * 1.05:.2g}"))
        rows *= 1.1
    return None
