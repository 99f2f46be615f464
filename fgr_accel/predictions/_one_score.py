"""Files with one score a row, which is either the predicted class's confidence or the score of one of two classes."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from fgr_accel._core.arrays import IGNORE, Array
from fgr_accel._core.classes import find_classes, fold_case
from fgr_accel.predictions._cells import Column, stack
from fgr_accel.predictions._labels import NEGATIVE_AND_POSITIVE, distinct, has_names, indices_among, shared_classes
from fgr_accel.predictions._names import number_of
from fgr_accel.predictions._options import Kind

_AS_CONFIDENCE = "the confidence in the predicted class, which is in {}"


@dataclass
class OneScore:
    """The columns of such a file.

    Attributes:
        member: the class in the score's name, as in prob_1 or prob_tumor.
        stated: whether the user gave the kind, so that it is not doubted.
        classes: the class names that the user or the file gave.
    """

    score: Column
    kind: Kind
    member: str | None
    stated: bool
    labels: Column
    prediction: Column | None
    classes: list[str] | None

    def read(self) -> tuple[dict[str, Any], str]:
        """The keyword arguments of `Predictions`, and what the score was taken for."""
        values = stack([self.score])
        if self.kind == "confidence":
            return self._confidence(values)
        settled = self.member is not None and number_of(self.member) != 0
        if self.prediction is None or self.stated or settled or (self.kind == "logits" and not has_names(self.labels)):
            return self._binary(values)
        fields = self._top_label(values, self.prediction)
        pair, predicted = _of_two_classes(fields)
        like_a_confidence = predicted is None or (values.min() >= 0.5 and not predicted.all())
        if self.kind == "probs" and self.member is None and like_a_confidence:
            return fields, _AS_CONFIDENCE.format(self.prediction.name)
        if predicted is None:
            return self._binary(values)
        if (scored := _scored_class(values, predicted, 0.5 if self.kind == "probs" else 0)) is None:
            raise ValueError(
                f"{self.score.name} does not agree with {self.prediction.name}. Give --scores probs if it is the "
                "probability of class 1, or --scores confidence if it is that of the predicted class."
            )
        return self._two_columns(values, pair, scored)

    def _confidence(self, values: Array) -> tuple[dict[str, Any], str]:
        if self.prediction is None:
            raise ValueError(
                f"{self.score.name} is a confidence, but there is no column of predicted classes. Name it with "
                "--prediction-column, or give --scores probs if it is the probability of class 1."
            )
        fields = self._top_label(values, self.prediction)
        pair, predicted = _of_two_classes(fields)
        if not self.stated and predicted is not None and values.min() < 0.49:
            # Of two classes, the predicted one has at least half of the probability.
            scored = _scored_class(values, predicted, 0.5)
            if scored is not None and len(values) >= 20 and 0 < predicted.mean() < 1:
                self.kind = "probs"
                return self._two_columns(values, pair, scored)
            raise ValueError(
                f"Only two classes occur, yet {self.score.name} is below 0.5 in {(values < 0.5).sum():,} rows. Give "
                "--scores probs if it is the probability of class 1, or --scores confidence if there are more classes."
            )
        return fields, _AS_CONFIDENCE.format(self.prediction.name)

    def _top_label(self, values: Array, prediction: Column) -> dict[str, Any]:
        if prediction.classes.shape != self.labels.classes.shape:
            raise ValueError(
                f"Unequal lengths: {prediction.name} and {self.labels.name}. Give one of each for each row."
            )
        names = self.classes or shared_classes(self.labels, prediction)
        labels, predictions = (
            c.classes if names is None else indices_among(c, names) for c in (self.labels, prediction)
        )
        return {"confidences": values, "predictions": predictions, "labels": labels, "classes": names}

    def _binary(self, values: Array) -> tuple[dict[str, Any], str]:
        """The reading where no column of predictions says which class is scored."""
        pair = self.classes or self._two_classes()
        if len(pair) != 2:
            raise ValueError(f"One column of scores is for two classes, but {len(pair)} class names were given.")
        if self.member is not None and number_of(self.member) != 0:
            return self._two_columns(values, pair, self._position_of(self.member, pair))
        if self.member is not None and self.classes is None:
            raise ValueError(
                f"The lone column {self.score.name} may be a network's only output, or the score of class 0. Give "
                "--classes 0 1 if it scores class 1, or --classes 1 0 if it scores class 0."
            )
        if self.kind == "probs" and not self.stated and len(values) >= 20 and values.min() >= 0.5:
            raise ValueError(
                f"{self.score.name} is never below 0.5. Give --prediction-column if it is the probability of the "
                f"predicted class, or --scores probs if it is that of class {pair[1]}."
            )
        return self._two_columns(values, pair, 1)

    def _two_classes(self) -> list[str]:
        """The negative and the positive class, from the labels."""
        found = {fold_case(str(value)): str(value) for value in distinct(self.labels)}
        if len(found) > 2:
            raise ValueError(
                f"{self.labels.name} has {len(found):,} classes, but there is one score a row, which is out of range "
                "for two classes. Add the predicted class (--prediction-column). If the labels are the model's own "
                "answers, as timm writes them, give the true ones with --true-labels."
            )
        for pair in NEGATIVE_AND_POSITIVE:
            if found.keys() <= set(pair):
                return [found.get(name, name) for name in pair]
        if self.member is not None and len(found) == 2 and None not in find_classes([self.member], list(found)):
            return sorted(found.values(), key=lambda name: None not in find_classes([self.member or ""], [name]))
        raise ValueError(
            f"It does not say which of {list(found.values())} is scored by {self.score.name}. Give --classes with both "
            "names, the scored one last."
        )

    def _position_of(self, member: str, pair: list[str]) -> int:
        (position,) = find_classes([member], pair)
        if position is not None:
            return position
        for words in (*NEGATIVE_AND_POSITIVE, ("false", "true")):
            if fold_case(member) in words and not self.classes:
                return words.index(fold_case(member))
        is_the_label = fold_case(member) == re.sub(r"^(is|has|label)[\W_]", "", fold_case(self.labels.name))
        if not (self.classes or number_of(member) == 1 or is_the_label):
            raise ValueError(
                f"Nothing says whether {self.score.name} is the score of the label {pair[0]} or {pair[1]}. Give "
                f"--classes with the two names in that order, such as --classes other {member}."
            )
        return 1

    def _two_columns(self, values: Array, pair: list[str], scored: int) -> tuple[dict[str, Any], str]:
        if scored == 0:
            values = -values.astype(np.float64) if self.kind == "logits" else 1 - values.astype(np.float64)
        classes = None if pair == ["0", "1"] else pair
        fields = {self.kind: values, "labels": indices_among(self.labels, pair), "classes": classes}
        return fields, f"the {'logit' if self.kind == 'logits' else 'probability'} of class {pair[scored]}"


def _of_two_classes(fields: dict[str, Any]) -> tuple[list[str], Array | None]:
    """The class names, and whether each prediction is the second class. That is None if the classes are not two."""
    found = [int(index) for index in np.union1d(fields["labels"], fields["predictions"]) if index != IGNORE]
    found = [0, 1] if set(found) <= {0, 1} else found
    names = fields["classes"] or [str(index) for index in found]
    return names, fields["predictions"] == found[-1] if len(names) == 2 else None


def _scored_class(values: Array, second: Array, middle: float) -> int | None:
    """Which of two classes is predicted above some threshold on `values`, or None if no threshold explains `second`."""
    if second.all() or not second.any():
        return int(second[0] == (np.median(values) > middle))
    if values[~second].max() <= values[second].min():
        return 1
    return 0 if values[second].max() <= values[~second].min() else None
