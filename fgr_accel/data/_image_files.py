"""Finds the image files in a folder, and says what it leaves out."""

import os
import warnings
from collections import Counter
from pathlib import Path

from PIL import Image

_IMAGES = {".apng", ".avif", ".bmp", ".gif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"}
_IMAGES |= {".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
_WITH_A_PLUGIN = {".heic", ".heif", ".jxl"}
# Files that often lie beside images, and that nobody takes for one.
_NOTES = {".csv", ".db", ".html", ".ini", ".ipynb", ".json", ".jsonl", ".log", ".md", ".py", ".sh", ".tsv", ".txt"}
_NOTES |= {".xml", ".xmp", ".yaml", ".yml", ".xlsx", ".parquet"}


def files_below(folder: Path) -> list[Path]:
    """The files at any depth below `folder`, sorted, without hidden ones and what archivers leave behind."""
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        found = [folder / entry.name for entry in entries if visible(entry.name) and not entry.is_dir()]
    return sorted(found + [file for part in subfolders(folder) for file in files_below(part)])


def images_among(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """The images, and the files that may be images in a format that cannot be read. It warns of the latter."""
    suffixes = _IMAGES | (_WITH_A_PLUGIN & Image.EXTENSION.keys())
    others = [file for file in files if file.suffix.lower() not in suffixes]
    if unreadable := [file for file in others if file.suffix.lower() not in _NOTES]:
        counts = Counter(file.suffix.lower() or "no suffix" for file in unreadable)
        kinds = ", ".join(f"{suffix}: {count:,}" for suffix, count in counts.most_common(5))
        warnings.warn(
            f"Skipped {len(unreadable):,} file(s) in a format that cannot be read ({kinds}), such as {unreadable[0]}. "
            "If they are images, convert them to PNG or JPEG.",
            stacklevel=3,
        )
    return [file for file in files if file.suffix.lower() in suffixes], unreadable


def image_files(folder: Path) -> list[Path]:
    """The images below `folder`, sorted. It warns of files that it cannot read."""
    return images_among(files_below(folder))[0]


def subfolders(folder: Path) -> list[Path]:
    """Sorted, and without links back to a folder above, which would repeat its images."""
    with os.scandir(folder) as entries:
        folders = sorted(folder / entry.name for entry in entries if visible(entry.name) and entry.is_dir())
    return [path for path in folders if not _leads_back(path)]


def visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def _leads_back(path: Path) -> bool:
    """Whether `path` is a link to a folder that holds one of those on the way to it."""
    if not path.is_symlink():
        return False
    target = path.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in Path(os.path.abspath(path)).parents)
