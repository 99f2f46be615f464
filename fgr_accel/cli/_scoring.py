"""The predictions that `measure` and `report` work on: those of a file, or of a checkpoint on `--data`."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgr_accel._core.inference import to_model
from fgr_accel.calibrators._validation import with_logits
from fgr_accel.cli._images import HeldOutImages
from fgr_accel.cli._opening import open_served
from fgr_accel.cli._predictions_file import load_predictions, refuse_file_flags
from fgr_accel.cli._runner import running
from fgr_accel.predictions import Predictions


class Scored(NamedTuple):
    """The predictions as they are served, and the model's own if a calibrator lies between."""

    served: Predictions
    uncalibrated: Predictions | None = None


def load_sources(sources: Sequence[str], arguments: Namespace, *, quiet: bool = False) -> list[Scored]:
    """With `--data`, every process must call this."""
    if arguments.data is None:
        for source in sources:
            if Path(source).is_dir() or ".pth" in Path(source).suffixes:
                raise ValueError(
                    f"{source} is a folder or a checkpoint. Give --data to score it, or a predictions file."
                )
        return [Scored(load_predictions(source, arguments, quiet=quiet)) for source in sources]
    refuse_file_flags(arguments)
    scored = []
    with running(arguments) as runner:
        for source in sources:
            checkpoint, model = open_served(source, arguments, runner)
            data = HeldOutImages(arguments, arguments.data, checkpoint, runner)
            served, own = score(model, data)
            calibrated = checkpoint.calibrator is not None
            served.reading = (
                f"Ran it on {len(data):,} images of {data.name}, with {'its' if calibrated else 'no'} calibrator."
            )
            if not quiet:
                print(f"{source}: {served.reading}", end="\n\n")
            scored.append(Scored(served, own if calibrated and model.calibrator.kind != "folded" else None))
    return scored


def score(model: Any, data: HeldOutImages) -> tuple[Predictions, Predictions]:
    """The predictions of a `Calibrated` with and without its calibrator."""

    @torch.no_grad()
    def run(images: Tensor) -> tuple[Tensor, Tensor]:
        output = model.calibrator.run(model.model, to_model(images, model))
        return output.log_probs.float().cpu(), output.logits.float().cpu()

    rows: dict[str, Any] = {"labels": data.images.labels, "domains": data.domains, "classes": data.class_names}
    log_probs, logits = map(torch.cat, zip(*data.map(run), strict=True))
    own = Predictions(
        logits=logits, **rows, task="multilabel" if model.calibrator.task == "multilabel" else "multiclass"
    )
    return with_logits(own, log_probs), own
