"""One pass over the validation images, which leaves the signals of each image's clean and perturbed views."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgr_accel._core.arrays import IGNORE, Scores
from fgr_accel.calibrators._shift._perturb import Perturbations
from fgr_accel.calibrators._shift._signals import Gaussian, margins, spectrum
from fgr_accel.calibrators._tensors import two_columns
from fgr_accel.predictions import split_batch

Observer = Callable[[Tensor], tuple[Tensor, list[Tensor]]]  # images to logits and pooled activations
FEWEST = 100
_FOR_GAUSSIANS, _FOLDS = 2000, 5


class Views(NamedTuple):
    """Tensors [V, N, ...] of V views of N images, the clean one first."""

    logits: Tensor
    signals: Tensor
    labels: Tensor  # [N]
    gaussians: list[Gaussian]
    size: Tensor  # of the images


def gather(observer: Observer, loader: Iterable[Any], settings: dict[str, Any], progress: bool) -> Views:
    """Activations are held only until the Gaussians are fitted, on the first images."""
    from tqdm.auto import tqdm

    perturb, limit = Perturbations(settings["seed"]), settings["max_images"]
    logits, spectra, distances = [], [], []
    labels: list[Tensor] = []
    held: list[list[Tensor]] = []
    gaussians: list[Gaussian] = []
    size = getattr(loader, "dataset", None)
    total = min(len(size), limit) if size is not None and hasattr(size, "__len__") else None
    with tqdm(total=total, desc="Fitting", unit="image", disable=not progress, leave=False) as bar:
        for batch in loader:
            images, target, _ = split_batch(batch)
            if target is None:
                raise ValueError("ShiftAwareTemperature needs labels. Yield (images, labels), or use PseudoCal.")
            target = torch.as_tensor(target).cpu()
            kept = (target.reshape(len(images), -1)[:, 0] != IGNORE).nonzero()[: limit - sum(map(len, labels)), 0]
            if not len(kept):
                continue
            mean, std = normalisation(settings, images)
            pixels = images[kept].float() * std + mean
            if not labels:
                _check_range(pixels, settings)
            views = (pixels, *perturb.views(pixels.clamp(0, 1)))
            seen = [observer((view - mean) / std) for view in views]
            labels.append(torch.tensor(Scores(seen[0][0], target[kept], True).check().labels))
            logits.append(torch.stack([two_columns(output).float().cpu() for output, _ in seen]))
            spectra.append(torch.stack([spectrum(view.mean(1)).cpu() for view in views]))
            pooled = [torch.stack(part).cpu() for part in zip(*(parts for _, parts in seen), strict=True)]
            if gaussians:
                distances.append(_distances(gaussians, pooled))
            else:
                held.append(pooled)
            bar.update(len(kept))
            count = sum(map(len, labels))
            if not gaussians and count >= _FOR_GAUSSIANS:
                gaussians, distances, held = *_cross_fit(held), []
            if count == limit:
                break
    if (count := sum(map(len, labels))) < FEWEST:
        raise ValueError(
            f"ShiftAwareTemperature needs at least {FEWEST} labelled images, and does better with 1,000 or more; got "
            f"{count}. With fewer, use TemperatureScaling."
        )
    if not gaussians:
        gaussians, distances = _cross_fit(held)
    joined = torch.cat(logits, dim=1)
    leads = margins(joined.flatten(0, 1)).unflatten(0, joined.shape[:2])
    signals = torch.cat([leads, torch.cat(spectra, dim=1), torch.cat(distances, dim=1)], dim=2)
    if not signals.isfinite().all():
        raise ValueError("The model gives NaN or infinite values on perturbed images. Run it in float32 or bfloat16.")
    return Views(joined, signals, torch.cat(labels), gaussians, torch.tensor(pixels.shape[2:]))


def normalisation(settings: dict[str, Any], images: Tensor) -> tuple[Tensor, Tensor]:
    channels = int(images.shape[1]) if images.ndim == 4 else 0
    if channels not in (1, 3) or not images.is_floating_point():
        raise ValueError(
            "ShiftAwareTemperature takes float batches [N, C, H, W] with 1 or 3 channels, as the model does; got "
            f"{images.dtype} {list(images.shape)}."
        )
    if {len(settings["mean"]), len(settings["std"])} - {1, channels}:
        raise ValueError(
            f"mean and std have {len(settings['mean'])} values, but the images have {channels} channel(s)."
        )
    mean, std = (torch.tensor(settings[key], dtype=torch.float32) for key in ("mean", "std"))
    return mean.to(images.device, non_blocking=True)[:, None, None], std.to(images.device, non_blocking=True)[
        :, None, None
    ]


def _check_range(pixels: Tensor, settings: dict[str, Any]) -> None:
    advice = "Give ShiftAwareTemperature the mean and std that the images are normalised with, or none for [0, 1]."
    outside = float(((pixels < -0.05) | (pixels > 1.05)).float().mean())
    if outside > 0.05:
        raise ValueError(
            f"With mean={settings['mean']} and std={settings['std']}, {outside:.0%} of the pixels lie outside their "
            f"range. {advice}"
        )
    if min(settings["mean"]) > 0 and bool(
        (pixels.amin((0, 2, 3)).cpu() >= torch.tensor(settings["mean"]) - 1e-6).all()
    ):
        warnings.warn(f"The first batch has no negative value, so it does not look normalised. {advice}", stacklevel=5)


def _distances(gaussians: Sequence[Gaussian], pooled: Sequence[Tensor]) -> Tensor:
    pairs = zip(gaussians, pooled, strict=True)
    return torch.stack([g.log_distance(rows.flatten(0, 1)).view(rows.shape[:2]) for g, rows in pairs], dim=2)


def _cross_fit(held: list[list[Tensor]]) -> tuple[list[Gaussian], list[Tensor]]:
    """An image is closer to a Gaussian that was fitted on it than a new image will be, so folds are held out."""
    gaussians, columns = [], []
    for parts in zip(*held, strict=True):
        rows = torch.cat(parts, dim=1)
        folds = torch.randperm(rows.shape[1], generator=torch.Generator().manual_seed(0)) % _FOLDS
        column = rows.new_empty(*rows.shape[:2], 1)
        for fold in range(_FOLDS):
            column[:, folds == fold] = _distances([Gaussian.fit(rows[0, folds != fold])], [rows[:, folds == fold]])
        gaussians.append(Gaussian.fit(rows[0]))
        columns.append(column)
    return gaussians, [torch.cat(columns, dim=2)]
