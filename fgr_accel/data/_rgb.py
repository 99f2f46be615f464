"""Any decoded image as the 8-bit picture that a viewer shows. One that would turn blank or black is unreadable."""

from collections.abc import Callable

import numpy as np
from PIL import ExifTags, Image, ImageOps

# What decoding a file, and then converting it here, raises for an image that cannot be used.
IMAGE_ERRORS = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)
_MOST_OF_14_BITS = (1 << 14) - 1


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit colour, with white behind any transparency."""
    return to_channels(image, 3)


def to_channels(image: Image.Image, channels: int, is_among_bright: Callable[[], bool] = bool) -> Image.Image:
    """As `to_rgb`, but grey for 1 channel. For 4 it is RGBA, and the fourth channel is kept as it is.

    A 16-bit image with only low values is either dark, or from a camera with fewer bits. It counts as dark if
    `is_among_bright()` says that the images beside it use the whole range, and is refused otherwise.
    """
    if channels not in (1, 3, 4):
        raise ValueError(f"The model takes {channels} channels, but image files give 1, 3 or 4. Give it tensors.")
    image.load()
    if image.mode.startswith(("I", "F")) or image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = _upright_8_bit(image, is_among_bright)
    if channels == 4:
        return image.convert("RGBA")
    if image.has_transparency_data:
        image = _flattened(image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image.convert("L") if channels == 1 else image


def fills_16_bits(image: Image.Image) -> bool | None:
    """Whether an image has values that 14 bits cannot hold. None unless it has integers of more than 8 bits."""
    return bool(np.asarray(image).max() > _MOST_OF_14_BITS) if image.mode.startswith("I") else None


def _flattened(rgba: Image.Image) -> Image.Image:
    flat = Image.alpha_composite(Image.new("RGBA", rgba.size, "white"), rgba).convert("RGB")
    if np.min(flat.getextrema()) > 247 and np.ptp(rgba.getextrema(), axis=1).max() > 32:
        raise ValueError("it is blank once white is put behind its transparency; put it on its own background")
    return flat


def _upright_8_bit(image: Image.Image, is_among_bright: Callable[[], bool]) -> Image.Image:
    is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
    image = ImageOps.exif_transpose(image)
    if image.mode not in ("I", "F") and not is_16_bit:
        return image
    values = np.asarray(image)
    low, high = float(values.min()), float(values.max())
    if low == high == 0:
        return image.convert("L")
    if image.mode == "F" and low >= 0 and 1 / 255 <= high <= 1:
        return Image.fromarray(np.round(values * 255).astype(np.uint8))
    if not is_16_bit and low >= 0 and 16 <= high <= 255:  # 8-bit values in a wider type
        return image.convert("L")
    if image.mode != "F" and low >= 0 and 255 < high <= 65535:
        saturates_fewer_bits = high in (1023, 4095, _MOST_OF_14_BITS)
        if high > _MOST_OF_14_BITS or (not saturates_fewer_bits and is_among_bright()):
            return Image.fromarray((values >> 8).astype(np.uint8))
    raise ValueError(
        f"its values run from {low:g} to {high:g}, so which of them is white is not known; save it with 8 bits, scaled "
        "as for training"
    )
