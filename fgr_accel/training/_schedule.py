"""Where a run stands, and the random numbers that follow from that. This is all the state that a resume needs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fgr_accel.training._distributed import process_index


class Schedule:
    def __init__(self, start_step: int, start_epoch: int, refresh: int, seed: int) -> None:
        if min(start_step, start_epoch, seed) < 0:
            raise ValueError("start_step, start_epoch and seed must not be negative.")
        if not isinstance(refresh, int) or refresh < 1:
            raise ValueError(f"refresh must be an integer of at least 1, got {refresh!r}.")
        self.start_step, self.start_epoch, self.refresh, self.seed = start_step, start_epoch, refresh, seed
        self.step = 0  # finished optimizer steps
        self.epoch: int | None = None
        self._epoch_start = 0  # the step at which the epoch began
        self._draws = 0  # batches that have drawn random numbers

    def started(self) -> bool:
        return self.step >= self.start_step and (self.epoch or 0) >= self.start_epoch

    def refresh_is_due(self) -> bool:
        """An epoch starts with fresh constraint gradients, as a resumed run must."""
        return (self.step - self._epoch_start) % self.refresh == 0

    def set_epoch(self, epoch: int) -> None:
        if self.epoch != epoch:
            self.epoch, self._epoch_start = epoch, self.step

    def set_position(self, step: int, epoch: int, batches_per_step: int) -> None:
        self.step, self.epoch, self._draws = step, epoch, step * batches_per_step

    def draw(self, rows: int, columns: int) -> np.ndarray:
        """Uniform numbers [rows, columns] for the next batch.

        They are this process's part of one stream for the global batch, so they do not depend on how that is split.
        """
        stream = np.random.PCG64([self.seed, self._draws])
        stream.advance(rows * columns * process_index())
        self._draws += 1
        return np.random.Generator(stream).random((rows, columns))

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": 1,
            "step": self.step,
            "epoch": self.epoch,
            "seed": self.seed,
            "draws": self._draws,
            "epoch_start": self._epoch_start,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format_version") != 1:
            raise ValueError("This is not a GradientRectifier's state, or a newer fgr-accel wrote it. Upgrade.")
        self.step, self.epoch, self.seed = state["step"], state["epoch"], state["seed"]
        self._draws, self._epoch_start = state["draws"], state.get("epoch_start", 0)
