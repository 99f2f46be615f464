"""CORD: a calibrator's output, repaired so that the original prediction stands."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from fgr_accel._core.arrays import Scores, Values
from fgr_accel._core.devices import beside, float64_device, tiny, widened
from fgr_accel.calibrators._base import Calibrator, Rows
from fgr_accel.calibrators._tensors import just_above, keep_top, row_blocks

_MARGIN = 1e-12
_ZERO_MIX = 1e-10


class _Masses(NamedTuple):
    """Probabilities [N, 1] of each sample's originally predicted class, in the device's widest float."""

    calibrated: Tensor
    reference: Tensor
    reference_rest: Tensor  # 1 − reference, which keeps its digits where that rounds to 1
    least: Tensor  # what it needs in order to lead


class CORD(Calibrator, kind="cord"):
    """Wrap a calibrator so that it never changes the top-1 prediction (arXiv 2609.01072).

    The originally predicted class gets a new probability that keeps it in the lead. The other classes share the
    rest in the calibrator's ratios. One fitted number, `eta`, moves all samples so that on the fitting samples the mean
    probability of that class stays the calibrator's. The repair uses no labels.

    The paper describes its pointwise baseline only in outline, so this reading of it is ours.

    Args:
        base: the calibrator, which `fit` fits. Without one, use `fit_pairs` and `repair` on any probabilities.
        pointwise: the paper's baseline: raise the predicted class just enough where it has lost its lead, and
            leave every other sample alone.

    Examples:
        Vector scaling alone would turn the last prediction into class 1:

        >>> from fgr_accel.calibrators import VectorScaling
        >>> logits = torch.tensor([[3.0, 0.0]] * 4 + [[1.0, 0.0]] * 4)
        >>> calibrator = CORD(VectorScaling()).fit(logits, [0, 0, 0, 1, 0, 1, 1, 1])
        >>> calibrator.predict_proba(logits[-1:]).argmax(1)
        tensor([0])
    """

    preserves_prediction = True
    eta: Tensor

    def __init__(self, base: Calibrator | None = None, *, pointwise: bool = False) -> None:
        if base is not None and (not isinstance(base, Calibrator) or base.task == "multilabel"):
            raise TypeError("CORD wraps a multi-class Calibrator. For another library's, use CORD().fit_pairs(p, q).")
        super().__init__(pointwise=bool(pointwise))
        self.base = base
        self.needs_domains = base is not None and base.needs_domains

    def fit_pairs(self, before: Values, after: Values) -> Self:
        """Fit on the output of any calibrator, from any library. `base` is left as it is.

        Args:
            before: the model's probabilities [N, K] for the samples that the calibrator was fitted on.
            after: the calibrator's probabilities [N, K] for those samples.

        Returns:
            The calibrator itself.
        """
        first, second = _pair(before, after)
        device = first.device
        first, second = first.to(float64_device(device)), second.to(float64_device(device))
        masses = [self._split(*_logs(first[rows], second[rows]))[0] for rows in row_blocks(first)]
        self.set_fitted({"eta": self._fit_eta(masses)}, first.shape[1])
        return self.to(device)

    def repair(self, before: Values, after: Values) -> Tensor:
        """Restore the original predictions in a calibrator's output.

        Args:
            before: the model's probabilities [N, K].
            after: the calibrator's probabilities [N, K].

        Returns:
            `after`, changed so that each sample's top class is that of `before`.
        """
        first, second = _pair(before, after)
        self._check_width(first)
        result = torch.empty_like(second, dtype=torch.promote_types(second.dtype, torch.float32))
        for rows in row_blocks(first, 4):
            logits, calibrated, top = _logs(first[rows], second[rows])
            result[rows] = keep_top(self._repair(logits, calibrated, top).exp().to(result.dtype), top, logarithms=False)
        return result

    def fit_values(self, rows: Rows) -> dict[str, Tensor | float]:
        base = self._base()
        if base.needs_images or type(base).fit is Calibrator.fit:
            base._fit_rows(rows)  # the samples are already checked
        else:
            domains = None if rows.domains is None else torch.stack(rows.domains).int().argmax(0)
            base.fit(rows.logits, rows.labels, domains=domains)
        masses = []
        for block in row_blocks(rows.logits, 4):
            logits = rows.logits[block]
            masses.append(self._split(logits, base(logits), logits.argmax(1, keepdim=True))[0])
        return {"eta": self._fit_eta(masses)}

    def summary(self) -> str:
        repair = f"CORD with η = {float(self.eta):.3g}"
        return repair if self.base is None else f"{self.base.summary()}; {repair}"

    def check_size(self, rows: int, classes: int) -> None:
        super().check_size(rows, classes)
        if self.base is not None:
            self.base.check_size(rows, classes)

    def _map(self, logits: Tensor) -> Tensor:
        return self._repair(logits, self._base()(logits), logits.max(1, keepdim=True).indices)

    def _check_form(self, from_logits: bool) -> None:
        self._base()._check_form(from_logits)

    def _trial(self) -> Tensor:
        return self.eta if self.base is None else super()._trial()

    def _base(self) -> Calibrator:
        if self.base is None:
            raise ValueError("This CORD wraps no calibrator. Use fit_pairs(before, after) and repair(before, after).")
        return self.base

    def _split(self, logits: Tensor, calibrated: Tensor, top: Tensor) -> tuple[_Masses, Tensor, Tensor]:
        """The masses; the other classes' log-probabilities less the largest of them; and the log of their sum."""
        others = calibrated.clamp_min(-1e30).scatter_(1, top, -torch.inf)
        rival = others.amax(1, keepdim=True)
        others = others - rival
        total = widened(others.clamp_min(-80).exp_().sum(1, keepdim=True)).log()
        log_odds = widened(calibrated.gather(1, top)) - widened(rival) - total
        mass = log_odds.sigmoid()
        reference, reference_rest = mass, (-log_odds).sigmoid()
        if not self.settings["pointwise"]:
            original = 1 / widened((logits - logits.gather(1, top)).clamp_min_(-80).exp_().sum(1, keepdim=True))
            kept = calibrated.max(1, keepdim=True).indices == top
            reference = torch.where(kept, mass, (mass + original) / 2)
            reference_rest = torch.where(kept, reference_rest, 1 - reference)
        return _Masses(mass, reference, reference_rest, (-total).sigmoid() + _MARGIN), others, total

    def _repair(self, logits: Tensor, calibrated: Tensor, top: Tensor) -> Tensor:
        masses, others, total = self._split(logits, calibrated, top)
        eta = beside(self.eta, total)
        mass = _mass_at(eta, masses)
        rival = (_rest_at(eta, masses).log() - total).to(others.dtype)
        # The margin of 1e-12 does not survive float32, so the lead is secured in the dtype that is returned.
        least = just_above(rival, logarithms=True)
        return (others + rival).scatter_(1, top, torch.maximum(mass.log().to(rival.dtype), least))

    def _fit_eta(self, parts: list[_Masses]) -> float:
        """The η nearest 0 at which the mean mass is the calibrator's, as far as the samples' limits allow."""
        if self.settings["pointwise"]:
            return 0.0
        masses = _Masses(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))
        goal = min(max(float(masses.calibrated.mean()), float(masses.least.mean())), 1 - _MARGIN)

        def excess(eta: float) -> float:
            return float(_mass_at(torch.tensor(eta, dtype=torch.float64), masses).mean()) - goal

        if abs(excess(0)) < 1e-15:
            return 0.0
        sign = -1 if excess(0) > 0 else 1
        limit = masses.least if sign < 0 else 1 - _MARGIN
        near, far = 0.0, sign * float((sign * (limit - masses.reference) / (limit * (1 - limit))).max())
        while (middle := (near + far) / 2) not in (near, far):
            near, far = (middle, far) if sign * excess(middle) < 0 else (near, middle)
        return far


def _mass_at(eta: Tensor, masses: _Masses) -> Tensor:
    """The new probability of the originally predicted class."""
    return torch.maximum(_root(eta, masses.reference, masses.reference_rest), masses.least).clamp_max(1 - _MARGIN)


def _rest_at(eta: Tensor, masses: _Masses) -> Tensor:
    """1 − `_mass_at`, which stays exact where that rounds to 1. It solves the same equation with the roles swapped."""
    return torch.minimum(_root(-eta, masses.reference_rest, masses.reference), 1 - masses.least).clamp_min(_MARGIN)


def _root(eta: Tensor, g: Tensor, rest: Tensor) -> Tensor:
    """The root s of (s − g) / (s (1 − s)) = η, where `rest` is 1 − g, in whichever form does not cancel."""
    root = ((eta + g - rest) ** 2 + 4 * g * rest).sqrt()
    return torch.where(eta > 1, (eta - 1 + root) / (2 * eta.clamp_min(1)), 2 * g / (1 - eta + root).clamp_min(tiny(g)))


def _pair(before: Values, after: Values) -> tuple[Tensor, Tensor]:
    first, second = (Scores(side, None, False).check().matrix for side in (before, after))
    if first.shape != second.shape:
        raise ValueError(f"before and after must have one shape, got {list(first.shape)} and {list(second.shape)}.")
    if float64_device(second.device) != second.device:
        first = first.float()
    return first.to(second.device), second


def _logs(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Both as logarithms, and the top class of `before`. A sample with a 0 gets a trace of the uniform."""

    def log(probs: Tensor) -> Tensor:
        probs = widened(probs).clamp_min(0)
        mixed = probs * (1 - _ZERO_MIX) + _ZERO_MIX / probs.shape[1]
        return torch.where(probs.amin(1, keepdim=True) == 0, mixed, probs).log()

    return log(before), log(after), before.argmax(1, keepdim=True)
