"""All that a checkpoint holds beside its weights and its calibrator, and which of it belongs to which of those."""

import copy
import hashlib
import json
import warnings
import weakref
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from fgr_accel._core.files import read_json, read_json_object
from fgr_accel._core.models import unwrap
from fgr_accel.calibrators import Calibrator
from fgr_accel.data._digests import ImageDigests, read_digests
from fgr_accel.decisions import AcceptThreshold, PredictionSets
from fgr_accel.hub import _layout as files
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
        record, present = cls(origin=Origin(folder.resolve(), state_of(folder))), files.files_in(folder)
        record.digests = read_digests(folder / files.DIGESTS)
        readers = {
            files.ACCEPT: ("accept", AcceptThreshold.load),
            files.SETS: ("sets", PredictionSets.load),
            files.REFERENCE: ("reference", _read_reference),
            files.RESULTS: ("results", lambda path: read_json(path, "calibration")),
            files.DIAGRAM: ("diagram", Path.read_bytes),
            files.CARD: ("card", lambda path: path.read_text(encoding="utf-8-sig", errors="replace")),
            files.CONFIG: ("config", read_json_object),
        }
        for name in readers.keys() & present:
            attribute, read = readers[name]
            setattr(record, attribute, read(folder / name))  # type: ignore[operator]
        return record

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
        record.accept = (
            self.accept if self.accept and self.accept.subject == about and not record.has_other_gate else None
        )
        record.sets = self.sets if self.sets and self.sets.subject == about else None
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


def record_of(model: nn.Module) -> Record:
    """What the checkpoint held that the model was loaded from. It is empty for any other model."""
    return RECORDS.get(unwrap(model)) or Record()


def _read_reference(path: Path) -> Reference | None:
    """A damaged reference does not stop the model from being calibrated again, which replaces it."""
    try:
        return Reference.load(path)
    except ValueError as error:
        warnings.warn(f"{path} is not used. {error}", stacklevel=4)
        return None


def subject(calibrator: Calibrator) -> str:
    """A hash of a calibrator and of the weights that it belongs to."""
    identity = [calibrator.kind, calibrator.settings, calibrator.weights_digest]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode())
    for _, tensor in sorted(calibrator.state_dict().items()):
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()


def state_of(folder: Path) -> str:
    """It changes with every save that changes the weights, the calibrator or a rule."""
    return hash_of_files(folder, [files.RESULTS])


def hash_of_files(folder: Path, patterns: Any = files.WEIGHT_FILES) -> str:
    digest = hashlib.sha256()
    for name in files.files_in(folder, patterns):
        with (folder / name).open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
