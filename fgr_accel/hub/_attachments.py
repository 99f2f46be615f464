"""The reference and the decision rules that a checkpoint may hold, and whether they belong to its model."""

import copy
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from fgr_accel.decisions import AcceptThreshold, PredictionSets
from fgr_accel.decisions._base import Decision
from fgr_accel.hub._layout import ACCEPT, REFERENCE, SETS
from fgr_accel.reference._head import Head
from fgr_accel.reference._reference import Reference

DECISION_FILES: dict[type[Decision], str] = {AcceptThreshold: ACCEPT, PredictionSets: SETS}


def stored_reference(folder: Path, model: nn.Module) -> Reference | None:
    """The folder's reference, if it has one for this model. One that cannot be used does not stop the model serving."""
    if not (folder / REFERENCE).is_file():
        return None
    try:
        reference = Reference.load(folder / REFERENCE)
        reference.check_model(model)
    except ValueError as error:
        warnings.warn(f"{folder / REFERENCE} is not used. {error}", stacklevel=3)
        return None
    return reference


def stored_decisions(folder: Path, about: str) -> list[Decision]:
    """The folder's rules for the weights and calibrator whose digest is `about`. It warns of any others."""
    rules = []
    for kind, name in DECISION_FILES.items():
        if not (folder / name).is_file():
            continue
        rule = kind.load(folder / name)
        if rule.subject == about:
            rules.append(rule)
        else:
            warnings.warn(
                f"The {kind.__name__} of {folder} belongs to other weights or another calibrator. For these its "
                "guarantee is void, so it is not taken over. Fit a new one with `fgr-accel threshold`.",
                stacklevel=3,
            )
    return rules


def decisions_to_save(given: Sequence[Decision], folders: Sequence[Path], about: str, classes: Any) -> list[Decision]:
    """One rule of each kind: the one that is given, or else one that is stored in `folders` and still holds."""
    for rule in given:
        if type(rule) not in DECISION_FILES:
            raise TypeError(f"decisions takes an AcceptThreshold or PredictionSets, got {type(rule).__name__}.")
        if rule.num_classes != classes or rule.subject not in (None, about):
            raise ValueError(f"{rule} was not fitted for this model and calibrator. Fit it on their output.")
    if len({type(rule) for rule in given}) < len(given):
        raise ValueError("A checkpoint holds one decision rule of each kind. Give each kind once.")
    stored = [rule for folder in folders for rule in stored_decisions(folder, about)]
    by_kind = {type(rule): rule for rule in [*reversed(stored), *given]}
    return [by_kind[kind] for kind in DECISION_FILES if kind in by_kind]


def write_attachments(
    folder: Path, model: nn.Module, about: str, reference: Reference | None, decisions: Sequence[Decision]
) -> None:
    """Mark copies as belonging to `model` as it is saved. Merging adapters or folding changes no probability."""
    if reference is not None:
        reference = copy.copy(reference)
        reference.backbone_digest = Head(model).backbone_digest()
        reference.save(folder / REFERENCE)
    for rule in map(copy.copy, decisions):
        rule.subject = about
        rule.save(folder / DECISION_FILES[type(rule)])
