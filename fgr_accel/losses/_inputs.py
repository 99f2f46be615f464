"""One form for the logits and targets that the losses accept."""

import torch
from torch import Tensor

from fgr_accel._core.arrays import two_columns
from fgr_accel._core.devices import at_least_float32


def standardise(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """Logits [N, K ≥ 2] in float32 or better, the target as indices [N] or probabilities [N, K], and sample weights.

    An ignored sample has weight 0 and class 0. Nothing here waits for the device.
    """
    if logits.ndim not in (1, 2) or target.shape[:1] != logits.shape[:1]:
        raise ValueError(
            f"Expected logits [N, K] and a target with N rows, got {list(logits.shape)} and {list(target.shape)}."
        )
    logits = at_least_float32(logits)
    if target.shape[1:] == (1,):
        target = target[:, 0]
    single = logits.shape[1:] in ((), (1,))
    logits = two_columns(logits)

    if target.shape == logits.shape:
        return logits, target.to(logits.dtype), logits.new_ones(len(logits))
    if target.ndim != 1 or (target.is_floating_point() and not single):
        raise ValueError(
            f"The target must be integer classes [N] or probabilities {list(logits.shape)}, "
            f"got {target.dtype} {list(target.shape)}."
        )
    target = target.to(logits.dtype) if target.is_floating_point() else target.long()
    keep = target != ignore_index
    target = target * keep
    if target.is_floating_point():
        target = torch.stack([1 - target, target], dim=1)
    return logits, target, keep.to(logits.dtype)


def checked(logits: Tensor, target: Tensor, ignore_index: int, *, wait: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """`standardise`, which also refuses wrong labels. A target on a device is checked only if `wait` allows that."""
    logits, target, weight = standardise(logits, target, ignore_index)
    if wait or (target.is_cpu and not torch.compiler.is_compiling()):
        if target.ndim == 1:
            check_labels(target[(target < 0) | (target >= logits.shape[1])], logits.shape[1], ignore_index)
        elif (target < 0).any() or ((target.sum(1) - 1).abs() > 0.02).any():
            raise ValueError(
                "Each row of the target must be a distribution over the classes. For a multi-label task, "
                'GradientRectifier and SoftECE take task="multilabel"; the other losses do not support one.'
            )
    return logits, target, weight


def check_labels(labels: Tensor, classes: int, ignore_index: int) -> None:
    """Refuse the first of `labels` [N] that is neither a class nor `ignore_index`. Reads from the device."""
    for label in labels.tolist():
        if not 0 <= label < classes and label != ignore_index:
            raise ValueError(
                f"Label {label} is out of range: the logits have {classes} classes, so labels run from 0 to "
                f"{classes - 1} ({ignore_index} is ignored). Check the model's num_classes."
            )


def label_targets(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """For a multi-label task: logits in float32 or better, targets and weights, each [N, K]. It does not wait."""
    if logits.ndim != 2 or target.shape != logits.shape:
        raise ValueError(
            f"A multi-label task needs logits and a target of one shape [N, K], got {list(logits.shape)} and "
            f"{list(target.shape)}."
        )
    logits = at_least_float32(logits)
    target = target.to(logits.dtype)
    weight = (target != ignore_index).to(logits.dtype)
    return logits, target * weight, weight


def check_label_targets(logits: Tensor, target: Tensor, ignore_index: int) -> None:
    """Refuse a multi-label target outside [0, 1]. Reads from the device."""
    _, target, _ = label_targets(logits.detach(), target, ignore_index)
    if not ((target >= 0) & (target <= 1)).all():
        raise ValueError(f"A multi-label target must lie in [0, 1], or be {ignore_index} where a label is unknown.")


def top_label(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's confidence, and 1 where it is right. A soft target counts as its most probable class."""
    prediction = logits.argmax(1)
    correct = prediction == (target.argmax(1) if target.ndim == 2 else target)
    return logits.softmax(1).gather(1, prediction[:, None])[:, 0], correct.to(logits.dtype)
