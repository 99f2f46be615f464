"""Writes a checkpoint folder."""

import copy
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from fgr_accel._core.files import StrPath, atomic_files, write_json
from fgr_accel._core.models import logits_of, unwrap
from fgr_accel.calibrators import FILE_NAME, Calibrator, Folded, apply_to
from fgr_accel.hub import _model_libraries
from fgr_accel.hub._card_metrics import DIAGRAM, RESULTS, Evaluation, stored_results, subject
from fgr_accel.hub._fold import fold_into
from fgr_accel.hub._pairing import pair
from fgr_accel.predictions import Predictions

CARD = "README.md"
_UNFOLDED = "unfolded.safetensors"


def save_calibrated(
    model: nn.Module,
    calibrator: Calibrator,
    folder: StrPath,
    *,
    fold: bool = False,
    labels: Sequence[str] | None = None,
    preprocessing: Any = None,
    fitted_on: str | None = None,
    evaluation: Predictions | tuple[Predictions, Predictions] | None = None,
    evaluated_on: str = "held-out images",
) -> None:
    """Write a timm or transformers model, its calibrator and a model card. The host alone still loads the folder.

    The model is not changed. Other files in the folder, and your own text in its README.md, are kept. If the save
    fails or is interrupted, the folder stays as it was.

    Args:
        fold: merge the calibrator into the saved head, so that serving needs no fgr_accel.
        labels: the class names. Default: the model's own.
        preprocessing: as the model was trained: timm's data config, or a transformers image processor. Default:
            that of the model's config, or of the place that it was loaded from.
        fitted_on: a description of the calibration data, for the card.
        evaluation: the uncalibrated model's predictions on other rows, for the card's table and diagram. For
            `ShiftAwareTemperature`, a pair: the predictions of the model, and those of `Calibrated`.
        evaluated_on: a description of those rows.
    """
    digest = pair(model, calibrator)
    if isinstance(evaluation, Predictions):
        evaluation = evaluation, apply_to(calibrator, evaluation)
    evaluated = None if evaluation is None else Evaluation(*evaluation, evaluated_on)
    labels = evaluation[0].classes if labels is None and evaluation is not None else labels
    write_checkpoint(model, calibrator, digest, Path(folder), fold, labels, preprocessing, fitted_on, evaluated)


def write_checkpoint(
    model: nn.Module,
    calibrator: Calibrator,
    digest: str,
    folder: Path,
    fold: bool,
    labels: Sequence[str] | None,
    preprocessing: Any,
    fitted_on: str | None,
    evaluation: Evaluation | None,
    source: Path | None = None,
) -> None:
    """`digest` is from `pair`. `source` is a folder that the model came from, whose card and results carry over."""
    from fgr_accel.hub._card import merge_cards, new_card

    _model_libraries.require_host(unwrap(model))
    if folder.is_file():
        raise ValueError(f"{folder} is a file. A checkpoint is a folder.")
    twin: Any = copy.deepcopy(unwrap(model)).cpu()
    vars(twin).pop("forward", None)  # Accelerate puts a mixed-precision wrapper there
    if isinstance(labels, Mapping | str | set):
        raise ValueError("labels must be a list of names in the order of the model's outputs.")
    if labels is not None and len(labels) != calibrator.num_classes:
        raise ValueError(f"There are {len(labels)} class names for {calibrator.num_classes} classes.")
    labels = _model_libraries.class_names(twin) if labels is None else [str(name) for name in labels]
    if preprocessing is None:
        preprocessing = _model_libraries.default_preprocessing(twin)
    elif not (
        hasattr(preprocessing, "save_pretrained")
        if _model_libraries.is_transformers(twin)
        else isinstance(preprocessing, dict)
    ):
        raise ValueError("preprocessing is a data config (a dict) for timm, and an image processor for transformers.")

    about = subject(calibrator, digest)
    earlier = next((place for place in (folder, source) if stored_results(place, about)), None)
    results = stored_results(earlier, about) or {
        "library": "transformers" if _model_libraries.is_transformers(twin) else "timm",
        "architecture": type(twin).__name__
        if _model_libraries.is_transformers(twin)
        else twin.pretrained_cfg["architecture"],
        "classes": calibrator.num_classes,
        "method": _method(calibrator),
        "preserves": calibrator.preserves_prediction,
        "fitted_on": None,
        "evaluation": None,
    }
    probe, folding = _probe(twin, preprocessing), fold and not isinstance(calibrator, Folded)
    if calibrator.reads_model and preprocessing is not None:
        calibrator.check_preprocessing(*_model_libraries.normalisation(twin, preprocessing), probe.shape[2:])
    if folding:
        calibrator = fold_into(twin, calibrator, probe)
        about = subject(calibrator, str(calibrator.weights_digest))
    results |= {
        "subject": about,
        "folded": isinstance(calibrator, Folded),
        "fitted_on": fitted_on or results["fitted_on"],
    }

    with atomic_files(folder) as scratch:
        _model_libraries.save_model(twin, scratch, labels, preprocessing)
        _check_reload(twin, scratch, probe)
        shutil.copymode(
            scratch / _model_libraries.CONFIG, scratch / _model_libraries.WEIGHTS
        )  # safetensors lets only the owner read
        if folding and (folder / _model_libraries.WEIGHTS).is_file() and not _model_libraries.is_folded(folder):
            shutil.copyfile(folder / _model_libraries.WEIGHTS, scratch / _UNFOLDED)
        calibrator.save(scratch / FILE_NAME)
        if evaluation is not None:
            results["evaluation"] = evaluation.figures()
            evaluation.draw(scratch / DIAGRAM)
        elif earlier is not None and (earlier / DIAGRAM).is_file():
            shutil.copyfile(earlier / DIAGRAM, scratch / DIAGRAM)
        write_json(scratch / RESULTS, "calibration", results)
        own = next((place / CARD for place in (folder, source) if place and (place / CARD).is_file()), None)
        card = merge_cards(
            own.read_text(encoding="utf-8-sig") if own else "", new_card(results), first=own != folder / CARD
        )
        (scratch / CARD).write_text(card, encoding="utf-8")


def _check_reload(model: Any, folder: Path, probe: torch.Tensor) -> None:
    """A host rebuilds a model from its config, which knows nothing of layers that were swapped by hand."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            outputs = [
                logits_of(side.float().eval()(probe.float())) for side in (model, _model_libraries.load_model(folder))
            ]
        except ValueError:
            outputs = None
    if outputs is None or not (outputs[0] - outputs[1]).abs().max() <= 1e-3 * outputs[0].abs().max():
        raise ValueError(
            "This model would not load as it is: its layers differ from what its config builds. Make changes through "
            "the host's arguments (num_classes=, reset_classifier), or save the calibrator alone with its save()."
        )


def _method(calibrator: Calibrator) -> str:
    if isinstance(calibrator, Folded):
        return "".join(filter(str.isidentifier, calibrator.settings["method"]))
    options = [name for name, value in calibrator.settings.items() if value is True]
    parts = [_method(part) for part in calibrator.children() if isinstance(part, Calibrator)]
    return calibrator.kind + (f"({', '.join(parts + options)})" if parts or options else "")


def _probe(model: Any, preprocessing: Any) -> torch.Tensor:
    """A few random images of the model's size and precision."""
    if isinstance(preprocessing, dict):
        from timm.data import resolve_model_data_config

        if isinstance(preprocessing.get("input_size"), int):
            raise ValueError("input_size must be (channels, height, width).")
        shape = resolve_model_data_config(model, preprocessing)["input_size"]
    elif preprocessing is not None:
        shape = _model_libraries.Transform(preprocessing)(Image.new("RGB", (64, 64))).shape
    else:
        shape = (model.config.num_channels, *[getattr(model.config, "image_size", 224)] * 2)
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).to(next(model.parameters()).dtype)
