"""The stages of the training recipe, and the commands behind the other recipes."""

import importlib
from typing import TYPE_CHECKING, Any

from fgr_accel.experiments._config import Config, keys_where as keys_where
from fgr_accel.experiments._flags import (
    add_flags as add_flags,
    explained as explained,
    new_parser as new_parser,
    parse as parse,
    parse_config,
    read_settings as read_settings,
    refuse_unasked_code as refuse_unasked_code,
)

if TYPE_CHECKING:
    from fgr_accel._papers import reproduce
    from fgr_accel.experiments._exports import *  # noqa: F403
    from fgr_accel.experiments._exports import Experiment, evaluate_checkpoint, run_experiment

__all__ = ["Config", "Experiment", "evaluate_checkpoint", "parse_config", "reproduce", "run_experiment"]


def __getattr__(name: str) -> Any:
    """All but the settings load on first use, so that `--help` imports no torch.

    `reproduce` is released here but lives in `_papers`, which imports this package.
    """
    if name == "reproduce":
        from fgr_accel._papers import reproduce

        return reproduce
    if not name.startswith("_") and hasattr(exports := importlib.import_module(f"{__name__}._exports"), name):
        return getattr(exports, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
