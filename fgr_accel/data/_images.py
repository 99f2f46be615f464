"""Decodes images of any mode as the 8-bit pictures that a viewer shows. One that would turn blank is unreadable."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from tqdm.auto import tqdm

from fgr_accel._core.arrays import Array

IN_DOMAIN = "in_domain"  # the role of test images from the training domains, where the test split is from others
_CHUNK = 64
# What decoding a file, and then converting it here, raises for an image that cannot be used.
IMAGE_ERRORS = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)
_MOST_OF_14_BITS = (1 << 14) - 1


@dataclass
class Images:
    """Some rows of a table's image column, with their class indices."""

    table: Any  # a list of files, a datasets.Dataset with the one column `image`, or a uint8 array [N, H, W, 3]
    rows: Array
    labels: Array
    domains: Array | None = None
    groups: Array | None = None  # [N, G]: the rows of each group, of which a benchmark reports the worst

    @classmethod
    def of_files(cls, files: Iterable[Path | str], labels: Any = None) -> "Images":
        """Files, which are not touched until they are opened. Without `labels` [N], each has the class 0."""
        paths = [str(file) for file in files]
        return cls(paths, np.arange(len(paths)), np.asarray([0] * len(paths) if labels is None else labels, np.int64))

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, index: Array) -> "Images":
        domains, groups = (None if column is None else column[index] for column in (self.domains, self.groups))
        return Images(self.table, self.rows[index], self.labels[index], domains, groups)

    def sample(self, count: int | None) -> "Images":
        """At most `count` rows, in their order, by a draw that is always the same."""
        return self.subset(np.sort(np.random.default_rng(0).permutation(len(self))[:count]))

    def file(self, index: int) -> Path | None:
        """The image's own file. None for one inside a table or an array."""
        return Path(self.table[self.rows[index]]) if isinstance(self.table, list) else None

    def name(self, index: int) -> str:
        """What a message or a table calls the image: its file, the name that its table stores, or else its row."""
        row = int(self.rows[index])
        if isinstance(self.table, list | np.ndarray):
            return str(self.file(index) or f"row {row}").encode(errors="backslashreplace").decode()
        return self.table.with_format("arrow")[row]["image"][0]["path"].as_py() or f"row {row}"

    def open(self, index: int, channels: int = 3) -> Image.Image:
        """The image as a viewer shows it: grey, RGB or RGBA, for 1, 3 or 4 `channels`."""
        try:
            return to_channels(self._decode(int(self.rows[index])), channels, lambda: self._fill_16_bits)
        except FileNotFoundError:
            raise ValueError(f"The image {self.name(index)} is missing. Unpack the data set again.") from None
        except IMAGE_ERRORS as error:
            raise ValueError(f"The image {self.name(index)} cannot be read ({error}). Remove or replace it.") from None

    def _decode(self, row: int) -> Image.Image:
        if isinstance(self.table, np.ndarray):
            return Image.fromarray(self.table[row])
        if not isinstance(self.table, list):
            return self.table[row]["image"]
        with Image.open(self.table[row]) as image:
            image.load()
        return image

    @functools.cached_property
    def _fill_16_bits(self) -> bool:
        """Whether most 16-bit images of the table use that range, judging by up to 64 of them."""
        votes: list[bool] = []
        for row in np.random.default_rng(0).permutation(len(self.table))[:1024].tolist():
            with contextlib.suppress(*IMAGE_ERRORS):  # `open` names an unreadable image when it is reached
                if (image := self._decode(row)).mode.startswith("I"):
                    votes.append(bool(np.asarray(image).max() > _MOST_OF_14_BITS))
            if len(votes) == 64:
                break
        return votes.count(True) >= max(votes.count(False), 1)

    def digests(self) -> Array:
        """Each image's digest, as `ImageDigests.of` gives it: int64 [N]. Files are decoded on torch's threads."""
        if isinstance(self.table, np.ndarray):
            return np.array([digest_of_rgb(self.table[row]) for row in self.rows], np.int64)

        def of_chunk(start: int) -> list[int]:
            indices = range(start, min(start + _CHUNK, len(self)))
            return [digest_of_rgb(np.asarray(self.open(index))) for index in indices]

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            starts = range(0, len(self), _CHUNK)
            chunks = tqdm(pool.map(of_chunk, starts), "Hashing", len(starts), leave=False, disable=None, delay=2)
            return np.array([digest for chunk in chunks for digest in chunk], np.int64)


Parts = tuple[dict[str, Images], list[str]]  # the splits by role, and the class names


def digest_of_rgb(pixels: Array) -> int:
    """64 bits of the SHA-256 of a picture's size and its uint8 pixels [H, W, 3]."""
    digest = hashlib.sha256(f"{pixels.shape[0]}x{pixels.shape[1]}".encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


def draw_share(labels: Array, share: float) -> Array:
    """A mask of about `share` of each class: at least one row of it, but never its last."""
    mask = np.zeros(len(labels), bool)
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        mask[rows[: min(max(round(share * len(rows)), 1), len(rows) - 1)]] = True
    return mask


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
