"""Predicts on clean and shifted images, and reduces predictions to the figures that a run keeps."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fgr_accel import metrics
from fgr_accel.calibrators import Calibrator
from fgr_accel.data import corrupt
from fgr_accel.data._pipeline import Pixels, normalise
from fgr_accel.experiments._setup import Setup
from fgr_accel.predictions import Predictions, collect

CLEAN = "clean"


def predict(
    accelerator: Any, model: nn.Module, setup: Setup, images: Pixels, cell: tuple[str, int] | None = None
) -> Predictions:
    """Logits for `images`, under the shift and severity `cell`. Every model meets the same noise."""
    workers = setup.config.workers if images.cache is None else 0
    loader = accelerator.prepare(DataLoader(images, setup.config.batch_size, num_workers=workers))

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for index, (pixels, labels) in enumerate(loader):
            if cell is not None:
                position = index * accelerator.num_processes + accelerator.process_index
                pixels = corrupt(pixels, *cell, seed=position, frost=setup.config.frost)
            yield normalise(pixels, setup.data_config), labels

    return collect(model, batches(), accelerator=accelerator, classes=setup.classes)


def predict_test(accelerator: Any, model: nn.Module, setup: Setup) -> Predictions:
    """The test split, clean and under every shift, with domains such as "clean" and "contrast/3"."""
    cells = {
        f"{name}/{severity}": (name, severity) for name in setup.config.shifts for severity in setup.config.severities
    }
    parts: list[Any] = [predict(accelerator, model, setup, setup.test, cell) for cell in [None, *cells.values()]]
    return Predictions(
        logits=torch.cat([part.logits for part in parts]),
        labels=torch.cat([part.labels for part in parts]),
        domains=np.repeat([CLEAN, *cells], len(setup.test)),
        classes=setup.classes,
    )


def summarise(predictions: Any, calibrator: Calibrator | None = None) -> dict[str, float]:
    logits = predictions.logits if calibrator is None else calibrator(predictions.logits)
    measures: list[Any] = [metrics.accuracy, metrics.ece, metrics.overconfidence, metrics.nll]
    return {measure.__name__: measure(logits, predictions.labels, from_logits=True) for measure in measures}


def summarise_domains(predictions: Any, calibrator: Calibrator | None = None) -> dict[str, dict[str, float]]:
    names = dict.fromkeys(predictions.domains.tolist())
    return {name: summarise(predictions[predictions.domains == name], calibrator) for name in names}
