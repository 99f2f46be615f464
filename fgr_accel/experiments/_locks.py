"""Locks that let several commands work in one folder. The system frees them when a process dies."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import filelock
from accelerate.utils import broadcast_object_list

from fgr_accel._core.messages import encodable

T = TypeVar("T")
_IN_USE = ".in-use-"


@contextlib.contextmanager
def exclusive(path: Path, accelerator: Any) -> Iterator[None]:
    """Work on `path` alone. A second command that wants the same work waits, and then finds it done."""
    with contextlib.ExitStack() as held:
        if accelerator.is_main_process:
            lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
            try:
                held.enter_context(lock.acquire(blocking=False))
            except filelock.Timeout:
                print(encodable(f"Waiting for the other process that is working on {path}"))
                held.enter_context(lock)
        yield


@contextlib.contextmanager
def using(folder: Path) -> Iterator[None]:
    """Mark `folder` as in use for the block. Any number of commands can do so at once."""
    mark = folder / f"{_IN_USE}{uuid.uuid4().hex[:8]}"
    try:
        with filelock.FileLock(mark):
            yield
    finally:
        mark.unlink(missing_ok=True)


def is_in_use(folder: Path) -> bool:
    for mark in folder.glob(f"{_IN_USE}*"):
        try:
            with filelock.FileLock(mark, blocking=False):
                pass  # a command that was killed left this mark
        except filelock.Timeout:
            return True
    return False


def decided_by_main(accelerator: Any, decide: Callable[[], T]) -> T:
    """Call `decide` on the main process. Every process gets its result, or raises its refusal."""
    outcome: list[Any] = [None, None]
    if accelerator.is_main_process:
        try:
            outcome[0] = decide()
        except (OSError, ValueError) as error:
            outcome[1] = str(error)
    result, refusal = broadcast_object_list(outcome)
    if refusal is not None:
        raise ValueError(refusal)
    return result
