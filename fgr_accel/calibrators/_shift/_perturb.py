"""Perturbed copies of the validation images, and one temperature that is fitted on them."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fgr_accel._core.arrays import IGNORE
from fgr_accel._core.dct import dct_matrices, frequencies, jpeg_round_trip
from fgr_accel._core.devices import to_device
from fgr_accel._core.inference import Outputs, model_device, run_model, split_batch
from fgr_accel._core.pixels import Channels, Normalisation
from fgr_accel.calibrators._on_images import ImageCalibrator
from fgr_accel.calibrators._temperature import Scaled, TemperatureScaling

MIN_IMAGES = 100


class Perturbations:
    """Random changes to images in [0, 1], each at a strength drawn for every image. None is a benchmark's corruption.

    Draws are made on the CPU, so they are the same on any device.
    """

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def copies(self, images: Tensor) -> Iterator[Tensor]:
        """One copy of the batch for each kind, and one with two kinds, all rounded to 8 bits."""
        plain = [self.low_pass, self.gain, self.noise, self.jpeg, self.colour]
        first, second = (plain[index] for index in torch.randperm(len(plain), generator=self.generator)[:2])
        both = lambda images: second(first(images).clamp(0, 1))  # noqa: E731
        for kind in (*plain, self.patches, self.warp, self.outlines, self.posterise, both):
            yield (kind(images).clamp(0, 1) * 255).round() / 255

    def low_pass(self, images: Tensor) -> Tensor:
        down, across = frequencies(images.shape[2], images.shape[3], images.device)
        stretch = self._uniform(images, -0.5, 0.5).exp()
        radius = ((down * stretch) ** 2 + (across / stretch) ** 2).sqrt()
        cutoff = self._log_uniform(images, min(4 / min(images.shape[2:]), 0.5), 0.9)
        rows, columns = dct_matrices(images)
        return rows.T @ (rows @ images @ columns.T / (1 + (radius / cutoff) ** self._uniform(images, 2, 6))) @ columns

    def gain(self, images: Tensor) -> Tensor:
        mean = images.mean((2, 3), keepdim=True)
        return mean + (images - mean) * self._uniform(images, -2, 0.6).exp()

    def noise(self, images: Tensor) -> Tensor:
        """Grey or coloured, with a spectrum from blue to brown."""
        down, across = frequencies(images.shape[2], images.shape[3], images.device)
        white = self._normal(images, *images.shape[1:])
        white = torch.where(self._uniform(images, 0, 1) < 0.5, white[:, :1], white)
        radius = (down**2 + across**2).sqrt() + 1 / min(images.shape[2:])
        rows, columns = dct_matrices(images)
        noise = rows.T @ (white * radius ** -self._uniform(images, -0.5, 1.5)) @ columns
        return images + noise / noise.std((1, 2, 3), keepdim=True) * self._log_uniform(images, 0.015, 0.2)

    def jpeg(self, images: Tensor) -> Tensor:
        quality = self._draw(len(images), math.log(5), math.log(80)).exp().long().flatten()
        return jpeg_round_trip((images * 255).round(), quality, True) / 255

    def colour(self, images: Tensor) -> Tensor:
        grey = images.mean(1, keepdim=True)
        images = (grey + (images - grey) * self._uniform(images, 0, 1.7) ** 2).clamp(0, 1)
        return images ** (self._uniform(images, -0.9, 0.9) + self._uniform(images, -0.25, 0.25, images.shape[1])).exp()

    def patches(self, images: Tensor) -> Tensor:
        cover = (4 * (self._field(images, 1)[0] - self._uniform(images, 0.5, 1.8))).sigmoid()
        paint = (self._uniform(images, 0, 1) + self._uniform(images, 0, 1, images.shape[1])) / 2
        return images + (paint - images) * cover * self._uniform(images, 0.4, 1)

    def warp(self, images: Tensor) -> Tensor:
        field, cells = self._field(images, 2)
        still = F.affine_grid(
            torch.eye(2, 3, device=images.device).expand(len(images), 2, 3), list(images.shape), False
        )
        moves = (field * self._uniform(images, 0.05, 0.6) / cells).permute(0, 2, 3, 1)
        return F.grid_sample(images, still + moves, padding_mode="reflection", align_corners=False)

    def outlines(self, images: Tensor) -> Tensor:
        """Towards dark edges on white."""
        grey, reach = images.mean(1, keepdim=True), 1 if min(images.shape[2:]) < 64 else 2
        edges = F.max_pool2d(grey, 2 * reach + 1, 1, reach) - grey
        strong = edges.flatten(1).kthvalue(math.ceil(0.95 * edges[0].numel())).values.clamp_min(0.02)
        ink = (edges / strong.view(-1, 1, 1, 1) * self._uniform(images, 0.7, 1.5)).clamp(0, 1)
        drawing = 1 - ink ** self._uniform(images, 1, 3)
        return images + (drawing - images) * self._uniform(images, 0.3, 1.4).clamp_max(1)

    def posterise(self, images: Tensor) -> Tensor:
        steps = self._uniform(images, 1, 5).floor()
        return (images * steps).round() / steps

    def _uniform(self, images: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
        return to_device(self._draw(len(images), low, high, channels), images.device)

    def _draw(self, count: int, low: float, high: float, channels: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(count, channels, 1, 1, generator=self.generator)

    def _log_uniform(self, images: Tensor, low: float, high: float) -> Tensor:
        return self._uniform(images, math.log(low), math.log(high)).exp()

    def _normal(self, images: Tensor, *shape: int) -> Tensor:
        return to_device(torch.randn(len(images), *shape, generator=self.generator), images.device)

    def _field(self, images: Tensor, channels: int) -> tuple[Tensor, int]:
        """Smooth noise of the images' size, and how many cells it has along a side."""
        cells = int(torch.randint(3, 17, (), generator=self.generator))
        return F.interpolate(self._normal(images, channels, cells, cells), images.shape[2:], mode="bicubic"), cells


class PerturbedBatch(NamedTuple):
    """Copies [N, C, H, W] of a batch in [0, 1], the clean one first, with its labels [N] and its normalisation."""

    copies: list[Tensor]
    labels: Tensor
    normalisation: Normalisation

    def inputs(self) -> Iterator[Tensor]:
        """The copies as the model takes them."""
        return (self.normalisation.from_pixels(copy, like=copy) for copy in self.copies)


def image_settings(mean: Channels, std: Channels, max_images: int, seed: int) -> dict[str, Any]:
    """Check a constructor's arguments, and return them as the `settings` that the functions here take."""
    means, stds = map(list, Normalisation.of(mean, std))
    if max_images < MIN_IMAGES:
        raise ValueError(f"max_images must be at least {MIN_IMAGES}, got {max_images!r}.")
    return {"mean": means, "std": stds, "max_images": int(max_images), "seed": int(seed)}


def perturbed_batches(
    loader: Iterable[Any], model: nn.Module, settings: dict[str, Any], progress: bool
) -> Iterator[PerturbedBatch]:
    """One pass over `loader`, up to `max_images` labelled images, whose copies are made on the device of `model`.

    Raises a ValueError if there are too few.
    """
    from tqdm.auto import tqdm

    perturbations, limit, count = Perturbations(settings["seed"]), settings["max_images"], 0
    dataset = getattr(loader, "dataset", None)
    total = min(len(dataset), limit) if dataset is not None and hasattr(dataset, "__len__") else None
    with tqdm(total=total, desc="Fitting", unit="image", disable=not progress, leave=False) as bar:
        for batch in loader:
            images, labels, _ = split_batch(batch)
            if labels is None:
                raise ValueError("This calibrator needs labels. Yield (images, labels), or use PseudoCal.")
            labels = torch.as_tensor(labels).cpu()
            kept = (labels.reshape(len(images), -1)[:, 0] != IGNORE).nonzero()[: limit - count, 0]
            if not len(kept):
                continue
            images = to_device(images[kept], model_device(model) or images.device)
            normalisation = normalisation_of(images, settings)
            if count == 0:
                normalisation.check_range(images, "the calibrator")
            pixels = normalisation.to_pixels(images)
            yield PerturbedBatch([pixels, *perturbations.copies(pixels.clamp(0, 1))], labels[kept], normalisation)
            bar.update(len(kept))
            count += len(kept)
            if count == limit:
                break
    if count < MIN_IMAGES:
        raise ValueError(
            f"This calibrator needs at least {MIN_IMAGES} labelled images, and does better with 1,000 or more; got "
            f"{count}. With fewer, use TemperatureScaling."
        )


def normalisation_of(images: Tensor, settings: dict[str, Any]) -> Normalisation:
    """The normalisation in `settings`, once `images` are seen to have a shape and dtype that suit it."""
    if images.ndim != 4 or not images.is_floating_point():
        raise ValueError(f"The calibrator takes float batches [N, C, H, W], got {images.dtype} {list(images.shape)}.")
    normalisation = Normalisation(tuple(settings["mean"]), tuple(settings["std"]))
    normalisation.check_shape(images, "The calibrator")
    return normalisation


class PerturbedTemperature(Scaled, ImageCalibrator, kind="perturbed_temperature"):
    """Temperature scaling on a perturbed validation set (Tomani et al., arXiv 2012.10988).

    It is the baseline for `ShiftAwareTemperature`, and sees the same eleven copies of each image. It gives up
    calibration on clean images for calibration on shifted ones.

    Args:
        mean: the mean of each channel that the loader subtracts. Without it, images are taken to lie in [0, 1].
        std: the standard deviation of each channel that the loader divides by.
        max_images: fitting reads this many images at most.
        seed: seeds the perturbations.
    """

    min_rows = MIN_IMAGES

    def __init__(self, mean: Channels = None, std: Channels = None, *, max_images: int = 5000, seed: int = 0) -> None:
        super().__init__(**image_settings(mean, std, max_images, seed))

    def fit_images(self, model: nn.Module, loader: Iterable[Any], progress: bool) -> None:
        batches = perturbed_batches(loader, model, self.settings, progress)
        outputs = Outputs.joined(run_model(model, ((x, batch.labels) for batch in batches for x in batch.inputs())))
        fitted = TemperatureScaling().fit(outputs.logits, outputs.labels)  # type: ignore[arg-type]
        self.set_fitted({"inverse_temperature": fitted.inverse_temperature}, fitted.num_classes or 0)
