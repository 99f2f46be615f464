"""Replaces several files of a folder together, so that an interrupted save never leaves a mix of old and new.

The save works in a hidden folder: it writes to `new/`, moves all the old files to `old/`, and only then moves the new
ones in. While it moves files, `added/` lists the new names. If that list is found later, the moves are undone.
A new folder is written in a hidden folder beside it, which the next save of that name clears.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from fgr_accel._core.files import StrPath, failed_write

_WORK = ".unfinished-save"
_PARTS = ("new", "old", "added", "list")


@contextlib.contextmanager
def atomic_files(folder: StrPath) -> Iterator[tuple[Path, list[str]]]:
    """Hold the folder's lock, and change its files only if the block succeeds. Its other files are kept.

    Yields:
        A scratch folder whose files join or replace those of `folder`, and a list to which the block adds the names
        that are to be removed in the same step.
    """
    folder, remove = Path(folder), list[str]()
    try:
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with _working_in(folder.with_name(f".{folder.name}{_WORK}")) as work:
                if not folder.exists():  # another save may have made it while this one waited
                    (work / "new").mkdir()
                    yield work / "new", remove
                    os.replace(work / "new", folder)
                    return
        with _working_in(folder / _WORK) as work:
            for part in ("new", "old", "list"):
                (work / part).mkdir()
            yield work / "new", remove
            _move_in(work, remove)
    except SafetensorError as error:
        raise failed_write(folder, error) from None


def _move_in(work: Path, remove: Sequence[str]) -> None:
    folder, names = work.parent, _config_last(work / "new")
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
        with _working_in(folder / _WORK):
            pass


@contextlib.contextmanager
def _working_in(work: Path) -> Iterator[Path]:
    """Hold the lock in `work`, and clear away any unfinished save both before and after the block."""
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
