"""The training loop, sweeps and result tables behind the recipes and the demo."""

from typing import TYPE_CHECKING, Any

from fgr_accel.experiments._config import Config
from fgr_accel.experiments._experiment import begin as begin, prepare as prepare, run_experiment
from fgr_accel.experiments._flags import (
    add_flags as add_flags,
    explained as explained,
    new_parser as new_parser,
    parse as parse,
    parse_config,
    read_settings as read_settings,
)
from fgr_accel.experiments._folder import versions as versions
from fgr_accel.experiments._identity import FGR_KEYS as FGR_KEYS, digest as digest
from fgr_accel.experiments._methods import METHODS as METHODS, root as root
from fgr_accel.experiments._post_hoc_names import title as title
from fgr_accel.experiments._results import spread as spread
from fgr_accel.experiments._run import hardware as hardware, run as run
from fgr_accel.experiments._score_checkpoint import evaluate_checkpoint
from fgr_accel.experiments._setup import CLEAN as CLEAN, UNSEEN as UNSEEN

if TYPE_CHECKING:
    from fgr_accel._papers import reproduce

__all__ = ["Config", "evaluate_checkpoint", "parse_config", "reproduce", "run_experiment"]


def __getattr__(name: str) -> Any:
    """`reproduce` is released here but lives in `_papers`, which imports this package. So it loads on first use."""
    if name == "reproduce":
        from fgr_accel._papers import reproduce

        return reproduce
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
