"""`fgr-accel measure` and `fgr-accel report`."""

import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from fgr_accel._core.inference import Outputs, run_model
from fgr_accel.cli._inputs import open_data, open_model, open_predictions
from fgr_accel.predictions import Predictions
from fgr_accel.predictions._collect import predictions_of
from fgr_accel.report import write_report
from fgr_accel.report._summary import measure_json, measure_text


class _Scored(NamedTuple):
    """The predictions as they are served, the model's own if a calibrator lies between, and any images' loader."""

    served: Predictions
    uncalibrated: Predictions | None = None
    images: Any = None


def run_measure(arguments: Namespace) -> None:
    names = [source for source in (arguments.predictions, arguments.against) if source is not None]
    sides = [_score(source, arguments, quiet=arguments.json).served for source in names]
    if arguments.json:
        print(measure_json(*sides, bins=arguments.bins))
    else:
        print(measure_text(*sides, bins=arguments.bins, names=names))


def run_report(arguments: Namespace) -> None:
    if Path(arguments.out).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out must end in .html, so that no other file is replaced; got {arguments.out}.")
    paths = [Path(path).absolute() for path in arguments.predictions]
    common = os.path.commonpath([path.parent for path in paths])
    names = arguments.names or [str(path.relative_to(common)) for path in paths]
    if not len(set(names)) == len(names) == len(paths):
        raise ValueError("Each file needs a name of its own. Give no file twice, or one --names entry for each.")
    scored = [_score(source, arguments) for source in arguments.predictions]
    models = {name: each.served for name, each in zip(names, scored, strict=True)}
    first, *others = scored
    if first.uncalibrated is not None and not others:
        models = {f"{names[0]}, uncalibrated": first.uncalibrated} | models
    same_images = first.images is not None and all(each.images.dataset == first.images.dataset for each in others)
    if arguments.processes.is_first:
        print(
            write_report(models, arguments.out, bins=arguments.bins, images=first.images.open if same_images else None)
        )
        print(f"\nWrote {arguments.out}")


def _score(source: str, arguments: Namespace, *, quiet: bool = False) -> _Scored:
    if arguments.data is None:
        return _Scored(open_predictions(source, arguments, quiet=quiet))
    from fgr_accel.workflow._models import as_calibrated
    from fgr_accel.workflow._restrict import restricted

    checkpoint = open_model(source, arguments)
    images = open_data(arguments.data, checkpoint, arguments)
    checkpoint, images = restricted(checkpoint, images, only_classes=arguments.only_classes)
    model, has_calibrator = as_calibrated(checkpoint), checkpoint.calibrator is not None
    outputs = Outputs.joined(run_model(model, images))
    served, own = (predictions_of(outputs, checkpoint.task, images.classes, calibrated=side) for side in (True, False))
    served.row_names = own.row_names = [images.images.name(row) for row in images.dataset]
    served.reading = (
        f"Ran it on {len(served):,} images of {images.name}, with {'its' if has_calibrator else 'no'} calibrator."
    )
    print(*images.notes, f"{source}: {served.reading}\n", sep="\n", file=sys.stderr if quiet else sys.stdout)
    return _Scored(served, None if not has_calibrator or model.calibrator.kind in ("none", "folded") else own, images)
