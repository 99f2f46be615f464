"""A temperature for each image, from how unfamiliar it looks to the model."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import two_columns
from fgr_accel._core.devices import to_device
from fgr_accel._core.inference import to_model
from fgr_accel._core.models import images_of
from fgr_accel._core.pixels import Channels, Normalisation
from fgr_accel.calibrators._base import CalibratedOutput
from fgr_accel.calibrators._on_images import ImageCalibrator, logits_are_not_enough
from fgr_accel.calibrators._rows import extreme_rows
from fgr_accel.calibrators._shift import _network
from fgr_accel.calibrators._shift._layers import find_layers, observe
from fgr_accel.calibrators._shift._perturb import MIN_IMAGES, image_settings, normalisation_of, perturbed_batches
from fgr_accel.calibrators._shift._signals import Gaussian, Observations, gather, margins, spectrum
from fgr_accel.calibrators._temperature import TemperatureScaling
from fgr_accel.calibrators._tensors import as_logits, keep_top


class ShiftAwareTemperature(ImageCalibrator, kind="shift_aware"):
    """A temperature for each image, which rises as the image gets less like the validation images.

    It is fitted on a model and its clean validation images, and needs no shifted data. It never changes a
    prediction. It reads the model's activations, so it runs only inside `Calibrated`. It builds on Tomani et al.'s
    perturbed validation sets (arXiv 2012.10988) and density-aware calibration (arXiv 2302.05118).

    It cannot be folded, and a save refuses other preprocessing than that of the fit. To compile, compile the
    `Calibrated`. `fgr-accel calibrate` measures it on a fifth of the images, at most 500, clean and under four
    corruptions; with fewer than 125 it measures nothing.

    Its unfamiliarity is about 0 ± 1 on new images like the validation images, and about 0.3 higher after a fit on only
    200. Single clean images pass 2 now and then, so watch the mean. It says that images have changed, and not that the
    model is wrong.

    How it works:

    - The signals are the top logit's lead over the next three and the mean; the image's log energy in 8 radial DCT
      bands; and for each layer the log Mahalanobis distances of its channels' means and deviations, in 64 leading
      directions and a remainder, cross-fitted over five folds.
    - Each image gets ten perturbed copies: low-pass, contrast gain, coloured noise, JPEG, colour and gamma, soft
      patches, a smooth warp, outlines, posterising, and two of the first five at once.
    - log T = log T₀ + gate × the mean of four small networks and two sums that only rise as a signal leaves its clean
      range. T₀ is plain temperature scaling's. The loss is the NLL, with clean images held to their probabilities at
      T₀.
    - The gate opens if a classifier takes the image for a perturbed one, or if its unfamiliarity is in the top tenth
      of the validation images'.

    Args:
        mean: the mean of each channel that the loader subtracts. Without it, images are taken to lie in [0, 1].
        std: the standard deviation of each channel that the loader divides by.
        layers: the names of the modules to read. For timm and transformers models they are found.
        max_images: fitting reads this many images at most, and runs the model on eleven copies of each.
        seed: seeds the perturbations and the fit.
    """

    preserves_prediction = True
    reads_model = True
    gives_unfamiliarity = True
    min_rows = MIN_IMAGES
    inverse_temperature: Tensor
    image_size: Tensor

    def __init__(
        self,
        mean: Channels = None,
        std: Channels = None,
        layers: Iterable[str] | None = None,
        *,
        max_images: int = 5000,
        seed: int = 0,
    ) -> None:
        if isinstance(layers, str):
            layers = [layers]
        names = None if layers is None else list(layers)
        if names is not None and not (names and all(isinstance(name, str) for name in names)):
            raise ValueError("layers must be one or more module names, as in the model's named_modules().")
        super().__init__(**image_settings(mean, std, max_images, seed), layers=names)
        self._requested_layers = names

    @property
    def temperature(self) -> float:
        """The temperature that familiar images get."""
        self.require_fitted()
        return 1 / float(self.inverse_temperature)

    def fit(self, model: nn.Module, loader: Iterable[Any], *, progress: bool = True) -> Self:  # type: ignore[override]
        """Fit on clean labelled images that the model was not trained on. The model is not changed.

        Args:
            model: the trained classifier.
            loader: batches of images [N, C, H, W] and labels [N], at least 100 images in all. It is read once.
                Shuffle it if it is sorted and holds over 2,000 images: the first of them define what is familiar.
            progress: whether to show a progress bar.

        Returns:
            The calibrator itself.
        """
        return super().fit(model, loader, progress=progress)

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse logits, which are not enough. Use `run`, or `Calibrated`."""
        raise logits_are_not_enough(self)

    def run(self, model: nn.Module, *args: Any, **kwargs: Any) -> CalibratedOutput:
        self.require_fitted()
        logits, pooled = observe(model, self.settings["layers"], *args, **kwargs)
        _, images = images_of(args, kwargs)
        return CalibratedOutput(logits, *self._calibrate(images, logits, pooled))

    def summary(self) -> str:
        return f"temperature {self.temperature:.4g} for familiar images, and a higher one for unfamiliar images"

    def check_model(self, model: nn.Module) -> None:
        if self._requested_layers is None:
            find_layers(model)

    def check_preprocessing(
        self, mean: Sequence[float] | None, std: Sequence[float] | None, size: Sequence[int]
    ) -> None:
        # Other preprocessing than in fitting would make every image look unfamiliar.
        fitted = self.settings["mean"], self.settings["std"], self.image_size.int().tolist()
        given: tuple[Any, ...] = [0.0] if mean is None else list(mean), [1.0] if std is None else list(std), list(size)
        if not all(np.allclose(first, second, atol=1e-3) for first, second in zip(fitted, given, strict=True)):
            raise ValueError(
                f"The calibrator was fitted with the mean, std and size {fitted}, but the checkpoint's preprocessing "
                f"has {given}. Give the preprocessing of the fit as preprocessing=."
            )

    def fit_images(self, model: nn.Module, loader: Iterable[Any], progress: bool) -> None:
        layers = self._requested_layers or find_layers(model)
        with torch.inference_mode(False), torch.no_grad():
            batches = perturbed_batches(loader, model, self.settings, progress)
            seen = gather(lambda images: observe(model, layers, to_model(images, model)), batches)
            values = self._fit_temperatures(seen)
        for name, _ in list(self.named_buffers()):  # an earlier fit may have read more layers
            delattr(self, name)
        for name, value in values.items():  # in float32, unlike `set_fitted`, since they run with every batch
            self.register_buffer(name, value.float().contiguous().clone())
        self.settings["layers"], self.num_classes = layers, seen.logits.shape[2]

    def _fit_temperatures(self, seen: Observations) -> dict[str, Tensor]:
        inverse = TemperatureScaling().fit(seen.logits[0], seen.labels).inverse_temperature
        ordinary = ~extreme_rows(seen.logits[0], seen.labels)
        signals, logits = seen.signals[:, ordinary], seen.logits[:, ordinary].mul_(float(inverse))
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            values = _network.fit(signals, logits, seen.labels[ordinary], self.settings["seed"])
        for index, gaussian in enumerate(seen.gaussians):
            values |= {f"{name}_{index}": value for name, value in zip(Gaussian._fields, gaussian, strict=True)}
        return values | {"inverse_temperature": inverse, "image_size": seen.size}

    def _calibrate(self, images: Tensor, logits: Tensor, pooled: list[Tensor]) -> tuple[Tensor, Tensor]:
        logits = as_logits(two_columns(logits), True)
        self._check_width(logits)
        weights = {name: to_device(value, logits.device) for name, value in self.named_buffers()}
        with torch.autocast(logits.device.type, enabled=False):
            grey = _grey(images, normalisation_of(images, self.settings))
            signals = [margins(logits.detach().float()), spectrum(grey)]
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

    def _trial(self) -> Tensor:
        self.check_size(1, self.num_classes or 0)
        pooled = [self.get_buffer(f"centre_{index}")[None] for index in range(2 * len(self.settings["layers"]))]
        images = torch.zeros(1, len(self.settings["mean"]), 8, 8)
        logits = torch.zeros(1, self.num_classes or 0)
        return self._calibrate(images, logits, [rows.cpu() for rows in pooled])[0]


def _grey(images: Tensor, normalisation: Normalisation) -> Tensor:
    """The mean over the channels of the unnormalised images. A reduction over so short an axis is slow."""
    planes, (mean, std) = images.detach().float().unbind(1), normalisation
    grey = torch.full_like(planes[0], sum(mean) / len(mean))
    for channel, plane in enumerate(planes):
        grey.add_(plane, alpha=std[channel % len(std)] / len(planes))
    return grey
