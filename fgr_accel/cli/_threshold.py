"""`fgr-accel threshold`."""

from argparse import Namespace
from pathlib import Path

from fgr_accel.cli._inputs import (
    check_out,
    given,
    is_predictions_file,
    open_data,
    open_model,
    open_predictions,
    save_and_say,
)
from fgr_accel.decisions._base import Decision
from fgr_accel.hub._layout import CONFIG
from fgr_accel.workflow import threshold
from fgr_accel.workflow._models import as_calibrated
from fgr_accel.workflow._predict import load_stored
from fgr_accel.workflow._threshold import fit_rules_on, new_rules


def run_threshold(arguments: Namespace) -> None:
    options = given(arguments, "precision", "delta", "coverage", "per_class")
    rules = new_rules(**options)
    if arguments.data is None:
        return _run_on_predictions(arguments, rules)
    checkpoint = open_model(arguments.checkpoint, arguments)
    if arguments.out is None and (
        checkpoint.calibrator is None or not Path(arguments.checkpoint).expanduser().exists()
    ):
        raise ValueError(f"{arguments.checkpoint} is no calibrated folder, so nothing is written into it. Give --out.")
    out, model = arguments.out or str(checkpoint.folder), as_calibrated(checkpoint)
    check_out(out, checkpoint)
    if is_predictions_file(arguments.data) or arguments.data.endswith(".safetensors"):
        model = threshold(
            model, open_predictions(arguments.data, arguments), calibrated=arguments.calibrated, **options
        )
    else:
        images = open_data(arguments.data, model, arguments, no_class=True)
        model = threshold(model, images, **options)
        print(*images.notes, "", sep="\n")
    for kind in (rule.kind for rule in rules):
        if (earlier := getattr(checkpoint._record, kind)) is not None:
            print(f"This replaces the rule {earlier}.\n")
    was_unfolded = checkpoint._record.results.get("folded") is False  # whatever serves it now keeps working
    save_and_say(model, out, arguments, False if was_unfolded else None)


def _run_on_predictions(arguments: Namespace, rules: list[Decision]) -> None:
    """--out is a folder for accept.safetensors and sets.safetensors, or the file of one rule."""
    out = Path(arguments.out or ".")
    paths = [out] if out.suffix == ".safetensors" else [out / f"{rule.kind}.safetensors" for rule in rules]
    if len(paths) < len(rules):
        raise ValueError("Two rules are two files. Give a folder as --out.")
    for path in paths:
        if path.with_name(CONFIG).exists() or (path.exists() and not isinstance(load_stored(path), Decision)):
            raise ValueError(
                f"{path} is in a checkpoint, or holds no rule. Give another --out, or CHECKPOINT --data FILE."
            )
    predictions = open_predictions(arguments.checkpoint, arguments)
    fit_rules_on(rules, predictions)
    for rule, path in zip(rules, paths, strict=True):
        rule.class_names = predictions.classes
        rule.save(path)
        print(f"{rule.summary()}\n\nWrote {path}. Apply it to scores of the same kind: fgr-accel predict {path} FILE")
