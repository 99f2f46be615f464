"""A trained model as it is loaded, all else that its checkpoint holds, and which of that belongs to which weights."""

import copy
import functools
import hashlib
import json
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from fgr_accel._core.classes import Order
from fgr_accel._core.files import read_json, read_json_object
from fgr_accel._core.models import last_layers, unwrap, weights_digest
from fgr_accel._core.tasks import Task, is_multilabel
from fgr_accel.calibrators import Calibrator, load_calibrator
from fgr_accel.calibrators._base import Folded
from fgr_accel.data._digests import ImageDigests, read_digests
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.decisions import AcceptThreshold, PredictionSets
from fgr_accel.hub import _layout as files
from fgr_accel.hub._model_libraries import base_model, folded_weights, output_count
from fgr_accel.reference._head import Head
from fgr_accel.reference._reference import Reference

# The record of each loaded model, so that it loses nothing when it is joined with a calibrator and saved again.
RECORDS: "weakref.WeakKeyDictionary[nn.Module, Record]" = weakref.WeakKeyDictionary()
GATE = "familiarity_limit"  # the key in a rule's `measured` that ties it to the reference that it was fitted with


@dataclass
class Origin:
    """The folder that a checkpoint came from, and a hash of what it held when it was last read or written."""

    folder: Path
    state: str


@dataclass(eq=False)
class Record:
    """Most fields are as in `Calibrated`.

    Attributes:
        results: The content of calibration.json, from which the card and the summary are drawn. Its "subject" is the
            hash of the weights and the calibrator that it describes.
        diagram: The card's reliability diagram, as a PNG.
        card: The text of the earlier README.md.
        config: The earlier config.json.
        metadata: Keys to set in the card's YAML block.
        origin: It is shared by all the records that are derived from one load.
    """

    labels: list[str] | None = None
    preprocessing: Any = None
    tokenizer: Any = None
    digests: ImageDigests = field(default_factory=ImageDigests)
    reference: Reference | None = None
    accept: AcceptThreshold | None = None
    sets: PredictionSets | None = None
    results: dict[str, Any] = field(default_factory=dict)
    diagram: bytes | None = None
    card: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    origin: Origin | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Whatever the folder holds, but for the class names and preprocessing, which come with the model."""

        def stored(name: str, read: Callable[[Path], Any]) -> Any:
            return read(folder / name) if (folder / name).is_file() else None

        return cls(
            origin=Origin(folder.resolve(), files.state_of(folder)),
            digests=read_digests(folder / files.DIGESTS),
            reference=stored(files.REFERENCE, _read_reference),
            accept=stored(files.ACCEPT, AcceptThreshold.load),
            sets=stored(files.SETS, PredictionSets.load),
            results=stored(files.RESULTS, lambda path: read_json(path, "calibration")) or {},
            diagram=stored(files.DIAGRAM, Path.read_bytes),
            card=stored(files.CARD, lambda path: path.read_text(encoding="utf-8-sig", errors="replace")) or "",
            config=stored(files.CONFIG, read_json_object) or {},
        )

    @property
    def rules(self) -> dict[str, Any]:
        """The decision rules that it has, by the names of their files."""
        rules = {files.ACCEPT: self.accept, files.SETS: self.sets}
        return {name: rule for name, rule in rules.items() if rule is not None}

    @property
    def gate(self) -> float | None:
        """The strangeness beyond which the reference calls an image unfamiliar. It tells one reference from another."""
        familiarity = None if self.reference is None else self.reference.familiarity
        return None if familiarity is None else float(familiarity.limit)

    @property
    def has_other_gate(self) -> bool:
        """Whether the accept rule was fitted together with another reference, which voids its guarantee."""
        return self.accept is not None and self.gate not in (None, self.accept.measured.get(GATE, self.gate))

    def valid_for(self, model: nn.Module, calibrator: Calibrator) -> Self:
        """A copy without the parts that were made for other weights or for another calibrator."""
        record, about = replace(self), subject(calibrator)
        if self.reference is not None:
            try:
                self.reference.check_model(model)
            except ValueError:
                record.reference = None
        if self.accept is not None and (self.accept.subject != about or record.has_other_gate):
            record.accept = None
        if self.sets is not None and self.sets.subject != about:
            record.sets = None
        if self.results.get("subject") != about:
            record.results, record.diagram = {"subject": about}, None
            if record.reference is None:
                record.digests = ImageDigests(trained=self.digests.trained)
        return record

    def rebound(self, model: nn.Module, before: str, after: str) -> Self:
        """A copy for weights that give the same output under another hash. The subject was `before`."""
        record = replace(self, **{name: copy.copy(getattr(self, name)) for name in ("reference", "accept", "sets")})
        if record.reference is not None:
            record.reference.backbone_digest = Head(model).backbone_digest()
        for rule in record.rules.values():
            if rule.subject in (None, before):
                rule.subject = after
        if self.results.get("subject") == before:
            record.results = self.results | {"subject": after}
        return record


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
        if self.folder is None or not (self.folder / files.CALIBRATOR).is_file():
            return None
        calibrator = load_calibrator(self.folder / files.CALIBRATOR)
        try:
            pair(self.model, calibrator)
        except OtherWeightsError:
            if self._stored.results.get("weights_file") != files.hash_of_files(self.folder):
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
    if not isinstance(calibrator, Folded):
        refuse_folded(model)
    digest = weights_digest(model)
    if calibrator.weights_digest not in (None, digest):
        raise OtherWeightsError(
            "This calibrator was fitted to other weights than this model's. Calibrate again after any training. To "
            "serve in another precision, save first and cast the two together: load_calibrated(...).half()."
        )
    calibrator.weights_digest = digest


def refuse_folded(model: nn.Module) -> None:
    if (folded := folded_weights(base_model(model))) and folded == weights_digest(model):
        raise ValueError(
            "A calibrator is already folded into this model's head, so it would be calibrated twice. Use the model as "
            "it is, or start from the model before the fold, which load_checkpoint gives where the checkpoint has it."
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


def record_of(model: nn.Module) -> Record:
    """What the checkpoint held that the model was loaded from. It is empty for any other model."""
    return RECORDS.get(unwrap(model)) or Record()


def _read_reference(path: Path) -> Reference | None:
    """A damaged reference does not stop the model from being calibrated again, which replaces it."""
    try:
        return Reference.load(path)
    except ValueError as error:
        warnings.warn(f"{path} is not used. {error}", stacklevel=5)
        return None


def subject(calibrator: Calibrator) -> str:
    """A hash of a calibrator and of the weights that it belongs to."""
    identity = [calibrator.kind, calibrator.settings, calibrator.weights_digest]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode())
    for _, tensor in sorted(calibrator.state_dict().items()):
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()
