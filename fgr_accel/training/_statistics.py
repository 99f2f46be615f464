"""The running sums behind `GradientRectifier.stats`. They stay on the device until `summary` reads them."""

import torch
from torch import Tensor

from fgr_accel.training._projection import Projection


class Statistics:
    def __init__(self, constraint_name: str) -> None:
        self._constraint_name = constraint_name
        self.reset()

    def reset(self) -> None:
        # Each holds the number of steps, of conflicts, and the sum of the cosines.
        self._finished_steps: Tensor | float = 0.0
        self._open_step: Tensor | float = 0.0
        self._constraint_sum: Tensor | float = 0.0
        self._batches = self._changed_rows = 0

    def add_changed_rows(self, count: int) -> None:
        self._changed_rows += count

    def add_constraint(self, values: Tensor) -> None:
        self._constraint_sum = self._constraint_sum + values
        self._batches += 1

    def set_open_step(self, done: Projection) -> None:
        """Under accumulation, a step's last projection replaces its earlier ones."""
        self._open_step = torch.stack([torch.ones_like(done.cosine), done.conflict, done.cosine])

    def close_step(self) -> None:
        self._finished_steps, self._open_step = self._finished_steps + self._open_step, 0.0

    def close_step_unless(self, continues: Tensor) -> None:
        self._finished_steps = self._finished_steps + self._open_step * ~continues
        self._open_step = self._open_step * continues

    def summary(self) -> dict[str, float]:
        steps, conflicts, cosines = torch.as_tensor(self._finished_steps + self._open_step).expand(3).tolist()
        return {
            "steps": int(steps),
            "conflict_rate": conflicts / max(steps, 1),
            "cosine": cosines / max(steps, 1),
            self._constraint_name: float(torch.as_tensor(self._constraint_sum).mean()) / max(self._batches, 1),
            "filtered_rows": self._changed_rows,
        }
