"""What each corruption does to float32 images [N, C, H, W], and the random draws and filters that they share."""

import math
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from fgr_accel._core.arrays import Array
from fgr_accel._core.dct import jpeg_round_trip
from fgr_accel.data._image_files import image_files
from fgr_accel.data._images import to_rgb


class Random:
    """Draws on the CPU, so that every device gets the same numbers."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.generator, self.device = torch.Generator().manual_seed(seed), device

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu").to(self.device)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return (low + (high - low) * torch.rand(shape, generator=self.generator, device="cpu")).to(self.device)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, device="cpu").to(self.device)


def luma(images: Tensor) -> Tensor:
    return images if images.shape[1] == 1 else (images * colour(images, 0.299, 0.587, 0.114)).sum(1, keepdim=True)


def colour(like: Tensor, *rgb: float) -> Tensor:
    return like.new_tensor(rgb)[:, None, None]


def along_both_axes(images: Tensor, operation: Callable[[Array], Array]) -> Tensor:
    """Apply a linear `operation` on an array's columns down and across the images, as two matrix products."""
    down, across = (images.new_tensor(operation(np.eye(size, dtype=np.float32))) for size in images.shape[-2:])
    return down @ images @ across.T


def gaussian(images: Tensor, sigma: float, mode: str = "nearest", truncate: float = 4) -> Tensor:
    from scipy.ndimage import gaussian_filter

    return along_both_axes(images, lambda eye: gaussian_filter(eye, (sigma, 0), mode=mode, truncate=truncate))


def convolve(images: Tensor, kernel: Tensor) -> Tensor:
    """Correlate each channel with a square kernel, mirroring the image at its edges."""
    rows, columns = (np.pad(np.arange(size), len(kernel) // 2, "reflect") for size in images.shape[-2:])
    channels = images.shape[1]
    return F.conv2d(images[:, :, rows][..., columns], kernel.to(images).expand(channels, 1, -1, -1), groups=channels)


def displace(images: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Each pixel from the place whole steps `down` and `across` away, which broadcast to [N, H, W]."""
    count, channels, height, width = images.shape
    rows = (torch.arange(height, device=images.device)[:, None] + down).clamp(0, height - 1)
    columns = (torch.arange(width, device=images.device) + across).clamp(0, width - 1)
    index = (rows * width + columns).reshape(count, 1, -1).expand(-1, channels, -1)
    return images.flatten(2).gather(2, index).view(images.shape)


def smear(images: Tensor, radius: int, sigma: float, degrees: Tensor) -> Tensor:
    """A one-sided Gaussian trail in each image's own direction, as ImageMagick's motion blur makes it."""
    angle = degrees.deg2rad()[:, None, None]
    weights = [math.exp(-0.5 * (step / sigma) ** 2) for step in range(min(2 * radius, math.ceil(4 * sigma)) + 1)]
    result = torch.zeros_like(images)
    for step, weight in enumerate(weights):
        offsets = ((step * part).round().long() for part in (angle.sin(), angle.cos()))
        result.add_(displace(images, *offsets), alpha=weight / sum(weights))
    return result


def zoom(images: Tensor, factor: float) -> Tensor:
    """Enlarge about the centre, keeping the size."""
    size = images.shape[-2:]
    middle = _centre(images, *(math.ceil(side / factor) for side in size))
    grown = [max(round(side * factor), whole) for side, whole in zip(middle.shape[-2:], size, strict=True)]
    return _centre(F.interpolate(middle, grown, mode="bilinear", align_corners=True), *size)


def _centre(images: Tensor, height: int, width: int) -> Tensor:
    top, left = (images.shape[2] - height) // 2, (images.shape[3] - width) // 2
    return images[..., top : top + height, left : left + width]


def gaussian_noise(images: Tensor, random: Random, spread: float) -> Tensor:
    return images + spread * random.normal(*images.shape)


def shot_noise(images: Tensor, random: Random, photons: float) -> Tensor:
    return torch.poisson((images * photons).cpu(), random.generator).to(images.device) / photons


def impulse_noise(images: Tensor, random: Random, share: float) -> Tensor:
    draw = random.uniform(0, 1, *images.shape)
    return torch.where(draw < share, (draw < share / 2).float(), images)


def speckle_noise(images: Tensor, random: Random, spread: float) -> Tensor:
    return images * (1 + spread * random.normal(*images.shape))


def brightness(images: Tensor, _: Random, rise: float) -> Tensor:
    """Raise HSV's value, which scales the channels alike."""
    value = images.amax(1, keepdim=True)
    return torch.where(value > 0, images / value, 1) * (value + rise).clamp_max(1)


def contrast(images: Tensor, _: Random, factor: float) -> Tensor:
    return images.mean((2, 3), keepdim=True).lerp(images, factor)


def saturate(images: Tensor, _: Random, factor: float, rise: float) -> Tensor:
    """Change HSV's saturation, which scales each channel's distance from the largest. Grey has the hue of red."""
    if images.shape[1] == 1:
        return images
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    hue = torch.where(chroma > 0, (value - images) / chroma, colour(images, 0, 1, 1))
    return value - hue * torch.minimum(chroma * factor + value * rise, value)


def pixelate(images: Tensor, _: Random, share: float) -> Tensor:
    def shrink_and_grow(eye: Array) -> Array:
        small = Image.fromarray(eye).resize((len(eye), max(int(len(eye) * share), 1)), Image.Resampling.BOX)
        return np.array(small.resize(eye.shape, Image.Resampling.BOX))

    return along_both_axes(images, shrink_and_grow)


def jpeg_compression(images: Tensor, _: Random, quality: int) -> Tensor:
    return jpeg_round_trip((images * 255).round(), torch.full((len(images),), quality, device="cpu"), True) / 255


def gaussian_blur(images: Tensor, _: Random, sigma: float) -> Tensor:
    return gaussian(images, sigma)


def defocus_blur(images: Tensor, _: Random, radius: float, softness: float) -> Tensor:
    """A disc with a softened rim."""
    offsets = torch.arange(-int(radius) - 1, int(radius) + 2)
    disc = (offsets[:, None] ** 2 + offsets**2 <= radius**2).float()
    kernel = gaussian(disc, softness, "constant", truncate=1 / softness)
    return convolve(images, kernel / kernel.sum())


def glass_blur(images: Tensor, random: Random, sigma: float, reach: int, rounds: int) -> Tensor:
    """Between two blurs, every pixel but the border's is replaced by a random neighbour."""
    count, _, height, width = images.shape
    inside = torch.zeros(height, width, dtype=torch.bool, device=images.device)
    inside[reach + 1 : height - reach + 1, reach + 1 : width - reach + 1] = True
    images = gaussian(images, sigma)
    for _ in range(rounds):
        images = displace(images, *(random.integers(-reach, reach, 2, count, height, width) * inside))
    return gaussian(images, sigma)


def motion_blur(images: Tensor, random: Random, radius: int, sigma: float) -> Tensor:
    return smear(images, radius, sigma, random.uniform(-45, 45, len(images)))


def zoom_blur(images: Tensor, _: Random, count: int, step: float) -> Tensor:
    return sum((zoom(images, 1 + index * step) for index in range(count)), images) / (count + 1)


def elastic_transform(images: Tensor, random: Random, size: float, smoothness: float, jitter: float) -> Tensor:
    """An affine map that moves three points by up to `jitter`, then a smooth random displacement."""
    count, _, height, width = images.shape
    side = min(height, width)
    axes = (torch.arange(length, device=images.device) for length in (width, height))
    grid = torch.stack(torch.meshgrid(*axes, indexing="xy"), -1).float()

    def sample(source: Tensor, places: Tensor) -> Tensor:
        scale = 2 / places.new_tensor([width - 1, height - 1]).clamp_min(1)
        return F.grid_sample(source, places * scale - 1, padding_mode="reflection", align_corners=True)

    corners = grid[height // 2, width // 2] + max(side // 3, 1) * grid.new_tensor([[1, 1], [1, -1], [-1, -1]])
    moved = corners + side * random.uniform(-jitter, jitter, count, 3, 2)
    inverse = torch.linalg.pinv(F.pad(moved, (0, 1), value=1).cpu()).to(corners) @ corners  # pinv needs float64
    images = sample(images, F.pad(grid, (0, 1), value=1) @ inverse[:, None])
    field = gaussian(random.uniform(-1, 1, count, 2, height, width), side * smoothness, "reflect", truncate=3)
    return sample(images, grid + side * size * field.permute(0, 2, 3, 1))


def snow(
    images: Tensor,
    random: Random,
    mean: float,
    spread: float,
    size: float,
    threshold: float,
    radius: int,
    sigma: float,
    kept: float,
) -> Tensor:
    """Streaks from the peaks of enlarged noise, over a whitened image."""
    flakes = zoom(mean + spread * random.normal(*images[:, :1].shape), size)
    flakes = smear(flakes.clamp_max(1) * (flakes >= threshold), radius, sigma, random.uniform(-135, -45, len(images)))
    return torch.maximum(images, 1.5 * luma(images) + 0.5).lerp(images, kept) + flakes + flakes.flip(2, 3)


def fog(images: Tensor, random: Random, thickness: float, decay: float) -> Tensor:
    peak = images.amax((1, 2, 3), keepdim=True)
    return (images + thickness * _clouds(images, random, decay)) * peak / (peak + thickness)


def _clouds(like: Tensor, random: Random, decay: float) -> Tensor:
    """Diamond-square fractals in [0, 1] that wrap around; each halving of the grid has 1/decay² of the roughness."""
    count, _, height, width = like.shape
    grid, roughness = like.new_zeros(count, 1, 1, 1), 1.0
    while grid.shape[2] < max(height, width, 2):
        noise = roughness * random.uniform(-1, 1, 3, *grid.shape)
        sideways, downward = grid + grid.roll(-1, 3), grid + grid.roll(-1, 2)
        centre = (sideways + sideways.roll(-1, 2)) / 4 + noise[0]
        right = (sideways + centre + centre.roll(1, 2)) / 4 + noise[1]
        below = (downward + centre + centre.roll(1, 3)) / 4 + noise[2]
        grid, roughness = F.pixel_shuffle(torch.cat([grid, right, below, centre], 1), 2), roughness / decay**2
    grid = grid - grid.amin((2, 3), keepdim=True)
    return (grid / grid.amax((2, 3), keepdim=True))[..., :height, :width]


def frost(images: Tensor, random: Random, kept: float, thickness: float, folder: Path | None) -> Tensor:
    return kept * images + thickness * (_ice(images, random) if folder is None else _crops(images, random, folder))


def _ice(like: Tensor, random: Random) -> Tensor:
    """Pale blue clouds under needles in three directions."""
    layer = 0.42 + 0.3 * _clouds(like, random, 1.3)
    for _ in range(3):
        seeds = (random.uniform(0, 1, *layer.shape) < 0.03).float()
        layer = layer + smear(seeds, 6, 4, random.uniform(0, 360, len(like)))
    return layer.clamp_max(1) * colour(like, 0.85, 0.95, 1)


def _crops(like: Tensor, random: Random, folder: Path) -> Tensor:
    photos, (height, width), crops = _photos(tuple(image_files(folder))), like.shape[2:], []
    if not photos:
        raise ValueError(f"There is no image in the frost folder {folder}.")
    for which, down, across in random.uniform(0, 1, len(like), 3).tolist():
        photo = photos[int(which * len(photos))]
        spare = len(photo) - height, photo.shape[1] - width
        if min(spare) < 0:
            photo = np.pad(photo, [(0, max(-room, 0)) for room in (*spare, 0)], "reflect")
        top, left = int(down * max(spare[0], 0)), int(across * max(spare[1], 0))
        crops.append(photo[top : top + height, left : left + width])
    return torch.from_numpy(np.stack(crops)).to(like).permute(0, 3, 1, 2) / 255


@lru_cache(1)
def _photos(files: tuple[Path, ...]) -> list[np.ndarray]:
    return [np.asarray(to_rgb(Image.open(file))) for file in files]


def spatter(
    images: Tensor, random: Random, mean: float, spread: float, size: float, threshold: float, amount: float, mud: int
) -> Tensor:
    """Drops where smoothed noise is high: brown and opaque for mud, or pale and shaded by their depth for water."""
    liquid = gaussian(mean + spread * random.normal(*images[:, :1].shape), size)
    drops = (liquid > threshold).float()
    if mud:
        cover = gaussian(drops, amount)
        return images + cover * (cover >= 0.8) * (colour(images, 63, 42, 20) / 255 - images)
    box, emboss = torch.ones(3, 3) / 9, torch.tensor([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]])
    depth = _equalise(convolve(_distance_to_rim(drops), box).floor())
    shine = liquid * drops * convolve(convolve(depth, emboss).clamp(0, 1), box)
    shine = shine / shine.amax((2, 3), keepdim=True).clamp_min(1e-12)
    return images + amount * shine * colour(images, 175, 238, 238) / 255


def _distance_to_rim(drops: Tensor) -> Tensor:
    """In king's moves, up to 20, from the nearest pixel at which the mask changes."""
    padded = F.pad(drops, (0, 1, 0, 1), mode="replicate")
    reached = ((padded[..., 1:, :-1] != drops) | (padded[..., :-1, 1:] != drops)).float()
    distance = torch.zeros_like(drops)
    for _ in range(20):
        distance += 1 - reached
        reached = F.max_pool2d(reached, 3, 1, 1)
    return distance


def _equalise(values: Tensor) -> Tensor:
    """Each value's rank in its image, from 0 to 1."""
    flat = values.flatten(1)
    ranks = torch.searchsorted(flat.sort().values, flat, right=True)
    ranks = ranks - ranks.amin(1, keepdim=True)
    return (ranks / ranks.amax(1, keepdim=True).clamp_min(1)).view(values.shape)
