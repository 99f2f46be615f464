"""Turns scores for each pixel, [N, K, ...], into a matrix with a row for each, which is all that the library sees."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fgr_accel._core.arrays import IGNORE, Values, as_tensor
from fgr_accel._core.tasks import Task, check_task

Ignored = int | Sequence[int]


def as_rows(values: Values, labels: Values, task: Task, ignore_index: Ignored) -> tuple[Tensor, Tensor]:
    """Scores [R, K] with their labels, in which `ignore_index` has become `IGNORE`. Values are not checked."""
    scores, targets = as_maps(as_tensor(values, "scores"), as_tensor(labels, "labels"), check_task(task))
    targets = mark_ignored(targets, ignore_index)
    if scores.ndim <= 2:
        return scores, targets
    return pixel_rows(scores), pixel_rows(targets) if task == "multilabel" else targets.reshape(-1)


def as_maps(scores: Tensor, labels: Tensor, task: Task) -> tuple[Tensor, Tensor]:
    """Check that score maps match their labels, and give a binary map [N, H, W] its axis of one class."""
    if scores.ndim <= 2:
        return scores, labels
    if task == "binary" and scores.shape == labels.shape and scores.shape[1] != 1:
        scores = scores[:, None]
    if task != "multilabel" and labels.ndim == scores.ndim and labels.shape[1] == 1:
        labels = labels[:, 0]
    expected = scores.shape if task == "multilabel" else scores.shape[:1] + scores.shape[2:]
    if labels.shape != expected:
        raise ValueError(
            f"Scores must be [rows, classes], or maps [images, classes, height, width]. Maps of shape "
            f"{list(scores.shape)} need labels of shape {list(expected)}, got {list(labels.shape)}. Put the classes on "
            "axis 1, and resize the scores to the labels' size."
        )
    return scores, labels


def mark_ignored(labels: Tensor, ignore_index: Ignored) -> Tensor:
    values = [value for value in torch.as_tensor(ignore_index).flatten().tolist() if value != IGNORE]
    if values and not labels.is_floating_point():
        labels = labels.long()  # masks are often uint8
    for value in values:
        labels = labels.masked_fill(labels == value, IGNORE)
    return labels


def pixel_rows(maps: Tensor) -> Tensor:
    """[N, K, ...] as [pixels, K]."""
    return maps.movedim(1, -1).reshape(-1, maps.shape[1])


def as_maps_again(rows: Tensor, like: Tensor) -> Tensor:
    """The inverse of `pixel_rows(like)`, for rows of any width."""
    return rows.reshape(like.shape[0], *like.shape[2:], rows.shape[1]).movedim(-1, 1)


def sample_pixels(scores: Tensor, labels: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """At most `most` labelled pixels of checked maps, always the same: their scores [R, K], labels, and images [R]."""
    scores = scores.flatten(2)
    labels = labels.reshape(len(scores), -1, scores.shape[2])  # [N, 1 or K, pixels]
    labelled = (labels != IGNORE).any(1).flatten().nonzero()[:, 0].cpu()
    if len(labelled) > most:
        labelled = labelled[torch.randperm(len(labelled), generator=torch.Generator().manual_seed(0))[:most]]
    image, pixel = labelled // scores.shape[2], labelled % scores.shape[2]
    return scores[image, :, pixel], labels[image, :, pixel].squeeze(1), image
