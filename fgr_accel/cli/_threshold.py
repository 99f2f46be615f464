"""`fgr-accel threshold`."""

import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from fgr_accel.cli._images import HeldOutImages
from fgr_accel.cli._opening import base_model_of, check_out, open_served
from fgr_accel.cli._runner import running
from fgr_accel.cli._scoring import score
from fgr_accel.decisions import AcceptThreshold, PredictionSets
from fgr_accel.decisions._base import Decision
from fgr_accel.hub import Checkpoint
from fgr_accel.hub._pairing import pair
from fgr_accel.hub._save import Contents, write_checkpoint


def run(arguments: Namespace) -> None:
    rules = _rules(arguments)
    with running(arguments) as runner:
        checkpoint, model = open_served(arguments.checkpoint, arguments, runner)
        if checkpoint.task == "multilabel":
            raise ValueError("Decision rules are for one class an image, but this model is multi-label.")
        out = _out(arguments, checkpoint)
        if runner.processes.is_first:
            check_out(out, checkpoint)
        data = HeldOutImages(arguments, arguments.data, checkpoint, runner)
        served: Any = score(model, data)[0]
    if not runner.processes.is_first:
        return
    for rule in rules:
        with warnings.catch_warnings(action="ignore" if isinstance(rule, AcceptThreshold) else "default"):
            rule.fit(served.logits, served.labels)
        if isinstance(rule, AcceptThreshold) and not rule.reachable:
            raise ValueError(f"{rule.summary()} The checkpoint is unchanged.")
        print(f"\n{rule.summary()}")
    contents = Contents(
        model.model,
        model.calibrator,
        pair(model.model, model.calibrator),
        labels=data.class_names,
        preprocessing=data.preprocessing,
        digests=checkpoint.digests,
        metadata=base_model_of(arguments.checkpoint),
        source=checkpoint.folder,
        decisions=rules,
    )
    kept = write_checkpoint(contents, out, fold=False, keep_replaced=True)
    print(
        f"\nStored in {out}, for `fgr-accel predict`. A change of the traffic voids it: watch with `fgr-accel check`."
    )
    if kept is not None:
        print(f"That folder held other weights, which are now in {kept}")


def _rules(arguments: Namespace) -> list[Decision]:
    if arguments.per_class and arguments.coverage is None:
        raise ValueError("--per-class is about sets of classes. Give --coverage too, such as 0.9.")
    rules: list[Decision] = []
    if arguments.precision is not None or arguments.coverage is None:
        rules.append(AcceptThreshold(0.95 if arguments.precision is None else arguments.precision, arguments.delta))
    if arguments.coverage is not None:
        rules.append(PredictionSets(arguments.coverage, arguments.per_class))
    return rules


def _out(arguments: Namespace, checkpoint: Checkpoint) -> Path:
    if arguments.out is not None:
        return Path(arguments.out)
    if (
        checkpoint.folder is None
        or checkpoint.calibrator is None
        or not Path(arguments.checkpoint).expanduser().exists()
    ):
        raise ValueError(f"{arguments.checkpoint} is no calibrated folder, so nothing is written into it. Give --out.")
    return checkpoint.folder
