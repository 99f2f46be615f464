"""Detects optimizer steps, and training that bypasses the rectifier, from the write counts of tensors."""

import logging
import warnings
import weakref
from collections.abc import Sequence

from torch import Tensor

from fgr_accel._core.torch_private import is_view, write_count

_NEVER_FIRED = (
    "GradientRectifier is attached but has never fired, so no gradient was rectified. If the model trained: keep it "
    "in training mode, and call backward() on the rectifier's own loss (criterion = GradientRectifier(...)). With a "
    "timm task or a Trainer, attach to that and not to its model."
)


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


class Watchdog:
    """Until `fired` is called, it warns at each chance, and at the latest when `rectifier` is collected."""

    def __init__(self, rectifier: object, model_name: str, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._waiting = True
        self._warned_of_bypass = False
        self._first_seen: Snapshot | None = None
        log = logging.getLogger("fgr_accel").warning
        self._final_warning = weakref.finalize(rectifier, log, "%s: %s", model_name, _NEVER_FIRED)

    def fired(self) -> None:
        self._waiting = False
        self._final_warning.detach()

    def warn_unless_fired(self) -> None:
        if self._waiting:
            warnings.warn(_NEVER_FIRED, stacklevel=3)

    def check_for_bypass(self) -> None:
        """Call for each batch. It warns once if the parameters have trained since the first."""
        if not self._waiting or self._warned_of_bypass:
            return
        if self._first_seen is None:
            self._first_seen = Snapshot(self._parameters)
        elif self._first_seen.trained():
            self._warned_of_bypass = True
            self.warn_unless_fired()

    def stop(self) -> None:
        """The rectifier is being removed. That is worth a warning only if it has seen a batch."""
        waiting = self._waiting
        self.fired()
        if waiting and self._first_seen is not None:
            warnings.warn(_NEVER_FIRED, stacklevel=3)
