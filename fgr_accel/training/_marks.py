"""Ties a loss to the forward pass that made its logits, through notes in the autograd graph."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fgr_accel.training import _graph


@dataclass
class Mark:
    """What one forward pass leaves for its loss. It lives as long as the graph does."""

    clean: np.ndarray | None  # whether each row is unchanged; None before the rectifier starts
    deferred: bool  # under DDP's no_sync


class Marks:
    def __init__(self) -> None:
        self.pending: Mark | None = None  # of the forward pass that is running
        self._key = object()

    def begin(self, rows: int, started: bool, deferred: bool) -> Mark:
        self.pending = Mark(np.ones(rows, dtype=bool) if started else None, deferred)
        return self.pending

    def put(self, output: Any, logits: Tensor, features: Tensor | None) -> None:
        """Leave the pending mark on the model's output, and the head's input on its logits."""
        mark, self.pending = self.pending, None
        for part in output if isinstance(output, tuple | list) else [logits]:
            if isinstance(part, Tensor) and part.grad_fn is not None:
                _graph.notes(_graph.origin(part))[self._key] = mark
        edge = _graph.origin(logits)
        _graph.notes(edge)[self._key, edge.output_nr] = features

    def features(self, logits: Tensor) -> Tensor | None:
        """What `put` was given, unless the caller has reworked the model's output."""
        edge = _graph.origin(logits)
        return _graph.notes(edge).get((self._key, edge.output_nr))

    def find(self, logits: Tensor, training: bool) -> Mark | None:
        """The mark of the one forward pass behind `logits`. Outside training there may be none."""
        marks = _graph.find_notes(logits, self._key)
        if not marks and not training:
            return None
        if not marks:
            raise ValueError(
                "These logits do not come from a training-mode call of the model that the rectifier is attached to. "
                "Call model(images) itself, not forward() or forward_head(), and attach before its first call."
            )
        if len(marks) > 1:
            raise ValueError(
                "These logits combine two forward passes, so it is unknown which rows are clean. Call the criterion "
                "once for each forward pass and add the losses, or concatenate the images."
            )
        (mark,) = marks
        if mark.clean is not None and len(mark.clean) != len(logits):
            raise ValueError(
                f"The model saw {len(mark.clean)} rows but the loss got {len(logits)}, so it is unknown which rows are "
                "clean. Pass all rows, and label those to leave out as -100."
            )
        return mark
