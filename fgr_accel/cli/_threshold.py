"""`fgr-accel threshold`."""

import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from fgr_accel.cli._images import HeldOutImages, add_data_flags
from fgr_accel.cli._opening import add_checkpoint_flags, base_model_of, check_out, open_served
from fgr_accel.cli._runner import running
from fgr_accel.cli._scoring import score
from fgr_accel.decisions import AcceptThreshold, Decision, PredictionSets
from fgr_accel.hub import Checkpoint, Contents, pair, write_checkpoint


def register(commands: Any) -> None:
    parser = commands.add_parser("threshold", help="store a rule that accepts predictions at a guaranteed precision")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder, a Hub id or a timm .pth.tar")
    parser.add_argument(
        "--data", required=True, help="labelled random images of the traffic. Any that the checkpoint saw are left out"
    )
    parser.add_argument("--precision", type=float, help="of the accepted predictions (default: 0.95)")
    parser.add_argument("--delta", type=float, default=0.1, help="the chance that it is missed (default: 0.1)")
    parser.add_argument("--coverage", type=float, help="store sets of classes that hold the true one so often")
    parser.add_argument("--per-class", action="store_true", help="keep that coverage within each class")
    parser.add_argument("--out", help="default: the checkpoint's own folder, if it is a calibrated one")
    group = parser.add_argument_group("for the images and the checkpoint")
    add_data_flags(group, "test, validation, or the only one")
    group.add_argument("--label-column", metavar="NAME", help="of a table of images")
    add_checkpoint_flags(group)
    parser.set_defaults(run=run, shares_work=lambda _: True)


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
