"""`RandomPerturbation`, a wide family of random changes to images.

Each kind takes float32 images [N, C, H, W] in [0, 1] and their random numbers. Its settings are worked out in NumPy
and sent to the device together, so it launches about ten kernels and never synchronises. Lengths are given for a side
of 32 pixels, and grow with the image.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from fgr_accel._core.dct import dct_matrices, frequencies
from fgr_accel._core.devices import send, to_device
from fgr_accel._core.limits import CORRUPTING_KINDS
from fgr_accel._core.pixels import Channels
from fgr_accel.training._augmentation import PixelAugmentation
from fgr_accel.training._distributed import process_index

Array = np.typing.NDArray[Any]

NUMBERS_PER_KIND = 8
_WAVES = 16  # along each side of a smooth field
_STARTS = 1 << 20  # places in the table of normal numbers at which a sample's noise may begin


class Draws:
    """Hands out the uniform numbers [N, NUMBERS_PER_KIND] of some samples, a column at a time."""

    def __init__(self, numbers: Array) -> None:
        self._columns = iter(numbers.T)

    def uniform(self, low: float, high: float) -> Array:
        return low + (high - low) * next(self._columns)

    def log_uniform(self, low: float, high: float) -> Array:
        return np.exp(self.uniform(math.log(low), math.log(high)))

    def starts(self) -> Array:
        return self.uniform(0, _STARTS).astype(np.int64)

    def normal(self, *shape: int) -> Array:
        """A few normal numbers [N, *shape] for each sample."""
        count = math.prod(shape)
        return _normal_table(count)[self.starts()[:, None] + np.arange(count)].reshape(-1, *shape)


def warp(images: Tensor, draws: Draws, mode: str = "bilinear") -> Tensor:
    """Move the pixels along a smooth random field."""
    waves = draws.uniform(2, 12)
    reach = draws.uniform(0.05, 0.22) / waves
    moves = _smooth_field(images, draws, 2, waves, reach) + _pixel_centres(*images.shape[2:], images.device)
    return F.grid_sample(images, moves.permute(0, 2, 3, 1), mode, padding_mode="reflection", align_corners=False)


def patches(images: Tensor, draws: Draws) -> Tensor:
    """Cover parts of the image with translucent paint, in spots or in a wide haze."""
    hardness = draws.log_uniform(1, 8)
    field = _smooth_field(images, draws, 1, draws.log_uniform(2, 24), hardness)
    threshold, opacity = _per_row(images, draws.uniform(0, 1.6) * hardness, draws.uniform(0.3, 0.9))
    paint = draws.uniform(0, 1)[:, None] + 0.1 * draws.normal(images.shape[1])
    return images.lerp(send(paint, images.device)[..., None, None], field.sub_(threshold).sigmoid_().mul_(opacity))


def low_pass(images: Tensor, draws: Draws) -> Tensor:
    """Weaken the high frequencies, with a random cut-off, steepness and aspect ratio."""
    cutoff, stretch = draws.log_uniform(0.25 / _growth(images) ** 0.7, 0.8), draws.log_uniform(0.6, 1 / 0.6)
    tall, wide, steepness = _per_row(images, (cutoff * stretch) ** -2, (cutoff / stretch) ** -2, draws.uniform(1, 3))
    down, across = _squared_frequencies(*images.shape[2:], images.device)
    damping = (down * tall).addcmul(across, wide).pow_(steepness).add_(1)
    rows, columns = dct_matrices(images)
    return rows.T @ (rows @ images @ columns.T).div_(damping) @ columns


def colour(images: Tensor, draws: Draws) -> Tensor:
    """Change the saturation, and give each channel its own gamma."""
    (saturation,) = _per_row(images, draws.uniform(0, 1.8) ** 2)
    gamma = np.exp(draws.uniform(-0.7, 0.7)[:, None] + 0.15 * draws.normal(images.shape[1]))
    saturated = images.mean(1, keepdim=True).lerp(images, saturation).clamp_(0, 1)
    return saturated.pow_(send(gamma, images.device)[..., None, None])


def gain(images: Tensor, draws: Draws) -> Tensor:
    """Scale the values about the image's mean grey level, and move that level."""
    factor, offset = _per_row(images, draws.log_uniform(0.2, 1.8), draws.uniform(-0.2, 0.2))
    return images.mean((1, 2, 3), keepdim=True).lerp(images, factor).add_(offset)


def noise(images: Tensor, draws: Draws) -> Tensor:
    """Add grey or coloured noise with a random spectrum, from fine grain to blotches."""
    channels, height, width = images.shape[1:]
    # A grey sample reads the same numbers for each of its channels.
    stride = np.where(draws.uniform(0, 1) < 0.3, 0, height * width)
    starts = torch.from_numpy(draws.starts()[:, None] + stride[:, None] * np.arange(channels))
    table, positions = _noise_source(channels, height, width, images.device)
    white = table[to_device(starts, images.device)[..., None, None] + positions]
    level = draws.uniform(0.01, 0.13) * _growth(images) ** 0.4
    exponent, size = _per_row(images, draws.uniform(-0.35, 0.35), level * math.sqrt(height * width))
    down, across = _squared_frequencies(height, width, images.device)
    spectrum = (down + across).add_(min(height, width) ** -2).pow(exponent)
    spectrum.mul_(size / torch.linalg.vector_norm(spectrum, dim=(2, 3), keepdim=True))
    rows, columns = dct_matrices(images)
    return (rows.T @ white.mul_(spectrum) @ columns).add_(images)


def blocks(images: Tensor, draws: Draws) -> Tensor:
    """Round the DCT coefficients of 8×8 blocks to one random step, which leaves ringing and block edges."""
    (step,) = _per_row(images, draws.log_uniform(0.06, 0.35) * _growth(images) ** 0.3)
    rows, columns = dct_matrices(images, block=8)
    return rows.T @ (rows @ images @ columns.T).div_(step).round_().mul_(step) @ columns


def posterise(images: Tensor, draws: Draws) -> Tensor:
    """Keep only a few levels in each channel."""
    (steps,) = _per_row(images, np.floor(draws.log_uniform(4, 16)))
    return (images * steps).round_().div_(steps)


def random_convolution(images: Tensor, draws: Draws) -> Tensor:
    """Give the shapes new colours and textures, by one random convolution that is repeated (arXiv 2304.00424)."""
    count, channels, height, width = images.shape
    taper = np.exp(-np.array([1, 0, 1]) / (2 * draws.uniform(0.01, 1)[:, None] ** 2))
    window = taper[:, None, None, :, None] * taper[:, None, None, None, :]
    kernels = send((draws.normal(channels, channels, 3, 3) * window).reshape(-1, channels, 3, 3), images.device)
    contrast = np.stack([draws.normal(channels).ravel(), 0.5 * draws.normal(channels).ravel()])
    # The last round ends in (tanh(x) + 1) / 2, which is sigmoid(2x).
    early, last = send(np.stack([contrast, 2 * contrast]), images.device)
    reach, planes = _stroke(images), (images - 0.5).reshape(1, count * channels, height, width)
    for (scale, shift), squash in ((early, torch.tanh), (early, torch.tanh), (last, torch.sigmoid)):
        planes = F.conv2d(planes, kernels, padding=reach, dilation=reach, groups=count)
        planes = squash(torch.group_norm(planes, count * channels, scale, shift))
    return planes.reshape(images.shape)


def stain(images: Tensor, draws: Draws) -> Tensor:
    """Change the amount and the hue of each dye, by a random affine map of the optical densities."""
    channels, spread = images.shape[1], draws.uniform(0.05, 0.3)[:, None, None]
    amount = draws.log_uniform(0.6, 1 / 0.6)[:, None, None]
    mixing = send(amount * (np.eye(channels) + spread * draws.normal(channels, channels)), images.device)
    tint = send(spread / 2 * draws.normal(channels, 1), images.device)
    return tint.baddbmm(mixing, images.clamp_min(1 / 255).log_().flatten(2)).exp_().view(images.shape)


def outline(images: Tensor, draws: Draws) -> Tensor:
    """Draw the strong edges in black, on white or on a paler copy of the image."""
    reach = _stroke(images)
    gradients = F.conv2d(
        F.pad(images, (reach,) * 4, "replicate"), _sobel(images.shape[1], images.device), dilation=reach
    )
    edges = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
    threshold, hardness, colouring = draws.uniform(1, 2.8), draws.uniform(2, 6), draws.uniform(-1, 1).clip(0)
    offset, scale, floor, kept = _per_row(images, threshold * hardness, -1 / hardness, -1e-3 / hardness, colouring)
    # sigmoid(hardness × (threshold − edges / their mean)), with a floor under the mean for a blank image.
    paper = offset.addcdiv(edges, floor.addcmul(edges.mean((2, 3), keepdim=True), scale)).sigmoid_()
    return paper.lerp(paper * images, kept)


KINDS: dict[str, Callable[[Tensor, Draws], Tensor]] = {
    kind.__name__: kind
    for kind in (warp, patches, low_pass, colour, gain, noise, blocks, posterise, stain, random_convolution, outline)
}


_STYLE_ODDS = 3  # a kind that changes the style is drawn this many times as often as another
_SMALLEST_STYLED = 64  # pixels of the shorter side; smaller images lose too much of their shapes


def default_kinds(side: int) -> tuple[str, ...]:
    """The kinds that suit images with this shorter side."""
    return tuple(KINDS) if side >= _SMALLEST_STYLED else CORRUPTING_KINDS


class RandomPerturbation(PixelAugmentation):
    """Change each image in one of eleven random ways, at a random strength that follows the image's size.

    Pass it to `GradientRectifier`, or call it as a transform on a PIL image or on a tensor [..., C, H, W] with 1 or
    3 channels. It runs on the tensor's device, and passes no gradient. In `v2.Compose` a `Mask` follows its image.
    With boxes or keypoints, leave `warp` out of `kinds`; it refuses them.

    The kinds are:

    - `warp` moves the pixels along a smooth field, and `patches` covers parts with translucent paint, in spots or as a
      haze. Both keep their size relative to the image's side.
    - `low_pass` weakens high frequencies. On larger images it is wider in pixels, and milder relative to the side.
    - `colour` changes the saturation and each channel's gamma. `gain` scales the values about the mean grey level, and
      moves that level. `posterise` keeps 5 to 16 levels in each channel.
    - `noise` adds grey or coloured noise with a random spectrum, and `blocks` rounds the DCT coefficients of 8 × 8
      blocks. Both are stronger on larger images.
    - Three kinds change the style, and each is drawn three times as often as another. `stain` changes the amount and
      hue of the dyes, `random_convolution` gives the shapes new colours and textures, and `outline` draws the edges in
      black. By default they apply only to images whose shorter side has 64 pixels or more.

    In the rectifier, an image's change follows from the seed, the step and the image's place in the global batch. So a
    resumed run sees the same images, and processes see different ones.

    Args:
        mean: the mean that float tensors are normalised with, as one number or one for each channel. Without it a
            float tensor is taken to lie in [0, 1]. It does not apply to uint8 tensors or PIL images.
        std: the standard deviation that goes with `mean`.
        kinds: the names of the kinds to draw from. The default is all of `RandomPerturbation.KINDS` that suit the
            image's size. Where the colour decides the label, leave out "colour" and the three kinds of style.
        p: as a transform, the probability that an image is changed. The random numbers then come from torch's
            global generator and the process's rank. The rectifier has `rho` and `seed` instead.

    Examples:
        >>> augmentation = RandomPerturbation(kinds=["noise", "low_pass"])
        >>> augmentation(torch.rand(8, 3, 32, 32)).shape
        torch.Size([8, 3, 32, 32])
    """

    KINDS = tuple(KINDS)
    _default_rho = 0.6
    _numbers_per_image = 2 + NUMBERS_PER_KIND  # whether the sample is changed, its kind, and that kind's settings

    def __init__(
        self,
        mean: Channels = None,
        std: Channels = None,
        kinds: str | Iterable[str] | None = None,
        p: float = 1.0,
    ) -> None:
        super().__init__(mean, std, p)
        self._follows_size = kinds is None
        if kinds is None:
            kinds = self.KINDS
        names = [kinds] if isinstance(kinds, str) else list(kinds)
        if not names or not set(names) <= set(self.KINDS):
            raise ValueError(f"kinds must name one or more of {', '.join(self.KINDS)}; got {names}.")
        self.kinds = tuple(name for name in self.KINDS if name in names)

    def extra_repr(self) -> str:
        return f"mean={self.mean}, std={self.std}, kinds={None if self._follows_size else self.kinds}, p={self.p}"

    def _draw(self, count: int) -> np.ndarray:
        # Processes that share a global seed must still differ.
        random = np.random.default_rng([int(torch.randint(1 << 62, (), device="cpu")), process_index()])
        return random.random((count, self._numbers_per_image))

    def _change_opaque(self, image: Image.Image, uniform: np.ndarray) -> Image.Image:
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None]
        return Image.fromarray(self._change(pixels, uniform)[0].byte().permute(1, 2, 0).squeeze(2).numpy())

    def _for_shape(self, uniform: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """For a small image, the number that picks the kind is scaled down, so that it stops short of the styles."""
        if not self._follows_size:
            return uniform
        scaled = uniform.copy()
        scaled[:, 1] *= len(_lots(default_kinds(min(shape[-2:])))) / len(_lots(self.kinds))
        return scaled

    def _kind_index(self, uniform: np.ndarray) -> np.ndarray:
        lots = _lots(self.kinds)
        return lots[(uniform[:, 0] * len(lots)).astype(np.int64)]

    def _change_frames(self, images: Tensor, uniform: np.ndarray) -> Tensor:
        """An image's result depends on its own numbers alone. The images of each kind are changed together."""
        kind_of_row = self._kind_index(uniform)
        order = np.argsort(kind_of_row, kind="stable")
        there, back = to_device(torch.from_numpy(np.stack([order, order.argsort()])), images.device)
        pixels = self._normalisation.to_pixels(images[there]).clamp_(0, 1).contiguous()
        groups = pixels.split(np.bincount(kind_of_row, minlength=len(self.kinds)).tolist())
        changed = [
            KINDS[name](group, Draws(uniform[kind_of_row == index, 1:]))
            for index, (name, group) in enumerate(zip(self.kinds, groups, strict=True))
            if len(group)
        ]
        return self._normalisation.from_pixels(torch.cat(changed)[back].clamp_(0, 1), like=images)

    def _move_along(self, target: Tensor, batch_shape: tuple[int, ...], uniform: np.ndarray) -> Tensor:
        from torchvision import tv_tensors

        if "warp" in self.kinds and isinstance(target, tv_tensors.BoundingBoxes | tv_tensors.KeyPoints):
            raise TypeError(
                f'The kind "warp" moves pixels, and cannot move {type(target).__name__} along. Leave it out with '
                'kinds=[kind for kind in RandomPerturbation.KINDS if kind != "warp"].'
            )
        if "warp" not in self.kinds or not isinstance(target, tv_tensors.Mask) or not target.numel():
            return target
        if target.shape[:-2][: len(batch_shape)] != batch_shape:
            raise ValueError(f"A batch {list(batch_shape)} needs a mask for each image, got {list(target.shape)}.")
        masks = target.as_subclass(Tensor).reshape(len(uniform), -1, *target.shape[-2:]).clone()
        is_warped = (uniform[:, 0] < self.p) & (self._kind_index(uniform[:, 1:]) == self.kinds.index("warp"))
        for index in np.flatnonzero(is_warped):
            with torch.autocast(masks.device.type, enabled=False):
                masks[index] = warp(masks[index][None].float(), Draws(uniform[[index], 2:]), "nearest")[0]
        return masks.view(target.shape).as_subclass(type(target))


def _lots(kinds: Sequence[str]) -> Array:
    """Each kind's position in `kinds`, repeated as often as its odds of being drawn."""
    return np.repeat(np.arange(len(kinds)), [1 if name in CORRUPTING_KINDS else _STYLE_ODDS for name in kinds])


def _growth(images: Tensor) -> float:
    """The images' shorter side, as a multiple of 32 pixels."""
    return min(images.shape[2:]) / 32


def _stroke(images: Tensor) -> int:
    """How many pixels apart the taps of a 3×3 kernel lie: one for each 96 pixels of the shorter side."""
    return max(min(images.shape[2:]) // 96, 1)


@lru_cache(8)
def _sobel(channels: int, device: torch.device) -> Tensor:
    """Kernels [2C, C, 3, 3] for each channel's gradient, down and across."""
    down = np.outer([-1, 0, 1], [1, 2, 1])
    return send(np.einsum("oi,dyx->odiyx", np.eye(channels), [down, down.T]).reshape(-1, channels, 3, 3), device)


def _per_row(images: Tensor, *settings: Array) -> tuple[Tensor, ...]:
    """Each setting [N] as a tensor [N, 1, 1, 1] on the images' device, in one copy."""
    return send(np.stack(settings), images.device)[..., None, None, None].unbind()


def _smooth_field(images: Tensor, draws: Draws, channels: int, waves: Array, deviation: Array) -> Tensor:
    """Random fields [N, channels, H, W] with about `waves` half-waves along a side."""
    index = np.arange(_WAVES)
    envelope = np.exp(-(index[:, None] ** 2 + index**2) / waves[:, None, None] ** 2)
    envelope[:, 0, 0] = 0
    envelope *= (2 * deviation / np.linalg.norm(envelope, axis=(1, 2)))[:, None, None]
    weights = send(draws.normal(channels, _WAVES, _WAVES) * envelope[:, None], images.device)
    rows, columns = (_cosines(side, images.device) for side in images.shape[2:])
    return rows.T @ weights @ columns


@lru_cache(32)
def _cosines(side: int, device: torch.device) -> Tensor:
    return send(np.cos(np.pi * np.arange(_WAVES)[:, None] * (np.arange(side) + 0.5) / side), device)


@lru_cache(16)
def _squared_frequencies(height: int, width: int, device: torch.device) -> list[Tensor]:
    return [axis.float().square() for axis in frequencies(height, width, device)]


@lru_cache(16)
def _pixel_centres(height: int, width: int, device: torch.device) -> Tensor:
    """The grid [2, H, W] with which `grid_sample` changes nothing."""
    return send(np.stack(np.meshgrid(*((2 * np.arange(n) + 1) / n - 1 for n in (width, height)))), device)


@cache
def _normal_numbers(length: int) -> Array:
    return np.random.default_rng(0).standard_normal(length, dtype=np.float32)


def _normal_table(count: int) -> Array:
    """Fixed normal numbers, enough to read `count` of them from any start. A longer table begins with a shorter one.

    Reading a random stretch of it needs no generator on the device, and gives the same noise on every device.
    """
    return _normal_numbers(1 << (_STARTS + count).bit_length())


@lru_cache(4)
def _noise_source(channels: int, height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The table of normal numbers on the device, and each pixel's position [H, W] in a stretch of it."""
    table = to_device(torch.from_numpy(_normal_table(channels * height * width)), device)
    return table, torch.arange(height * width, device=device).view(height, width)
