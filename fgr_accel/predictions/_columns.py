"""Which of a file's columns or arrays hold which field of the predictions."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

_FIELDS = {
    "logits": r"logits?",
    "probs": r"probs?|proba|probability|probabilities",
    "confidences": r"confidences?",
    "predictions": r"predictions?|pred_label|predicted_label",
    "labels": r"labels?|targets?|true_label",
    "domains": r"domains?",
}
_NAME = re.compile(f"(?:{'|'.join(f'(?P<{field}>{names})' for field, names in _FIELDS.items())})_?(?P<number>[0-9]+)?")


def field_of(name: str) -> tuple[str, int | None] | None:
    """("probs", 2) for "Prob 2"; None for a column that is not ours."""
    match = _NAME.fullmatch(re.sub(r"[\s._-]+", "_", name.strip("# \t").lower()))
    if match is None:
        return None
    field = next(field for field in _FIELDS if match[field])
    if match["number"] is None:
        return field, None
    return (field, int(match["number"])) if field in ("logits", "probs") else None


def choose_columns(names: Sequence[str], path: Path) -> dict[str, list[int]]:
    """The positions of each field's columns, the scores in the order of their classes."""
    found: dict[str, dict[int | None, int]] = {}
    for position, name in enumerate(names):
        if (match := field_of(name)) is not None:
            earlier = found.setdefault(match[0], {}).setdefault(match[1], position)
            if earlier != position:
                raise ValueError(f"{path} has both {names[earlier]!r} and {name!r}. Remove or rename one.")
    if "logits" in found and "probs" in found:
        raise ValueError(f"{path} holds both logits and probabilities. Keep the ones to measure.")
    scores = next(([field] for field in ("logits", "probs") if field in found), ["confidences", "predictions"])
    if not {*scores, "labels"} <= found.keys():
        lacking = "label" if set(scores) <= found.keys() else "logit_0, logit_1, ... or prob_0, prob_1, ..."
        raise ValueError(
            f"{path} has no {lacking} among {list(names[:8])}{'...' if len(names) > 8 else ''}. It needs logits, "
            "probs, or confidences with predictions; and labels."
        )
    chosen = {}
    for field in [*scores, "labels", *found.keys() & {"domains"}]:
        columns = found[field]
        # A lone column is the score of class 1, and may say so.
        if columns.keys() not in ({None}, {1}, set(range(len(columns)))):
            missing = min(set(range(len(columns))) - columns.keys())
            raise ValueError(
                f"{path} has no {field[:-1]}_{missing}. Number the columns of scores from 0 without a gap, "
                "as the labels number the classes."
            )
        if field == "probs" and columns.keys() == {0}:
            warnings.warn(f"{path}: the lone column prob_0 is read as the probability of class 1, not 0.", stacklevel=2)
        chosen[field] = [columns[number] for number in sorted(columns, key=lambda number: number or 0)]
    return chosen
