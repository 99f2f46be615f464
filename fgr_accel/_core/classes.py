"""The one rule that matches class names (of folders, labels or columns) to a model's outputs, and its check."""

import contextlib
import contextvars
import functools
import math
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fgr_accel._core.arrays import IGNORE, NO_CLASS, Array, Values, vector

# How classes are numbered when the model has no names. "given": the data numbers them itself, as columns and a
# table's labels do. "natural": folders as timm sorts them (class2 before class10). "text": as torchvision does.
# "unknown": in one of those two ways, so only names on which they agree can be matched.
Order = Literal["given", "natural", "text", "unknown"]

_LABELS_ARE_RIGHT = contextvars.ContextVar("labels_are_right", default=False)
_SHOWN = 4
_WORDNET_ID = re.compile(r"(?<![a-z0-9])n\d{8}(?!\d)", re.IGNORECASE)
# ImageNet has two classes that are called "crane". torchvision, the Hub and CLIP tell them apart like this.
_CRANES = {"n02012849": ["crane bird"], "n03126707": ["crane2", "crane machine", "construction crane"]}
# In standard errors, how clearly a renumbering must raise the accuracy. Chance does that once in 2,000 times.
_PLAINLY = 3.3


@dataclass(frozen=True)
class ClassMatch:
    """Which outputs of a model stand for each class of the data.

    Attributes:
        names: The data's class names.
        outputs: The model's output for each of `names`, int64 of shape [len(names)]. It is the first one for a class
            with several, -1 for images of no class, and -100 for a name that is unused.
        rule: How they were matched, such as "by name".
        output_names: A name for every output: the model's own, or else the data's if it has one for each.
        groups: Each class with all its outputs, in the order of the outputs. A class map's classes are among them even
            if they have no images. Names that share their outputs are one class, under the first of those names.
        is_partial: Whether the model has outputs that stand for none of `groups`.
    """

    names: list[str]
    outputs: Array
    rule: str
    output_names: list[str] | None
    groups: dict[str, list[int]]
    is_partial: bool

    def restrict(self, labels: Array) -> Array:
        """Turn labels [N] that are the model's outputs into positions in `groups`. Negative labels stay."""
        firsts = [outputs[0] for outputs in self.groups.values()]
        return np.where(labels < 0, labels, np.searchsorted(firsts, labels))

    def describe(self) -> str:
        """One line for the user, with the rule and the first few pairs."""
        pairs = [
            f"{name!r} is output {outputs[0]}" + (f" and {len(outputs) - 1} more" if outputs[1:] else "")
            for name, outputs in self.groups.items()
        ]
        if len(pairs) > _SHOWN:
            pairs = [*pairs[: _SHOWN - 1], "...", pairs[-1]]
        return f"Matched {len(self.groups):,} classes {self.rule}: {', '.join(pairs)}."


def match_classes(
    names: Sequence[str],
    known: Sequence[str] | None,
    outputs: int,
    *,
    order: Order = "given",
    mapped: Mapping[str, Sequence[int]] | None = None,
    unused: Collection[str] = (),
    merge: bool = False,
) -> ClassMatch:
    """Find the model's output for each class of the data. Show the user the result's `describe()`.

    Names decide wherever both sides have them, as in `find_classes`. Otherwise numbers are output numbers, from 0 or
    from 1. Position decides only if the model has no names.

    Args:
        names: The data's class names, all different.
        known: The name of each of the model's outputs, or None if it has no names.
        outputs: The number of the model's outputs.
        order: How the classes were numbered in training, for a model without names.
        mapped: Classes whose outputs are given. An empty list is for images of no class.
        unused: The names without any sample. They need no output, and only help to number the others.
        merge: Whether spellings of one name, such as "Cat" and "cat", may share an output.

    Returns:
        The match.

    Raises:
        ValueError: If a class has no output, or its output is ambiguous.
    """
    if known is not None and len(known) != outputs:
        raise ValueError(f"There are {len(known)} class names for a model with {outputs} outputs. Give one for each.")
    mapped, unused = mapped or {}, set(unused)
    rest = [name for name in names if name not in mapped]
    if numbered := all(name.strip().isdecimal() for name in rest if name not in unused):
        rest = [name for name in rest if name.strip().isdecimal()]
    if known is not None and not (numbered and not any(name.strip().isdecimal() for name in known)):
        found, rule = _by_name(rest, known, order, unused), "by name"
    elif any(mapped.values()) and (unmapped := [name for name in rest if name not in unused]):
        raise ValueError(f"The class map has no entry for {unmapped[:10]}. Add their outputs to it.")
    elif numbered and (known is not None or max(map(int, rest), default=0) <= outputs):
        found, rule = _by_number(rest, outputs, order)
    else:
        rest = rest if len(rest) == outputs else [name for name in rest if name not in unused]
        found, rule = _by_position(rest, outputs, order, merge)

    given = {name: [output] for name, output in found.items() if name not in unused}
    given |= {name: sorted(set(group)) for name, group in mapped.items()}
    owners: dict[int, str] = {}
    for name, output in ((name, output) for name, group in given.items() for output in group):
        owner = owners.setdefault(output, name)
        one_class = name in mapped or (merge and spelling_key(name) == spelling_key(owner))
        if owner != name and not (one_class and given[owner] == given[name]):
            raise ValueError(f"{owner!r} and {name!r} both stand for output {output}. Merge them.")
    groups = {owners[output]: given[owners[output]] for output in sorted(owners)}
    output_names = None if known is None else list(known)
    if output_names is None and len(set(found.values())) == outputs:
        output_names = [name for _, name in sorted({output: name for name, output in reversed(found.items())}.items())]
    firsts = [min(given.get(name, [IGNORE]), default=NO_CLASS) for name in names]
    rule = "by the class map" if any(mapped.values()) else rule
    return ClassMatch(list(names), np.array(firsts, np.int64), rule, output_names, groups, len(owners) < outputs)


def find_classes(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """The position in `known` of each of `names`; None for a name that is not there, or that may mean several.

    The closest spelling wins, so "Cardigan" and "cardigan" can be two classes. Failing that, letter case, Unicode form,
    separators and a number before the name do not count, and "tench" is "tench, Tinca tinca". If `known` are classes
    of ImageNet, so are their WordNet ids and all their synonyms. A name that two outputs share means the one that no
    other name takes.
    """
    return [found[0] if len(found) == 1 else None for found in _candidates(names, known)]


def is_no_class(name: str) -> bool:
    """Whether `name` is a spelling of `_none`, which is reserved for images that show none of a model's classes."""
    return spelling_key(name).strip("_-()[]<> ") in ("none", "noclass")


def fold_case(name: str) -> str:
    """The same for names that differ only in letter case, Unicode form or surrounding space."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def cell_text(value: Any) -> str:
    """A label as text. A whole number is just its digits, even if it was saved as True, 1.0 or 1e+00."""
    text = str(int(value) if isinstance(value, bool | np.bool_) else value).strip()
    if re.fullmatch(r"-?\d+(\.0*|,00?|(\.\d+)?[eE]\+0\d)", text) and float(text.replace(",", ".")).is_integer():
        return str(int(float(text.replace(",", "."))))
    return text


def natural_key(name: str) -> list[int | str]:
    """Sorts names as timm's train.py sorts class folders."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]


def spelling_key(name: str) -> str:
    """The same for "Sea Lion", "sea_lion" and "SeaLion", and for "07" and "7"; but not for "1-2" and "12"."""
    return _without_separators(fold_case(unicodedata.normalize("NFKC", name)).removesuffix("."))


def _without_separators(name: str) -> str:
    name = unicodedata.normalize("NFC", name).strip()
    if name.isdecimal():
        return name.lstrip("0") or "0"
    name = re.sub(r"(?<=[^\W_])[\s_,.'\u2019()/-]+(?=[^\W_])", " ", name.removesuffix(")"))
    return re.sub(r"(?<!\d) | (?!\d)", "", name)


def _first_synonym(name: str) -> str:
    return name.split(",")[0]


def _candidates(names: Sequence[str], known: Sequence[str]) -> list[list[int]]:
    """For each name, the positions in `known` that it may mean."""
    found = _closest(names, [[name] for name in known])
    if known and any(len(positions) != 1 for positions in found) and (spellings := _imagenet_spellings(tuple(known))):
        found = _closest(names, spellings, any_synonym=True)
    taken = {positions[0] for positions in found if len(positions) == 1}
    for name, positions in zip(names, found, strict=True):
        if len(positions) > 1:
            free = [position for position in positions if position not in taken] or positions
            positions[:] = [position for position in free if known[position] == name] or free
    return found


def _closest(names: Sequence[str], spellings: Sequence[Sequence[str]], any_synonym: bool = False) -> list[list[int]]:
    """`spellings` has all the names of each output. Each rule is tried on the names that stricter ones left over."""

    def wordnet_ids(name: str) -> list[str]:
        return _WORDNET_ID.findall(name.lower())

    # Each rule has the key of a name in the data, and the keys of a name in the model.
    rules: list[tuple[Callable[[str], str], Callable[[str], Iterable[str]]]] = [
        (str, lambda name: [name]),
        (lambda name: "".join(wordnet_ids(name)), wordnet_ids),
        (_without_separators, lambda name: [_without_separators(name)]),
        (_without_separators, lambda name: [_without_separators(_first_synonym(name))]),
        (spelling_key, lambda name: [spelling_key(name)]),
        (spelling_key, lambda name: [spelling_key(_first_synonym(name))]),
        (spelling_key, lambda name: map(spelling_key, name.split(",") if any_synonym else [])),
        # One side at a time is shortened, since "Paris, Texas" is not "Paris, France", nor "1 euro" "2 euro".
        (lambda name: spelling_key(_first_synonym(name)), lambda name: [spelling_key(name)]),
        (lambda name: spelling_key(re.sub(r"^\d+[\s_.-]+(?=\D)", "", name)), lambda name: [spelling_key(name)]),
    ]
    found: list[list[int]] = [[] for _ in names]
    for key, keys in rules:
        if all(found):
            break
        index = defaultdict(set)
        for position, own in enumerate(spellings):
            for spelling in (spelling for name in own for spelling in keys(name)):
                index[spelling].add(position)
        found = [positions or sorted(index[key(name)]) for name, positions in zip(names, found, strict=True)]
    return found


@functools.lru_cache(4)
def _imagenet_spellings(known: tuple[str, ...]) -> list[list[str]] | None:
    """Each name with its WordNet id and its synonyms, if `known` are all or some of ImageNet's classes."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    imagenet = ImageNetInfo(infer_imagenet_subset({"num_classes": len(known)}) or "imagenet-1k")
    ids = imagenet.label_names()
    synsets = [[id_, imagenet.label_name_to_description(id_), *_CRANES.get(id_, [])] for id_ in ids]
    found = _closest(known, synsets, any_synonym=True)
    if len(known) == len(ids) and sum(index in own for index, own in enumerate(found)) > 0.7 * len(ids):
        found = [[index] for index in range(len(ids))]  # the usual order, in one of its many spellings
    elif sum(map(bool, found)) < 0.9 * len(known):
        return None
    return [[name, *(synsets[own[0]] if len(own) == 1 else [])] for name, own in zip(known, found, strict=True)]


def as_imagenet(names: Sequence[str], outputs: int) -> list[str] | None:
    """ImageNet's names for a model that has none, if it has 1,000 outputs and all of `names` are ImageNet's."""
    if outputs != 1000 or not names or any(map(str.isdecimal, names)):
        return None
    from timm.data import ImageNetInfo

    known = ImageNetInfo().label_descriptions()
    return known if all(_candidates(names, known)) else None


def _by_name(names: list[str], known: Sequence[str], order: Order, unused: Collection[str]) -> dict[str, int]:
    found = dict(zip(names, _candidates(names, known), strict=True))
    for index, (name, positions) in enumerate(found.items()):
        if len(positions) > 1 and order == "given" and len(names) == len(known) and index in positions:
            found[name] = [index]
        elif len(positions) > 1 and name not in unused:
            spellings = _imagenet_spellings(tuple(known)) or [[own] for own in known]
            choices = "; ".join(f"{at} ({' or '.join(dict.fromkeys(spellings[at]))})" for at in positions[:_SHOWN])
            raise ValueError(
                f"{name!r} may be any of the outputs {choices}. Use a name that only one of them has, or give its "
                "number with --class-map."
            )
    matched = {name: positions[0] for name, positions in found.items() if len(positions) == 1}
    if unknown := [name for name in names if name not in matched and name not in unused]:
        taken = set(matched.values())
        free = [name for position, name in enumerate(known) if position not in taken]
        raise ValueError(
            f"The model has no class {', '.join(map(repr, unknown[:10]))}. Name the classes as it does, or give images "
            f"a --class-map. Its classes without a match: {free[:10]}."
        )
    return matched


def _by_number(names: list[str], outputs: int, order: Order) -> tuple[dict[str, int], str]:
    low, high = min(map(int, names), default=0), max(map(int, names), default=0)
    if high < outputs and (low == 0 or order == "given"):
        return {name: int(name) for name in names}, "by number, counting from 0"
    if high == outputs and low > 0:
        return {name: int(name) - 1 for name in names}, "by number, counting from 1"
    if high < outputs:
        raise ValueError(
            f"The classes are numbered {low} to {high} and the model has {outputs} outputs, so they may count from 0 "
            f"or from 1. Add an empty folder named 0 or {outputs} to say which, or give the model's class names."
        )
    raise ValueError(f"The classes are numbered {low} to {high}, but the model has {outputs} outputs.")


def _by_position(names: list[str], outputs: int, order: Order, merge: bool) -> tuple[dict[str, int], str]:
    key: Callable[[str], str] = spelling_key if merge and len(names) > outputs else str
    distinct = list({key(name): name for name in names}.values())
    if len(distinct) != outputs:
        raise ValueError(
            f"The data has labels for {len(distinct)} classes, but the model's head has {outputs}, and the model has "
            "no class names to match them by. Give its class names with --labels."
        )
    natural, text = sorted(distinct, key=natural_key), sorted(distinct)
    if order == "unknown" and natural != text:
        first, second = next(pair for pair in zip(natural, text, strict=True) if pair[0] != pair[1])
        raise ValueError(
            f"The model has no class names, and the order of the classes is not known: timm puts {first!r} before "
            f"{second!r}, and torchvision after it. Give the names in the order of the outputs with --labels."
        )
    ordered, how = {
        "given": (distinct, "in the data's order"),
        "natural": (natural, "sorted as timm sorts folders"),
    }.get(order, (text, "sorted as text"))
    position_of = {key(name): position for position, name in enumerate(ordered)}
    return {name: position_of[key(name)] for name in names}, f"by position, {how} (the model has no class names)"


@contextlib.contextmanager
def trusting_labels() -> Iterator[None]:
    """No fit in the block is refused for mismatched classes.

    It is for labels that are known to be numbered as in training. A model that has learnt a spurious cue can still get
    them the wrong way round, and that is a result to report.
    """
    token = _LABELS_ARE_RIGHT.set(True)
    try:
        yield
    finally:
        _LABELS_ARE_RIGHT.reset(token)


def warn_if_near_chance(
    predicted: Values, labels: Values, names: Sequence[str] | None = None, *, fitting: bool = False
) -> None:
    """Warn if predictions agree with the labels no better than chance, or far better after renumbering the classes.

    A model that always predicts a dominant class, as for a rare disease, draws no warning. Nor does one that mistakes
    a class for another without the reverse, as models do under a shift.

    Args:
        predicted: Each sample's predicted class, of shape [N].
        labels: Each sample's true class, of shape [N]. Samples with a negative label are left out.
        names: The name of each class, for the message.
        fitting: Whether something is about to be fitted on these labels. Plainly mismatched classes then raise.

    Raises:
        ValueError: With `fitting`, if classes have traded places or all labels are off by one.
    """
    guess, truth = vector(predicted, "predictions").astype(np.int64), vector(labels, "labels").astype(np.int64)
    guess, truth = guess[truth >= 0], truth[truth >= 0]
    rows = len(truth)
    if rows < 10:
        return
    accuracy = float((guess == truth).mean())
    classes, codes = np.unique(np.concatenate([guess, truth]), return_inverse=True)
    if cause := _offset(guess, truth, accuracy) or _traded_places(classes, codes[:rows], codes[rows:], names):
        message = (
            f"The labels do not match the model's outputs: the accuracy is {accuracy:.1%}. {cause} Correct the labels, "
            "or give the class names in the order of the outputs."
        )
        if fitting and not _LABELS_ARE_RIGHT.get():
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)
        return
    guess_counts, truth_counts = (np.bincount(part, minlength=len(classes)) for part in (codes[:rows], codes[rows:]))
    if accuracy > 0.8 or (accuracy > 0.65 and accuracy >= truth_counts.max() / rows - 0.02):
        return
    chance = float((guess_counts / rows) @ (truth_counts / rows))
    noise = 2 * math.sqrt(chance * (1 - chance) / rows)
    if accuracy <= chance + min(max(noise, 0.05 * (1 - chance)), 0.25 * (1 - chance)):
        warnings.warn(
            f"The accuracy of {accuracy:.1%} is near chance ({chance:.1%}) or below it, so a low ECE after "
            "calibration would mean nothing. The classes may be in another order than the model's outputs, the labels "
            "may belong to other samples, or the model may be untrained or get the wrong preprocessing.",
            stacklevel=2,
        )


def _is_plain_gain(right_after: int, right_before: int) -> bool:
    """A sign test on the samples that are right under only one of two numberings."""
    return right_after - right_before > _PLAINLY * math.sqrt(right_after + right_before)


def _offset(guess: Array, truth: Array, accuracy: float) -> str | None:
    """Describes labels that are all off by one. Grades that a shift moves by one still have their last grade right."""
    for offset, direction in ((1, "lower"), (-1, "higher")):
        shifted = guess == truth - offset
        last_is_right = (guess == truth)[truth == (truth.min() if offset > 0 else truth.max())].mean() > 0.5
        explains = shifted.mean() > max(0.5, accuracy + 0.3) and _is_plain_gain(shifted.sum(), (guess == truth).sum())
        if explains and not last_is_right and len(np.unique(guess)) > 2 and len(np.unique(truth)) > 1:
            return f"With every label one {direction} it would be {shifted.mean():.1%}, as if one side counts from 1."
    return None


def _traded_places(classes: Array, guess: Array, truth: Array, names: Sequence[str] | None) -> str | None:
    """Describes classes that are mostly predicted as one another, in a circle. `guess` and `truth` index `classes`."""
    wrong = guess != truth
    pairs, counts = np.unique(truth[wrong] * len(classes) + guess[wrong], return_counts=True)
    mostly = (counts >= 4) & (2 * counts > np.bincount(truth)[pairs // len(classes)])
    moved = dict(divmod(int(pair), len(classes)) for pair in pairs[mostly])
    while loose := moved.keys() - moved.values():  # what is left when the loose ends are cut is circles
        moved = {true: usual for true, usual in moved.items() if true not in loose}
    renumbered = np.arange(len(classes))
    renumbered[list(moved)] = list(moved.values())
    right, inside = guess == renumbered[truth], renumbered[truth] != truth
    if not _is_plain_gain((right & inside).sum(), (~wrong & inside).sum()):
        return None

    def show(code: int) -> str:
        index = int(classes[code])
        return repr(names[index]) if names is not None and 0 <= index < len(names) else str(index)

    shown = ", ".join([f"{show(true)} as {show(usual)}" for true, usual in moved.items()][:_SHOWN])
    return f"In another class order it would be {right.mean():.1%}, as the model mostly predicts {shown}."


def label_sets(rows: Sequence[Sequence[Any]], names: Sequence[str]) -> Array:
    """The labels [N, K] of a multi-label task, as 0, 1 or −100.

    Each row lists the names or numbers of the labels that are present; or every row has a 0, 1 or −100 for each label.
    """
    texts = [[cell_text(item) for item in row] for row in rows]
    if all(len(row) == len(names) and set(row) <= {"0", "1", str(IGNORE)} for row in texts):
        return np.array(texts).astype(np.int64)
    items = sorted({item for row in texts for item in row})
    index = {str(number): number for number in range(len(names))}
    index |= {item: found for item, found in zip(items, find_classes(items, names), strict=True) if found is not None}
    matrix = np.zeros((len(rows), len(names)), np.int64)
    for number, row in enumerate(texts):
        if unknown := [item for item in row if item not in index and not is_no_class(item)]:
            raise ValueError(
                f"Row {number} has the label {unknown[0]!r}, which is none of the {len(names)} that are scored: "
                f"{list(names[:8])}. Give their names in the order of the scores, or correct the row."
            )
        if len(set(row)) < len(row):
            raise ValueError(
                f"Row {number} lists a label twice. List those that are present, or give {len(names)} values of 0 or 1."
            )
        matrix[number, [index[item] for item in row if item in index]] = 1
    return matrix
