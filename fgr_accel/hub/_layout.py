"""Which files make up a checkpoint, and how they are replaced together, so that no save leaves a mix of old and new.

A save works in a hidden folder: it writes to `new/`, moves all the old files to `old/`, and only then moves the new
ones in. While it moves files, `added/` lists the new names. If that list is found later, the moves are undone.
A new folder is written in a hidden folder beside it, which the next save of that name clears.
"""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from fgr_accel._core.files import StrPath, failed_write
from fgr_accel.calibrators._storage import FILE_NAME as CALIBRATOR

WEIGHTS, CONFIG, PROCESSOR = "model.safetensors", "config.json", "preprocessor_config.json"
CARD, RESULTS, DIAGRAM = "README.md", "calibration.json", "reliability.png"
HEAD, DIGESTS = "unfolded_head.safetensors", "image_digests.safetensors"
REFERENCE, ACCEPT, SETS = "reference.safetensors", "accept.safetensors", "sets.safetensors"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
UNFOLDED = "unfolded.safetensors"  # all the weights before a fold, as version 0.1.0 kept them
TOKENIZER = "tokenizer_config.json"

# These are names or shell patterns.
WEIGHT_FILES = (WEIGHTS, "model-*-of-*.safetensors", "model.safetensors.index.json")
PROCESSOR_FILES = (PROCESSOR, "processor_config.json")
TOKENIZER_FILES = [TOKENIZER, "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"]
TOKENIZER_FILES += ["vocab*.txt", "*vocab*.json", "merges.txt", "bpe.codes", "dict.txt", "emoji.json", "*.spm"]
TOKENIZER_FILES += ["spiece.model", "spm*.model", "sentencepiece*.model", "tokenizer.model"]

# What a push sends.
PUBLISHED = [CONFIG, *WEIGHT_FILES, *PROCESSOR_FILES, *TOKENIZER_FILES, CARD, RESULTS, DIAGRAM]
PUBLISHED += [CALIBRATOR, HEAD, REFERENCE, ACCEPT, SETS]
# What a download fetches.
LOADED = (*PUBLISHED, ADAPTER_CONFIG, ADAPTER_WEIGHTS)
# All that a library may read when it opens the model, or that describes it. No such file outlasts its model.
MODEL_FILES = [*LOADED, DIGESTS, UNFOLDED, "adapter_model.bin", "pytorch_model*.bin", "pytorch_model.bin.index.json"]
MODEL_FILES += ["tf_model.h5", "flax_model.msgpack"]
_WORK = ".unfinished-save"
_PARTS = ("new", "old", "added", "list")


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """The names that match any of the patterns, without those in subfolders."""
    patterns = list(patterns)
    return sorted(name for name in names if "/" not in name and any(fnmatchcase(name, each) for each in patterns))


def files_in(folder: Path, patterns: Iterable[str] = MODEL_FILES) -> list[str]:
    """The names of the folder's files that match any of the patterns. The folder need not exist."""
    return matching((path.name for path in folder.glob("*") if path.is_file()), patterns)


def hash_of_files(folder: Path, patterns: Iterable[str] = WEIGHT_FILES) -> str:
    digest = hashlib.sha256()
    for name in files_in(folder, patterns):
        with (folder / name).open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def state_of(folder: Path) -> str:
    """It changes with every save that changes the weights, the calibrator or a rule."""
    return hash_of_files(folder, [RESULTS])


def checkpoint_in(folder: Path) -> Path:
    """The folder itself, or the one checkpoint of a recipe's run."""
    restore_if_interrupted(folder)
    if any((folder / name).exists() for name in (CONFIG, ADAPTER_CONFIG, CALIBRATOR)):
        return folder
    if (folder / "checkpoint").is_dir():
        return checkpoint_in(folder / "checkpoint")
    found = sorted(folder.glob("*-seed*/checkpoint"))
    if len(found) > 1:
        raise ValueError(f"{folder} has several checkpoints. Give one of {[str(path.parent) for path in found[:10]]}.")
    return checkpoint_in(found[0]) if found else folder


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
