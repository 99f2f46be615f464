"""Writes a checkpoint folder."""

import copy
import itertools
import shutil
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.files import StrPath, write_json
from fgr_accel._core.models import unwrap, weights_digest
from fgr_accel._core.tasks import mark_multilabel
from fgr_accel.calibrators import Calibrator
from fgr_accel.calibrators._base import Folded
from fgr_accel.calibrators._validation import apply_to, was_fitted_on
from fgr_accel.data._digests import ImageDigests, read_digests, write_digests
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.decisions._base import Decision
from fgr_accel.hub._attachments import decisions_to_save, stored_reference, write_attachments
from fgr_accel.hub._card_metrics import Evaluation, stored_results, subject
from fgr_accel.hub._checkpoint import TRAINED_ON
from fgr_accel.hub._fold import fold_into
from fgr_accel.hub._folders import atomic_files, restore_if_interrupted
from fgr_accel.hub._layout import (
    ATTACHMENTS,
    CALIBRATOR,
    CARD,
    DIAGRAM,
    DIGESTS,
    PRIVATE,
    PROCESSOR,
    PUBLISHED,
    RESULTS,
    UNFOLDED,
    WEIGHTS,
)
from fgr_accel.hub._model_files import check_reload, copy_to_save, holds_weights, write_model
from fgr_accel.hub._model_libraries import (
    architecture_of,
    checked_labels,
    class_names,
    has_adapters,
    is_folded,
    library_of,
    preprocessing_of,
)
from fgr_accel.hub._pairing import pair
from fgr_accel.hub._text import takes_text, text_probe, tokenizer_of, write_tokenizer
from fgr_accel.predictions import Predictions
from fgr_accel.reference._reference import Reference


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
    digests: ImageDigests | None = None,
    metadata: Mapping[str, Any] | None = None,
    reference: Reference | None = None,
    decisions: Sequence[Decision] = (),
    tokenizer: Any = None,
) -> None:
    """Write a model, its calibrator and a model card. Plain timm or transformers still loads the folder.

    The model is not changed. A checkpoint in the folder is replaced; other files, and your own text in its README.md,
    are kept. If the save fails or is interrupted, the folder stays as it was.

    All files are written aside, the old ones are moved out, and the new ones in. After a `kill -9` during those moves,
    the next load or save by fgr-accel puts the old files back; until then a plain loader may find no config.json, but
    never a mix. Files are not synced, so a power cut is not covered.

    A timm or transformers model must be one that its library builds again from its config, so layers that were swapped
    by hand are refused. A fold is checked on random inputs, and needs a float32 linear head with any bias that the
    calibrator adds. Folding into a folder that holds the unfolded weights keeps those as unfolded.safetensors. For a
    head of one logit, the folded probability is its sigmoid.

    The card lives between two comment markers in README.md. Its metrics are dropped when the weights or the calibrator
    change. Fitted rows are recognised in `evaluation` by their values, if they make up 5% of it. That cannot show
    training images, scores so coarse that they repeat, or the rows of a calibrator that was loaded or fitted on
    images.

    Args:
        model: A timm or transformers classifier, with or without PEFT adapters, which are saved merged. Any
            other module is saved too, and loads with `load_calibrated(folder, model=...)`.
        calibrator: A calibrator that was fitted on this model.
        folder: Where to write.
        fold: Merge the calibrator into the saved head, so that serving needs no fgr_accel.
        labels: The class names in the order of the outputs. Default: those of `evaluation`, or the model's own.
        preprocessing: As the model was trained: timm's data config, a transformers image processor, or a
            `Preprocessing`. Default: that of the model's config, or of the place that it was loaded from.
        fitted_on: A description of the calibration data, for the card.
        evaluation: The uncalibrated model's predictions on images that fitted nothing, for the card's table and
            diagram. For a calibrator that looks at the model, a pair: the predictions of the model, and those of
            `Calibrated`. Rows that the calibrator was just fitted on are left out, with a warning.
        evaluated_on: A description of those images.
        digests: The images that the model was trained and calibrated on, so that commands know them again. Default:
            the training images that are on record for this model.
        metadata: Keys for the card's YAML block, such as `license`, `base_model` and `datasets`.
        reference: What `check` and `adapt` compare traffic with. Default: any that the folder has for this model.
        decisions: An `AcceptThreshold`, `PredictionSets`, or both, fitted on the calibrated output. Those that the
            folder has stay, if the weights and the calibrator do.
        tokenizer: For a transformers sequence classifier. Default: that of the place that it was loaded from.

    Examples:
        >>> import timm
        >>> from fgr_accel.calibrators import TemperatureScaling
        >>> model = timm.create_model("test_resnet", num_classes=2)
        >>> calibrator = TemperatureScaling().fit([[4.0, 0], [0, 4], [4, 0], [4, 0]], [0, 1, 0, 1])
        >>> save_calibrated(model, calibrator, "saved", labels=["cat", "dog"])
        >>> sorted(file.name for file in Path("saved").iterdir())
        ['README.md', 'calibration.json', 'calibrator.safetensors', 'config.json', 'model.safetensors']
    """
    weights = pair(model, calibrator)
    if isinstance(evaluation, Predictions):
        evaluation = evaluation, apply_to(calibrator, evaluation)
    if labels is None and evaluation is not None:
        labels = evaluation[0].classes
    if evaluation is not None:
        evaluation = _without_fitted_rows(*evaluation, calibrator)
    contents = Contents(
        model,
        calibrator,
        weights,
        labels=labels,
        preprocessing=preprocessing,
        fitted_on=fitted_on,
        evaluation=None if evaluation is None else Evaluation(*evaluation, evaluated_on),
        digests=digests,
        metadata=metadata,
        reference=reference,
        decisions=decisions,
        tokenizer=tokenizer,
    )
    write_checkpoint(contents, Path(folder), fold=fold)


@dataclass
class Contents:
    """What goes into a checkpoint. Most fields are as in `save_calibrated`.

    Attributes:
        weights: The digest of the model's weights, as `pair` returns it.
        source: A folder that the model came from, whose card, results, reference and decision rules carry over.
        adapted_to: A description of the traffic that it was adapted to.
    """

    model: nn.Module
    calibrator: Calibrator
    weights: str
    labels: Sequence[str] | None = None
    preprocessing: Any = None
    fitted_on: str | None = None
    evaluation: Evaluation | None = None
    digests: ImageDigests | None = None
    metadata: Mapping[str, Any] | None = None
    source: Path | None = None
    reference: Reference | None = None
    decisions: Sequence[Decision] = ()
    adapted_to: str | None = None
    tokenizer: Any = None


def write_checkpoint(contents: Contents, folder: Path, *, fold: bool, keep_replaced: bool = False) -> Path | None:
    """With `keep_replaced`, a checkpoint of other weights in `folder` moves to a subfolder, which is returned."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file. A checkpoint is a folder.")
    restore_if_interrupted(folder)
    model, calibrator, weights = copy_to_save(contents.model), contents.calibrator, contents.weights
    if calibrator.task == "multilabel":
        if contents.decisions:
            raise ValueError("Decision rules are for one class a row, but this calibrator is multi-label.")
        mark_multilabel(model)
    tokenizer = tokenizer_of(model, contents.tokenizer)
    labels = class_names(model) if contents.labels is None else checked_labels(contents.labels, calibrator.num_classes)
    preprocessing = _checked_preprocessing(model, contents.preprocessing)
    probe = _probe(model, preprocessing)
    if has_adapters(unwrap(contents.model)):
        calibrator, weights = _for_merged_model(calibrator, model)
    if calibrator.reads_model and preprocessing is not None:
        calibrator.check_preprocessing(preprocessing.mean, preprocessing.std, preprocessing.input_size[1:])

    holds = {name: holds_weights(folder / name, model) for name in (WEIGHTS, UNFOLDED)}
    same_model = any(holds.values())
    about = subject(calibrator, weights)
    earlier = next((place for place in (folder, contents.source) if stored_results(place, about)), None)
    results = stored_results(earlier, about) or _new_results(model, calibrator)
    digests = _digests_to_save(contents, folder if same_model else None, same_calibrator=earlier == folder)
    sources = list(dict.fromkeys(place.resolve() for place in (folder, contents.source) if place is not None))
    own_places = sources if same_model else [place for place in [contents.source] if place is not None]
    reference = _reference_to_save(contents, own_places, model)
    decisions = decisions_to_save(contents.decisions, sources, about, calibrator.num_classes)
    folding = fold and not isinstance(calibrator, Folded)
    if folding:
        if probe is None:
            raise ValueError("A fold is checked on images of the model's size. Give preprocessing= to fold this model.")
        calibrator = fold_into(model, calibrator, probe)
        about = subject(calibrator, str(calibrator.weights_digest))
    results |= {"subject": about, "folded": isinstance(calibrator, Folded)}
    results["gives_unfamiliarity"] = calibrator.gives_unfamiliarity
    results |= {"multilabel": calibrator.task == "multilabel", "text": takes_text(model)}
    results["fitted_on"] = contents.fitted_on or results["fitted_on"]
    results["adapted_to"] = contents.adapted_to or results.get("adapted_to")
    results |= {"has_reference": reference is not None, "decisions": [rule.summary() for rule in decisions]}

    outdated = [DIAGRAM, DIGESTS, *ATTACHMENTS]
    if not (same_model and results["folded"]):
        outdated.append(UNFOLDED)
    if library_of(model) != "transformers":
        outdated.append(PROCESSOR)
    loses_weights = any((folder / name).is_file() and not held for name, held in holds.items())
    if holds[WEIGHTS] and is_folded(folder):
        loses_weights = False
    kept = _unused_name(folder) if keep_replaced and loses_weights else None

    with atomic_files(folder, remove=outdated) as scratch:
        write_model(model, scratch, labels, preprocessing)
        if takes_text(model):
            write_tokenizer(tokenizer, scratch)
        check_reload(model, scratch, probe)
        if kept is not None:
            _copy_checkpoint(folder, scratch / kept.name)
        if folding and (folder / WEIGHTS).is_file() and not is_folded(folder) and (same_model or kept is None):
            shutil.copyfile(folder / WEIGHTS, scratch / UNFOLDED)
        calibrator.save(scratch / CALIBRATOR)
        write_attachments(scratch, model, about, reference, decisions)
        if len(digests.trained) or len(digests.calibrated):
            write_digests(scratch / DIGESTS, digests)
        if contents.evaluation is not None:
            results["evaluation"] = contents.evaluation.figures()
            contents.evaluation.draw(scratch / DIAGRAM)
        elif earlier is not None and (earlier / DIAGRAM).is_file():
            shutil.copyfile(earlier / DIAGRAM, scratch / DIAGRAM)
        write_json(scratch / RESULTS, "calibration", results)
        (scratch / CARD).write_text(_card(results, folder, contents), encoding="utf-8")
    return kept


def _reference_to_save(contents: Contents, folders: Sequence[Path], model: nn.Module) -> Reference | None:
    """The one that is given, or else the first that `folders` hold for `model`."""
    if contents.reference is not None:
        contents.reference.check_model(contents.model)
        return contents.reference
    return next(filter(None, (stored_reference(folder, model) for folder in folders)), None)


def _without_fitted_rows(
    before: Predictions, after: Predictions, calibrator: Calibrator
) -> tuple[Predictions, Predictions] | None:
    fitted = was_fitted_on(calibrator, before)
    if not fitted.any():
        return before, after
    outcome = "has no results" if fitted.all() else "leaves them out"
    warnings.warn(
        f"The calibrator was fitted on {fitted.sum():,} of the {len(before):,} rows of evaluation=, so the card "
        f"{outcome}. Evaluate on images that fitted nothing.",
        stacklevel=3,
    )
    return None if fitted.all() else (before[~fitted], after[~fitted])


def _checked_preprocessing(model: Any, given: Any) -> Preprocessing | None:
    if given is not None and takes_text(model):
        raise ValueError("preprocessing= is for images. Give a text model's tokenizer as tokenizer=.")
    stored = given.stored if isinstance(given, Preprocessing) else given
    is_config, is_processor = isinstance(stored, Mapping), hasattr(stored, "save_pretrained")
    suits = {"timm": is_config, "transformers": is_processor, "pytorch": is_config or is_processor}
    if given is not None and not suits[library_of(model)]:
        raise ValueError(
            "preprocessing is an image processor for transformers, and otherwise a data config: a dict of input_size, "
            "mean, std, crop_pct and interpolation."
        )
    return preprocessing_of(model, given)


def _probe(model: Any, preprocessing: Preprocessing | None) -> Tensor | None:
    """A few random images of the model's size and precision, if that size is known."""
    if takes_text(model):
        return text_probe(model)
    if preprocessing is not None:
        shape = preprocessing.input_size
    elif library_of(model) == "transformers":
        size = getattr(model.config, "image_size", 224)
        shape = (getattr(model.config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    else:
        return None
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).to(next(model.parameters()).dtype)


def _for_merged_model(calibrator: Calibrator, merged: nn.Module) -> tuple[Calibrator, str]:
    """A copy of the calibrator that belongs to the merged weights, and their digest."""
    if calibrator.reads_model:
        raise ValueError("This calibrator looks at layers that merging renames. Fit it on model.merge_and_unload().")
    calibrator = copy.deepcopy(calibrator)
    calibrator.weights_digest = weights_digest(merged)
    return calibrator, calibrator.weights_digest


def _digests_to_save(contents: Contents, own_folder: Path | None, same_calibrator: bool) -> ImageDigests:
    """`own_folder` is the folder that is being replaced, if it holds this model."""
    if contents.digests is not None:
        return contents.digests
    if own_folder is not None and (own_folder / DIGESTS).is_file():
        stored = read_digests(own_folder / DIGESTS)
        return stored if same_calibrator else ImageDigests(trained=stored.trained)
    return TRAINED_ON.get(unwrap(contents.model), ImageDigests())


def _unused_name(folder: Path) -> Path:
    candidates = (folder / f"replaced-{number}" for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def _copy_checkpoint(folder: Path, target: Path) -> None:
    target.mkdir()
    for name in (*PUBLISHED, *PRIVATE):
        if (folder / name).is_file():
            shutil.copyfile(folder / name, target / name)


def _new_results(model: Any, calibrator: Calibrator) -> dict[str, Any]:
    return {
        "library": library_of(model),
        "architecture": architecture_of(model),
        "classes": calibrator.num_classes,
        "method": _method(calibrator),
        "preserves": calibrator.preserves_prediction,
        "fitted_on": None,
        "evaluation": None,
    }


def _method(calibrator: Calibrator) -> str:
    if isinstance(calibrator, Folded):
        return "".join(filter(str.isidentifier, calibrator.settings["method"]))
    options = [name for name, value in calibrator.settings.items() if value is True]
    parts = [_method(part) for part in calibrator.children() if isinstance(part, Calibrator)]
    return calibrator.kind + (f"({', '.join(parts + options)})" if parts or options else "")


def _card(results: dict[str, Any], folder: Path, contents: Contents) -> str:
    from fgr_accel.hub._card import merge_cards, new_card, with_metadata

    own = next((place / CARD for place in (folder, contents.source) if place and (place / CARD).is_file()), None)
    text = "" if own is None else own.read_text(encoding="utf-8-sig")
    return with_metadata(merge_cards(text, new_card(results), first=own != folder / CARD), contents.metadata or {})
