"""`fgr-accel calibrate`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from fgr_accel.calibrators import Calibrator
from fgr_accel.calibrators._storage import FILE_NAME
from fgr_accel.calibrators._validation import full_scores
from fgr_accel.cli._inputs import check_out, given, open_data, open_model, open_predictions, save_and_say
from fgr_accel.predictions._predictions import in_class_order
from fgr_accel.workflow import calibrate
from fgr_accel.workflow._fitting import Method, fit_on_predictions
from fgr_accel.workflow._predict import load_stored
from fgr_accel.workflow._threshold import log_scores


def run_calibrate(arguments: Namespace) -> None:
    options: dict[str, Any] = given(arguments, "method", "folds", "cord", "prevalence")
    method = Method(**options, foldable=bool(arguments.fold), has_unlabelled=arguments.unlabelled is not None)
    if arguments.data is None:
        return _run_on_predictions(arguments, method)
    checkpoint, out = open_model(arguments.source, arguments), arguments.out or "calibrated"
    check_out(out, checkpoint)
    rule: dict[str, Any] = {"keep_calibrated": True, "no_class": arguments.precision is not None}
    images = open_data(arguments.data, checkpoint, arguments, labelled=method.needs.needs_labels, **rule)
    if arguments.unlabelled is not None:
        flags: dict[str, Any] = given(arguments, "max_images", "image_column") | {
            "labelled": False,
            "keep_calibrated": True,
        }
        options["unlabelled"] = open_data(arguments.unlabelled, checkpoint, arguments, is_main_data=False, **flags)
    model = calibrate(
        checkpoint, images, foldable=arguments.fold, **options, **given(arguments, "only_classes", "precision")
    )
    save_and_say(model, out, arguments, arguments.fold)


def _run_on_predictions(arguments: Namespace, method: Method) -> None:
    if method.needs.needs_images:
        raise ValueError(f"{method.method} is fitted on a checkpoint and images, not on predictions. Give --data.")
    for name in ("fold", "device", "precision", "only_classes", "class_map"):
        if getattr(arguments, name):
            raise ValueError(f"--{name.replace('_', '-')} is for a checkpoint with --data. Leave it out for a file.")
    out = Path(arguments.out or FILE_NAME)
    if out.suffix != ".safetensors" or (out.exists() and not isinstance(load_stored(out), Calibrator)):
        raise ValueError(f"--out must be a .safetensors file that is new or holds a calibrator; {out} is not.")
    if out.name == FILE_NAME and out.with_name("config.json").is_file() and out.with_name("calibration.json").is_file():
        raise ValueError(f"{out} is part of a checkpoint, whose weights and card depend on it. Give another --out.")
    predictions, unlabelled = open_predictions(arguments.source, arguments), None
    if arguments.unlabelled is not None:
        no_labels: dict[str, Any] = {
            "label_column": None,
            "true_labels": None,
            "domain_column": None,
            "require_labels": False,
        }
        others = in_class_order(open_predictions(arguments.unlabelled, arguments, **no_labels), predictions.classes)
        unlabelled = log_scores(others) if full_scores(predictions)[1] else log_scores(others).softmax(1)
    fit = fit_on_predictions(predictions, method, Path(arguments.source).name, unlabelled)
    fit.calibrator.class_names = predictions.classes
    fit.calibrator.save(out)
    print(*fit.paragraphs, f"Wrote {out}", sep="\n\n")
