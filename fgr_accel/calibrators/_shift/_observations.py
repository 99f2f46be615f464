"""One pass over the validation images, which leaves the signals of each image's clean and perturbed views."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fgr_accel._core.arrays import Scores
from fgr_accel.calibrators._shift._batches import PerturbedBatch
from fgr_accel.calibrators._shift._signals import Gaussian, margins, spectrum
from fgr_accel.calibrators._tensors import two_columns

Observer = Callable[[Tensor], tuple[Tensor, list[Tensor]]]  # images to logits and pooled activations
_FOR_GAUSSIANS, _FOLDS = 2000, 5


class Views(NamedTuple):
    """Tensors [V, N, ...] of V views of N images, the clean one first."""

    logits: Tensor
    signals: Tensor
    labels: Tensor  # [N]
    gaussians: list[Gaussian]
    size: Tensor  # of the images


def gather(observer: Observer, batches: Iterable[PerturbedBatch]) -> Views:
    """Run the model on every view. Activations are held only until the Gaussians are fitted, on the first images."""
    logits, spectra, distances, labels = [], [], [], []
    held: list[list[Tensor]] = []
    gaussians: list[Gaussian] = []
    for batch in batches:
        outputs, activations = zip(*map(observer, batch.inputs()), strict=True)
        labels.append(torch.tensor(Scores(outputs[0], batch.labels, True).check().labels))
        logits.append(torch.stack([two_columns(output).float().cpu() for output in outputs]))
        spectra.append(torch.stack([spectrum(view.mean(1)).cpu() for view in batch.views]))
        pooled = [torch.stack(layer).cpu() for layer in zip(*activations, strict=True)]
        if gaussians:
            distances.append(_distances(gaussians, pooled))
            continue
        held.append(pooled)
        if sum(map(len, labels)) >= _FOR_GAUSSIANS:
            gaussians, distances = _cross_fit(held)
            held.clear()
    if not gaussians:
        gaussians, distances = _cross_fit(held)
    joined = torch.cat(logits, dim=1)
    leads = margins(joined.flatten(0, 1)).unflatten(0, joined.shape[:2])
    signals = torch.cat([leads, torch.cat(spectra, dim=1), torch.cat(distances, dim=1)], dim=2)
    if not signals.isfinite().all():
        raise ValueError("The model gives NaN or infinite values on perturbed images. Run it in float32 or bfloat16.")
    return Views(joined, signals, torch.cat(labels), gaussians, torch.tensor(batch.views[0].shape[2:]))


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
