"""What a user can say about a predictions file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from fgr_accel._core.files import StrPath
from fgr_accel._core.tasks import Task

Kind = Literal["logits", "probs", "confidence"]


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """The keyword arguments of `Predictions.load`, which documents them. Most are flags of the commands too."""

    scores: Kind | None = None
    score_columns: Sequence[str] | None = None
    label_column: str | None = None
    prediction_column: str | None = None
    domain_column: str | None = None
    classes: Sequence[str] | None = None
    true_labels: StrPath | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    require_labels: bool = True
    task: Task | None = None

    def __post_init__(self) -> None:
        if self.scores not in (None, *get_args(Kind)):
            raise ValueError(f"scores must be one of {get_args(Kind)}, got {self.scores!r}.")
        if self.classes is not None and len(set(self.classes)) != len(self.classes):
            raise ValueError("A name occurs twice among the classes. Give each class once, in the order of the scores.")

    def named_columns(self) -> list[str]:
        """All columns that the user named."""
        single = (self.label_column, self.prediction_column, self.domain_column)
        return [*(self.score_columns or ()), *(name for name in single if name is not None)]
