"""What the rectifier needs of a view, and the parts that the built-in views share."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fgr_accel._core.devices import send, to_device

Picture = TypeVar("Picture", Tensor, Image.Image)


class View(nn.Module):
    """A way to change some rows of a batch. The caller picks the rows and supplies the random numbers."""

    _default_rho = 0.5
    _numbers_per_row = 1  # uniform numbers; the first decides whether the row is changed

    def _change(self, images: Tensor, uniform: np.ndarray) -> Tensor:
        """Change all of `images`, which is a copy of the chosen rows. `uniform` has each row's other numbers."""
        raise NotImplementedError

    def _check_first_batch(self, images: Tensor) -> None:
        """Refuse a batch that does not suit the view. This may synchronise with the device."""

    def _change_share(self, images: Tensor, uniform: np.ndarray, share: float) -> tuple[Tensor, np.ndarray]:
        """Change each row with the probability `share`. Returns the batch and the numbers of the changed rows."""
        rows = np.flatnonzero(uniform[:, 0] < share)
        if not len(rows):
            return images, rows
        on_device = to_device(torch.from_numpy(rows), images.device)
        with torch.no_grad():
            changed = self._change(images[on_device], uniform[rows, 1:])
        return images.index_put((on_device,), changed.to(images.dtype)), rows


class FunctionView(View):
    """A user's function of a batch. It is given a copy of the chosen rows, as the model would see them."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def _change(self, images: Tensor, uniform: np.ndarray) -> Tensor:
        shape = images.shape
        changed = self.function(images)
        if not isinstance(changed, Tensor) or changed.shape != shape:
            got = list(changed.shape) if isinstance(changed, Tensor) else type(changed).__name__
            raise ValueError(f"The view must return a tensor of the shape that it was given, {list(shape)}; got {got}.")
        if changed.is_floating_point() != images.is_floating_point():
            raise ValueError(
                f"The view was given {images.dtype} and returned {changed.dtype}. It must return values on the scale "
                "that the model takes."
            )
        return changed.to(images.device)


class PixelView(View):
    """A view that works on pixel values, so it undoes the normalisation. It is also a transform on its own."""

    _range_is_checked = False  # as a transform

    def __init__(self, mean: float | Iterable[float] | None, std: float | Iterable[float] | None, p: float) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"p is a probability and must lie in [0, 1], got {p!r}.")
        if (mean is None) != (std is None):
            raise ValueError("Give both mean and std, or neither for images in [0, 1].")
        self.mean = None if mean is None else tuple(map(float, as_list(mean)))
        self.std = None if std is None else tuple(map(float, as_list(std)))
        if self.std is not None and not all(0 < value < math.inf for value in self.std):
            raise ValueError(f"std must be positive, got {std!r}.")
        self.p = p

    def forward(self, images: Picture) -> Picture:
        """Change each image with the probability `p`.

        Values outside the pixel range are clamped. It warns if its first float tensor on the CPU has many of them.

        Args:
            images: a PIL image, or a uint8 or float tensor [..., C, H, W] with 1 or 3 channels.

        Returns:
            The same kind of object. A tensor keeps its shape, dtype and device, and is not changed in place.
        """
        if isinstance(images, Image.Image):
            uniform = self._draw(1)
            return self._change_picture(images, uniform[:, 1:]) if uniform[0, 0] < self.p else images
        self._check_shape(images)
        batch = images.reshape(math.prod(images.shape[:-3]), *images.shape[-3:])
        if not self._range_is_checked and batch.is_floating_point() and batch.device.type == "cpu" and len(batch):
            self._range_is_checked = True
            if problem := self._range_problem(batch):
                warnings.warn(problem, stacklevel=2)
        batch, _ = self._change_share(batch, self._draw(len(batch)), self.p)
        return batch.reshape(images.shape).as_subclass(type(images))

    def _draw(self, count: int) -> np.ndarray:
        """The uniform numbers for `count` images, when the view is used as a transform."""
        raise NotImplementedError

    def _change_opaque(self, image: Image.Image, uniform: np.ndarray) -> Image.Image:
        """Change an image of mode L or RGB."""
        raise NotImplementedError

    def _change_picture(self, image: Image.Image, uniform: np.ndarray) -> Image.Image:
        if image.mode == "F" or image.mode.startswith("I"):
            raise ValueError(
                f"{type(self).__name__} takes 8-bit images, got mode {image.mode!r}. Scale it to mode 'L' first."
            )
        result = self._change_opaque(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"), uniform)
        if image.has_transparency_data:
            result.putalpha(image.convert("RGBA").getchannel("A"))
        return result

    def _to_pixels(self, images: Tensor, white: float) -> Tensor:
        """A new float32 tensor in which black is 0 and white is `white`. It is not clamped."""
        offset, scale, _, _ = _pixel_scale(*self._normalisation(images), white, images.device)
        return torch.addcmul(offset, images.float(), scale)

    def _from_pixels(self, pixels: Tensor, white: float, like: Tensor) -> Tensor:
        """The inverse of `_to_pixels(like, white)`."""
        _, _, offset, scale = _pixel_scale(*self._normalisation(like), white, pixels.device)
        values = torch.addcmul(offset, pixels, scale)
        return values if like.is_floating_point() else values.round_()

    def _normalisation(self, images: Tensor) -> tuple[tuple[float, ...], tuple[float, ...]]:
        if images.dtype == torch.uint8:
            return (0.0,), (1 / 255,)
        return self.mean or (0.0,), self.std or (1.0,)

    def _check_first_batch(self, images: Tensor) -> None:
        self._check_shape(images)
        self._check_range(images)

    def _check_shape(self, images: Any) -> None:
        view = type(self).__name__
        if not isinstance(images, Tensor) or not (images.is_floating_point() or images.dtype == torch.uint8):
            kind = images.dtype if isinstance(images, Tensor) else type(images).__name__
            raise TypeError(f"{view} takes a PIL image or a uint8 or float tensor, got {kind}. Convert it first.")
        if images.ndim < 3 or images.shape[-3] not in (1, 3):
            raise ValueError(
                f"{view} takes tensors shaped [..., C, H, W] with 1 or 3 channels, got {list(images.shape)}. "
                "If the channels come last, permute them."
            )
        for name, values in (("mean", self.mean), ("std", self.std)):
            if images.is_floating_point() and values is not None and len(values) not in (1, images.shape[-3]):
                raise ValueError(f"{name} has {len(values)} values, but the images have {images.shape[-3]} channel(s).")

    def _range_problem(self, images: Tensor) -> str | None:
        """Says so if clamping to the pixel range would ruin the batch. This synchronises with the device."""
        pixels = self._to_pixels(images.detach()[..., ::2, ::2], 255)
        outside = float(((pixels < -12) | (pixels > 267)).float().mean())
        if outside > 0.2:  # random erasing with noise alone puts up to a tenth of the values outside
            return (
                f"The batch's range does not fit the view's mean={self.mean} and std={self.std}: {outside:.0%} of its "
                f"values would be clamped. Give {type(self).__name__} the mean and std that the images are normalised "
                "with."
            )
        return None

    def _check_range(self, images: Tensor) -> None:
        view = type(self).__name__
        if problem := self._range_problem(images):
            raise ValueError(problem)
        if self.mean is not None and min(self.mean) > 0 and images.is_floating_point() and images.min() >= 0:
            warnings.warn(
                f"The batch has no negative value, so it does not look normalised with mean={self.mean}. "
                f"For images in [0, 1], give {view} no mean and std.",
                stacklevel=2,
            )


@lru_cache(64)
def _pixel_scale(
    mean: tuple[float, ...], std: tuple[float, ...], white: float, device: torch.device
) -> tuple[Tensor, ...]:
    """The offset and the scale [C, 1, 1] that lead to pixel values, and those that lead back."""
    offset, scale = white * np.array(mean), white * np.array(std)
    return tuple(send(values, device)[:, None, None] for values in (offset, scale, -offset / scale, 1 / scale))


def as_view(given: Any) -> View | None:
    """The rectifier's second argument, checked."""
    if isinstance(given, PixelView) and given.p != 1:
        raise ValueError(f"The rectifier chooses the rows itself: leave the view's p at 1, and set rho={given.p}.")
    if given is None or isinstance(given, View):
        return given
    if isinstance(given, type):
        raise TypeError(f"The view must be an instance or a function, not a class. Write {given.__name__}(...).")
    if not _takes_one_argument(given):
        raise TypeError(
            "The view must be a RandomPerturbation, a DCTLowPass or a function of one batch of images, got "
            f"{getattr(given, '__name__', type(given).__name__)}. Pass a loss as criterion=."
        )
    return FunctionView(given)


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function.forward if isinstance(function, nn.Module) else function).bind(None)
    except TypeError:
        return False
    except ValueError:  # built-in functions, such as torch.fliplr, do not publish a signature
        pass
    return True


def as_list(value: Any) -> list[Any]:
    """The values of a number, a sequence, an array or a tensor."""
    value = value.reshape(-1).tolist() if hasattr(value, "reshape") else value
    return list(value) if isinstance(value, Iterable) else [value]
