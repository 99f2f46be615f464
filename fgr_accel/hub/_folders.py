"""Replaces several files of a folder together, so that an interrupted save never leaves a mix of old and new.

The save works in a hidden folder: it writes to `new/`, moves all the old files to `old/`, and only then moves the new
ones in. While it moves files, `added/` lists the new names. If that list is found later, the moves are undone.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from fgr_accel._core.files import StrPath, atomic, failed_write

_WORK = ".unfinished-save"
_PARTS = ("new", "old", "added", "list")


@contextlib.contextmanager
def atomic_files(folder: StrPath, *, remove: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a scratch folder whose files join or replace those of `folder` only if the block succeeds.

    Args:
        folder: The folder to write to. Its other files are kept.
        remove: Names that are removed in the same step, unless the scratch folder has them too.
    """
    folder = Path(folder)
    if not folder.exists():
        with atomic(folder) as scratch:
            scratch.mkdir()
            yield scratch
        return
    with _working_in(folder) as work:
        for part in ("new", "old", "list"):
            (work / part).mkdir()
        try:
            yield work / "new"
        except SafetensorError as error:
            raise failed_write(folder, error) from None
        names = _config_last(work / "new")
        for name in names:
            (work / "list" / name).touch()
        os.replace(work / "list", work / "added")
        for name in dict.fromkeys([*reversed(names), *remove]):
            if os.path.lexists(folder / name):
                os.replace(folder / name, work / "old" / name)
        for name in names:
            os.replace(work / "new" / name, folder / name)
        os.replace(work / "added", work / "list")  # from here on, the new files stay


def restore_if_interrupted(folder: Path) -> None:
    """Put back the old files of a save that was killed, or wait for one that is moving its files right now."""
    if (folder / _WORK / "added").is_dir():
        with _working_in(folder):
            pass


@contextlib.contextmanager
def _working_in(folder: Path) -> Iterator[Path]:
    """Hold the folder's lock, and undo any unfinished moves both before and after the block."""
    work = folder / _WORK
    if any(path.is_symlink() for path in (work, *(work / part for part in _PARTS))):
        raise ValueError(f"{work} was not left by a save, as it holds links. Remove it.")
    work.mkdir(exist_ok=True)
    try:
        with FileLock(work / "lock"):
            _undo(work)
            try:
                yield work
            finally:
                _undo(work)
                with contextlib.suppress(OSError):  # Windows cannot remove an open file
                    (work / "lock").unlink()
    finally:
        with contextlib.suppress(OSError):  # the next save may have begun
            work.rmdir()


def _config_last(folder: Path) -> list[str]:
    """timm and transformers open config.json first. It leaves first and arrives last, so they never open a mix."""
    return sorted(os.listdir(folder), key=lambda name: (name == "config.json", name))


def _undo(work: Path) -> None:
    """Each step can be repeated, so this may be killed too."""
    folder = work.parent
    if (work / "added").is_dir():
        for name in reversed(_config_last(work / "added")):
            if not os.path.lexists(work / "new" / name) and os.path.lexists(folder / name):
                os.replace(folder / name, work / "new" / name)
        for name in _config_last(work / "old"):
            os.replace(work / "old" / name, folder / name)
        os.replace(work / "added", work / "list")
    for part in _PARTS:
        shutil.rmtree(work / part, ignore_errors=True)
