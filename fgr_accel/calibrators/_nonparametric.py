"""Calibrators that look each probability up in a fitted table: histogram binning and isotonic regression."""

import math
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fgr_accel._core.arrays import Array, Scores
from fgr_accel._core.devices import beside, tiny, widened
from fgr_accel.calibrators._base import Calibrator, Rows
from fgr_accel.calibrators._solvers import fit_inverse_temperature
from fgr_accel.calibrators._tensors import row_blocks
from fgr_accel.metrics._bins import check_bins
from fgr_accel.metrics._full_scores import class_columns

_FLOOR = 0.1  # as a share of the calibrated probability of a class that was rounded to 0


class HistogramBinning(Calibrator, kind="histogram"):
    """Each class's probability becomes that class's frequency in its equal-width bin, and is then normalised.

    An empty bin gives its midpoint. It can change a prediction.

    Args:
        bins: the number of bins between 0 and 1.
    """

    frequencies: Tensor  # [bins, K]

    def __init__(self, bins: int = 15) -> None:
        check_bins(bins)
        super().__init__(bins=int(bins))

    def fit_values(self, rows: Rows) -> dict[str, Tensor | float]:
        bins, classes = self.settings["bins"], rows.logits.shape[1]
        count, hits = torch.zeros(2, bins, classes, dtype=torch.float64, device=rows.logits.device)
        for block in row_blocks(rows.logits):
            index, labels = self._bin(rows.logits[block].double().log_softmax(1)), rows.labels[block]
            count.scatter_add_(0, index, count.new_ones(index.shape))
            hits.index_put_((index.gather(1, labels[:, None])[:, 0], labels), count.new_ones(()), accumulate=True)
        if ((hits == 0) | (hits == count)).all():
            warnings.warn(
                "The calibration samples are separable, so every bin has a frequency of 0 or 1. Use more samples.",
                stacklevel=2,
            )
        midpoints = (torch.arange(bins).to(count)[:, None] + 0.5) / bins
        return {"frequencies": torch.where(count > 0, hits / count, midpoints)}

    def log_proba(self, logits: Tensor) -> Tensor:
        log_probs = widened(logits).log_softmax(1)
        mapped = beside(self.frequencies, log_probs).gather(0, self._bin(log_probs))
        return _normalise_mapped(mapped, log_probs)

    def _bin(self, log_probs: Tensor) -> Tensor:
        bins = self.settings["bins"]
        edges = torch.arange(1, bins, dtype=log_probs.dtype, device=log_probs.device) / bins
        # A probability given as exactly an edge must stay in the lower bin after its trip through the logarithm.
        return _search(edges.log()[None] + 1e-14, log_probs.contiguous())


class Isotonic(Calibrator, kind="isotonic"):
    """The non-decreasing map of probabilities with the least squared error. Its output is then normalised.

    By default each class has its own map (one-vs-all), which can change a prediction. Between the fitted points
    the map is linear. It may give a class next to no probability, so on few samples its NLL is poor.

    For more than two classes, the robust fit runs one-vs-all. That is our choice, and not the paper's.

    Args:
        pooled: one map for all classes (Zhang et al., arXiv 2003.07329). It never changes a prediction.
        after_temperature: fit and apply a temperature first.
        robust: minimise the squared error of the worst domain (Wald et al., arXiv 2102.10395), for each map. `fit`
            then needs `domains`. That error includes a domain's noise, so the hardest domain may decide alone.

    Examples:
        >>> probs, labels = [0.1] * 4 + [0.9] * 4, [0, 0, 0, 1, 0, 1, 1, 1]
        >>> Isotonic().fit(probs, labels, from_logits=False).predict_proba([0.9], from_logits=False)
        tensor([[0.2500, 0.7500]], dtype=torch.float64)
    """

    inverse_temperature: Tensor
    knots: Tensor  # [maps, M], padded with copies of each map's last point
    values: Tensor

    def __init__(self, *, pooled: bool = False, after_temperature: bool = False, robust: bool = False) -> None:
        super().__init__(pooled=bool(pooled), after_temperature=bool(after_temperature), robust=bool(robust))
        self.preserves_prediction = bool(pooled)
        self.needs_domains = bool(robust)
        if pooled:
            self.max_scores = 250_000_000  # all the scores are sorted together, at about 30 bytes each

    def fit_values(self, rows: Rows) -> dict[str, Tensor | float]:
        inverse = fit_inverse_temperature(rows.logits, rows.labels) if self.settings["after_temperature"] else 1.0
        masks = [mask.cpu().numpy() for mask in rows.masks()] if self.settings["robust"] else [slice(None)]
        labels = rows.labels.cpu().numpy()
        columns = class_columns(Scores(rows.logits, None, True), inverse)
        groups = (
            [(column[mask], column[mask][labels[mask] == k]) for mask in masks] for k, column in enumerate(columns)
        )
        if self.settings["pooled"]:
            maps = [_fit_map([_join_classes(domain) for domain in zip(*groups, strict=True)])]
        else:
            maps = [_fit_map(domains) for domains in groups]
        if any(set(points[1]) == {0, 1} and points.shape[1] <= 4 for points in maps):
            warnings.warn(
                "Some class is perfectly separable in the calibration samples, so isotonic regression gives it "
                "probabilities of 0 and 1. Use more samples, or a method with fewer parameters.",
                stacklevel=2,
            )
        width = max(2, *(points.shape[1] for points in maps))
        padded = [np.pad(points, ((0, 0), (0, width - points.shape[1])), "edge") for points in maps]
        knots, values = torch.from_numpy(np.stack(padded, axis=1))
        return {"inverse_temperature": inverse, "knots": knots, "values": values}

    def log_proba(self, logits: Tensor) -> Tensor:
        zero_logit = getattr(self, "zero_logit", None)
        if zero_logit is not None:  # a fit on rounded probabilities has seen nothing lower
            logits = torch.maximum(logits.log_softmax(1), beside(zero_logit, logits))
        logits = widened(logits)
        log_probs = (logits * beside(self.inverse_temperature, logits)).log_softmax(1)
        probs = log_probs.exp()
        mapped = _interpolate(self.knots, self.values, probs)
        if probs.dtype == torch.float32:
            # float32 cannot tell probabilities near 1 apart, so those are looked up by their distance from 1.
            high = probs > 0.5
            minus_one = -probs.masked_fill(high, 0).sum(1, keepdim=True).expand_as(probs)
            mapped = torch.where(high, _interpolate(self.knots - 1, self.values, minus_one), mapped)
        if zero_logit is not None and self.settings["after_temperature"]:
            # The lowest step may have had no label by chance, but the zeros together have a known share of them.
            mapped = torch.maximum(mapped, beside(_FLOOR * (zero_logit * self.inverse_temperature).exp(), mapped))
        return _normalise_mapped(mapped, log_probs)

    def summary(self) -> str:
        maps, points = self.knots.shape
        described = f"{maps:,} monotone map(s) of up to {points // 2:,} steps"
        if self.settings["after_temperature"]:
            return f"temperature {1 / float(self.inverse_temperature):.4g}, then {described}"
        return described


def _normalise_mapped(mapped: Tensor, log_probs: Tensor) -> Tensor:
    """Log-probabilities in proportion to `mapped`. A trace of the input breaks its ties and keeps it above 0."""
    return torch.logaddexp(mapped.clamp_min(tiny(mapped)).log(), log_probs + math.log(1e-9)).log_softmax(1)


def _search(table: Tensor, points: Tensor) -> Tensor:
    """How many entries of its row of the sorted `table` [K, M], or of [1, M], lie below each of `points` [K, N]."""
    if not torch.compiler.is_exporting():
        return torch.searchsorted(table.squeeze(0), points)
    # ONNX has no such operator, so the binary search is written out.
    size, below = table.shape[1], torch.zeros_like(points, dtype=torch.long)
    for bit in reversed(range(size.bit_length())):
        trial = (below + 2**bit).clamp_max(size)
        below = torch.where(table.expand(points.shape[0], -1).gather(1, trial - 1) < points, trial, below)
    return below


def _interpolate(knots: Tensor, values: Tensor, points: Tensor) -> Tensor:
    """Each column of `points` [N, K] through its piecewise linear map. The tables are [K, M], or [1, M] for all."""
    points, knots, values = points.T.contiguous(), beside(knots, points), beside(values, points)
    right = _search(knots, points).clamp(1, knots.shape[1] - 1)
    knots, values = knots.expand(len(points), -1), values.expand(len(points), -1)
    low, high = knots.gather(1, right - 1), knots.gather(1, right)
    share = ((points - low) / (high - low).clamp_min(tiny(points))).clamp(0, 1)
    return values.gather(1, right - 1).lerp(values.gather(1, right), share).T


def _join_classes(classes: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    scores, positives = zip(*classes, strict=True)
    return np.concatenate(scores), np.concatenate(positives)


def _fit_map(domains: Sequence[tuple[Array, ...]]) -> Array:
    """The knots and values [2, M] from each domain's scores, and those of them whose outcome is 1.

    A run of scores with the outcome 0 always gets one value, so it enters as one weighted point. With many classes
    that leaves a small part of the samples.
    """
    from scipy.optimize import isotonic_regression

    ordered = [(np.sort(scores), np.sort(positives)) for scores, positives in domains]
    scores, positives = ordered[0]
    if len(ordered) > 1:
        scores, positives = (np.sort(np.concatenate(arrays)) for arrays in zip(*ordered, strict=True))
    cuts = [np.searchsorted(scores, positives, side) for side in ("left", "right")]
    bounds = np.unique(np.concatenate([[0, len(scores)], *cuts]))
    first, last = scores[bounds[:-1]], scores[bounds[1:] - 1]

    def count_in_runs(sorted_scores: Array) -> Array:
        return np.diff(np.searchsorted(sorted_scores, last, "right"), prepend=0)

    # For each domain and run, the share of the domain's samples that lie in the run, and that do so with the outcome 1.
    mass = np.array([count_in_runs(every) / len(every) for every, _ in ordered])
    hits = np.array([count_in_runs(positive) / len(every) for every, positive in ordered])

    def fit(weights: Array) -> tuple[Array, Array]:
        weights = np.maximum(weights, 1e-12)
        values = isotonic_regression((weights @ hits) / (weights @ mass), weights=weights @ mass).x.clip(0, 1)
        return values, hits @ (1 - 2 * values) + mass @ values**2

    domain_weights = np.ones(1)
    if len(ordered) > 1:
        domain_weights = hardest_mixture(lambda weights: fit(weights)[1], len(ordered))
    values, _ = fit(domain_weights)
    starts = np.flatnonzero(np.diff(values, prepend=-1))
    ends = np.append(starts[1:], len(values)) - 1
    return np.stack([np.stack([first[starts], last[ends]], 1).ravel(), values[starts].repeat(2)])


def hardest_mixture(errors_at: Callable[[Array], Array], count: int) -> Array:
    """The domain weights whose best fit has the lowest worst error.

    The best weighted error is concave in the weights, with the domains' errors as its gradient. It is a lower bound
    on the worst error, and meets that at its maximum.
    """
    from scipy.optimize import LinearConstraint, minimize

    tried: list[tuple[float, float, Array]] = []

    def objective(weights: Array) -> tuple[float, Array]:
        errors = errors_at(weights)
        tried.append((errors.max(), weights @ errors / weights.sum(), weights.copy()))
        unit = tried[0][0] + 1e-300
        return -(weights @ errors) / unit, -errors / unit

    simplex = {"bounds": [(1e-9, 1)] * count, "constraints": LinearConstraint(np.ones(count), 1, 1)}
    minimize(objective, np.full(count, 1 / count), jac=True, method="SLSQP", tol=1e-13, **simplex)
    worst, _, weights = min(tried, key=lambda entry: entry[0])
    if worst - max(bound for _, bound, _ in tried) > 1e-5:
        warnings.warn("Robust isotonic regression stopped short of the best worst-domain error.", stacklevel=2)
    return weights
