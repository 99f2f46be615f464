"""A wide family of random changes to images, as the rectifier's view or as a transform."""

from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fgr_accel._core.devices import to_device
from fgr_accel.training._distributed import process_index
from fgr_accel.training._kinds import KINDS, NUMBERS_PER_KIND, Draws
from fgr_accel.training._views import PixelView


class RandomPerturbation(PixelView):
    """Change each image in one of eight random ways, at a random strength that follows the image's size.

    Pass it to `GradientRectifier`, or call it as a transform on a PIL image or on a tensor [..., C, H, W] with 1 or
    3 channels. It runs on the tensor's device without waiting for it, and passes no gradient.

    The kinds are:

    - `warp` moves the pixels along a smooth field, and `patches` covers parts with translucent paint, in spots or as a
      haze. Both keep their size relative to the image's side.
    - `low_pass` weakens high frequencies. On larger images it is wider in pixels, and milder relative to the side.
    - `colour` changes the saturation and each channel's gamma. `gain` scales the values about the mean grey level, and
      moves that level. `posterise` keeps 5 to 16 levels in each channel.
    - `noise` adds grey or coloured noise with a random spectrum, and `blocks` rounds the DCT coefficients of 8 × 8
      blocks. Both are stronger on larger images.

    In the rectifier, an image's change follows from the seed, the step and the image's place in the global batch. So a
    resumed run sees the same images, and processes see different ones.

    Args:
        mean: the mean that float tensors are normalised with, as one number or one for each channel. Without it a
            float tensor is taken to lie in [0, 1]. It does not apply to uint8 tensors or PIL images.
        std: the standard deviation that goes with `mean`.
        kinds: the names of the kinds to draw from. The default is all of `RandomPerturbation.KINDS`. Leave out any
            that could change a label, as "colour" does for a stain.
        p: as a transform, the probability that an image is changed. The random numbers then come from torch's
            global generator and the process's rank. The rectifier has `rho` and `seed` instead.

    Examples:
        >>> view = RandomPerturbation(kinds=["noise", "low_pass"])
        >>> view(torch.rand(8, 3, 32, 32)).shape
        torch.Size([8, 3, 32, 32])
    """

    KINDS = tuple(KINDS)
    _default_rho = 0.6
    _numbers_per_row = 2 + NUMBERS_PER_KIND  # whether the row is changed, its kind, and that kind's settings

    def __init__(
        self,
        mean: float | Iterable[float] | None = None,
        std: float | Iterable[float] | None = None,
        kinds: str | Iterable[str] | None = None,
        p: float = 1.0,
    ) -> None:
        super().__init__(mean, std, p)
        if kinds is None:
            kinds = self.KINDS
        names = [kinds] if isinstance(kinds, str) else list(kinds)
        if not names or not set(names) <= set(self.KINDS):
            raise ValueError(f"kinds must name one or more of {', '.join(self.KINDS)}; got {names}.")
        self.kinds = tuple(name for name in self.KINDS if name in names)

    def extra_repr(self) -> str:
        return f"mean={self.mean}, std={self.std}, kinds={self.kinds}, p={self.p}"

    def _draw(self, count: int) -> np.ndarray:
        # Processes that share a global seed must still differ.
        random = np.random.default_rng([int(torch.randint(1 << 62, (), device="cpu")), process_index()])
        return random.random((count, self._numbers_per_row))

    def _change_opaque(self, image: Image.Image, uniform: np.ndarray) -> Image.Image:
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None]
        return Image.fromarray(self._change(pixels, uniform)[0].byte().permute(1, 2, 0).squeeze(2).numpy())

    def _change(self, images: Tensor, uniform: np.ndarray) -> Tensor:
        """A row's result depends on its own numbers alone. The rows of each kind are changed together."""
        kind_of_row = (uniform[:, 0] * len(self.kinds)).astype(np.int64)
        order = np.argsort(kind_of_row, kind="stable")
        there, back = to_device(torch.from_numpy(np.stack([order, order.argsort()])), images.device)
        with torch.autocast(images.device.type, enabled=False):
            pixels = self._to_pixels(images[there], 1).clamp_(0, 1).contiguous()
            groups = pixels.split(np.bincount(kind_of_row, minlength=len(self.kinds)).tolist())
            changed = [
                KINDS[name](group, Draws(uniform[kind_of_row == index, 1:]))
                for index, (name, group) in enumerate(zip(self.kinds, groups, strict=True))
                if len(group)
            ]
            return self._from_pixels(torch.cat(changed)[back].clamp_(0, 1), 1, like=images)
