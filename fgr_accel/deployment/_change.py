"""Tests whether traffic differs from a reference: in its images, or only in the prevalence of its classes.

Three tests look at the images, and each allows for another prevalence. One asks whether too many single images have
high scores, which finds a few very strange ones. Two ask whether the mean style and the mean features have moved, which
finds many slightly changed ones. A reference of version 1 allows only the last.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fgr_accel.calibrators._prior_shift import estimate_shares
from fgr_accel.metrics import Interval
from fgr_accel.reference._familiarity import TAILS, Familiarity
from fgr_accel.reference._reference import Reference
from fgr_accel.reference._sample import Sample
from fgr_accel.reference._summary import Summary

ChangeKind = Literal["unchanged", "class_shares", "images"]

# The levels of the joint test of scores and style, and of each other test. With a rule's own, they sum to 2%.
_JOINT_LEVEL, _LEVEL, _LEVEL_OF_VERSION_1 = 0.012, 0.003, 0.005
_STYLE_FOR_CONTENT = 0.4  # a new style moved the style by more than this part of the features' move; new objects less
_LOWEST_LIMIT = 1.5  # with many features the exact limit nears 1, where errors in the variances would decide
_EM_ROUNDS, _FEWEST_JUDGED = 100, 20
_MIDDLES = -torch.tensor([1, *TAILS, 0]).unfold(0, 2, 1).mean(1).log()  # −log of the p-value within each bin
_EVIDENCE = torch.stack([_MIDDLES.exp().clamp_max(40), _MIDDLES])  # what an image counts for in each test of scores


@dataclass
class Change:
    """What `find_change` found.

    Attributes:
        kind: Changed images take precedence over a moved prevalence.
        distance: The squared move of the mean features that prevalence does not explain, as a multiple of what sampling
            would give.
        limit: The distance past which the images count as changed.
        shares: The prevalence [K] by EM. It means little if the images have changed.
        changed: The fraction of images that are unlike the reference's. None for a reference of version 1.
        looks_like: Whether the changed images differ more in "style" or in "content", where that can be told.
        unjudged: The fraction of images that seem to be of classes that the reference lacks. The tests leave them out.
    """

    kind: ChangeKind
    distance: float
    limit: float
    shares: Tensor
    changed: Interval | None = None
    looks_like: Literal["style", "content"] | None = None
    unjudged: float = 0.0


class _Move(NamedTuple):
    distance: float
    limit: float
    p_value: float
    size: float  # the squared move less what sampling explains, over the variance of one image


def find_change(reference: Reference, sample: Sample, looks: int = 1) -> Change:
    """Test the sample. The level of each test is divided among `looks` samples."""
    summary, familiarity = reference.statistics, reference.familiarity
    level = (_LEVEL if familiarity else _LEVEL_OF_VERSION_1) / looks
    logits, before = summary.head(sample.features), summary.class_shares
    posterior = (logits + (estimate_shares(logits, before, _EM_ROUNDS).float() / before).log()).softmax(1)
    is_judged = _is_judged(summary, familiarity, posterior.argmax(1))
    judged, shares = sample[is_judged], posterior[is_judged].mean(0)

    features = _move_of_features(summary, judged.features, shares, level)
    change = Change("unchanged", features.distance, features.limit, posterior.mean(0))
    # Without means for most classes, another prevalence moves the mean too, and is taken to be the cause.
    has_means = bool(shares[summary.has_mean].sum() > 0.9)
    has_changed = features.distance > features.limit and (has_means or familiarity is None)
    if familiarity is not None:
        bins = familiarity.bins(judged.recorded)
        style = _move_of_style(summary, familiarity, judged, shares, level) if has_means else None
        # Changed images crowd into a few classes, so the new prevalence explains too much. It gets a laxer test.
        now, old = (_p_of_scores(familiarity.counts, bins, each) for each in (shares, summary.class_counts))
        scores = max(old, now) if _is_thin(summary) else min(now, max(old, now / 4))
        has_changed |= (scores if style is None else _joint_p(scores, style.p_value)) <= _JOINT_LEVEL / looks
        change.changed = _changed_share(familiarity.counts[:, 0], bins[:, 0], has_changed)
        change.unjudged = 1 - len(judged) / len(sample)
        if has_changed and style is not None and familiarity.has_style:
            is_style = style.p_value < 0.05 and style.size > _STYLE_FOR_CONTENT * features.size
            change.looks_like = "style" if is_style else "content"
    counts = torch.bincount(logits.argmax(1), minlength=len(before))
    if has_changed:
        change.kind = "images"
    elif features.distance > features.limit or counts_differ(summary.predicted_counts, counts, level):
        change.kind = "class_shares"
    return change


def counts_differ(before: Tensor, now: Tensor, level: float) -> bool:
    """A permutation test of Pearson's χ² on counts [K], which stays valid where most classes have few images."""
    from scipy.stats import gamma

    both = (before.round().long() + now).numpy()
    counts, both, total = now.numpy()[both > 0], both[both > 0], int(now.sum())
    if not 0 < total < both.sum():
        return False
    drawn = np.random.default_rng(0).multivariate_hypergeometric(both, total, size=999)
    expected = both * total / both.sum()
    found, *others = ((np.vstack([counts, drawn]) - expected) ** 2 / expected).sum(1)
    # A gamma distribution with the draws' moments reaches further into the tail than they do.
    mean, variance = np.mean(others), np.var(others) + 1e-9
    limit = gamma.isf(level, mean**2 / variance + 1e-9, scale=variance / (mean + 1e-9))
    return bool(found > max(limit, np.quantile(others, 1 - level)) + 1e-6)


def strangeness(reference: Reference, sample: Sample) -> Tensor:
    """How unlike the reference's each image is, [N]. Version 1 has only the distance to the nearest class mean."""
    if reference.familiarity is not None:
        return reference.familiarity.strangeness(sample.recorded)
    summary = reference.statistics
    means = summary.class_means if summary.has_mean.all() else torch.cat([summary.class_means, summary.mean[None]])
    return torch.cdist(sample.features / summary.scale, means / summary.scale).amin(1)


def is_other_traffic(reference: Reference, traffic: Sample, few: Sample) -> bool:
    """Whether `few` are plainly no random sample of `traffic`: their strangeness or their mean is far off."""
    from scipy.stats import mannwhitneyu

    summary = reference.statistics
    values = (traffic.features - few.features.mean(0)) / summary.scale
    means = (summary.class_means - summary.mean) / summary.scale
    move = _unexplained(values, means, torch.zeros(len(means)), 1 / len(few), 1e-7)
    if summary.has_mean.all() and move.distance > move.limit and move.size > 0.1:
        return True
    test = mannwhitneyu(strangeness(reference, traffic), strangeness(reference, few))
    return bool(test.pvalue < 1e-4 and abs(test.statistic / (len(traffic) * len(few)) - 0.5) > 0.15)


def _is_thin(summary: Summary) -> bool:
    """Whether many of the reference's images are the only ones of their class."""
    return bool((summary.class_counts == 1).sum() >= 0.1 * summary.images)


def _is_judged(summary: Summary, familiarity: Familiarity | None, classes: Tensor) -> Tensor:
    """Leave out the images of classes that the reference lacks, unless it lacks them by chance."""
    if familiarity is not None and not _is_thin(summary):
        is_judged = familiarity.counts.sum((1, 2))[classes] > 0
        if is_judged.sum() >= _FEWEST_JUDGED:
            return is_judged
    return torch.ones_like(classes, dtype=torch.bool)


def _reweighted(counts: Tensor, shares: Tensor) -> tuple[Tensor, float]:
    """The reference's distribution over bins at the prevalence `shares`, and how many images that rests on."""
    totals = counts.sum(1)
    weights = (shares + 1e-9) * (totals > 0)
    weights = weights / weights.sum() / totals.clamp_min(1)
    return weights @ counts, 1 / float(weights.square() @ totals)


def _p_of_scores(counts: Tensor, bins: Tensor, shares: Tensor) -> float:
    """The p-value of two one-sided rank tests of two samples. `counts` and `bins` are those of `Familiarity`."""
    from scipy.stats import norm

    z_scores = []
    for score, evidence in enumerate(_EVIDENCE):
        (before, images), now = _reweighted(counts[:, score], shares), bins[:, score].mean(0)
        pooled = (images * before + len(bins) * now) / (images + len(bins))
        variance = float(pooled @ (evidence - pooled @ evidence).square()) * (1 / images + 1 / len(bins))
        z_scores.append(float((now - before) @ evidence) / math.sqrt(variance + 1e-6))
    return min(2 * float(norm.sf(max(z_scores))), 1)


def _joint_p(first: float, second: float) -> float:
    """The p-value of the summed squares of two z-scores, of which only positive ones count."""
    from scipy.stats import chi2, norm

    squares = float((norm.isf([first, second]).clip(0) ** 2).sum())
    return float(chi2.sf(squares, 1) / 2 + chi2.sf(squares, 2) / 4)


def _changed_share(counts: Tensor, bins: Tensor, has_changed: bool) -> Interval:
    """From the excess of images beyond each edge. Changed images that lie below the median are never counted."""
    images, middle = counts.sum(), TAILS.index(0.5)
    usual = (1 - counts.sum(0).cumsum(0)[:-1] / images).clamp(0.005, 0.95)
    now = (1 - bins.mean(0).cumsum(0)[:-1]).clamp(0, 1)
    excess = (now - usual) / (1 - usual)
    variance = (now * (1 - now) + 1 / len(bins)) / len(bins) + (1 - excess).square() * usual * (1 - usual) / images
    error = variance.sqrt() / (1 - usual)
    # Each edge gives an estimate that errs low. The lower limit allows for having taken the highest of them.
    value = float(excess[middle + 1 :].max().clamp(0, 1)) if has_changed else 0.0
    low, high = float((excess - 2.5 * error).max()), float((excess.clamp_min(0) + 1.96 * error)[middle])
    return Interval(value, min(max(low, 0), value), min(max(high, value), 1))


def _move_of_features(summary: Summary, features: Tensor, shares: Tensor, level: float) -> _Move:
    known = summary.has_mean
    standard, means = ((values - summary.mean) / summary.scale for values in (features, summary.class_means))
    # One extreme image would otherwise make up all the noise, and hide the move of the others.
    middle = standard.median(0).values
    standard = middle + (standard - middle).renorm(2, 0, 4 * float((standard - middle).norm(dim=1).median()) + 1e-6)
    weight = (shares[known] ** 2 / summary.class_counts[known]).sum() + shares[~known].sum() / summary.images
    variances = summary.within / summary.scale**2
    move = _unexplained(standard, means, shares[known], float(weight), level, variances, bool(known.all()))
    return move._replace(limit=max(move.limit, _LOWEST_LIMIT))


def _move_of_style(summary: Summary, familiarity: Familiarity, sample: Sample, shares: Tensor, level: float) -> _Move:
    style, known = familiarity.style, summary.has_mean
    counts, weights = summary.class_counts[known], shares[known]
    if len(style.means) > len(counts):  # the last mean is that of all other classes
        counts, weights = (torch.cat([own[known], own[~known].sum()[None]]) for own in (summary.class_counts, shares))
    weights = weights / weights.sum()
    values, centre = style.bounded(style.whitened(familiarity.style_of(sample.recorded))), style.means.mean(0)
    return _unexplained(values - centre, style.means - centre, weights, float((weights**2 / counts).sum()), level)


def _unexplained(
    values: Tensor,
    means: Tensor,
    shares: Tensor,
    weight: float,
    level: float,
    variances: Tensor | None = None,
    is_centred: bool = True,
) -> _Move:
    """Compare the mean of `values` [N, D] with that of the class `means` [G, D], less the directions between those.

    The reference's mean has `weight` times the variance of one image: `variances` [D], or else that of `values`.
    Means that are centred span one direction less than their number.
    """
    from scipy.stats import chi2

    rows, width = values.shape
    # With very many classes only the strongest directions are taken out, and the estimated shares explain the rest.
    between = torch.linalg.svd(means, full_matrices=False).Vh[: min(max(len(means) - is_centred, 0), width // 2)]
    move, deviations = (
        part - part @ between.T @ between for part in (values.mean(0) - shares @ means, values - values.mean(0))
    )
    own = float(deviations.square().sum()) / (rows - 1)
    usual = own if variances is None else float(variances @ (1 - between.square().sum(0)))
    noise, squared = max(own / rows + usual * weight, 1e-6), float(move.square().sum())

    # The squared move is a weighted sum of χ² variables, which Satterthwaite's rule makes one.
    few = deviations[:500]
    squares = float((few @ few.T).fill_diagonal_(0).square().sum()) / (len(few) * (len(few) - 1))
    freedom = min(max(own**2 / max(squares, 1e-30), 1), width)
    limit, p_value = float(chi2.isf(level, freedom)) / freedom, float(chi2.sf(squared / noise * freedom, freedom))
    return _Move(squared / noise, limit, p_value, (squared - noise) / max(own, 1e-6))
