"""Warns when a rectifier is attached but the training goes around it."""

import logging
import warnings
import weakref

from torch import Tensor

from fgr_accel.training._snapshot import Snapshot

_NEVER_FIRED = (
    "GradientRectifier is attached but has never fired, so no gradient was rectified. If the model trained: keep it "
    "in training mode, and call backward() on the rectifier's own loss (criterion = GradientRectifier(...)). With a "
    "timm task or a Trainer, attach to that and not to its model."
)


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
