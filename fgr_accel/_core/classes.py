"""The one rule that matches class names (of folders, labels or columns) to a model's outputs."""

import math
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fgr_accel._core.arrays import IGNORE, Array, Values, vector

# How classes are numbered when the model has no names. "given": the data numbers them itself, as columns and a
# table's labels do. "natural": folders as timm sorts them (class2 before class10). "text": as torchvision does.
Order = Literal["given", "natural", "text"]

_SHOWN = 4
_BY_POSITION = "by position"


@dataclass(frozen=True)
class ClassMatch:
    """Which output of a model stands for each class of the data.

    Attributes:
        names: The data's class names.
        outputs: The model's output for each of `names`, int64 of shape [len(names)]; -100 for one that is unused.
        rule: How they were matched, such as "by name".
        output_names: A name for every output: the model's own, or else the data's if it has one for each.
    """

    names: list[str]
    outputs: Array
    rule: str
    output_names: list[str] | None

    @property
    def by_position(self) -> bool:
        """Whether neither names nor numbers decided."""
        return self.rule.startswith(_BY_POSITION)

    def describe(self) -> str:
        """One line for the user, with the rule and the first few pairs."""
        matched = [index for index in np.argsort(self.outputs) if self.outputs[index] != IGNORE]
        pairs = [f"{self.names[index]!r} is output {self.outputs[index]}" for index in matched]
        if len(pairs) > _SHOWN:
            pairs = [*pairs[: _SHOWN - 1], "...", pairs[-1]]
        return f"Matched {len(matched):,} classes {self.rule}: {', '.join(pairs)}."


def match_classes(
    names: Sequence[str], known: Sequence[str] | None, outputs: int, *, order: Order = "given"
) -> ClassMatch:
    """Find the model's output for each class of the data. Show the user the result's `describe()`.

    Names decide wherever both sides have them; letter case, Unicode form and separators do not count. Otherwise
    numbers are output numbers, from 0 or from 1. Position decides only if the model has no names.

    Args:
        names: The data's class names, all different.
        known: The name of each of the model's outputs, or None if it has no names.
        outputs: The number of the model's outputs.
        order: How the classes were numbered in training, for a model without names.

    Returns:
        The match.

    Raises:
        ValueError: If a class has no output, or its output is ambiguous.
    """
    names = list(names)
    if known is not None and len(known) != outputs:
        raise ValueError(f"There are {len(known)} class names for a model with {outputs} outputs. Give one for each.")
    numbered = all(name.strip().isdecimal() for name in names)
    if known is not None and not (numbered and not any(name.strip().isdecimal() for name in known)):
        positions, rule = _by_name(names, known, order)
    elif numbered and (known is not None or max(map(int, names), default=0) <= outputs):
        positions, rule = _by_number([int(name) for name in names], outputs, order)
    else:
        positions, rule = _by_position(names, outputs, order)

    first_at: dict[int, str] = {}
    for name, position in zip(names, positions, strict=True):
        if first_at.setdefault(position, name) != name:
            raise ValueError(f"{first_at[position]!r} and {name!r} both stand for output {position}. Merge them.")
    output_names = None if known is None else list(known)
    if output_names is None and len(first_at) == outputs:
        output_names = [first_at[position] for position in range(outputs)]
    return ClassMatch(names, np.array(positions, np.int64), rule, output_names)


def read_class_names(path: str) -> list[str]:
    """The names in a text file, one on each line."""
    lines = Path(path).expanduser().read_text(encoding="utf-8-sig").splitlines()
    return [line.strip() for line in lines if line.strip()]


def fold_case(name: str) -> str:
    """The same for names that differ only in letter case, Unicode form or surrounding space."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def natural_key(name: str) -> list[int | str]:
    """Sorts names as timm's train.py sorts class folders."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]


def _without_separators(name: str) -> str:
    name = fold_case(name)
    return str(int(name)) if name.isdecimal() else re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", name)


def _first_synonym(name: str) -> str:
    return _without_separators(name.split(",")[0])


def _by_name(names: list[str], known: Sequence[str], order: Order) -> tuple[list[int], str]:
    spellings = [known]
    if len(known) == 1000 and _first_synonym(known[0]) in ("tench", "n01440764"):
        from timm.data import ImageNetInfo

        imagenet = ImageNetInfo()
        wordnet_ids = imagenet.label_names()
        descriptions = [imagenet.label_name_to_description(name) for name in wordnet_ids]
        agreeing = sum(
            name == wordnet_id or _first_synonym(name) == _first_synonym(description)
            for name, wordnet_id, description in zip(known, wordnet_ids, descriptions, strict=True)
        )
        if agreeing > 900:  # the usual order, in one of its many spellings
            spellings += [wordnet_ids, descriptions]

    found: dict[int, int] = {}
    keys: list[Callable[[str], str]] = [str, fold_case, _without_separators]
    for key in keys:
        for spelling in spellings:
            _match_remaining(found, names, spelling, key, key, order)
    for spelling in spellings:  # "tench" is "tench, Tinca tinca", but "Paris, Texas" is not "Paris, France"
        _match_remaining(found, names, spelling, _without_separators, _first_synonym, order)
        _match_remaining(found, names, spelling, _first_synonym, _without_separators, order)

    unknown = [index for index in range(len(names)) if index not in found]
    in_place = len(names) == len(known) and all(index == position for index, position in found.items())
    if unknown and order == "given" and in_place and len(found) >= 0.9 * len(known):
        pairs = ", ".join(f"{names[index]!r} as {known[index]!r}" for index in unknown[:10])
        warnings.warn(
            f"{len(unknown)} class name(s) are not the model's. All others are in the model's order, so these are "
            f"taken by position: {pairs}.",
            stacklevel=3,
        )
        return list(range(len(names))), f"by name, and {len(unknown)} by position"
    if unknown:
        taken = set(found.values())
        unused = [name for position, name in enumerate(known) if position not in taken]
        raise ValueError(
            f"The model has no class {', '.join(repr(names[index]) for index in unknown[:10])}, or more than one of "
            f"that name. Name the classes as it does. Its classes without a match: {unused[:10]}."
        )
    return [found[index] for index in range(len(names))], "by name"


def _match_remaining(
    found: dict[int, int],
    names: list[str],
    known: Sequence[str],
    name_key: Callable[[str], str],
    known_key: Callable[[str], str],
    order: Order,
) -> None:
    """Add to `found` each unmatched name whose key belongs to one output."""
    candidates = defaultdict(list)
    for position, name in enumerate(known):
        candidates[known_key(name)].append(position)
    for index, name in enumerate(names):
        positions = candidates.get(name_key(name), [])
        if len(positions) == 1:
            found.setdefault(index, positions[0])
        elif order == "given" and len(names) == len(known) and index in positions:  # ImageNet has two "crane"
            found.setdefault(index, index)


def _by_number(numbers: list[int], outputs: int, order: Order) -> tuple[list[int], str]:
    low, high = min(numbers, default=0), max(numbers, default=0)
    if high < outputs and (low == 0 or order == "given"):
        return numbers, "by number, counting from 0"
    if high == outputs and low > 0:
        return [number - 1 for number in numbers], "by number, counting from 1"
    if high < outputs:
        raise ValueError(
            f"The classes are numbered {low} to {high} and the model has {outputs} outputs, so they may count from 0 "
            f"or from 1. Add an empty folder named 0 or {outputs} to say which, or give the model's class names."
        )
    raise ValueError(f"The classes are numbered {low} to {high}, but the model has {outputs} outputs.")


def _by_position(names: list[str], outputs: int, order: Order) -> tuple[list[int], str]:
    if len(names) != outputs:
        raise ValueError(
            f"The data has labels for {len(names)} classes, but the model's head has {outputs}, and the model has no "
            "class names to match them by. Give its class names."
        )
    orders = {
        "given": (names, "in the data's order"),
        "natural": (sorted(names, key=natural_key), "sorted as timm sorts folders"),
        "text": (sorted(names), "sorted as text"),
    }
    ordered, how = orders[order]
    position_of = {name: position for position, name in enumerate(ordered)}
    return [position_of[name] for name in names], f"{_BY_POSITION}, {how} (the model has no class names)"


def warn_if_near_chance(predicted: Values, labels: Values, names: Sequence[str] | None = None) -> None:
    """Warn if predictions agree with the labels no better than chance, or far better after renumbering the classes.

    A model that always predicts a dominant class, as for a rare disease, draws no warning.

    Args:
        predicted: Each row's predicted class, of shape [N].
        labels: Each row's true class, of shape [N]. Rows labelled -100 are left out.
        names: The name of each class, for the message.
    """
    guess, truth = vector(predicted, "predictions").astype(np.int64), vector(labels, "labels").astype(np.int64)
    guess, truth = guess[truth != IGNORE], truth[truth != IGNORE]
    rows = len(truth)
    if rows < 10:
        return
    accuracy = float((guess == truth).mean())
    if accuracy > 0.8:
        return
    classes, codes = np.unique(np.concatenate([guess, truth]), return_inverse=True)
    guess_counts, truth_counts = (np.bincount(part, minlength=len(classes)) for part in (codes[:rows], codes[rows:]))
    chance = float((guess_counts / rows) @ (truth_counts / rows))
    noise = 2 * math.sqrt(chance * (1 - chance) / rows)
    near_chance = accuracy <= chance + min(max(noise, 0.05 * (1 - chance)), 0.25 * (1 - chance))
    if accuracy > 0.65 and accuracy >= truth_counts.max() / rows - 0.02:
        near_chance = False
    cause = _offset(guess, truth, accuracy) or _permutation(classes, codes[:rows], codes[rows:], accuracy, names)
    if near_chance:
        cause = cause or (
            "The classes may be in another order than the model's outputs, the labels may belong to other rows, or "
            "the model may be untrained or get the wrong preprocessing."
        )
        warnings.warn(
            f"The accuracy of {accuracy:.1%} is near chance ({chance:.1%}) or below it, so a low ECE after "
            f"calibration would mean nothing. {cause}",
            stacklevel=2,
        )
    elif cause:
        warnings.warn(f"The accuracy of {accuracy:.1%} may come from mismatched classes. {cause}", stacklevel=2)


def _offset(guess: Array, truth: Array, accuracy: float) -> str | None:
    for offset, direction in ((1, "lower"), (-1, "higher")):
        shifted = float((guess == truth - offset).mean())
        if shifted > max(0.5, accuracy + 0.3) and len(np.unique(guess)) > 2:
            return f"With every label one {direction} it would be {shifted:.1%}: one side seems to count from 1."
    return None


def _permutation(
    classes: Array, guess: Array, truth: Array, accuracy: float, names: Sequence[str] | None
) -> str | None:
    """Describes a renumbering that would raise the accuracy. `guess` and `truth` index into `classes`."""
    pairs, counts = np.unique(truth * len(classes) + guess, return_counts=True)
    # In the order of rising counts, so each true class ends with its most frequent prediction.
    usual = {int(pairs[i] // len(classes)): (int(pairs[i] % len(classes)), int(counts[i])) for i in np.argsort(counts)}
    renumbered = sum(count for _, count in usual.values()) / len(truth)
    one_to_one = len({prediction for prediction, _ in usual.values()}) == len(usual) > 1
    if not one_to_one or len(truth) < 5 * len(usual) or renumbered < max(0.7, accuracy + 0.15):
        return None

    def show(code: int) -> str:
        index = int(classes[code])
        return repr(names[index]) if names is not None and index < len(names) else str(index)

    moved = [f"{show(true)} as {show(usual[true][0])}" for true in sorted(usual) if usual[true][0] != true]
    return (
        f"In another class order it would be {renumbered:.1%}: the model mostly predicts {', '.join(moved[:_SHOWN])}."
    )


def label_sets(rows: Sequence[Sequence[Any]], names: Sequence[str]) -> Array:
    """The labels [N, K] of a multi-label task, as 0, 1 or −100.

    Each row lists the names or numbers of the labels that are present; or every row has a 0, 1 or −100 for each label.
    """
    texts = [[fold_case(str(int(item) if isinstance(item, bool | np.bool_) else item)) for item in row] for row in rows]
    texts = [[re.sub(r"^(-?\d+)\.0*$", r"\1", item) for item in row] for row in texts]
    if all(len(row) == len(names) and set(row) <= {"0", "1", str(IGNORE)} for row in texts):
        return np.array(texts).astype(np.int64)
    index = {str(number): number for number in range(len(names))}
    index |= {fold_case(name): number for number, name in enumerate(names)}
    matrix = np.zeros((len(rows), len(names)), np.int64)
    for number, row in enumerate(texts):
        if unknown := [item for item in row if item not in index]:
            raise ValueError(
                f"Row {number} has the label {unknown[0]!r}, which is none of the {len(names)} that are scored: "
                f"{list(names[:8])}. Give their names in the order of the scores, or correct the row."
            )
        if len(set(row)) < len(row):
            raise ValueError(
                f"Row {number} lists a label twice. List those that are present, or give {len(names)} values of 0 or 1."
            )
        matrix[number, [index[item] for item in row]] = 1
    return matrix
