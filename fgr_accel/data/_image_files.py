"""Finds the image files in a folder, and says what it leaves out."""

import os
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

_IMAGES = {".apng", ".avif", ".bmp", ".gif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"}
_IMAGES |= {".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
_WITH_A_PLUGIN = {".heic", ".heif", ".jxl"}
# Files that often lie beside images, and that nobody takes for one.
_NOTES = {".csv", ".db", ".html", ".ini", ".ipynb", ".json", ".jsonl", ".log", ".md", ".py", ".sh", ".tsv", ".txt"}
_NOTES |= {".xml", ".xmp", ".yaml", ".yml", ".xlsx", ".parquet"}
_METADATA = {f"metadata.{suffix}" for suffix in ("csv", "tsv", "jsonl", "parquet", "xlsx")}


@dataclass
class ImageSearch:
    """Lists the images of several folders, and then warns once of all that it skipped.

    Attributes:
        unreadable: The files that may be images, but in a format that cannot be read.
        metadata: The tables that describe the images, such as metadata.csv.
    """

    unreadable: list[Path] = field(default_factory=list)
    metadata: list[Path] = field(default_factory=list)

    def below(self, folder: Path) -> list[Path]:
        """The images at any depth below `folder`, sorted, without hidden files and what archivers leave behind."""
        if not folder.is_dir():
            return []
        found = self.directly_in(folder)
        for subfolder in subfolders(folder):
            found += self.below(subfolder)
        return sorted(found)

    def directly_in(self, folder: Path) -> list[Path]:
        suffixes = _IMAGES | (_WITH_A_PLUGIN & Image.EXTENSION.keys())
        with os.scandir(folder) as entries:
            files = [folder / entry.name for entry in entries if visible(entry.name) and not entry.is_dir()]
        self.metadata += sorted(file for file in files if file.name.lower() in _METADATA)
        harmless = suffixes | _NOTES
        self.unreadable += [file for file in files if file.suffix.lower() not in harmless]
        return [file for file in files if file.suffix.lower() in suffixes]

    def warn(self) -> None:
        if self.unreadable:
            counts = Counter(file.suffix.lower() or "no suffix" for file in self.unreadable)
            kinds = ", ".join(f"{suffix}: {count:,}" for suffix, count in counts.most_common(5))
            warnings.warn(
                f"Skipped {len(self.unreadable):,} file(s) in a format that cannot be read ({kinds}), such as "
                f"{self.unreadable[0]}. If they are images, convert them to PNG or JPEG.",
                stacklevel=3,
            )


def image_files(folder: Path) -> list[Path]:
    """The images below `folder`, sorted. It warns of files that it cannot read."""
    search = ImageSearch()
    found = search.below(folder)
    search.warn()
    return found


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
