"""The stages of the training recipe, and the commands behind the other recipes."""

from typing import TYPE_CHECKING, Any

from fgr_accel.experiments._config import Config, keys_where as keys_where
from fgr_accel.experiments._experiment import Experiment, SweepExperiment as SweepExperiment, run_experiment
from fgr_accel.experiments._flags import (
    add_flags as add_flags,
    explained as explained,
    new_parser as new_parser,
    parse as parse,
    parse_config,
    read_settings as read_settings,
    refuse_unasked_code as refuse_unasked_code,
)
from fgr_accel.experiments._identity import digest as digest
from fgr_accel.experiments._methods import FGR_KEYS as FGR_KEYS, method_info as method_info
from fgr_accel.experiments._post_hoc_methods import (
    post_hoc_baseline as post_hoc_baseline,
    post_hoc_method as post_hoc_method,
    post_hoc_title as post_hoc_title,
)
from fgr_accel.experiments._provenance import hardware as hardware, versions as versions
from fgr_accel.experiments._results import (
    digits_of as digits_of,
    scale_of as scale_of,
    spread as spread,
    tidy_runs as tidy_runs,
)
from fgr_accel.experiments._score_checkpoint import evaluate_checkpoint
from fgr_accel.experiments._scoring import UNCALIBRATED as UNCALIBRATED
from fgr_accel.experiments._task import CLEAN as CLEAN, UNSEEN as UNSEEN
from fgr_accel.experiments._tasks import task_class as task_class

if TYPE_CHECKING:
    from fgr_accel._papers import reproduce

__all__ = ["Config", "Experiment", "evaluate_checkpoint", "parse_config", "reproduce", "run_experiment"]


def __getattr__(name: str) -> Any:
    """`reproduce` is released here but lives in `_papers`, which imports this package. So it loads on first use."""
    if name == "reproduce":
        from fgr_accel._papers import reproduce

        return reproduce
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
