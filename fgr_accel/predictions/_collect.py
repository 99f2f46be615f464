"""Collects a model's scores on a loader."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import IGNORE
from fgr_accel._core.inference import Outputs, run_model, split_calibrated
from fgr_accel._core.models import unwrap
from fgr_accel._core.tasks import Task, is_multilabel
from fgr_accel.predictions._predictions import Predictions


def collect(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    accelerator: Any = None,
    classes: Sequence[str] | None = None,
    progress: bool = False,
    task: Task | None = None,
) -> Predictions:
    """The logits of `model` on every batch of `loader`, in eval mode. The model is given back as it was.

    Args:
        model: a classifier that returns logits [N, K], or an object or tuple that holds them; or a `Calibrated`.
        loader: yields images, (images, labels), (images, labels, domains), or dicts with `pixel_values` or `image`
            and, optionally, `labels` or `label` and `domain`. Images are moved to the model's device and precision.
            Any other dict, such as a tokenizer's output, gives the model those of its tensors that `forward` takes.
        accelerator: the `Accelerator` that prepared the loader. Every process then gets all rows, each once.
        classes: the class names, to keep with the result. Default: those of a loader from `open_images`.
        progress: show a progress bar.
        task: as for `Predictions`. The default is "multilabel" if the model's config says so, and else "multiclass".

    Returns:
        The logits, on the CPU and in float32 or better, with their labels and domains. A missing label is −100.

    Examples:
        >>> from fgr_accel.predictions import collect
        >>> loader = [(torch.randn(4, 8), torch.tensor([0, 1, 2, 0]))] * 5
        >>> collect(torch.nn.Linear(8, 3), loader)
        Predictions(logits=[20, 3], labels=[20])
    """
    network, calibrator = split_calibrated(model)
    if task is None:
        multilabel = is_multilabel(unwrap(network)) or (calibrator is not None and calibrator.task == "multilabel")
        task = "multilabel" if multilabel else "multiclass"
    outputs = Outputs.joined(run_model(model, loader, accelerator=accelerator, progress=progress))
    if classes is None:
        classes = getattr(loader, "classes", None)
    return predictions_of(outputs, task, classes)


def predictions_of(
    outputs: Outputs, task: Task, classes: Sequence[str] | None, *, calibrated: bool = True
) -> Predictions:
    """The scores as they are served or, without `calibrated`, the model's own."""
    logits, labels = outputs.logits, outputs.labels
    if calibrated and outputs.log_probs is not None:
        logits = as_task_logits(outputs.log_probs, task)
    if labels is None:
        labels = torch.full(logits.shape if task == "multilabel" else logits.shape[:1], IGNORE)
    return Predictions(logits=logits, labels=labels, domains=outputs.domains, classes=classes, task=task)


def as_task_logits(log_probs: Tensor, task: Task) -> Tensor:
    """A calibrator's log-probabilities are logits already, but those of several labels must become log-odds."""
    return log_probs - (-log_probs.expm1()).log() if task == "multilabel" else log_probs
