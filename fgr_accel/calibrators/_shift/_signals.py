"""The few numbers for each image that its temperature is a function of."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

BANDS, _RANK = 8, 64


def dct_matrix(size: int, device: torch.device) -> Tensor:
    """Orthonormal, with one frequency a row."""
    index = torch.arange(size, device=device)
    # The angle is reduced in integers, where it is exact.
    angle = (2 * index + 1) * index[:, None] % (4 * size) * (math.pi / (2 * size))
    return angle.cos() * torch.where(index[:, None] == 0, math.sqrt(1 / size), math.sqrt(2 / size))


def frequencies(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The vertical and horizontal frequency of each DCT coefficient, where 1 is the highest possible."""
    down, across = (torch.arange(size, device=device) / size for size in (height, width))
    return down[:, None], across[None]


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
