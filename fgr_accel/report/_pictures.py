"""Small pictures that a page carries within itself."""

import base64
import io
from contextlib import nullcontext

from PIL import Image

from fgr_accel._core.files import StrPath

Picture = Image.Image | StrPath


def thumbnail(picture: Picture, size: int = 128) -> str | None:
    """A JPEG of at most `size` pixels a side as a data URL, without the image's metadata. None if it is unreadable."""
    from fgr_accel.data._images import IMAGE_ERRORS, to_rgb  # that package is slow to import

    try:
        with nullcontext(picture) if isinstance(picture, Image.Image) else Image.open(picture) as image:
            small = to_rgb(image).copy()
    except IMAGE_ERRORS:
        return None
    small.thumbnail((size, size))
    small.info = {}
    file = io.BytesIO()
    small.save(file, "JPEG", quality=85)
    return data_url(file.getvalue(), "image/jpeg")


def data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
