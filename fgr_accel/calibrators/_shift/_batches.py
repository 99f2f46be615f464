"""Reads labelled validation images, and yields each batch with its perturbed views."""

import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import IGNORE
from fgr_accel._core.devices import to_device
from fgr_accel._core.inference import model_device, split_batch
from fgr_accel.calibrators._shift._perturb import Perturbations

MIN_IMAGES = 100
Channels = float | Iterable[float] | None


class PerturbedBatch(NamedTuple):
    """Views [N, C, H, W] of a batch in [0, 1], the clean one first, with its labels [N] and its normalisation."""

    views: list[Tensor]
    labels: Tensor
    mean: Tensor
    std: Tensor

    def inputs(self) -> Iterator[Tensor]:
        """The views as the model takes them."""
        return ((view - self.mean) / self.std for view in self.views)


def image_settings(mean: Channels, std: Channels, max_images: int, seed: int) -> dict[str, Any]:
    """Check a constructor's arguments, and return them as the `settings` that the functions here take."""
    if (mean is None) != (std is None):
        raise ValueError("Give both mean and std, or neither for images in [0, 1].")
    means, stds = [0.0], [1.0]
    if mean is not None:
        means, stds = (torch.as_tensor(values, dtype=torch.float64).flatten().tolist() for values in (mean, std))
    if not all(0 < value < math.inf for value in stds):
        raise ValueError(f"std must be positive, got {std!r}.")
    if max_images < MIN_IMAGES:
        raise ValueError(f"max_images must be at least {MIN_IMAGES}, got {max_images!r}.")
    return {"mean": means, "std": stds, "max_images": int(max_images), "seed": int(seed)}


def perturbed_batches(
    loader: Iterable[Any], model: nn.Module, settings: dict[str, Any], progress: bool
) -> Iterator[PerturbedBatch]:
    """One pass over `loader`, up to `max_images` labelled images, whose views are made on the device of `model`.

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
            images = images[kept].float() if images.is_floating_point() else images
            images = to_device(images, model_device(model) or images.device)
            mean, std = normalisation(settings, images)
            pixels = images * std + mean
            if count == 0:
                _check_range(pixels, settings)
            yield PerturbedBatch([pixels, *perturbations.views(pixels.clamp(0, 1))], labels[kept], mean, std)
            bar.update(len(kept))
            count += len(kept)
            if count == limit:
                break
    if count < MIN_IMAGES:
        raise ValueError(
            f"This calibrator needs at least {MIN_IMAGES} labelled images, and does better with 1,000 or more; got "
            f"{count}. With fewer, use TemperatureScaling."
        )


def normalisation(settings: dict[str, Any], images: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and std as [C, 1, 1], on the device of `images`."""
    channels = int(images.shape[1]) if images.ndim == 4 else 0
    if channels not in (1, 3) or not images.is_floating_point():
        raise ValueError(
            "The calibrator takes float batches [N, C, H, W] with 1 or 3 channels, as the model does; got "
            f"{images.dtype} {list(images.shape)}."
        )
    if {len(settings["mean"]), len(settings["std"])} - {1, channels}:
        raise ValueError(
            f"mean and std have {len(settings['mean'])} values, but the images have {channels} channel(s)."
        )
    mean, std = (torch.tensor(settings[key], dtype=torch.float32)[:, None, None] for key in ("mean", "std"))
    return to_device(mean, images.device), to_device(std, images.device)


def _check_range(pixels: Tensor, settings: dict[str, Any]) -> None:
    advice = "Give the calibrator the mean and std that the images are normalised with, or none for [0, 1]."
    outside = float(((pixels < -0.05) | (pixels > 1.05)).float().mean())
    if outside > 0.05:
        raise ValueError(
            f"With mean={settings['mean']} and std={settings['std']}, {outside:.0%} of the pixels lie outside their "
            f"range. {advice}"
        )
    never_negative = (pixels.amin((0, 2, 3)).cpu() >= torch.tensor(settings["mean"]) - 1e-6).all()
    if min(settings["mean"]) > 0 and never_negative:
        warnings.warn(f"The first batch has no negative value, so it does not look normalised. {advice}", stacklevel=5)
