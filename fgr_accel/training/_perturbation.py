"""A wide family of random changes to images, as the rectifier's view or as a transform."""

from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fgr_accel.training._distributed import process_index
from fgr_accel.training._kinds import KINDS, NUMBERS_PER_KIND, Draws
from fgr_accel.training._views import PixelView

_CHANCES_OF_MORE = (0.5,)  # that an image gets a second kind


class RandomPerturbation(PixelView):
    """Change each image in one or two random ways, at random strengths that follow the image's size.

    Pass it to `GradientRectifier`, or call it as a transform on a PIL image or on a tensor [..., C, H, W] with 1 or
    3 channels. It runs on the tensor's device without waiting for it, and passes no gradient.

    Args:
        mean: the mean that float tensors are normalised with, as one number or one for each channel. Without it a
            float tensor is taken to lie in [0, 1]. It does not apply to uint8 tensors or PIL images.
        std: the standard deviation that goes with `mean`.
        kinds: the names of the kinds to draw from. The default is all of `RandomPerturbation.KINDS`. Leave out any
            that could change a label, as "colour" does for a stain.
        p: as a transform, the probability that an image is changed. The random numbers then come from torch's
            global generator and the process's rank. The rectifier has `rho` and `seed` instead.

    Example:
        >>> view = RandomPerturbation(kinds=["noise", "low_pass"])
        >>> view(torch.rand(8, 3, 32, 32)).shape
        torch.Size([8, 3, 32, 32])
    """

    KINDS = tuple(KINDS)
    # For each row: whether it is changed, how many kinds it gets, their order of preference, and their settings.
    _numbers_per_row = 2 + len(KINDS) * (1 + NUMBERS_PER_KIND)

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

    def _draw(self, count: int) -> Tensor:
        # Processes that share a global seed must still differ.
        random = np.random.default_rng([int(torch.randint(1 << 62, (), device="cpu")), process_index()])
        return torch.from_numpy(random.random((count, self._numbers_per_row)))

    def _change_opaque(self, image: Image.Image, uniform: Tensor) -> Image.Image:
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None]
        changed = self._change_rows(pixels, torch.zeros(1, dtype=torch.long, device="cpu"), uniform)
        return Image.fromarray(changed[0].permute(1, 2, 0).squeeze(2).numpy())

    def _change_rows(self, images: Tensor, rows: Tensor, uniform: Tensor) -> Tensor:
        rows = rows.to(images.device, non_blocking=True)
        with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            offset, scale = self._pixel_scale(images, white=1.0)
            pixels = (images[rows].float() * scale + offset).clamp_(0, 1).contiguous()
            self._perturb_(pixels, uniform.numpy())
            changed = pixels.sub_(offset).div_(scale)
            if not images.is_floating_point():
                changed.round_()
        result = images.clone()
        result[rows] = changed.to(images.dtype)
        return result

    def _perturb_(self, pixels: Tensor, uniform: np.ndarray) -> None:
        """Change `pixels` in [0, 1] in place. A row's result depends on its own numbers alone."""
        counts = 1 + (uniform[:, :1] < _CHANCES_OF_MORE).sum(1)
        numbers = uniform[:, 1:].reshape(len(uniform), len(KINDS), -1)[:, [self.KINDS.index(k) for k in self.kinds]]
        picked = numbers[..., 0].argsort(1).argsort(1) < counts[:, None]
        for place, name in enumerate(self.kinds):
            own = np.flatnonzero(picked[:, place])
            if len(own):
                rows = torch.from_numpy(own).to(pixels.device, non_blocking=True)
                pixels[rows] = KINDS[name](pixels[rows], Draws(numbers[own, place, 1:])).clamp_(0, 1)
