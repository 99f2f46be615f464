"""Probabilities for another class prevalence than that of the calibration samples."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import IGNORE, Array, Scores, Values, as_array, as_tensor
from fgr_accel._core.devices import beside
from fgr_accel._core.score_maps import Ignored
from fgr_accel.calibrators._base import Calibrator, Rows, describe_values
from fgr_accel.calibrators._solvers import fit_inverse_temperature
from fgr_accel.calibrators._tensors import row_blocks

_MOST_ROUNDS, _TOLERANCE = 10_000, 1e-8  # of EM
_MOST_RESTARTS, _MOST_ERROR = 20, 1e-4  # of the fit, whose error is in standard errors of a fitted value


class PriorShift(Calibrator, kind="prior_shift"):
    """softmax(z / T + b), for use where the classes are more or less common than in the calibration samples.

    T and b are fitted by NLL. Then b moves by the logarithm of each class's new prevalence over its old one. That is
    right if each class looks as it did, and only its prevalence has changed. It can be folded into a head. After `fit`,
    `prevalence` holds the prevalence [K] that it is for.

    Args:
        prevalence: each class's prevalence in use, with a sum of 1; or one number, that of class 1 of two. Without it,
            give `fit` unlabelled scores to estimate it from. Without either, the prevalence stays as it is.

    Examples:
        Balanced samples on which a score of 0 means 50%, for a population with 2% of class 1:

        >>> logits, labels = torch.tensor([-1.0, -1, -1, 1, 1, 1]), [0, 0, 1, 0, 1, 1]
        >>> PriorShift(prevalence=0.02).fit(logits, labels).predict_proba([0.0]).round(decimals=2)
        tensor([[0.9800, 0.0200]], dtype=torch.float64)
    """

    inverse_temperature: Tensor
    bias: Tensor
    prevalence: Tensor

    def __init__(self, prevalence: float | Sequence[float] | None = None) -> None:
        super().__init__(prevalence=None if prevalence is None else _checked_shares(prevalence))

    def fit(
        self,
        logits: Values,
        labels: Values,
        *,
        from_logits: bool = True,
        domains: Values | None = None,
        model: nn.Module | None = None,
        ignore_index: Ignored = IGNORE,
        unlabelled: Values | None = None,
    ) -> Self:
        """Fit on samples that the model was not trained on, which must hold every class.

        Args:
            logits: the model's logits [N, K]. One column [N] is the logit of class 1 of two.
            labels: class indices [N]. Samples labelled −100 are left out.
            from_logits: False takes probabilities in place of logits, in `unlabelled` too.
            domains: not used.
            model: the model that gave the logits, as for `Calibrator.fit`.
            ignore_index: another label to leave out, or several.
            unlabelled: the model's logits [M, K] where it is used. The prevalence is estimated from them by EM
                (Saerens et al., 2002; Alexandari et al., arXiv 1901.06852).

        Returns:
            The calibrator itself.
        """
        if unlabelled is not None and self.settings["prevalence"] is not None:
            raise ValueError("Give either the prevalence or unlabelled scores to estimate it from, and not both.")
        new = None if unlabelled is None else Scores(unlabelled, None, from_logits).check().matrix
        super().fit(logits, labels, from_logits=from_logits, domains=domains, model=model, ignore_index=ignore_index)
        if new is not None:
            self._check_width(new)
            old = self.prevalence.cpu()
            shares = estimate_shares(self(self._as_logits(new, from_logits)).cpu().double(), old)
            self.bias += (shares / old).log().to(self.bias)
            self.prevalence = shares.to(self.bias)
        return self

    def fit_values(self, rows: Rows) -> dict[str, Tensor | float]:
        logits, labels = rows.logits.cpu(), rows.labels.cpu()
        counts = torch.bincount(labels, minlength=logits.shape[1]).double()
        if not counts.all():
            raise ValueError(
                f"PriorShift needs calibration samples of every class, and class {int(counts.argmin())} has none."
            )
        old, given = counts / counts.sum(), self.settings["prevalence"]
        new = old if given is None else torch.tensor(given, dtype=torch.float64)
        if len(new) != len(old):
            raise ValueError(f"The prevalence has {len(new)} values, but the scores have {len(old)} classes.")
        inverse, bias = temperature_and_bias(logits.clamp_min(-1e30), labels)
        return {"inverse_temperature": inverse, "bias": bias + (new / old).log(), "prevalence": new}

    def log_proba(self, logits: Tensor) -> Tensor:
        return (logits * beside(self.inverse_temperature, logits) + beside(self.bias, logits)).log_softmax(1)

    def affine(self) -> tuple[Tensor, Tensor]:
        return self.inverse_temperature.expand(len(self.bias)), self.bias

    def summary(self) -> str:
        self.require_fitted()
        shares = describe_values("prevalences", self.prevalence)
        return f"temperature {1 / float(self.inverse_temperature):.4g}, for {shares}"


def _checked_shares(prevalence: Any) -> list[float]:
    shares = as_array(as_tensor(prevalence, "prevalence")).astype(np.float64).ravel()
    if len(shares) == 1:
        shares = np.array([1 - shares[0], shares[0]])
    if not ((shares > 0).all() and abs(shares.sum() - 1) < 0.011):
        raise ValueError(
            "The prevalence must be a fraction above 0 for each class, with a sum of 1, or that of class 1 of two, "
            f"such as 0.02; got {prevalence!r}."
        )
    return shares.tolist() if abs(shares.sum() - 1) < 1e-9 else (shares / shares.sum()).tolist()


def temperature_and_bias(logits: Tensor, labels: Tensor, bias_pull: float = 0.01) -> tuple[float, Tensor]:
    """By NLL. Where every sample is right there is no minimum, so a weak pull towards temperature scaling gives one."""
    from scipy.optimize import minimize

    start = fit_inverse_temperature(logits, labels)
    pull = np.r_[0.1, np.full(logits.shape[1], bias_pull)]

    def terms(point: Array) -> tuple[float, Array, Array]:
        """The summed loss at the point (log scale, biases), its gradient, and about the diagonal of its Hessian."""
        scale, bias = start * np.exp(point[0].clip(-5, 5)), torch.from_numpy(point[1:])
        total, gradient, curvature = pull @ point**2 / 2, pull * point, pull.copy()
        for rows in row_blocks(logits):
            block, own = logits[rows].double() * scale, labels[rows, None]
            log_probs = (block + bias).log_softmax(1)
            total -= float(log_probs.gather(1, own).sum())
            probs = log_probs.clamp_min_(-300).exp_()  # subnormal numbers are slow
            weighted = (probs * block.sub_(block.gather(1, own)).clamp_(-1e6, 1e6)).numpy()
            mass, means = probs.sum(0).numpy(), weighted.sum(1)
            gradient += np.r_[means.sum(), mass - own[:, 0].bincount(minlength=len(mass)).numpy()]
            curvature += np.r_[np.vdot(weighted, block.numpy()) - means @ means, mass - probs.square_().sum(0).numpy()]
        return total, gradient, curvature.clip(pull)

    def scaled(step: Array, origin: Array, unit: Array) -> tuple[float, Array]:
        total, gradient, _ = terms(origin + unit * step)
        return total, unit * gradient

    # In units of the curvature, which is measured again at each restart, more classes take no more iterations.
    point = np.zeros(len(pull))
    for _ in range(_MOST_RESTARTS):
        _, gradient, curvature = terms(point)
        unit = curvature**-0.5
        if np.abs(unit * gradient).max() < _MOST_ERROR:
            break
        options = {"maxiter": 10, "gtol": _MOST_ERROR / 2, "ftol": 0}
        point += unit * minimize(scaled, 0 * point, (point, unit), "L-BFGS-B", jac=True, options=options).x
    return start * float(np.exp(point[0].clip(-5, 5))), torch.from_numpy(point[1:])


def estimate_shares(logits: Tensor, before: Tensor, rounds: int | None = None) -> Tensor:
    """Estimate the prevalence of each class by EM. K samples with the old prevalence keep every class above 0.

    Args:
        logits: logits or log-probabilities [M, K] that are calibrated for the prevalence `before`.
        before: the old prevalence [K].
        rounds: stop after this many rounds at the latest, with no warning. By default it runs until it converges.

    Returns:
        The prevalence [K], in float64. Each round takes time in proportion to M × K.
    """
    before = shares = before.double()
    likelihoods = logits.softmax(1, dtype=torch.float64).div_(before)
    for _ in range(rounds or _MOST_ROUNDS):
        expected = shares * (likelihoods.T @ (1 / (likelihoods @ shares)))
        previous, shares = shares, (expected + len(before) * before) / (len(likelihoods) + len(before))
        if (shares - previous).abs().max() < _TOLERANCE:
            return shares
    if rounds is None:
        warnings.warn(
            "The estimate of the prevalence did not converge, as the scores hardly tell the classes apart. Give the "
            "prevalence if you know it.",
            stacklevel=3,
        )
    return shares
