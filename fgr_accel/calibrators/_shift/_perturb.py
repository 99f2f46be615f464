"""Random ways to spoil images in [0, 1], each at a strength drawn for every image. None is a benchmark's corruption."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from fgr_accel._core.dct import jpeg_round_trip
from fgr_accel._core.devices import to_device
from fgr_accel.calibrators._shift._signals import dct_matrix, frequencies


class Perturbations:
    """Draws are made on the CPU, so they are the same on any device."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def views(self, images: Tensor) -> Iterator[Tensor]:
        """One copy of the batch for each kind, and one with two kinds, all rounded to 8 bits."""
        plain = [self.low_pass, self.gain, self.noise, self.jpeg, self.colour]
        first, second = (plain[index] for index in torch.randperm(len(plain), generator=self.generator)[:2])
        both = lambda images: second(first(images).clamp(0, 1))  # noqa: E731
        for kind in (*plain, self.patches, self.warp, self.outlines, self.posterise, both):
            yield (kind(images).clamp(0, 1) * 255).round() / 255

    def low_pass(self, images: Tensor) -> Tensor:
        (down, across), stretch = _frequencies(images), self._uniform(images, -0.5, 0.5).exp()
        radius = ((down * stretch) ** 2 + (across / stretch) ** 2).sqrt()
        cutoff = self._log_uniform(images, min(4 / min(images.shape[2:]), 0.5), 0.9)
        rows, columns = (dct_matrix(size, images.device) for size in images.shape[2:])
        return rows.T @ (rows @ images @ columns.T / (1 + (radius / cutoff) ** self._uniform(images, 2, 6))) @ columns

    def gain(self, images: Tensor) -> Tensor:
        mean = images.mean((2, 3), keepdim=True)
        return mean + (images - mean) * self._uniform(images, -2, 0.6).exp()

    def noise(self, images: Tensor) -> Tensor:
        """Grey or coloured, with a spectrum from blue to brown."""
        white, (down, across) = self._normal(images, *images.shape[1:]), _frequencies(images)
        white = torch.where(self._uniform(images, 0, 1) < 0.5, white[:, :1], white)
        radius = (down**2 + across**2).sqrt() + 1 / min(images.shape[2:])
        rows, columns = (dct_matrix(size, images.device) for size in images.shape[2:])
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


def _frequencies(images: Tensor) -> tuple[Tensor, Tensor]:
    return frequencies(images.shape[2], images.shape[3], images.device)
