"""What the rectifier needs of an augmentation, and the parts that the built-in augmentations share."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fgr_accel._core.devices import to_device
from fgr_accel._core.pixels import Channels, Normalisation


class Augmentation(nn.Module):
    """A way to change some samples of a batch. The caller picks the samples and supplies the random numbers."""

    _default_rho = 0.5
    _numbers_per_image = 1  # uniform numbers; the first decides whether the sample is changed

    def _change(self, images: Tensor, uniform: np.ndarray) -> Tensor:
        """Change all of `images`, which is a copy of the chosen samples. `uniform` has each sample's other numbers."""
        raise NotImplementedError

    def _check_first_batch(self, images: Tensor) -> None:
        """Refuse a batch that does not suit the augmentation. This may synchronise with the device."""

    def _for_shape(self, uniform: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """The drawn numbers, as they apply to a batch or an image of this shape."""
        return uniform

    def _change_share(self, images: Tensor, uniform: np.ndarray, share: float) -> tuple[Tensor, np.ndarray]:
        """Change each sample with the probability `share`. Returns the batch and the numbers of the changed samples."""
        rows = np.flatnonzero(uniform[:, 0] < share)
        if not len(rows):
            return images, rows
        on_device = to_device(torch.from_numpy(rows), images.device)
        with torch.no_grad():
            changed = self._change(images[on_device], uniform[rows, 1:])
        return images.index_put((on_device,), changed.to(images.dtype)), rows


class FunctionAugmentation(Augmentation):
    """A user's function of a batch. It is given a copy of the chosen samples, as the model would see them."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def _change(self, images: Tensor, uniform: np.ndarray) -> Tensor:
        shape = images.shape
        changed = self.function(images)
        if not isinstance(changed, Tensor) or changed.shape != shape:
            got = list(changed.shape) if isinstance(changed, Tensor) else type(changed).__name__
            raise ValueError(
                f"The augmentation must return a tensor of the shape that it was given, {list(shape)}; got {got}."
            )
        if changed.is_floating_point() != images.is_floating_point():
            raise ValueError(
                f"The augmentation was given {images.dtype} and returned {changed.dtype}. It must return values on "
                "the scale that the model takes."
            )
        return changed.to(images.device)


class PixelAugmentation(Augmentation):
    """An augmentation that works on pixel values, so it undoes the normalisation. It is also a transform on its own."""

    _range_is_checked = False  # as a transform

    def __init__(self, mean: Channels, std: Channels, p: float) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"p is a probability and must lie in [0, 1], got {p!r}.")
        given = Normalisation.of(mean, std)
        self.mean: Channels = None if mean is None else given.mean
        self.std: Channels = None if mean is None else given.std
        self.p = p

    def forward(self, images: Any, *others: Any) -> Any:
        """Change each image with the probability `p`, as a transform of `torchvision.transforms.v2` does.

        Labels pass through, and so do plain tensors beside a PIL image, an `Image` or a `Video`. All images of one
        call get the same change, as do all frames of a `Video`. Within a batch, each image gets its own.

        It raises a ValueError if float values do not fit `mean` and `std`. Off the CPU it checks only its first tensor.

        Args:
            images: a PIL image, a uint8 or float tensor [..., C, H, W] with 1 or 3 channels, or a tuple, list or dict
                that holds them.
            *others: the rest of the sample, such as a label, a `Mask` or `BoundingBoxes`.

        Returns:
            The same structure. A tensor keeps its type, shape, dtype and device, and is not changed in place.
        """
        from torchvision.transforms import v2

        parts: list[Any] = []
        v2.Lambda(parts.append, Tensor, Image.Image)(images, *others)
        if not parts:
            raise TypeError(f"{type(self).__name__} takes PIL images and tensors, got {type(images).__name__}.")
        first = next((part for part in parts if _batch_shape(part) is not None), parts[0])
        batch_shape, size = _batch_shape(first) or (), first.shape if isinstance(first, Tensor) else first.size
        draw = functools.cache(lambda count: self._for_shape(self._draw(count), size))

        def change(part: Any) -> Any:
            if isinstance(part, Image.Image):
                return self._change_picture(part, draw(1)[:, 1:]) if draw(1)[0, 0] < self.p else part
            shape = _batch_shape(part)
            if shape is None:
                return self._move_along(part, batch_shape, draw(math.prod(batch_shape)))
            batch = part.as_subclass(Tensor).reshape(math.prod(shape), *part.shape[len(shape) :])
            self._normalisation.check_shape(part, type(self).__name__)
            if batch.is_floating_point() and (batch.is_cpu or not self._range_is_checked):
                self._normalisation.check_range(batch, type(self).__name__, first=not self._range_is_checked)
                self._range_is_checked = True
            return self._change_share(batch, draw(len(batch)), self.p)[0].reshape(part.shape).as_subclass(type(part))

        return v2.Lambda(change, Tensor, Image.Image)(images, *others)

    @property
    def _normalisation(self) -> Normalisation:
        return Normalisation.of(self.mean, self.std)

    def _draw(self, count: int) -> np.ndarray:
        """The uniform numbers for `count` images, when the augmentation is used as a transform."""
        raise NotImplementedError

    def _change(self, images: Tensor, uniform: np.ndarray) -> Tensor:
        frames = images.flatten(0, -4)  # of clips [N, T, C, H, W], which repeat their numbers for each
        with torch.autocast(images.device.type, enabled=False):
            return self._change_frames(frames, uniform.repeat(len(frames) // len(images), 0)).reshape(images.shape)

    def _change_frames(self, images: Tensor, uniform: np.ndarray) -> Tensor:
        """Change images [N, C, H, W], each by its own numbers."""
        raise NotImplementedError

    def _move_along(self, target: Tensor, batch_shape: tuple[int, ...], uniform: np.ndarray) -> Tensor:
        """A mask, boxes or keypoints, after their images of that `batch_shape` were changed by these numbers."""
        return target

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

    def _check_first_batch(self, images: Tensor) -> None:
        self._normalisation.check_shape(images, type(self).__name__)
        if images.ndim != 4 and (images.ndim != 5 or images.shape[1] in (1, 3)):
            raise ValueError(
                f"In the rectifier, {type(self).__name__} takes images [N, C, H, W] or clips [N, T, C, H, W] whose T "
                f"cannot be taken for C; got {list(images.shape)}. Pass a function that reshapes them for it."
            )
        self._normalisation.check_range(images, type(self).__name__)


def _batch_shape(part: Any) -> tuple[int, ...] | None:
    """The leading axes along which each image or clip gets its own change. None for a mask, boxes or the like."""
    from torchvision import tv_tensors

    if isinstance(part, tv_tensors.Video):
        return part.shape[:-4]
    if isinstance(part, tv_tensors.TVTensor) and not isinstance(part, tv_tensors.Image):
        return None
    return part.shape[:-3] if isinstance(part, Tensor) else ()


def as_augmentation(given: Any) -> Augmentation | None:
    """The rectifier's second argument, checked."""
    if isinstance(given, PixelAugmentation) and given.p != 1:
        raise ValueError(
            f"The rectifier chooses the samples itself: leave the augmentation's p at 1, and set rho={given.p}."
        )
    if given is None or isinstance(given, Augmentation):
        return given
    if isinstance(given, type):
        raise TypeError(
            f"The augmentation must be an instance or a function, not a class. Write {given.__name__}(...)."
        )
    if not _takes_one_argument(given):
        raise TypeError(
            "The augmentation must be a RandomPerturbation, a DCTLowPass or a function of one batch of images, got "
            f"{getattr(given, '__name__', type(given).__name__)}. Pass a loss as criterion=."
        )
    return FunctionAugmentation(given)


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function.forward if isinstance(function, nn.Module) else function).bind(None)
    except TypeError:
        return False
    except ValueError:  # built-in functions, such as torch.fliplr, do not publish a signature
        pass
    return True
