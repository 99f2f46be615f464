"""What the name of a column or array says about its content, in the spellings that common tools write."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from fgr_accel._core.classes import find_classes

# "scores" are logits or probabilities, without saying which. "index" is the predicted class in timm's results.
Role = Literal["logits", "probs", "scores", "confidence", "prediction", "label", "domain", "index"]

# Whole names, without letter case and separators. Where a file has several for one role, the earlier group wins.
_WHOLE_NAMES: dict[Role, tuple[str, ...]] = {
    "logits": ("logit logits", "ylogit ylogits predlogits"),
    "probs": (
        "prob probs proba probability probabilities",
        "probas softmax yprob yprobs yproba ypredprob ypredprobs ypredproba predprob predprobs predproba predictproba "
        "predprobability predictedprob predictedprobs predictedproba predictedprobability predictedprobabilities",
    ),
    "scores": ("score scores yscore yscores output outputs",),
    "confidence": (
        "confidence confidences",
        "conf confidencescore maxprob maxproba maxprobability predictionscore top1prob",
    ),
    "prediction": (
        "prediction predictions predlabel predictedlabel",
        "pred preds predict predicted ypred ypreds yhat predclass predictedclass predictionlabel predlabels "
        "predictedlabels",
        "response",
    ),
    "label": (
        "label labels target targets truelabel",
        "labelid labelids truelabels ytrue ytest yval groundtruth gt gtlabel truth true trueclass actual actualclass "
        "actuallabel obs observed reference references gold goldlabel",
        "y class classid classindex classname labelname category outcome",
    ),
    "domain": ("domain domains",),
    "index": ("index",),
}
_LOOKUP = {
    name: (role, rank)
    for role, groups in _WHOLE_NAMES.items()
    for rank, group in enumerate(groups)
    for name in group.split()
}
# Separators count for nothing only between these words, so that prob_A is not "proba", and p_red is not "pred".
_WORDS = {*_LOOKUP, "id", "ids", "name", "max", "soft", "top", "top1", "1", "hat", "test", "val", "ground"}
_SPLIT_PREFIX = re.compile(r"^(?:test|validation|valid|val|eval|all)[\s._-]+", re.IGNORECASE)

# The word that a family of columns shares, as in prob_0, prob_1 or prob_cat, prob_dog.
_FAMILY_WORDS: dict[Role, str] = {
    "logits": r"logits?",
    "probs": r"(?:y_)?(?:pred(?:icted|iction|ict)?[ _])?(?:probabilit(?:y|ies)|probas?|probs?)|softmax",
    "scores": r"prediction_score|scores?|conf(?:idence)?|(?:y_)?(?:predictions?|preds?)|outputs?|class|[pvx]",
    "label": r"y_true|labels?|targets?|true|y",
    "index": r"index",
}
_AFTER_THE_WORD = r"(?:[\s._:=]+|\s*-\s*|(?=[0-9]+$))(?P<member>.+)|\s*[(\[](?P<enclosed>.+)[)\]]"
_FAMILY_PATTERNS: list[tuple[Role, re.Pattern[str]]] = [
    (role, re.compile(rf"(?P<word>{word})(?:{_AFTER_THE_WORD})", re.IGNORECASE)) for role, word in _FAMILY_WORDS.items()
]
# The word may also come last, as in cat_prob. These are tried first, so that class_0_prob is a probability.
_FAMILY_PATTERNS[2:2] = [
    (role, re.compile(rf"(?P<member>.+?)[\s._-]+(?P<word>{_FAMILY_WORDS[role]})", re.IGNORECASE))
    for role in ("logits", "probs")
]
_NUMBERED = re.compile(r"(?:(?:class|label)[\s._-]*)?([0-9]{1,18})(?:\.0)?", re.IGNORECASE)
_QUOTED_NAME = re.compile(r'[0-9]+: ("(?:[^"\\]|\\["\\bfnrt]|\\u[0-9a-f]{4})*")')
_SAMPLE_NAME = re.compile(
    r"(?:.*[\W_])?(?i:u*ids?|idx|key|file(?:name|path)?|fname|path|image|img|name|index)|.*[a-z]U?I[dD]"
)

# What R, pandas and spreadsheets write for a missing value.
MISSING = {"na", "nan", "n/a", "#n/a", "<na>", "null"}
# Columns such as logit_max sum up a row. They stand for no class, unless a label has that name.
SUMMARIES = {"max", "min", "mean", "sum", "std", "norm", "margin", "diff", "entropy", "top", "top1", "pred", "label"}
AFTER_A_SPLIT = 3  # the rank of a name such as val_prob
UNNAMED = "(first column)"  # pandas and R write a table's index without a heading


class Meaning(NamedTuple):
    """What a name says.

    Attributes:
        role: what the column holds, or None if its name does not say.
        rank: among whole names of one role, the lowest is preferred.
        family: for one of a family of columns, the word that they share.
        member: for one of a family of columns, the class that it stands for.
    """

    role: Role | None = None
    rank: int = 0
    family: str | None = None
    member: str | None = None


@lru_cache(1 << 16)
def meaning_of(name: str) -> Meaning:
    """For example, "Prob 2" is the member "2" of a family of probabilities."""
    name = name.strip("#. \t")
    for spelling in (name, _SPLIT_PREFIX.sub("", name, count=1)):
        words = re.findall(r"[^\W_]+", spelling.lower())
        if (whole := _LOOKUP.get("".join(words))) is not None and _WORDS.issuperset(words):
            return Meaning(whole[0], whole[1] if spelling == name else AFTER_A_SPLIT)
    return meaning_in_a_family(name)


def meaning_in_a_family(name: str) -> Meaning:
    """What the name says if it stands for one class, even where it could be a whole name."""
    if name.isascii() and name.isdecimal():  # pandas' default names
        return Meaning("scores", family="", member=name)
    for role, pattern in _FAMILY_PATTERNS:
        if match := pattern.fullmatch(name):
            family = match["word"].lower() if role == "scores" else role
            return Meaning(role, family=family, member=match["member"] or match["enclosed"])
    return Meaning()


def names_samples(name: str) -> bool:
    """Whether it is the name of a column of ids or file names, such as `image_id`, `PatientID` or `Image Index`."""
    return name == UNNAMED or (_SAMPLE_NAME.fullmatch(name) is not None and meaning_of(name).role is None)


def reads_back(name: str) -> bool:
    """Whether a class name is still that name in a cell, and after prob_ or label_ in a heading."""
    is_word = re.fullmatch(r"[^\W_]([\w ,.'()/&+-]*[\w)+])?", name) and not re.match(r"tensor\(|np\.|[\d\W_eE]+$", name)
    is_value = number_of(name) is not None or name.lower() in MISSING | SUMMARIES | {"true", "false", "inf", "infinity"}
    headings = [meaning_of(f"{word}_{name}") for word in ("prob", "logit", "label")]
    return bool(is_word) and not is_value and all(meaning.member == name for meaning in headings)


def unquoted(name: str) -> str:
    """The class name in 134: "crane", which is how this library writes one that would not read back."""
    match = _QUOTED_NAME.fullmatch(name)
    return json.loads(match[1], strict=False) if match else name


def number_of(member: str) -> int | None:
    """The class number in "2", "class_2" or "LABEL_2"; None for any other name."""
    match = _NUMBERED.fullmatch(member)
    return int(match[1]) if match else None


def column_order(columns: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Where each of `classes` stands among the classes that the columns are named after. Both must be the same set."""
    order = find_classes(classes, list(map(unquoted, columns)))
    found = [column for column in order if column is not None]
    if not len(set(found)) == len(classes) == len(columns):
        odd = [name for name, column in zip(classes, order, strict=True) if column is None]
        odd += [columns[column] for column in sorted(set(range(len(columns))) - set(found))]
        raise ValueError(
            f"The columns of scores are not named after the expected classes: "
            f"{odd[:6]} are in only one of the two. Rename the columns."
        )
    return found


def given_order(columns: Sequence[str], classes: Sequence[str]) -> list[int] | None:
    """`column_order`, or None if `classes` are other names altogether, and so rename the columns as they stand."""
    return column_order(columns, classes) if set(find_classes(classes, [*map(unquoted, columns)])) - {None} else None
