"""Chooses which of a file's columns hold the scores, the true classes and the predicted classes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from fgr_accel._core.arrays import IGNORE, are_probabilities
from fgr_accel._core.classes import find_classes, fold_case, natural_key
from fgr_accel.predictions._cells import Column, one_hot_classes, stack
from fgr_accel.predictions._names import AFTER_A_SPLIT, SUMMARIES, Role, meaning_in_a_family, number_of
from fgr_accel.predictions._options import FileOptions, Kind

_KINDS: dict[Role | None, Kind] = {"logits": "logits", "probs": "probs", "confidence": "confidence"}


def listing(columns: Sequence[Column]) -> str:
    """The first few names, for a message."""
    return f"{[column.name[:40] for column in columns[:8]]}{'...' if len(columns) > 8 else ''}"


def named(columns: Sequence[Column], name: str) -> Column:
    """The column that the user named. Letter case counts only where it must."""
    found = [column for column in columns if column.name == name]
    found = found or [column for column in columns if fold_case(column.name) == fold_case(name)]
    if len(found) != 1:
        raise ValueError(f"It has {len(found) or 'no'} columns named {name!r} among {listing(columns)}.")
    return found[0]


def with_role(columns: Sequence[Column], role: Role) -> list[Column]:
    """The columns whose whole name gives them this role, the preferred spelling first."""
    found = [column for column in columns if column.meaning.role == role and column.meaning.member is None]
    return sorted(found, key=lambda column: column.meaning.rank)


def preferred(candidates: Sequence[Column], flag: str) -> Column | None:
    """The first of the candidates for one role. Two that are spelled equally well and differ are refused."""
    for other in candidates[1:]:
        if other.meaning.rank == candidates[0].meaning.rank and not np.array_equal(other.values, candidates[0].values):
            raise ValueError(f"It has both {candidates[0].name!r} and {other.name!r}. Choose one with {flag}.")
    return candidates[0] if candidates else None


def complete_families(columns: Sequence[Column]) -> None:
    """Make valid_prob stand for a class if it is beside invalid_prob, and y_prob if it is beside x_prob."""
    for role in ("logits", "probs"):
        members = [column.meaning.member or "" for family in families(columns, role) for column in family]
        members = [member for member in members if fold_case(member) not in SUMMARIES]
        for column in with_role(columns, role) if members else ():
            meaning = meaning_in_a_family(column.name)
            all_letters = {len(member) for member in (*members, meaning.member or "")} == {1}
            if meaning.role == role and (column.meaning.rank == AFTER_A_SPLIT or all_letters):
                column.meaning = meaning


def families(columns: Sequence[Column], role: Role) -> list[list[Column]]:
    """The families of columns with this role, such as prob_0, prob_1, ..."""
    groups = defaultdict(list)
    for column in columns:
        if column.meaning.role == role and column.meaning.member is not None:
            groups[column.meaning.family].append(column)
    return list(groups.values())


def find_labels(columns: Sequence[Column], options: FileOptions) -> Column | None:
    """The column of true classes, if there is one. One-hot columns are joined into one."""
    if options.label_column is not None:
        return named(columns, options.label_column)
    columns = [column for column in columns if not _scores_a_class(column)]
    candidates = with_role(columns, "label")
    if (guess := predicted_label(columns)) is not None:
        candidates.remove(guess)
    if (labels := preferred(candidates, "--label-column")) is not None:
        for other in candidates[1:]:
            if other.meaning.rank == 1 and not _same_grouping(labels, other):
                raise ValueError(f"The columns {labels.name!r} and {other.name!r} differ. Choose with --label-column.")
        return labels
    for family in families(columns, "label"):
        if len(family) > 1 and all(column.is_numeric and np.isin(column.numbers, (0, 1)).all() for column in family):
            members = np.array([column.meaning.member for column in family])
            title = f"{family[0].name} ... {family[-1].name}"
            classes = members[one_hot_classes(stack(family), Column(title, family[0].values.copy, family[0].place))]
            return Column(title, classes.copy, family[0].place)
    if not options.require_labels:
        return None
    raise ValueError(
        f"It has no label column among {listing(columns)}. Name it with --label-column, or give the labels in a file "
        "of their own with --true-labels."
    )


def without_gaps(labels: Column, columns: Sequence[Column]) -> Column:
    """The labels with `IGNORE` in their empty cells, unless those may mean "no" or show that the file is cut off."""
    if labels.values.ndim != 1 or not labels.gaps.any():
        return labels
    as_written_here = {"prediction", "confidence"} <= {column.name for column in columns}
    if not as_written_here and (len(set(labels.strings[~labels.gaps])) < 2 or not labels.gaps[:-1].any()):
        return labels
    return Column(labels.name, np.where(labels.gaps, IGNORE, labels.values.astype(object)).copy, labels.place)


def labels_by_name(labels: Column, columns: Sequence[Column]) -> Column:
    """A column that spells out the classes which `labels` numbers, or else `labels`."""
    spelled = (c for c in with_role(columns, "label") if c.values.shape == labels.values.shape and not c.is_numeric)
    return next((column for column in spelled if _same_grouping(labels, column) and not column.gaps.any()), labels)


def _scores_a_class(column: Column) -> bool:
    """Whether a column that is named like labels holds the scores of a class such as True or Y."""
    return fold_case(column.name) in ("true", "y") and column.has_fractions


def predicted_label(columns: Sequence[Column]) -> Column | None:
    """The column `label`, where it is the model's answer, as timm's inference.py and transformers' pipelines write it.

    That is so if it stands beside another column of true classes and one score, and no column names a prediction.
    """
    candidates = [column for column in with_role(columns, "label") if column.meaning.rank <= 1]
    plain = [column for column in candidates if fold_case(column.name) == "label"]
    if len(plain) != 1 or len(candidates) < 2 or with_role(columns, "prediction"):
        return None
    scores = [column for role in ("probs", "scores", "confidence", "logits") for column in with_role(columns, role)]
    beside = any(column.values.shape == plain[0].values.shape for column in scores)
    differs = all(not np.array_equal(other.values, plain[0].values) for other in candidates if other is not plain[0])
    return plain[0] if beside and differs else None


def _same_grouping(first: Column, second: Column) -> bool:
    """Whether two columns say the same, perhaps one in numbers and one in names."""
    if first.values.shape != second.values.shape:
        return True
    a, b = (list(map(str, column.values.tolist())) for column in (first, second))
    return len(set(a)) == len(set(b)) == len(set(zip(a, b, strict=True)))


def find_prediction(columns: Sequence[Column], labels: Column, options: FileOptions) -> Column | None:
    """The column of predicted classes, if there is one. `columns` lacks the labels and the scores."""
    if options.prediction_column is not None:
        return named(columns, options.prediction_column)
    candidates = [c for c in with_role(columns, "prediction") if c.is_readable and not c.has_fractions]
    if candidates:
        return preferred(candidates, "--prediction-column")
    # timm's inference.py writes `index` and `label`, or index_0, index_1, ... from the most probable class down.
    timm = any(column.name == "filename" for column in columns)
    names = ["index_0", "label_0", "index", "label"] if timm else ["index_0", "label_0", "label"]
    candidates = [column for name in names for column in columns if fold_case(column.name) == name]
    candidates = [column for column in candidates if not column.has_fractions and not _numbers_the_rows(column)]
    return min(candidates, key=lambda column: column.is_numeric != labels.is_numeric, default=None)


def _numbers_the_rows(column: Column) -> bool:
    return column.is_numeric and column.values.ndim == 1 and len(np.unique(column.values)) == len(column.values) > 2


class ScoreColumns(NamedTuple):
    """The columns of scores, the kind that their names give them, and the class that each is named after."""

    columns: list[Column]
    kind: Kind | None
    members: list[str] | None

    @classmethod
    def of(cls, columns: Sequence[Column], *, named_after_classes: bool = False) -> "ScoreColumns":
        """Numbered columns are put in the order of their numbers."""
        meanings = [column.meaning for column in columns]
        one_family = len({(meaning.role, meaning.family) for meaning in meanings}) == 1 and not named_after_classes
        kind = _KINDS.get(meanings[0].role) if one_family else None
        if len(columns) == 1 and (meanings[0].member is None or columns[0].values.ndim == 2):
            return cls(list(columns), kind, None)
        members = [(column.meaning.member if one_family else None) or column.name for column in columns]
        numbers = [number_of(member) for member in members]
        seen: dict[int | str, Column] = {}
        for column, member, number in zip(columns, members, numbers, strict=True):
            if (earlier := seen.setdefault(member if number is None else number, column)) is not column:
                raise ValueError(f"It has both {earlier.name!r} and {column.name!r}. Remove or rename one.")
        order = range(len(columns)) if None in numbers else np.argsort(np.array(numbers))
        return cls([columns[at] for at in order], kind, [members[at] for at in order])

    @property
    def is_matrix(self) -> bool:
        """Whether there is more than one score for each row."""
        return len(self.columns) > 1 or self.columns[0].values.ndim == 2

    @property
    def title(self) -> str:
        """The columns' names, for a message."""
        names = [column.name for column in self.columns]
        return ", ".join(names) if len(names) <= 3 else f"{names[0]} ... {names[-1]}"

    def sum_to_one(self) -> bool:
        """Whether every row lies in [0, 1] and sums to 1."""
        numeric = self.is_matrix and all(column.is_numeric for column in self.columns)
        return numeric and are_probabilities(stack(self.columns))


def find_scores(columns: Sequence[Column], labels: Column, options: FileOptions) -> ScoreColumns:
    """The columns of scores. `columns` lacks the labels."""
    if options.score_columns is not None:
        return ScoreColumns.of([column for name in options.score_columns for column in matching(columns, name)])
    names = np.unique(labels.classes).astype(str).tolist()
    logits, probs = (_named_scores(columns, role, names) for role in ("logits", "probs"))
    confidence = preferred(with_role(columns, "confidence"), "--score-columns")
    top = None if confidence is None else ScoreColumns.of([confidence])
    by_kind = {"logits": logits, "probs": probs, "confidence": top}
    if options.scores is not None and (chosen := by_kind[options.scores]) is not None:
        return chosen
    if logits is not None and probs is not None:
        return _logits_or_probs(logits, probs)
    if (chosen := logits or probs) is not None:
        return chosen
    unnamed = _unnamed_scores(columns, names)
    if top is not None and options.scores is None and with_role(columns, "prediction") + with_role(columns, "label"):
        return top
    if (chosen := unnamed or top) is not None:
        return chosen
    raise ValueError(
        f"It has no scores among {listing(columns)}. Name them logit_0, logit_1, ... or prob_0, prob_1, ..., or give "
        "--score-columns and --scores."
    )


def matching(columns: Sequence[Column], pattern: str) -> list[Column]:
    """The column with this name, or those that match a pattern such as "out_*"."""
    if "*" not in pattern:
        return [named(columns, pattern)]
    if not (found := [column for column in columns if fnmatchcase(fold_case(column.name), fold_case(pattern))]):
        raise ValueError(f"No column among {listing(columns)} matches {pattern!r}.")
    if len({column.name.rstrip("0123456789") for column in found}) == 1:  # out2 comes before out10
        found.sort(key=lambda column: natural_key(column.name))
    return found


def _named_scores(columns: Sequence[Column], role: Role, label_names: list[str]) -> ScoreColumns | None:
    """The columns whose names say that they hold logits, or that they hold probabilities."""
    whole = preferred(with_role(columns, role), "--score-columns")
    if whole is not None and whole.values.ndim == 2:
        return ScoreColumns.of([whole])
    for family in families(columns, role):
        found = _classes_of(family, label_names)
        if found is not None and (found.is_matrix or whole is None):
            return found
    return None if whole is None else ScoreColumns.of([whole])


def _classes_of(family: list[Column], label_names: list[str]) -> ScoreColumns | None:
    """The members of a family that stand for classes, or None if nothing shows that any does."""
    members = [column.meaning.member or "" for column in family]
    numbered = [column for column, member in zip(family, members, strict=True) if number_of(member) is not None]
    known = list(dict.fromkeys(numbered + _labelled(family, members, label_names)))
    unlikely = {column for column, member in zip(family, members, strict=True) if fold_case(member) in SUMMARIES}
    possible = [column for column in family if column not in unlikely or column in known]
    if len(known) < len(family) and all(map(_is_a_column_of_numbers, family)):
        whole = ScoreColumns.of(family)
        if whole.sum_to_one():
            return whole
    if len(numbered) < 2:
        for choice in (possible, known):
            if len(choice) > 1 and (found := ScoreColumns.of(choice)).sum_to_one():
                return found
        if known and not numbered:  # a class that no row has as its label still has its column
            return ScoreColumns.of(possible)
    return ScoreColumns.of(known) if known else None


def _labelled(columns: list[Column], names: list[str], label_names: list[str]) -> list[Column]:
    """Those of the columns whose names are labels."""
    return [columns[at] for at in sorted({at for at in find_classes(label_names, names) if at is not None})]


def _logits_or_probs(logits: ScoreColumns, probs: ScoreColumns) -> ScoreColumns:
    """Of a file with both, the logits, which lose nothing to rounding. The two must agree."""
    if logits.is_matrix != probs.is_matrix:
        return logits if logits.is_matrix else probs
    scores, given = stack(logits.columns).astype(np.float64), stack(probs.columns)
    implied = softmax(scores, axis=1) if logits.is_matrix else expit(scores)
    if implied.shape != given.shape or not np.allclose(implied, given, rtol=0, atol=0.011):
        raise ValueError("It holds both logits and probabilities, and they disagree. Choose with --scores.")
    return logits


def _unnamed_scores(columns: Sequence[Column], label_names: list[str]) -> ScoreColumns | None:
    """The likeliest scores where no name says their kind and classes: the first that sum to 1, or else the first."""
    first = None
    for candidate, convincing in _candidates(columns, label_names):
        if candidate.sum_to_one():
            return candidate
        if first is None and convincing:
            first = candidate
    return first


def _candidates(columns: Sequence[Column], label_names: list[str]) -> Iterator[tuple[ScoreColumns, bool]]:
    """Each set of columns that could be the scores, and whether it is worth taking even if it does not sum to 1."""
    whole = [column for column in with_role(columns, "scores") if column.is_numeric]
    whole += [column for column in with_role(columns, "prediction") if column.has_fractions]
    for column in whole:
        if column.values.ndim == 2:
            yield ScoreColumns.of([column]), True
    for role in ("logits", "probs"):
        for family in families(columns, role):
            yield ScoreColumns.of([c for c in family if c.meaning.member not in SUMMARIES] or family), len(family) > 1
    for family in families(columns, "scores"):
        if len(family) > 1 and (found := _classes_of(family, label_names)) is not None:
            yield found, True
    # Columns that bear only the names of the classes.
    free = [column for column in columns if column.meaning.role is None or column.meaning.member is not None]
    free += filter(_scores_a_class, columns)
    free = [column for column in free if _is_a_column_of_numbers(column)]
    labelled = _labelled(free, [column.name for column in free], label_names)
    fractional = [column for column in free if column.has_fractions or column in labelled]
    in_range = [column for column in fractional if np.nanmin(column.numbers) >= 0 and np.nanmax(column.numbers) <= 1]
    for choice in (fractional, in_range, labelled):
        if len(choice) > 1:
            yield ScoreColumns.of(choice, named_after_classes=True), len(labelled) == len(fractional)
    for column in whole + [column for column in fractional if column.meaning.role in ("logits", "probs", "scores")]:
        yield ScoreColumns.of([column]), True


def _is_a_column_of_numbers(column: Column) -> bool:
    return column.is_readable and column.is_numeric and column.values.ndim == 1 and not column.gaps.any()
