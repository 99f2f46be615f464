"""Fits the post-hoc methods that a trained model is scored with. Each becomes a map from a test set to logits."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.models import evaluating, find_head
from fgr_accel._datasets import Pixels, normalise
from fgr_accel.calibrators import (
    CORD,
    METHODS,
    Observer,
    PseudoCal,
    ShiftAwareTemperature,
    TemperatureScaling,
    Views,
    find_layers,
    fit_on,
    observe,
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
        self._weights: tuple[Cell, Tensor] | None = None

    def map(self, name: str) -> Map:
        if name == "none":
            return lambda cell: cell.plain.logits
        if name == "temperature":
            return lambda cell: self.temperature(cell.plain.logits)
        if name == "shift_aware":
            self.shift_aware  # noqa: B018
            return lambda cell: cell.read
        if name == "perturbed_temperature":
            views = self.shift_aware[1]
            fitted = TemperatureScaling().fit(views.logits.flatten(0, 1), views.labels.repeat(len(views.logits)))
            return lambda cell: fitted(cell.plain.logits)
        if name.removeprefix("cord_") in METHODS:
            base = METHODS[name.removeprefix("cord_")]()
            calibrator = fit_on(CORD(base) if name.startswith("cord_") else base, self.validation)
            return lambda cell: calibrator(cell.plain.logits)
        return lambda cell: cell.plain.logits / self._temperature_of(name, cell)

    @functools.cached_property
    def shift_aware(self) -> tuple[ShiftAwareTemperature, Views]:
        setup, frozen = self.setup, self.setup.features
        calibrator = ShiftAwareTemperature(setup.data_config["mean"], setup.data_config["std"], seed=self.seed)
        layers = find_layers(self.model if frozen is None else frozen.model)
        observer: Observer = functools.partial(observe, self.model, layers)
        if frozen is not None:
            observer = Frozen(frozen.with_layers(layers), self.model.head).observe
        with evaluating(self.model):
            views = calibrator._fit_views(observer, self._shuffled(setup.validation), layers, progress=False)
        self.reader = Reader(self.model, observer, calibrator)
        return calibrator, views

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
        except ValueError as error:
            if "none can be blended" not in str(error):
                raise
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
        hook = find_head(self.model)[0].register_forward_pre_hook(
            lambda _, x: seen.append(x[0].flatten(1).float().cpu())
        )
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
