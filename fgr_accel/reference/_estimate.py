"""A model's accuracy on traffic that has no labels.

Images that are like the reference's are taken to be as often right as its temperature says. The others get a second
opinion. A change of the images moves all their features together, so these are centred on their own mean. The last
layer and the nearest class mean then each give logits, which are averaged, and each image's probabilities are smoothed
with those of its neighbours.

That opinion assumes that the classes have kept their prevalence, and is far too low if one of them dominates.
So it is followed only as far as the images speak against a dominant class.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fgr_accel.metrics import Interval
from fgr_accel.reference._changed import changed_images, direction_of_change
from fgr_accel.reference._familiarity import Familiarity
from fgr_accel.reference._sample import Sample
from fgr_accel.reference._summary import Summary
from fgr_accel.reference._temperature import scale_for_labels

_MOST_NEIGHBOURS, _IMAGES_OF_A_CLASS_FOR_EACH = 10, 4
_NEIGHBOURS_WEIGHT, _ROUNDS = 0.75, 5
_GROUP_SIZE, _GROUP_SIZE_FOR_EACH_CLASS = 500, 50
_FEWEST_CHANGED = 25
_CLEAR = 0.95  # of the reference's accuracy: an opinion with that confidence has found the classes as they were
_LEAST_COST = 0.05  # of accuracy. A smaller one may come from a few images that have changed much.
# The log-odds for following the opinion: a constant, and a weight for each of `Evidence.signs`. They were fitted by
# benchmarks/adapt/tune.py.
TRUST = (5.1, 14.9, 80.9, -33.0, 2.3)


class Evidence(NamedTuple):
    """What some changed images show about the accuracy on them.

    Attributes:
        confidence: The mean probability of their predictions at the reference's temperature.
        opinion: The same by the second opinion, and at most `confidence`.
        dominant: The fraction that get the commonest prediction, which is the accuracy if all are of that class.
        sure_loss: The part of the confidence that can go whatever the prevalence is.
        signs: Four signs of whether one class dominates. If it does, all other predictions are errors, and so less
            confident than the commonest; neighbours agree; the features move towards a class mean; and a tail of
            errors trails behind that move. So these are the others' confidence over the commonest's, the confidence
            that neighbours do not share, the part of the move that lies between class means, and the skewness along it.
        is_common_move: Whether the features have only moved together, and by enough to cost accuracy. The opinion is
            then followed all the way.
    """

    confidence: float
    opinion: float
    dominant: float
    sure_loss: float
    signs: tuple[float, ...]
    is_common_move: bool

    def accuracy(self, trust: tuple[float, ...] = TRUST) -> float:
        odds = trust[0] + sum(weight * sign for weight, sign in zip(trust[1:], self.signs, strict=True))
        cautious = self.opinion if self.is_common_move else max(self.confidence - self.sure_loss, self.opinion)
        return cautious + (self.opinion - cautious) * (1 + math.tanh(odds / 2)) / 2


@dataclass
class Estimate:
    """What `estimate_accuracy` found.

    Attributes:
        accuracy: On all the images. Its low end is for an unchanged prevalence, and its high end for a dominant class
            or a harmless change. Both allow for sampling. The value lies between them, and tends to err high.
        changed: The mask [N] of the images that `evidence` is about.
        evidence: None if no images have changed, or too few stand out.
        direction: That of the change of style, for `changed_images`. None for a reference of version 1.
    """

    accuracy: Interval
    changed: Tensor
    evidence: Evidence | None = None
    direction: Tensor | None = None


def estimate_accuracy(
    summary: Summary, familiarity: Familiarity | None, sample: Sample, kind: str, prevalence: Tensor
) -> Estimate:
    """The accuracy of the served predictions, given the `kind` of change and the `prevalence` [K] that were found."""
    bias = (prevalence / summary.class_shares).log() if kind == "class_shares" else 0
    value = low = high = float(_support((summary.head(sample.features) + bias).softmax(1), sample.predictions).mean())
    changed, evidence, direction = torch.ones(len(sample), dtype=torch.bool), None, None
    if kind == "images":
        evidence = whole = _weigh_evidence(summary, sample)
        value, low, high = whole.confidence, whole.opinion, max(whole.confidence, whole.dominant)
        if familiarity is not None:
            direction = direction_of_change(familiarity, sample.recorded)
            if not whole.is_common_move:
                changed = changed_images(familiarity, direction, sample.recorded)
                evidence = _weigh_evidence(summary, sample[changed]) if changed.sum() >= _FEWEST_CHANGED else None
        elif not whole.is_common_move:
            # A reference of version 1 lacks what the signs are scaled by, and cannot spare the old images.
            evidence = whole._replace(opinion=max(whole.opinion, whole.confidence - whole.sure_loss / 2))
        if evidence is not None:
            share = float(changed.float().mean())
            low = min(low, value - share * (evidence.confidence - evidence.opinion))
            value -= share * (evidence.confidence - evidence.accuracy())
    noise = 1.96 * math.sqrt(max(value * (1 - value), 0.01) * (1 / len(sample) + 1 / summary.images))
    return Estimate(Interval(value, max(low - noise, 0), min(high + noise, 1)), changed, evidence, direction)


def _weigh_evidence(summary: Summary, sample: Sample) -> Evidence:
    predictions, logits, mean = sample.predictions, summary.head(sample.features), sample.features.mean(0)
    # The served probabilities are brought to the reference's temperature, as the model may have no calibrator.
    probs = (sample.log_probs * nearest_map(sample.log_probs, logits)[0]).softmax(1)
    opinions = second_opinion(summary, sample.features), _smoothed(summary, probs, sample.features - mean)
    support = torch.stack([_support(opinion, predictions).mean() for opinion in opinions])
    by_opinion, by_neighbours = (support * summary.opinion_ratios).tolist()
    right, is_commonest = probs.amax(1), predictions == predictions.mode().values
    confidence, dominant = float(right.mean()), float(is_commonest.float().mean())
    # A confidence that ends as far below the accuracy as it was above is no worse than before.
    sure_loss = max(min(confidence - by_neighbours, 2 * (confidence - dominant)), 0)

    # Each sign is kept within the range over which its weight was fitted.
    others = (right[~is_commonest].mean() / right[is_commonest].mean()).nan_to_num().clamp_max(1.05)
    move, means = ((values - summary.mean) / summary.scale for values in (mean, summary.class_means))
    axes = torch.linalg.svd(means, full_matrices=False).Vh[:-1]
    between = ((axes @ move).norm() / move.norm()).nan_to_num(1).clamp_min(0.7) if len(axes) else 1
    push = summary.weight @ (mean - summary.mean)
    along = logits @ (push - push.mean())
    skewness = ((along - along.mean()) / along.std()).nan_to_num().clamp(-4, 4).pow(3).mean().clamp_max(2)
    signs = float(others), min(confidence - by_neighbours, 0.2), float(between), float(skewness)
    is_clear = bool(opinions[0].amax(1).mean() >= _CLEAR * summary.accuracy)
    is_common_move = is_clear and confidence - by_opinion > _LEAST_COST
    return Evidence(confidence, min(by_opinion, confidence), dominant, sure_loss, signs, is_common_move)


def second_opinion(summary: Summary, features: Tensor) -> Tensor:
    """Probabilities [N, K] for `features` [N, D], which are in random order."""
    centred = features - features.mean(0)
    return (summary.teacher_scale * _opinion_logits(summary, centred, _cosines(summary, centred))).softmax(1)


def fit_second_opinion(summary: Summary, features: Tensor, labels: Tensor) -> None:
    """Set the summary's scales and ratios, so that the opinion is calibrated on the images that it sums up."""
    centred = features - summary.mean
    cosines = _cosines(summary, centred)
    if summary.has_mean.all():
        # An image is compared with its own class's mean without it, as a new image would be.
        others = summary.class_counts[labels, None] * (summary.class_means[labels] - summary.mean) - centred
        cosines = cosines.scatter(1, labels[:, None], F.cosine_similarity(centred, others)[:, None])
        summary.cosine_scale = torch.tensor(10 * scale_for_labels(10 * cosines, labels))
    logits, probs = _opinion_logits(summary, centred, cosines), summary.head(features).softmax(1)
    summary.teacher_scale = torch.tensor(scale_for_labels(logits, labels, 1.0))
    opinions = (summary.teacher_scale * logits).softmax(1), _smoothed(summary, probs, centred)
    support = torch.stack([_support(opinion, probs.argmax(1)).mean() for opinion in opinions])
    summary.opinion_ratios = probs.amax(1).mean() / support.clamp_min(1e-3)


def nearest_map(logits: Tensor, wanted: Tensor) -> tuple[float, Tensor]:
    """The scale and the biases [K] that bring `logits` [N, K] nearest to `wanted`, up to a constant in each row."""
    logits, wanted = (values - values.mean(1, keepdim=True) for values in (logits.clamp_min(-100), wanted))
    own, other = logits - logits.mean(0), wanted - wanted.mean(0)
    scale = float(((own * other).sum() / own.square().sum().clamp_min(1e-12)).clamp_min(1e-3))
    return scale, wanted.mean(0) - scale * logits.mean(0)


def _support(probs: Tensor, predictions: Tensor) -> Tensor:
    return probs.gather(1, predictions[:, None])[:, 0]


def _cosines(summary: Summary, centred: Tensor) -> Tensor:
    if not summary.has_mean.all():
        return torch.zeros(len(centred), len(summary.bias))
    return F.normalize(centred) @ F.normalize(summary.class_means - summary.mean).T


def _opinion_logits(summary: Summary, centred: Tensor, cosines: Tensor) -> Tensor:
    # Features that spread more widely than the reference's would only make the layer surer, not better.
    shrink = (summary.spread / centred.var(0).sum().clamp_min(1e-30)).sqrt().clamp_max(1)
    logits = summary.head(shrink * centred + summary.mean)
    if summary.cosine_scale > 0:
        logits = (logits + summary.cosine_scale * cosines) / 2
    return _smoothed(summary, logits.softmax(1), centred).clamp_min(1e-12).log()


def _smoothed(summary: Summary, probs: Tensor, centred: Tensor) -> Tensor:
    """Neighbours are sought within groups of about the reference's size, at which the temperature was fitted."""
    classes = len(summary.bias)
    size = min(summary.images, max(_GROUP_SIZE, _GROUP_SIZE_FOR_EACH_CLASS * classes))
    count = min(min(size, len(centred)) // (_IMAGES_OF_A_CLASS_FOR_EACH * classes), _MOST_NEIGHBOURS)
    groups = torch.arange(len(centred)).tensor_split(max(len(centred) // size, 1))
    return torch.cat([smooth(probs[rows], centred[rows], count) for rows in groups])


def smooth(probs: Tensor, centred: Tensor, count: int) -> Tensor:
    """Mix each row of `probs` [N, K] with those of its `count` nearest neighbours by cosine."""
    if not count:
        return probs
    directions = F.normalize(centred)
    neighbours = (directions @ directions.T).fill_diagonal_(-2).topk(count).indices
    smoothed = probs
    for _ in range(_ROUNDS):
        smoothed = probs.lerp(F.embedding_bag(neighbours, smoothed, mode="mean"), _NEIGHBOURS_WEIGHT)
    return smoothed
