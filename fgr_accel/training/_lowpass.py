"""The filter as a transform for PIL images and tensors."""

import io
from collections.abc import Iterable
from numbers import Integral
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fgr_accel._core.dct import jpeg_round_trip
from fgr_accel._core.pixels import Channels, as_list
from fgr_accel.training._augmentation import PixelAugmentation


class DCTLowPass(PixelAugmentation):
    """Remove fine detail as JPEG does: YCbCr, 8×8 DCT, quantisation, and back.

    Call it on a PIL image, or on a tensor [..., C, H, W] with 1 or 3 channels. A tensor keeps its shape, dtype
    and device, and is not changed in place. The filter passes no gradient. In `v2.Compose`, labels, masks and boxes
    pass through.

    A PIL image goes through libjpeg. Its alpha is kept, and a palette or CMYK image comes back as RGB. A tensor gets
    the same arithmetic in torch. On photographs the two differ by less than half a grey level on average.

    Args:
        quality: JPEG quality from 1 (strongest) to 100, or several, one of which is drawn for each image.
        mean: the mean that float tensors are normalised with, as one number or one for each channel. Without it a
            float tensor is taken to lie in [0, 1]. It does not apply to uint8 tensors or PIL images.
        std: the standard deviation that goes with `mean`.
        p: the probability that an image is filtered. Like the quality, it is drawn from torch's global generator.
        subsampling: "4:2:0" halves the resolution of the colour planes, as the FGR authors' code does.

    Examples:
        >>> checkerboard = 0.5 + 0.02 * (-1) ** (torch.arange(8)[:, None] + torch.arange(8))
        >>> DCTLowPass()(checkerboard[None]).unique()  # the faint pattern is gone
        tensor([0.5020])
    """

    _default_rho = 0.05
    _numbers_per_image = 2

    def __init__(
        self,
        quality: int | Iterable[int] = (15, 18, 25),
        mean: Channels = None,
        std: Channels = None,
        p: float = 1.0,
        *,
        subsampling: Literal["4:2:0", "4:4:4"] = "4:2:0",
    ) -> None:
        super().__init__(mean, std, p)
        qualities = as_list(quality)
        if not qualities or not all(isinstance(q, Integral) and 1 <= int(q) <= 100 for q in qualities):
            raise ValueError(f"quality must be one or more integers from 1 to 100, got {quality!r}.")
        if subsampling not in ("4:2:0", "4:4:4"):
            raise ValueError(f'subsampling must be "4:2:0" or "4:4:4", got {subsampling!r}.')
        self.quality = tuple(int(q) for q in qualities)
        self.subsampling = subsampling

    def extra_repr(self) -> str:
        return f"quality={self.quality}, mean={self.mean}, std={self.std}, p={self.p}, subsampling={self.subsampling!r}"

    def _draw(self, count: int) -> np.ndarray:
        if self.p == 1 and len(self.quality) == 1:  # nothing is random, so the global generator is left alone
            return np.zeros((count, 2))
        return torch.rand(count, 2, device="cpu").numpy()

    def _quality_index(self, uniform: np.ndarray) -> np.ndarray:
        return (uniform[:, 0] * len(self.quality)).astype(np.int64)

    def _change_opaque(self, image: Image.Image, uniform: np.ndarray) -> Image.Image:
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=self.quality[self._quality_index(uniform)[0]], subsampling=self.subsampling)
        return Image.open(buffer).convert(image.mode)

    def _change_frames(self, images: Tensor, uniform: np.ndarray) -> Tensor:
        quality = np.array(self.quality)[self._quality_index(uniform)]
        pixels = self._normalisation.to_pixels(images, 255).round_().clamp_(0, 255)
        filtered = jpeg_round_trip(pixels, quality, self.subsampling == "4:2:0")
        return self._normalisation.from_pixels(filtered, like=images, white=255)
