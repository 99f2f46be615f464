"""Predicts on clean and shifted images, and reduces predictions to the figures that a run keeps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.data_loader import prepare_data_loader
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from fgr_accel import metrics
from fgr_accel._datasets import Pixels, normalise
from fgr_accel.calibrators import Calibrator
from fgr_accel.data import corrupt
from fgr_accel.experiments._setup import CLEAN, Setup, Shift
from fgr_accel.predictions import Predictions, collect

_EVERY_EPOCH = (metrics.accuracy, metrics.ece, metrics.overconfidence, metrics.nll)
_AT_THE_END = (*_EVERY_EPOCH, metrics.classwise_ece, metrics.ace, metrics.brier)


class Cell(NamedTuple):
    """One test set, with the model's predictions on it."""

    name: str
    images: Pixels
    shift: Shift | None
    plain: Any
    read: Any = None  # a `Reader`'s log-probabilities


Map = Callable[[Cell], Tensor]


class Reader(nn.Module):
    """From one pass: the logits, the shift-aware log-probabilities and the unfamiliarity, side by side."""

    def __init__(self, model: nn.Module, calibrator: Calibrator) -> None:
        super().__init__()
        self.model, self.calibrator = model, calibrator

    def forward(self, images: Tensor) -> Tensor:
        logits, calibrated, unfamiliarity = self.calibrator.run(self.model, images)
        assert unfamiliarity is not None
        return torch.cat([logits, calibrated, unfamiliarity[:, None]], dim=1)


def predict(accelerator: Any, model: nn.Module, setup: Setup, images: Pixels, shift: Shift | None = None) -> Any:
    """Every model meets the same noise."""
    loader = DataLoader(images, setup.config.batch_size, num_workers=0 if images.in_memory else setup.config.workers)

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        # Not `accelerator.prepare`, which would keep every test set alive.
        for index, (pixels, labels) in enumerate(prepare_data_loader(loader, accelerator.device, put_on_device=True)):
            if shift is not None:
                position = index * accelerator.num_processes + accelerator.process_index
                pixels = corrupt(pixels, *shift, seed=position, frost=setup.config.frost)
            yield normalise(pixels, setup.data_config) if isinstance(model, Reader) else setup.inputs(pixels), labels

    found = collect(model, batches(), accelerator=accelerator)
    classes = None if isinstance(model, Reader) else setup.classes
    return Predictions(logits=found.logits, labels=found.labels, domains=images.images.domains, classes=classes)


def score(
    accelerator: Any, model: nn.Module, setup: Setup, maps: Mapping[str, Map], keep: Sequence[str]
) -> tuple[dict[str, Any], list[Predictions]]:
    """Each map's figures on each test set, and the predictions of those in `keep`. One set is in memory at a time."""
    figures: dict[str, Any] = {name: {} for name in maps}
    kept: dict[str, list[Tensor]] = {}
    total = 1 + len(setup.unseen) + len(setup.config.shifts) * len(setup.config.severities)
    quiet = None if accelerator.is_local_main_process else True
    for name, images, shift in tqdm(setup.cells(), "Testing", total, leave=False, disable=quiet):
        cell = Cell(name, images, shift, predict(accelerator, model, setup, images, shift))
        labels = cell.plain.labels
        if isinstance(model, Reader):
            logits, read, unfamiliarity = cell.plain.logits.split(len(setup.classes), dim=1)
            cell = cell._replace(plain=Predictions(logits=logits.contiguous(), labels=labels), read=read.contiguous())
            figures.setdefault("unfamiliarity", {})[name] = {
                "mean": float(unfamiliarity.mean()),
                "above_2": float((unfamiliarity > 2).float().mean()),
            }
        outputs = {key: function(cell) for key, function in maps.items()}
        for key, output in outputs.items():
            figures[key][name] = summarise(Predictions(logits=output, labels=labels), _AT_THE_END, images.images.groups)
            figures[key][name]["tpcr"] = metrics.tpcr(cell.plain.logits, output, from_logits=True)
        if name == CLEAN or setup.config.save_shifted:
            kept[name] = [labels, *(outputs[key] for key in keep)]
    if setup.features is not None:
        setup.features.save()
    labels, *sides = (torch.cat(parts) for parts in zip(*kept.values(), strict=True))
    domains = np.repeat(list(kept), [len(parts[0]) for parts in kept.values()])
    return figures, [Predictions(logits=side, labels=labels, domains=domains, classes=setup.classes) for side in sides]


def summarise(predictions: Any, measures: Sequence[Any] = _EVERY_EPOCH, groups: Any = None) -> dict[str, float]:
    figures = {
        measure.__name__: measure(predictions.logits, predictions.labels, from_logits=True) for measure in measures
    }
    if groups is not None and groups.any():
        right = (predictions.logits.argmax(1) == predictions.labels).numpy()
        figures["worst_group"] = min(float(right[group].mean()) for group in groups.T if group.any())
    return figures
