"""How a command runs a model over images: on which device, in what batches, and with how many threads."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from fgr_accel._core.processes import Processes
from fgr_accel.cli._flags import MOST_WORKERS

T = TypeVar("T")


@dataclass(frozen=True)
class Runner:
    device: torch.device
    batch_size: int
    workers: int
    processes: Processes

    def map(self, run: Callable[[list[Any]], T], load: Callable[[int], Any], rows: range) -> Iterator[T]:
        """`run` on each batch of loaded rows, in order. Every process must call this, and gets all the results.

        The processes share out whole batches, so the results do not depend on their number.
        """
        batches = self.batches(rows)
        return self.processes.gather(map(run, self.loaded(load, self.processes.own(batches))), len(batches))

    def batches(self, rows: range) -> list[range]:
        return [rows[start : start + self.batch_size] for start in range(0, len(rows), self.batch_size)]

    def loaded(self, load: Callable[[int], T], batches: Sequence[range]) -> Iterator[list[T]]:
        """The loaded rows of each batch. Threads load the next batch while the caller works on this one."""
        with ThreadPoolExecutor(self.workers) as pool:
            started = (pool.map(load, batch) for batch in batches)
            following = next(started, None)
            while following is not None:
                current, following = following, next(started, None)
                yield list(current)


@dataclass(frozen=True)
class Loader:
    """Batches of all the rows of `dataset`, for work that one process does alone."""

    runner: Runner
    load: Callable[[int], tuple[Tensor, int]]
    dataset: range

    def __len__(self) -> int:
        return len(self.runner.batches(self.dataset))

    def __iter__(self) -> Iterator[Any]:
        return map(torch.utils.data.default_collate, self.runner.loaded(self.load, self.runner.batches(self.dataset)))


@contextlib.contextmanager
def running(arguments: Namespace) -> Iterator[Runner]:
    """The runner that the flags ask for, with its processes connected."""
    processes, workers = arguments.processes, arguments.workers
    if workers is None:
        workers = min(max((os.cpu_count() or 1) // processes.local_count, 1), MOST_WORKERS)
    if min(arguments.batch_size, workers) < 1:
        raise ValueError("--batch-size and --workers must be at least 1.")
    device = choose_device(arguments.device, processes.local_index)
    try:
        with processes.joined():
            yield Runner(device, arguments.batch_size, workers, processes)
    except torch.OutOfMemoryError:
        raise ValueError(
            f"{device} ran out of memory with --batch-size {arguments.batch_size}. Lower that, or use --device cpu."
        ) from None


def choose_device(name: str | None, local_index: int = 0) -> torch.device:
    """The named device, or else the best one. Where no number is given, each process takes a GPU of its own."""
    from accelerate.utils import parse_flag_from_env

    best = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        name = "cpu" if best is None or parse_flag_from_env("ACCELERATE_USE_CPU") else best.type
    kind, has_number, number = name.partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    available = [] if best is None else [f"{best.type}:{index}" for index in range(torch.accelerator.device_count())]
    if available and not has_number:
        number = str(local_index % len(available))
    if f"{kind}:{number}" not in available:
        raise ValueError(f"There is no device {name!r} here. Choose --device from {', '.join(['cpu', *available])}.")
    return torch.device(kind, int(number))
