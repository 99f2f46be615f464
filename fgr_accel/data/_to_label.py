"""A folder of images that are sorted by the model's guesses, for a person to correct."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from fgr_accel._core.classes import fold_case
from fgr_accel._core.files import StrPath, atomic
from fgr_accel.data._image_files import image_files

_NOTE = "UNCHECKED.txt"
_INSTRUCTIONS = """\
The model sorted these images, so the folders are its guesses and not yet labels. Look at every image, and move each
mistake into the folder of its true class. An image of no class goes into _none. Then delete this file.

Expect about {} mistakes, or more. The guesses were:
"""
_MOST_EMPTY_FOLDERS = 100


def write_to_label(
    files: Sequence[Path], guesses: Sequence[int], classes: Sequence[str], accuracy: float, folder: StrPath
) -> None:
    """Copy the files into a new folder, each into the folder of its guessed class, with a note of where they went.

    `accuracy` is the estimated fraction of the guesses that are right.
    """
    names = list(classes)
    if len(set(map(fold_case, names))) < len(names) or not all(map(_can_name_a_folder, names)):
        names = [str(index) for index in range(len(names))]
    # A number goes before each name, since files of several folders may share one.
    places = [f"{names[guess]}/{row + 1:02}-{files[row].name}" for row, guess in enumerate(guesses)]
    with atomic(folder) as scratch:
        for name in {"_none", *(names if len(names) <= _MOST_EMPTY_FOLDERS else (names[guess] for guess in guesses))}:
            (scratch / name).mkdir(parents=True)
        for file, place in zip(files, places, strict=True):
            shutil.copyfile(file, scratch / place)
        legend = [] if names == list(classes) else ["", *(f"{index} is {name}" for index, name in enumerate(classes))]
        note = _INSTRUCTIONS.format(round((1 - accuracy) * len(files)))
        (scratch / _NOTE).write_text(note + "\n".join([*places, *legend, ""]), "utf-8", "surrogateescape")


def refuse_unchecked(folder: StrPath) -> None:
    """Raise a ValueError if `write_to_label` made this folder, its note is still there, and few images have moved."""
    note = Path(folder).expanduser() / _NOTE
    if not note.is_file():
        return
    guessed = note.read_text("utf-8", "surrogateescape")
    expected = int(found[1]) if (found := re.search(r"Expect about (\d+)", guessed)) else 0
    moved = sum(f"\n{file.relative_to(note.parent).as_posix()}\n" not in guessed for file in image_files(note.parent))
    if moved < max(expected // 2, 1):
        raise ValueError(
            f"The images of {folder} were sorted by the model, and {moved} have been moved where about {expected} "
            "mistakes were expected. Its own guesses would make it seem too good. Look at every image and move each "
            f"mistake, and then delete {note}."
        )


def _can_name_a_folder(name: str) -> bool:
    return bool(re.fullmatch(r'\w[^/\\:*?"<>|\x00-\x1f]*', name)) and name[-1] not in ". " and len(name.encode()) < 200
