"""What `fgr-accel predict` gives for each image, as printed lines or as a predictions file."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from fgr_accel._core.arrays import IGNORE
from fgr_accel._core.classes import fold_case
from fgr_accel._core.files import atomic

_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")
_NO_NAMES = {"true", "false", "na", "nan", "null", "inf", "infinity", "none"}  # a reader takes these for values


@dataclass
class Answers:
    """One batch, on the CPU. `log_probs` and `sets` are [N, K], and the other fields have one value for each row.

    If `multilabel`, each probability stands alone, and `labels` is [N, K] too.
    """

    names: list[str]
    log_probs: Tensor
    labels: Tensor | None = None
    domains: list[str] | None = None
    unfamiliarity: Tensor | None = None
    accepted: Tensor | None = None
    sets: Tensor | None = None
    multilabel: bool = False

    def __len__(self) -> int:
        return len(self.names)

    def extras(self, row: int, classes: Sequence[str]) -> dict[str, Any]:
        """What only some checkpoints give."""
        extras: dict[str, Any] = {}
        if self.unfamiliarity is not None:
            extras["unfamiliarity"] = float(self.unfamiliarity[row])
        if self.accepted is not None:
            extras["accept"] = bool(self.accepted[row])
        if self.sets is not None:
            order = self.log_probs[row].argsort(descending=True, stable=True)
            extras["set"] = [classes[index] for index in order[self.sets[row][order]].tolist()]
        return extras


def print_answers(batches: Iterable[Answers], classes: Sequence[str], top: int, *, as_json: bool) -> None:
    from fgr_accel.report._markdown import printable

    for answers in batches:
        probs = answers.log_probs.exp()
        for row, name in enumerate(answers.names):
            present = int((probs[row] > 0.5).sum()) if answers.multilabel else 0
            best = probs[row].topk(min(max(top, present), len(classes)))
            pairs = list(zip(best.indices.tolist(), best.values.tolist(), strict=True))
            extras = answers.extras(row, classes)
            if as_json:
                entries = [{"label": classes[k], "index": k, "confidence": p} for k, p in pairs]
                print(json.dumps({"image": name, "top": entries} | extras))
                continue
            cells = [name, *(cell for k, p in pairs for cell in (classes[k], f"{p:.1%}"))]
            if "accept" in extras:
                cells.append("accept" if extras["accept"] else "review")
            if "set" in extras:
                cells.append(f"{{{', '.join(extras['set'])}}}")
            print("\t".join(map(printable, cells)))


def write_answers(batches: Iterable[Answers], classes: Sequence[str], path: Path) -> int:
    """Write a CSV file that `Predictions.load` reads, a batch at a time. Returns the number of rows."""
    classes, count = _names_for_a_file(classes), 0
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        for answers in batches:
            for row in range(len(answers)):
                cells = _cells(answers, row, classes)
                if not count:
                    header = [*cells, *(f"prob_{name}" for name in classes)]
                    _refuse_to_lose_columns(path, header)
                    writer.writerow(header)
                writer.writerow(
                    [*cells.values(), *(f"{p:.9g}" for p in answers.log_probs[row].double().exp().tolist())]
                )
                count += 1
        if not count:
            raise ValueError("None of the files is a readable image, so nothing was written.")
    return count


def _refuse_to_lose_columns(path: Path, header: Sequence[str]) -> None:
    """Only an earlier file of this command is replaced, and not one to which a column such as `label` was added."""
    if path.is_file():
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            old = next(csv.reader(file), [])
        lost = [name for name in old if name not in header] if {"confidence", "task"} & set(old) else old
        if lost:
            raise ValueError(f"{path} exists, and has columns that would be lost: {lost[:3]}. Give another --out.")


def _cells(answers: Answers, row: int, classes: Sequence[str]) -> dict[str, Any]:
    """No cell starts as a spreadsheet's formula does."""
    name, best = answers.names[row], answers.log_probs[row].max(0)
    cells: dict[str, Any] = {"filename": f"./{name}" if name.startswith(_STARTS_A_FORMULA) else name}
    if answers.labels is not None and answers.multilabel:
        cells |= {f"label_{name}": value for name, value in zip(classes, answers.labels[row].tolist(), strict=True)}
    elif answers.labels is not None:
        label = int(answers.labels[row])
        cells["label"] = IGNORE if label == IGNORE else classes[label]
    if answers.domains is not None:
        domain = answers.domains[row]
        cells["domain"] = f"'{domain}" if domain.startswith(_STARTS_A_FORMULA) else domain
    if answers.multilabel:
        return cells | {"task": "multilabel"}
    cells |= {"prediction": classes[int(best.indices)], "confidence": f"{float(best.values.exp()):.6g}"}
    extras = answers.extras(row, classes)
    if "set" in extras:
        extras["set"] = "; ".join(extras["set"])
    return cells | extras


def _names_for_a_file(classes: Sequence[str]) -> list[str]:
    """The classes' names, if each starts with a letter and reads back as itself. Otherwise their numbers."""
    plain = all(re.fullmatch(r"[^\W\d_]([\w ,.'()/&+-]*[\w.)+])?", name) for name in classes)
    folded = {fold_case(name) for name in classes}
    if plain and len(folded) == len(classes) and not folded & _NO_NAMES:
        return list(classes)
    return [str(index) for index in range(len(classes))]
