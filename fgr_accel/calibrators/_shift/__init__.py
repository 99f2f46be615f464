"""A temperature for each image, from how unfamiliar it looks to the model."""

import math
from collections.abc import Iterable
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn

from fgr_accel._core.models import evaluating, images_of, weights_digest
from fgr_accel.calibrators._base import Calibrator
from fgr_accel.calibrators._shift import _network
from fgr_accel.calibrators._shift._layers import find_layers, observe
from fgr_accel.calibrators._shift._observations import FEWEST, Observer, Views, gather, normalisation
from fgr_accel.calibrators._shift._signals import Gaussian, margins, spectrum
from fgr_accel.calibrators._temperature import TemperatureScaling
from fgr_accel.calibrators._tensors import as_logits, keep_top, two_columns
from fgr_accel.predictions import to_model


class ShiftAwareTemperature(Calibrator, kind="shift_aware"):
    """A temperature for each image, which rises as the image gets less like the validation images.

    It is fitted on a model and its clean validation images, and needs no shifted data. It never changes a
    prediction. It reads the model's activations, so it runs only inside `Calibrated`. It builds on Tomani et al.'s
    perturbed validation sets (arXiv 2012.10988) and density-aware calibration (arXiv 2302.05118).

    Args:
        mean, std: the normalisation of the loader's images. Without them, images are taken to lie in [0, 1].
        layers: the names of the modules to read. For timm and transformers models they are found.
        max_images: fitting reads this many images at most, and runs the model on eleven views of each.
        seed: seeds the perturbations and the fit.
    """

    preserves_prediction = True
    inverse_temperature: Tensor
    image_size: Tensor

    def __init__(
        self,
        mean: float | Iterable[float] | None = None,
        std: float | Iterable[float] | None = None,
        layers: Iterable[str] | None = None,
        *,
        max_images: int = 5000,
        seed: int = 0,
    ) -> None:
        if (mean is None) != (std is None):
            raise ValueError("Give both mean and std, or neither for images in [0, 1].")
        means, stds = (
            ([0.0], [1.0])
            if mean is None
            else (torch.as_tensor(v, dtype=torch.float64).flatten().tolist() for v in (mean, std))
        )
        if not all(0 < value < math.inf for value in stds):
            raise ValueError(f"std must be positive, got {std!r}.")
        names = None if layers is None else [layers] if isinstance(layers, str) else list(layers)
        if names is not None and not (names and all(isinstance(name, str) for name in names)):
            raise ValueError("layers must be one or more module names, as in the model's named_modules().")
        if max_images < FEWEST:
            raise ValueError(f"max_images must be at least {FEWEST}, got {max_images!r}.")
        super().__init__(mean=means, std=stds, layers=names, max_images=int(max_images), seed=int(seed))
        self._asked = names

    @property
    def temperature(self) -> float:
        """The temperature that familiar images get."""
        self._require_fitted()
        return 1 / float(self.inverse_temperature)

    def fit(self, model: nn.Module, loader: Iterable[Any], *, progress: bool = True) -> Self:  # type: ignore[override]
        """One pass over `loader`, which yields clean labelled images that the model was not trained on.

        Shuffle it if it is sorted and holds over 2,000 images: the first of them define what is familiar.
        """
        if not isinstance(model, nn.Module) or isinstance(loader, Tensor):
            raise TypeError(
                "ShiftAwareTemperature is fitted on a model and batches of (images, labels), not on logits."
            )
        if isinstance(getattr(model, "calibrator", None), Calibrator):
            raise TypeError("This model has a calibrator already. Fit on the classifier inside it: its .model.")
        layers = self._asked or find_layers(model)
        with evaluating(model):
            self._fit_views(lambda images: observe(model, layers, to_model(images, model)), loader, layers, progress)
        self._weights = weights_digest(model)
        return self

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "ShiftAwareTemperature reads the model's activations, so logits alone are not enough. Run it on images "
            "with Calibrated(model, calibrator)."
        )

    _fit = _check_logits_suffice = forward

    def _fit_views(self, observer: Observer, loader: Iterable[Any], layers: list[str], progress: bool) -> Views:
        with torch.inference_mode(False), torch.no_grad():
            views = gather(observer, loader, self.settings, progress)
            inverse = TemperatureScaling().fit(views.logits[0], views.labels).inverse_temperature
            with torch.enable_grad(), torch.autocast("cpu", enabled=False):
                values = _network.fit(views.signals, views.logits * float(inverse), views.labels, self.settings["seed"])
        for index, gaussian in enumerate(views.gaussians):
            values |= {f"{name}_{index}": value for name, value in gaussian._asdict().items()}
        self._buffers.clear()
        for name, value in (values | {"inverse_temperature": inverse, "image_size": views.size}).items():
            self.register_buffer(name, value.float().contiguous().clone())
        self.settings["layers"], self.num_classes = layers, views.logits.shape[2]
        return views

    def _follow(self, model: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._require_fitted()
        logits, pooled = observe(model, self.settings["layers"], *args, **kwargs)
        return self._calibrate(images_of(args, kwargs)[1], logits, pooled)

    def _calibrate(self, images: Tensor, logits: Tensor, pooled: list[Tensor]) -> tuple[Tensor, Tensor]:
        logits = as_logits(two_columns(logits), True)
        self._check_width(logits)
        weights = {name: value.to(logits.device) for name, value in self.named_buffers()}
        with torch.autocast(logits.device.type, enabled=False):
            mean, std = normalisation(self.settings, images)
            signals = [margins(logits.detach().float()), spectrum(_grey(images, mean, std))]
            for index, rows in enumerate(pooled):
                gaussian = Gaussian(*(weights[f"{name}_{index}"] for name in Gaussian._fields))
                if rows.shape[1] != len(gaussian.centre):
                    raise ValueError(
                        f"The module {self.settings['layers'][index // 2]!r} has {rows.shape[1]} channels, but had "
                        f"{len(gaussian.centre)} in fitting. Fit the calibrator on this model, at this image size."
                    )
                signals.append(gaussian.log_distance(rows)[:, None])
            change, unfamiliarity = _network.apply(weights, torch.cat(signals, dim=1))
            result = (logits * (weights["inverse_temperature"] * (-change).exp())[:, None]).log_softmax(1)
        return keep_top(result, logits.max(1, keepdim=True).indices, logarithms=True), unfamiliarity

    def _check_preprocessing(self, mean: Any, std: Any, size: Any) -> None:
        """Other preprocessing than in fitting would make every image look unfamiliar."""
        own = self.settings["mean"], self.settings["std"], self.image_size.int().tolist()
        given = [0.0] if mean is None else list(mean), [1.0] if std is None else list(std), list(size)
        if not all(np.allclose(first, second, atol=1e-3) for first, second in zip(own, given, strict=True)):
            raise ValueError(
                f"The calibrator was fitted with the mean, std and size {own}, but the checkpoint's preprocessing has "
                f"{given}. Give the preprocessing of the fit as preprocessing=."
            )

    def _trial(self) -> Tensor:
        pooled = [self.get_buffer(f"centre_{index}")[None] for index in range(2 * len(self.settings["layers"]))]
        images = torch.zeros(1, len(self.settings["mean"]), 8, 8)
        return self._calibrate(images, torch.zeros(1, self.num_classes or 0), pooled)[0]


def _grey(images: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """The mean over the channels of the unnormalised images. A reduction over so short an axis is slow."""
    planes = images.detach().float().unbind(1)
    grey = mean.mean()
    for plane, scale in zip(planes, (std / len(planes)).expand(len(planes), 1, 1), strict=True):
        grey = torch.addcmul(grey, plane, scale)
    return grey
