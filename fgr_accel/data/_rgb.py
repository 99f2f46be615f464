"""Any decoded image as the 8-bit picture that a viewer shows."""

import warnings

import numpy as np
from PIL import ExifTags, Image, ImageOps

# What decoding a file, and then converting it here, raises for an image that cannot be used.
IMAGE_ERRORS = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)
_CURE = "Save it with 8 bits, scaled as for training"


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit colour, with white behind any transparency."""
    image.load()
    if (
        image.mode == "RGB"
        and not image.has_transparency_data
        and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    ):
        return image  # the usual case, which needs no copy
    image = _upright_8_bit(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    rgba = image.convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), rgba).convert("RGB")
    if flat.getextrema() == ((255, 255),) * 3 and rgba.getextrema() != ((255, 255),) * 4:
        warnings.warn("An image is blank once white is put behind its transparency. Flatten it first.", stacklevel=2)
    return flat


def to_channels(image: Image.Image, channels: int) -> Image.Image:
    """As `to_rgb`, but grey for 1 channel. For 4 it is RGBA, and the fourth channel is kept as it is."""
    if channels == 4:
        return _upright_8_bit(image).convert("RGBA")
    if channels not in (1, 3):
        raise ValueError(f"The model takes {channels} channels, but image files give 1, 3 or 4. Give it tensors.")
    return to_rgb(image).convert("L") if channels == 1 else to_rgb(image)


def _upright_8_bit(image: Image.Image) -> Image.Image:
    is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
    image = ImageOps.exif_transpose(image)
    if image.mode not in ("I", "F") and not is_16_bit:
        return image
    values = np.asarray(image)
    low, high = float(values.min()), float(values.max())
    if low == high == 0:
        return image.convert("L")
    if image.mode == "F" and low >= 0 and high <= 1:
        return Image.fromarray(np.round(values * 255).astype(np.uint8))
    if not is_16_bit and low >= 0 and 16 <= high <= 255:  # 8-bit values in a wider type
        return image.convert("L")
    if image.mode == "F" or not (low >= 0 and 255 < high <= 65535):
        raise ValueError(f"its values run from {low:g} to {high:g}, so which of them is white is not known. {_CURE}")
    if high < 1 << 14:
        warnings.warn(
            "A 16-bit image uses under a quarter of its range, so the model sees it nearly black. If the camera has "
            f"10, 12 or 14 bits: {_CURE.lower()}.",
            stacklevel=3,
        )
    return Image.fromarray((values >> 8).astype(np.uint8))
