"""A trained model as it is loaded, and the check that a calibrator belongs to it."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from fgr_accel._core.classes import Order
from fgr_accel._core.models import last_layers, weights_digest
from fgr_accel._core.tasks import Task, is_multilabel
from fgr_accel.calibrators import Calibrator, load_calibrator
from fgr_accel.calibrators._base import Folded
from fgr_accel.data._digests import ImageDigests
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.hub._layout import CALIBRATOR
from fgr_accel.hub._model_libraries import base_model, folded_weights, output_count
from fgr_accel.hub._record import Record, hash_of_files, record_of, subject


@dataclass(eq=False)
class Checkpoint:
    """What `load_checkpoint` returns. Make one yourself to tell `calibrate` about a model that you trained.

    Attributes:
        model: The model, in eval mode on the CPU, without any calibrator.
        preprocessing: How an image becomes its input. None if the checkpoint does not say.
        labels: The class names in the order of the outputs. None if the checkpoint has none.
        folder: The checkpoint's folder on this machine. None for a file of weights.
        folder_order: How its library numbers class folders, which counts only if there are no `labels`: "natural"
            puts class2 before class10, as timm does, "text" puts it after, and "unknown" refuses folders on which
            those two differ.
        training_data: The name of the data that the checkpoint says it was trained on, if it says so.
        tokenizer: That of a text classifier, or None.
    """

    model: nn.Module
    preprocessing: Preprocessing | None
    labels: list[str] | None
    folder: Path | None = None
    folder_order: Order = "unknown"
    training_data: str | None = None
    tokenizer: Any = None

    @functools.cached_property
    def _stored(self) -> Record:
        return record_of(self.model)

    @property
    def _record(self) -> Record:
        """All that is known about the model, with any changes to the attributes."""
        known = {name: getattr(self, name) for name in ("labels", "preprocessing", "tokenizer", "digests")}
        return replace(self._stored, **known)

    @property
    def task(self) -> Task:
        """Either "multilabel", for a sigmoid on each output, or "multiclass"."""
        return "multilabel" if is_multilabel(base_model(self.model)) else "multiclass"

    @property
    def num_classes(self) -> int | None:
        """The number of classes, which is 2 for a single output. None if neither its names nor its head tell."""
        outputs = output_count(base_model(self.model)) or len(self.labels or ())
        if not outputs and (layers := last_layers(self.model)):
            outputs = len(layers[0].weight)
        return max(outputs, 2) if outputs else None

    @functools.cached_property
    def calibrator(self) -> Calibrator | None:
        """The stored calibrator, or None. It is read on first use, and is refused if it belongs to other weights."""
        if self.folder is None or not (self.folder / CALIBRATOR).is_file():
            return None
        calibrator = load_calibrator(self.folder / CALIBRATOR)
        try:
            pair(self.model, calibrator)
        except OtherWeightsError:
            if self._stored.results.get("weights_file") != hash_of_files(self.folder):
                raise
            # The file is as it was saved, so the model's library has renamed its layers since, which changes the hash.
            before, calibrator.weights_digest = subject(calibrator), weights_digest(self.model)
            self._stored = self._stored.rebound(self.model, before, subject(calibrator))
        return calibrator

    @functools.cached_property
    def digests(self) -> ImageDigests:
        """The hashes of the images that it was trained and calibrated on. Empty where that is not on record."""
        return self._stored.digests


class OtherWeightsError(ValueError):
    """A calibrator was fitted to other weights than the model's."""


def pair(model: nn.Module, calibrator: Calibrator) -> None:
    """Raise an error unless the two belong together. A calibrator that knows no weights yet takes these as its own."""
    if not isinstance(model, nn.Module) or not isinstance(calibrator, Calibrator):
        raise TypeError("Give a model and then a fitted calibrator of fgr_accel.calibrators.")
    calibrator.require_fitted()
    _require_same_task(base_model(model), calibrator)
    outputs = output_count(base_model(model))
    if outputs is not None and max(outputs, 2) != calibrator.num_classes:
        raise ValueError(
            f"The calibrator was fitted on {calibrator.num_classes} classes, but the model has {outputs}. "
            "Fit it on this model's logits."
        )
    digest = weights_digest(model)
    if not isinstance(calibrator, Folded) and folded_weights(base_model(model)) == digest:
        raise already_folded()
    if calibrator.weights_digest not in (None, digest):
        raise OtherWeightsError(
            "This calibrator was fitted to other weights than this model's. Calibrate again after any training. To "
            "serve in another precision, save first and cast the two together: load_calibrated(...).half()."
        )
    calibrator.weights_digest = digest


def already_folded() -> ValueError:
    return ValueError(
        "A calibrator is already folded into this model's head, so it would be calibrated twice. Use the model as it "
        "is, or start from the model before the fold, which load_checkpoint gives where the checkpoint has kept it."
    )


def _require_same_task(model: nn.Module, calibrator: Calibrator) -> None:
    """Most models do not say that they are multi-label, so a multi-label calibrator is believed."""
    if is_multilabel(model) and calibrator.task != "multilabel":
        raise ValueError(
            "This is a multi-label model, with a sigmoid for each label, but this calibrator applies a softmax. Fit a "
            'PlattScaling(task="multilabel"). If each sample does have one class, set config.problem_type to '
            '"single_label_classification".'
        )
    problem = getattr(getattr(model, "config", None), "problem_type", None)
    if calibrator.task == "multilabel" and problem == "single_label_classification":
        raise ValueError(
            "This calibrator is multi-label, but the model's config says that each sample has one class. Correct "
            "config.problem_type, or fit another calibrator."
        )
