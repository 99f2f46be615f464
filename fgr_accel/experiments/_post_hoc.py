"""Fits the post-hoc methods that a trained model is scored with. Each becomes a map from a test set to logits."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.models import evaluating, on_head_input
from fgr_accel._datasets import Pixels, normalise
from fgr_accel.calibrators import (
    Calibrator,
    NothingToFitError,
    PseudoCal,
    TemperatureScaling,
    calibrator_info,
    fit_on,
)
from fgr_accel.data import corrupt
from fgr_accel.experiments import _importance
from fgr_accel.experiments._features import Frozen
from fgr_accel.experiments._post_hoc_names import blend_share
from fgr_accel.experiments._scoring import Cell, Map, Reader, predict
from fgr_accel.experiments._setup import Setup, Shift

_TARGET_IMAGES = 2048  # of each test set, for the methods that look at it without its labels


class PostHoc:
    """Every process fits on all the rows, so all get the same maps."""

    def __init__(self, accelerator: Any, model: nn.Module, setup: Setup, seed: int) -> None:
        self.accelerator, self.setup = accelerator, setup
        self.validation = predict(accelerator, model, setup, setup.validation)
        self.temperature = TemperatureScaling().fit(self.validation.logits, self.validation.labels)
        self.model = accelerator.unwrap_model(model)
        if setup.features is not None:
            self.model = Frozen(setup.features, self.model.head)
        # On cached features, all seeds share their perturbed images and pairings, and so the cost of them.
        self.seed = seed if setup.features is None else 0
        self.reader: Reader | None = None
        self._fitted: dict[str, Calibrator] = {"temperature": self.temperature}
        self._weights: tuple[Cell, Tensor] | None = None

    def map(self, name: str) -> Map:
        if name == "none":
            return lambda cell: cell.plain.logits
        if name == "temperature":
            return lambda cell: self.temperature(cell.plain.logits)
        if name in ("oracle", "cpcs", "transcal", "pseudocal") or blend_share(name):
            return lambda cell: cell.plain.logits / self._temperature_of(name, cell)
        calibrator = self.fitted(name)
        if calibrator.reads_model:
            return lambda cell: cell.read
        return lambda cell: calibrator(cell.plain.logits)

    def fitted(self, name: str) -> Calibrator:
        """The calibrator of this name, fitted on the validation set."""
        if name not in self._fitted:
            data_config = self.setup.data_config
            calibrator: Any = calibrator_info(name).create(
                mean=data_config["mean"], std=data_config["std"], seed=self.seed
            )
            if calibrator.needs_images:
                calibrator.fit(self.model, self._shuffled(self.setup.validation), progress=False)
                calibrator.weights_digest = None  # on cached features, `self.model` holds the head alone
            else:
                fit_on(calibrator, self.validation)
            if calibrator.reads_model:
                self.reader = Reader(self.model, calibrator)
            self._fitted[name] = calibrator
        return self._fitted[name]

    def _temperature_of(self, name: str, cell: Cell) -> float:
        """For the methods that fit a temperature for each test set."""
        logits, labels = self.validation.logits, self.validation.labels
        if name == "oracle":
            with warnings.catch_warnings(action="ignore"):
                return TemperatureScaling().fit(cell.plain.logits, cell.plain.labels).temperature
        if name == "cpcs":
            return _importance.cpcs(logits, labels, self._importance(cell))
        if name == "transcal":
            confidence = float(self.temperature.predict_proba(logits).amax(1).mean())
            return _importance.transcal(cell.plain.logits, logits, labels, self._importance(cell), confidence)
        batches = self._shuffled(cell.images, cell.shift, _TARGET_IMAGES)
        try:
            return PseudoCal(blend_share(name) or 0.65, seed=self.seed).fit(self.model, batches).temperature
        except NothingToFitError:
            warnings.warn(
                f"The model gives every image of {cell.name} one class, so PseudoCal keeps T = 1.", stacklevel=2
            )
            return 1.0

    def _importance(self, cell: Cell) -> Tensor:
        if self._weights is None or self._weights[0] is not cell:
            target = self._head_inputs(self._shuffled(cell.images, cell.shift, _TARGET_IMAGES))
            self._weights = cell, _importance.importance_weights(self._source[0], target, self._source[1])
        return self._weights[1]

    @functools.cached_property
    def _source(self) -> tuple[Tensor, Tensor]:
        train = Pixels(self.setup.train.images.sample(_TARGET_IMAGES), self.setup.data_config)
        in_order = self._batches(self.setup.validation, torch.arange(len(self.setup.validation)), None)
        return self._head_inputs(self._shuffled(train)), self._head_inputs(in_order)

    def _head_inputs(self, batches: Any) -> Tensor:
        seen: list[Tensor] = []
        hook = on_head_input(self.model, lambda features, _: seen.append(features.flatten(1).float().cpu()))
        with hook, evaluating(self.model), torch.no_grad():
            for images, _ in batches:
                self.model(images)
        return torch.cat(seen)

    def _shuffled(self, images: Pixels, shift: Shift | None = None, count: int | None = None) -> Any:
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(self.seed))
        return self._batches(images, order[:count], shift)

    def _batches(self, images: Pixels, rows: Tensor, shift: Shift | None) -> Any:
        config = self.setup.config
        options = {"sampler": rows.tolist(), "num_workers": 0 if images.in_memory else config.workers}
        for index, (pixels, labels) in enumerate(torch.utils.data.DataLoader(images, config.batch_size, **options)):  # type: ignore[arg-type]
            pixels = pixels.to(self.accelerator.device)
            pixels = pixels if shift is None else corrupt(pixels, *shift, seed=index, frost=config.frost)
            yield normalise(pixels, self.setup.data_config), labels
