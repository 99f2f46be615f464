"""Finds the image files in a folder."""

import os
from pathlib import Path

_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def image_files(folder: Path) -> list[Path]:
    """The images below `folder`, sorted, without hidden files and what archivers leave behind."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = filter(visible, folders)
        found += [Path(parent, name) for name in filter(visible, files) if Path(name).suffix.lower() in _SUFFIXES]
    return sorted(found)


def visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")
