"""Detects optimizer steps from the marks that they leave on tensors."""

import weakref
from collections.abc import Sequence

from torch import Tensor

from fgr_accel._core.torch_private import is_view, write_count


class Snapshot:
    """Tells whether parameters or their gradients have been written to since, without reading any values."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.weights = [(p, write_count(p)) for p in parameters]
        self.gradients = {p: (weakref.ref(p.grad), write_count(p.grad)) for p in parameters if p.grad is not None}

    def weights_moved(self) -> bool:
        return any(write_count(parameter) != seen for parameter, seen in self.weights)

    def gradients_moved(self) -> bool:
        return any(not self._same(parameter) for parameter, _ in self.weights)

    def trained(self) -> bool:
        """Whether the weights moved, or a backward pass filled a gradient."""
        return self.weights_moved() or any(p.grad is not None and not self._same(p) for p, _ in self.weights)

    def gradients_cleared(self) -> bool:
        """Like `gradients_moved`, but DDP may re-seat a gradient as a view of a new bucket, which keeps its values."""
        for parameter, (reference, _) in self.gradients.items():
            gradient = parameter.grad
            reseated = gradient is not None and gradient is not reference() and is_view(gradient)
            if not (reseated or self._same(parameter)):
                return True
        return False

    def _same(self, parameter: Tensor) -> bool:
        if parameter.grad is None or parameter not in self.gradients:
            return parameter.grad is None and parameter not in self.gradients
        reference, seen = self.gradients[parameter]
        return parameter.grad is reference() and write_count(parameter.grad) == seen
