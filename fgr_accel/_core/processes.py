"""The processes that `accelerate launch` or torchrun started for one command. The first prints and writes."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from torch import distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Processes:
    """This process's place among all, and among those on its machine. The default is a process on its own."""

    index: int = 0
    count: int = 1
    local_index: int = 0

    @classmethod
    def of_launcher(cls) -> Self:
        if not (dist.is_available() and dist.is_torchelastic_launched()):
            return cls()
        return cls(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        """Connect the processes. All but the first keep quiet about the work that all of them repeat."""
        with contextlib.ExitStack() as stack:
            if self.count > 1:
                dist.init_process_group("gloo")  # only results on the CPU are exchanged, whatever the devices
                stack.callback(dist.destroy_process_group)
            if not self.is_first:
                stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
                stack.enter_context(warnings.catch_warnings(action="ignore"))
            yield

    def own(self, parts: Sequence[T]) -> Sequence[T]:
        """The parts of some work that fall to this process. The processes take turns."""
        return parts[self.index :: self.count]

    def gather(self, results: Iterable[T], total: int) -> Iterator[T]:
        """The results of all `total` parts in order, as they arrive, given the `results` of this process's `own`."""
        if self.count == 1:
            yield from results
            return
        results = iter(results)
        with warnings.catch_warnings(action="default", category=UserWarning):  # only this process sees its parts
            for start in range(0, total, self.count):
                one_turn: list[Any] = [None] * self.count
                dist.all_gather_object(one_turn, next(results, None))
                yield from one_turn[: total - start]
