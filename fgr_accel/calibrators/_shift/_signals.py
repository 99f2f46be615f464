"""The few numbers for each image that its temperature is a function of, and the pass that gathers them for a fit."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fgr_accel._core.arrays import Scores, two_columns
from fgr_accel._core.dct import dct_matrix, frequencies
from fgr_accel.calibrators._shift._perturb import PerturbedBatch

BANDS, _RANK = 8, 64
Observer = Callable[[Tensor], tuple[Tensor, list[Tensor]]]  # images to logits and pooled activations
_FOR_GAUSSIANS, _FOLDS = 2000, 5


def spectrum(grey: Tensor) -> Tensor:
    """The log of the mean energy in each radial band [N, 8] of images [N, H, W]."""
    make = _spectrum_matrices if torch.compiler.is_compiling() else _kept_matrices
    rows, columns, bands = make(grey.shape[1], grey.shape[2], grey.device)
    return ((rows @ grey @ columns.T).square().flatten(1) @ bands.T + 1e-6).log()


def _spectrum_matrices(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    down, across = frequencies(height, width, device)
    radius = (down**2 + across**2).sqrt().flatten()
    band = (radius * BANDS + 1e-4).floor().clamp_max(BANDS - 1)
    inside = (band == torch.arange(BANDS, device=device)[:, None]) & (radius > 0)
    return dct_matrix(height, device), dct_matrix(width, device), inside / inside.sum(1, keepdim=True).clamp_min(1)


_kept_matrices = functools.lru_cache(4)(_spectrum_matrices)


def margins(logits: Tensor) -> Tensor:
    """How far the top logit is above the next three and the mean, on a log scale."""
    top = logits.topk(min(4, logits.shape[1])).values
    mean_gap = (top[:, :1] - logits).clamp_max(1e3).mean(1, keepdim=True)
    return torch.cat([(top[:, :1] - top[:, 1:]).clamp_max(1e3), mean_gap], dim=1).log1p()


class Gaussian(NamedTuple):
    """Standardised activations, with a variance for each leading direction and one for all the rest."""

    centre: Tensor
    scale: Tensor
    directions: Tensor
    variances: Tensor

    @classmethod
    def fit(cls, rows: Tensor) -> "Gaussian":
        centre, variance = rows.mean(0), rows.var(0)
        scale = (variance + 0.05 * variance.mean() + 1e-12).sqrt()  # a channel that is nearly dead must not dominate
        rows, rank = (rows - centre) / scale, min(_RANK, len(rows) // 4, rows.shape[1] - 1)
        wide = len(rows) < rows.shape[1]
        variances, vectors = torch.linalg.eigh((rows @ rows.T if wide else rows.T @ rows).double() / len(rows))
        variances, vectors = variances.flip(0).float(), vectors.flip(1)[:, :rank].float()
        directions = torch.nn.functional.normalize(rows.T @ vectors, dim=0) if wide else vectors
        rest = variances[rank:].sum() / (rows.shape[1] - rank)
        return cls(centre, scale, directions, torch.cat([variances[:rank], rest[None]]).clamp_min(0) + 1e-3)

    def log_distance(self, rows: Tensor) -> Tensor:
        """The log of the squared Mahalanobis distance per channel."""
        rows = (rows - self.centre) / self.scale
        leading = (rows @ self.directions).square()
        rest = (rows.square().sum(1) - leading.sum(1)).clamp_min(0)
        return (((leading / self.variances[:-1]).sum(1) + rest / self.variances[-1]) / rows.shape[1] + 1e-6).log()


class Observations(NamedTuple):
    """Tensors [V, N, ...] of V copies of N images, the clean one first."""

    logits: Tensor
    signals: Tensor
    labels: Tensor  # [N]
    gaussians: list[Gaussian]
    size: Tensor  # of the images


def gather(observer: Observer, batches: Iterable[PerturbedBatch]) -> Observations:
    """Run the model on every copy. Activations are held only until the Gaussians are fitted, on the first images."""
    logits, spectra, distances, labels = [], [], [], []
    held: list[list[Tensor]] = []
    gaussians: list[Gaussian] = []
    for batch in batches:
        outputs, activations = zip(*map(observer, batch.inputs()), strict=True)
        labels.append(torch.tensor(Scores(outputs[0], batch.labels, True).check().labels))
        logits.append(torch.stack([two_columns(output).float().cpu() for output in outputs]))
        spectra.append(torch.stack([spectrum(copy.mean(1)).cpu() for copy in batch.copies]))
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
    return Observations(joined, signals, torch.cat(labels), gaussians, torch.tensor(batch.copies[0].shape[2:]))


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
