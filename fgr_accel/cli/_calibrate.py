"""`fgr-accel calibrate`."""

import math
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from fgr_accel import metrics
from fgr_accel.calibrators import (
    CORD,
    FILE_NAME,
    FOLDABLE,
    METHODS,
    Calibrator,
    PseudoCal,
    ShiftAwareTemperature,
    cross_validate,
    fit_on,
    full_scores,
    worth_trying,
)
from fgr_accel.hub import Evaluation, results_table
from fgr_accel.predictions import Predictions

_ON_IMAGES = ("pseudocal", "shift_aware")


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "calibrate", help="fit a calibrator on a predictions file, or on a checkpoint and images"
    )
    parser.add_argument(
        "source", metavar="SOURCE", help="predictions; or, with --data, a folder, Hub id or timm .pth.tar"
    )
    parser.add_argument(
        "--method",
        default="auto",
        choices=["auto", *METHODS, *_ON_IMAGES],
        metavar="NAME",
        help=f"auto (the default) picks by cross-validated NLL; or {', '.join([*METHODS, *_ON_IMAGES])}",
    )
    parser.add_argument("--cord", action="store_true", help="wrap the method in CORD, so that no prediction changes")
    parser.add_argument("--folds", type=int, default=5, help="of the cross-validation (default: 5)")
    parser.add_argument("--out", help=f"default: {FILE_NAME}, or the folder calibrated/ for a checkpoint")
    group = parser.add_argument_group("for a checkpoint")
    group.add_argument("--data", help="images that the model was not trained on: a folder, Parquet or a Hub id")
    group.add_argument("--split", choices=["train", "validation", "test"], help="default: validation, or the only one")
    group.add_argument("--image-column")
    group.add_argument("--label-column")
    group.add_argument("--domain-column", help="for the robust methods and a table by domain")
    group.add_argument("--max-images", type=int, help="use a random sample of this many")
    group.add_argument("--batch-size", type=int, default=64)
    group.add_argument("--fold", action="store_true", help="merge the calibrator into the head")
    group.add_argument("--revision", help="of the Hub repository")
    group.add_argument("--model", help="the timm architecture, for bare weights")
    group.add_argument("--no-ema", action="store_true", help="take a timm checkpoint's plain weights, not its EMA")
    group.add_argument("--labels", metavar="FILE", help="class names, one a line, in the order of the model's outputs")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    if arguments.fold and (arguments.cord or arguments.method not in ("auto", *FOLDABLE)):
        raise ValueError(f"Only {', '.join(FOLDABLE)} can be folded, and not with --cord. Leave out --fold.")
    if arguments.data is not None:
        return _run_on_checkpoint(arguments)
    source, out = Path(arguments.source), Path(arguments.out or FILE_NAME)
    if arguments.fold or arguments.method in _ON_IMAGES or source.is_dir() or {".pth", ".pt"} & set(source.suffixes):
        raise ValueError(
            "A checkpoint, --fold, pseudocal and shift_aware need images to run the model on. Give --data."
        )
    if out.suffix != ".safetensors" or out.is_dir() or (out.exists() and not _is_calibrator(out)):
        raise ValueError(f"--out must be a .safetensors file that is new or holds a calibrator; {out} is not.")
    calibrator, _ = _fit(Predictions.load(source), arguments, source.name)
    calibrator.save(out)
    print(f"\nWrote {out}")


def _is_calibrator(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("format") == "fgr-accel/calibrator"
    except SafetensorError:
        return False


def _run_on_checkpoint(arguments: Namespace) -> None:
    from fgr_accel.cli._checkpoint import Job
    from fgr_accel.hub import pair, write_checkpoint

    out = Path(arguments.out or "calibrated")
    job = Job(arguments, out)
    calibrator: Calibrator
    if arguments.method == "pseudocal":
        calibrator, evaluation = PseudoCal().fit(job.model, job.loader, progress=job.progress), None
        print(f"PseudoCal's temperature is {calibrator.temperature:.3f}. It used no labels, so nothing was measured.")
    elif arguments.method == "shift_aware":
        calibrator, evaluation = ShiftAwareTemperature(*job.normalisation()), None
        calibrator.fit(job.model, job.loader, progress=job.progress)
        job.rows = min(job.rows, calibrator.settings["max_images"])
        print(
            f"Familiar images get the temperature {calibrator.temperature:.3f}. The gain is on shifted images: measure "
            "it with recipes/eval_shift.py."
        )
    else:
        calibrator, evaluation = _fit(job.predict(), arguments, job.data_name)
    digest = pair(job.model, calibrator)
    fitted_on = f"{job.rows:,} images of {job.data_name}"
    write_checkpoint(
        job.model,
        calibrator,
        digest,
        out,
        arguments.fold,
        job.labels,
        job.preprocessing,
        fitted_on,
        evaluation,
        job.folder,
    )
    print(f"\nWrote {out}")


def _fit(predictions: Predictions, arguments: Namespace, data: str) -> tuple[Calibrator, Evaluation]:
    """The calibrator, fitted on all rows, and how it does on rows that it did not see."""
    from fgr_accel.report import describe_changes, markdown_table

    names = worth_trying(*full_scores(predictions)[0].shape) if arguments.method == "auto" else [arguments.method]
    tried, best = [], None
    for name in [name for name in names if name in FOLDABLE or not arguments.fold]:
        calibrator = CORD(METHODS[name]()) if arguments.cord else METHODS[name]()
        with warnings.catch_warnings(action="ignore"):  # the final fit gives those that hold for all rows
            after = cross_validate(calibrator, predictions, arguments.folds)
        held_out: tuple[Any, Any] = after.logits, after.labels
        loss = round(metrics.nll(*held_out, from_logits=True), 4)  # a tie goes to the simpler method
        tried.append([name, f"{loss:.4f}", f"{metrics.ece(*held_out, from_logits=True):.2%}"])
        if best is None or loss < best[0]:
            best = loss, name, calibrator, after
    assert best is not None
    _, name, calibrator, after = best
    evaluation = Evaluation(predictions, after, data, cross_validated=True)
    figures = evaluation.figures()
    if len(tried) > 1:
        print(markdown_table(["Method", "Held-out NLL", "Held-out ECE"], tried), end="\n\n")
    print(f"{name}{' with CORD' * arguments.cord}, on the held-out rows of {arguments.folds} folds:\n")
    first = next(iter(figures["groups"].values()))
    print(results_table(figures), describe_changes(first), sep="\n\n")
    old, new = (math.inf if first[side]["nll"] is None else first[side]["nll"] for side in ("before", "after"))
    if new > old:
        warnings.warn("On held-out rows the NLL is worse with this calibrator than without it.", stacklevel=2)
    return fit_on(calibrator, predictions), evaluation
