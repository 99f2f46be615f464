"""A second opinion on changed images, from where their features lie among each other.

A change of the images moves all their features together, which misleads the model's last layer. So the features are
centred on their own mean. That layer and the nearest class mean then each give logits, which are averaged, and each
image's probabilities are smoothed with those of its neighbours.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fgr_accel.reference._summary import Summary
from fgr_accel.reference._temperature import scale_for_labels

_MOST_NEIGHBOURS, _IMAGES_OF_A_CLASS_FOR_EACH = 10, 4
_NEIGHBOURS_WEIGHT, _ROUNDS = 0.75, 5
_GROUP_SIZE, _GROUP_SIZE_FOR_EACH_CLASS = 500, 50


def second_opinion(summary: Summary, features: Tensor) -> Tensor:
    """Probabilities [N, K] for `features` [N, D], which are in random order."""
    centred = features - features.mean(0)
    return (summary.teacher_scale * _smoothed_logits(summary, centred, _cosines(summary, centred))).softmax(1)


def fit_second_opinion(summary: Summary, features: Tensor, labels: Tensor) -> None:
    """Set the summary's two scales, so that the opinion is calibrated on the images that it sums up."""
    centred = features - summary.mean
    cosines = _cosines(summary, centred)
    if summary.has_mean.all():
        # An image is compared with its own class's mean without it, as a new image would be.
        others = summary.class_counts[labels, None] * (summary.class_means[labels] - summary.mean) - centred
        cosines = cosines.scatter(1, labels[:, None], F.cosine_similarity(centred, others)[:, None])
        summary.cosine_scale = torch.tensor(10 * scale_for_labels(10 * cosines, labels))
    summary.teacher_scale = torch.tensor(scale_for_labels(_smoothed_logits(summary, centred, cosines), labels, 1.0))


def _cosines(summary: Summary, centred: Tensor) -> Tensor:
    if not summary.has_mean.all():
        return torch.zeros(len(centred), len(summary.bias))
    return F.normalize(centred) @ F.normalize(summary.class_means - summary.mean).T


def _smoothed_logits(summary: Summary, centred: Tensor, cosines: Tensor) -> Tensor:
    # Features that spread more widely than the reference's would only make the layer surer, not better.
    shrink = (summary.spread / centred.var(0).sum().clamp_min(1e-30)).sqrt().clamp_max(1)
    logits = summary.head(shrink * centred + summary.mean)
    if summary.cosine_scale > 0:
        logits = (logits + summary.cosine_scale * cosines) / 2
    # Neighbours are sought within groups of about the reference's size, at which the temperature was fitted.
    classes = len(summary.bias)
    size = min(summary.images, max(_GROUP_SIZE, _GROUP_SIZE_FOR_EACH_CLASS * classes))
    count = min(min(size, len(centred)) // (_IMAGES_OF_A_CLASS_FOR_EACH * classes), _MOST_NEIGHBOURS)
    groups = torch.arange(len(centred)).tensor_split(max(len(centred) // size, 1))
    smoothed = [smooth(logits[rows].softmax(1), centred[rows], count) for rows in groups]
    return torch.cat(smoothed).clamp_min(1e-12).log()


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
