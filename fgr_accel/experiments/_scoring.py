"""Predicts on clean and shifted images, and reduces predictions to the figures that a run keeps."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import prepare_data_loader
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from fgr_accel import metrics
from fgr_accel.calibrators import Calibrator
from fgr_accel.data import corrupt
from fgr_accel.data._pipeline import Pixels
from fgr_accel.experiments._setup import CLEAN, Setup, Shift
from fgr_accel.predictions import Predictions, collect

_EVERY_EPOCH = (metrics.accuracy, metrics.ece, metrics.overconfidence, metrics.nll)
_AT_THE_END = (*_EVERY_EPOCH, metrics.classwise_ece, metrics.ace)


def batches(
    accelerator: Any, setup: Setup, images: Pixels, shift: Shift | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """This process's share of `images` as the model takes them. Every model meets the same noise."""
    loader = DataLoader(images, setup.config.batch_size, num_workers=0 if images.in_memory else setup.config.workers)
    # Not `accelerator.prepare`, which would keep every test set alive.
    for index, (pixels, labels) in enumerate(prepare_data_loader(loader, accelerator.device, put_on_device=True)):
        if shift is not None:
            position = index * accelerator.num_processes + accelerator.process_index
            pixels = corrupt(pixels, *shift, seed=position, frost=setup.config.frost)
        yield setup.inputs(pixels), labels


def predict(accelerator: Any, model: nn.Module, setup: Setup, images: Pixels, shift: Shift | None = None) -> Any:
    return collect(model, batches(accelerator, setup, images, shift), accelerator=accelerator, classes=setup.classes)


def score(accelerator: Any, model: nn.Module, setup: Setup, calibrator: Calibrator) -> tuple[dict[str, Any], Any]:
    """The figures of each test set, and the predictions that are kept. One set is in memory at a time."""
    before, after, kept = {}, {}, {}
    total = 1 + len(setup.unseen) + len(setup.config.shifts) * len(setup.config.severities)
    quiet = None if accelerator.is_local_main_process else True
    for name, images, shift in tqdm(setup.cells(), "Testing", total, leave=False, disable=quiet):
        plain = predict(accelerator, model, setup, images, shift)
        before[name] = summarise(plain, _AT_THE_END)
        after[name] = summarise(Predictions(logits=calibrator(plain.logits), labels=plain.labels), _AT_THE_END)
        if name == CLEAN or setup.config.save_shifted:
            kept[name] = plain
    if setup.features is not None:
        setup.features.save()
    predictions = Predictions(
        logits=torch.cat([part.logits for part in kept.values()]),
        labels=torch.cat([part.labels for part in kept.values()]),
        domains=np.repeat(list(kept), [len(part) for part in kept.values()]),
        classes=setup.classes,
    )
    return {"corruptions": setup.corruptions, "test": before, "test_after_temperature": after}, predictions


def summarise(predictions: Any, measures: Sequence[Any] = _EVERY_EPOCH) -> dict[str, float]:
    return {measure.__name__: measure(predictions.logits, predictions.labels, from_logits=True) for measure in measures}
