"""Runs a classifier on a test set. Every process gets all the rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.inference import to_model
from fgr_accel._core.models import evaluating
from fgr_accel.calibrators import CalibratedOutput, Calibrator
from fgr_accel.data._pipeline import normalise
from fgr_accel.experiments._batches import scoring_batches
from fgr_accel.experiments._task import Task, TestSet
from fgr_accel.predictions import Predictions, collect


def predict(task: Task, model: nn.Module, test_set: TestSet) -> Any:
    """The model's `Predictions`."""
    batches = ((task.inputs(inputs), labels) for inputs, labels in scoring_batches(task, test_set))
    return as_predictions(task, test_set, collect(model, batches, accelerator=task.accelerator).logits)


def as_predictions(task: Task, test_set: TestSet, logits: Any) -> Any:
    images = test_set.rows.images
    return Predictions(logits=logits, labels=images.labels, domains=images.domains, classes=task.classes)


@torch.no_grad()
def run_calibrator(task: Task, model: nn.Module, calibrator: Calibrator, test_set: TestSet) -> CalibratedOutput:
    """The output on the CPU of a calibrator that reads the model, with the model's logits from the same pass."""
    model = task.image_model(model)
    batches: list[Sequence[Tensor]] = []
    with evaluating(model):
        for pixels, _ in scoring_batches(task, test_set):
            output = calibrator.run(model, to_model(normalise(pixels, task.preprocessing), model))
            parts = task.accelerator.gather_for_metrics([part.float() for part in output if part is not None])
            batches.append([part.cpu() for part in parts])
    return CalibratedOutput(*(torch.cat(parts) for parts in zip(*batches, strict=True)))
