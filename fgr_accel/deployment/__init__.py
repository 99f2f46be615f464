"""After release: whether the traffic has changed, how accurate the model is now, and a model adapted to it."""

from fgr_accel._traffic import Reference
from fgr_accel.deployment._adapt import adapt, adapt_and_describe as adapt_and_describe
from fgr_accel.deployment._check import Verdict, check
from fgr_accel.deployment._page import write_verdict_page as write_verdict_page

__all__ = ["Reference", "Verdict", "adapt", "check"]
