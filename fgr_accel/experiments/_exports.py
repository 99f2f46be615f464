"""The names of this package that need torch. Its `__init__` hands them out on first use."""

from fgr_accel.experiments._experiment import (
    Experiment as Experiment,
    SweepExperiment as SweepExperiment,
    run_experiment as run_experiment,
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
from fgr_accel.experiments._score_checkpoint import evaluate_checkpoint as evaluate_checkpoint
from fgr_accel.experiments._scoring import UNCALIBRATED as UNCALIBRATED
from fgr_accel.experiments._task import CLEAN as CLEAN, UNSEEN as UNSEEN
from fgr_accel.experiments._tasks import task_class as task_class
