"""After release: whether the traffic has changed, how accurate the model is now, and a model adapted to it."""

from fgr_accel.deployment._adapt import adapt
from fgr_accel.deployment._check import check
from fgr_accel.deployment._verdict import Verdict
from fgr_accel.reference._reference import Reference

__all__ = ["Reference", "Verdict", "adapt", "check"]
