"""The filter as a transform for PIL images and tensors."""

import io
import math
import warnings
from collections.abc import Iterable
from numbers import Integral
from typing import Any, Literal, TypeVar

import torch
from PIL import Image
from torch import Tensor, nn

from fgr_accel._core.dct import jpeg_round_trip

Picture = TypeVar("Picture", Tensor, Image.Image)


class DCTLowPass(nn.Module):
    """Remove fine detail as JPEG does: YCbCr, 8×8 DCT, quantisation, and back.

    Call it on a PIL image, or on a tensor [..., C, H, W] with 1 or 3 channels. A tensor keeps its shape, dtype
    and device, and is not changed in place. The filter passes no gradient.

    Args:
        quality: JPEG quality from 1 (strongest) to 100, or several, one of which is drawn for each image.
        mean, std: the normalisation of float tensors, undone before the filter and redone after it. Without
            them a float tensor is taken to lie in [0, 1]. They do not apply to uint8 tensors or PIL images.
        p: the probability that an image is filtered. Like the quality, it is drawn from torch's global generator.
        subsampling: "4:2:0" halves the resolution of the colour planes, as the FGR authors' code does.
    """

    def __init__(
        self,
        quality: int | Iterable[int] = (15, 18, 25),
        mean: float | Iterable[float] | None = None,
        std: float | Iterable[float] | None = None,
        p: float = 1.0,
        *,
        subsampling: Literal["4:2:0", "4:4:4"] = "4:2:0",
    ) -> None:
        super().__init__()
        qualities = _values(quality)
        if not qualities or not all(isinstance(q, Integral) and 1 <= int(q) <= 100 for q in qualities):
            raise ValueError(f"quality must be one or more whole numbers from 1 to 100, got {quality!r}.")
        if not 0 <= p <= 1:
            raise ValueError(f"p is a probability and must lie in [0, 1], got {p!r}.")
        if subsampling not in ("4:2:0", "4:4:4"):
            raise ValueError(f'subsampling must be "4:2:0" or "4:4:4", got {subsampling!r}.')
        if (mean is None) != (std is None):
            raise ValueError("Give both mean and std, or neither for images in [0, 1].")
        self.quality = tuple(int(q) for q in qualities)
        self.mean = None if mean is None else tuple(map(float, _values(mean)))
        self.std = None if std is None else tuple(map(float, _values(std)))
        if self.std is not None and not all(0 < value < math.inf for value in self.std):
            raise ValueError(f"std must be positive, got {std!r}.")
        self.p = p
        self.subsampling = subsampling

    def extra_repr(self) -> str:
        return f"quality={self.quality}, mean={self.mean}, std={self.std}, p={self.p}, subsampling={self.subsampling!r}"

    def forward(self, images: Picture) -> Picture:
        if isinstance(images, Image.Image):
            rows, quality = self._choose(self._draw(1), self.p)
            return self._filter_pil(images, int(quality)) if len(rows) else images
        self._check_shape(images)
        batch = images.reshape(math.prod(images.shape[:-3]), *images.shape[-3:])
        batch = self._filter_rows(batch, *self._choose(self._draw(len(batch)), self.p)).reshape(images.shape)
        return batch.as_subclass(type(images))

    def _draw(self, count: int) -> Tensor:
        certain = self.p == 1 and len(self.quality) == 1
        return (torch.zeros if certain else torch.rand)(count, 2, device="cpu")

    def _choose(self, uniform: Tensor, share: float) -> tuple[Tensor, Tensor]:
        """The rows to filter and their qualities, from two uniform numbers per image."""
        rows = (uniform[:, 0] < share).nonzero()[:, 0]
        return rows, torch.tensor(self.quality, device="cpu")[(uniform[rows, 1] * len(self.quality)).long()]

    def _filter_pil(self, image: Image.Image, quality: int) -> Image.Image:
        if image.mode == "F" or image.mode.startswith("I"):
            raise ValueError(f"The filter takes 8-bit images, got mode {image.mode!r}. Scale it to mode 'L' first.")
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        buffer = io.BytesIO()
        image.convert(mode).save(buffer, "JPEG", quality=quality, subsampling=self.subsampling)
        result = Image.open(buffer).convert(mode)
        if alpha is not None:
            result.putalpha(alpha)
        return result

    def _filter_rows(self, images: Tensor, rows: Tensor, quality: Tensor) -> Tensor:
        """A copy of `images` [N, C, H, W] in which `rows` are filtered; `images` itself if there are none."""
        if not len(rows):
            return images
        rows = rows.to(images.device, non_blocking=True)
        with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            offset, scale = self._pixel_scale(images)
            pixels = (images[rows].float() * scale + offset).round_().clamp_(0, 255)
            pixels = jpeg_round_trip(pixels, quality, self.subsampling == "4:2:0")
            filtered = ((pixels - offset) / scale).to(images.dtype)
        result = images.clone()
        result[rows] = filtered
        return result

    def _pixel_scale(self, images: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """The offset and scale that take `images` to the range 0 to 255."""
        if images.dtype == torch.uint8:
            return 0.0, 1.0
        if self.mean is None:
            return 0.0, 255.0
        offset, scale = (
            (255 * torch.tensor(values, dtype=torch.float32, device="cpu")).to(images.device, non_blocking=True)
            for values in (self.mean, self.std)
        )
        return offset[:, None, None], scale[:, None, None]

    def _check_shape(self, images: Any) -> None:
        if not isinstance(images, Tensor) or not (images.is_floating_point() or images.dtype == torch.uint8):
            kind = images.dtype if isinstance(images, Tensor) else type(images).__name__
            raise TypeError(f"DCTLowPass takes a PIL image or a uint8 or float tensor, got {kind}. Convert it first.")
        if images.ndim < 3 or images.shape[-3] not in (1, 3):
            raise ValueError(
                f"DCTLowPass takes tensors shaped [..., C, H, W] with 1 or 3 channels, got {list(images.shape)}. "
                "If the channels come last, permute them."
            )
        for name, values in (("mean", self.mean), ("std", self.std)):
            if images.is_floating_point() and values is not None and len(values) not in (1, images.shape[-3]):
                raise ValueError(f"{name} has {len(values)} values, but the images have {images.shape[-3]} channel(s).")

    def _check_range(self, images: Tensor) -> None:
        """Refuse a batch that clamping to the pixel range would ruin. Reads from the device."""
        offset, scale = self._pixel_scale(images)
        pixels = images.detach()[..., ::2, ::2].float() * scale + offset
        outside = float(((pixels < -12) | (pixels > 267)).float().mean())
        if outside > 0.2:  # random erasing with noise alone puts up to a tenth of the values outside
            raise ValueError(
                f"The batch's range does not fit the filter's mean={self.mean} and std={self.std}: {outside:.0%} of "
                "its values would be clamped. Give DCTLowPass the mean and std that the images are normalised with."
            )
        if self.mean is not None and min(self.mean) > 0 and images.is_floating_point() and images.min() >= 0:
            warnings.warn(
                f"The batch has no negative value, so it does not look normalised with mean={self.mean}. "
                "For images in [0, 1], give DCTLowPass no mean and std.",
                stacklevel=2,
            )


def _values(value: Any) -> list[Any]:
    value = value.reshape(-1).tolist() if hasattr(value, "reshape") else value
    return list(value) if isinstance(value, Iterable) else [value]
