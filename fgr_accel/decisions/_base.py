"""What the decision rules share: checking their rows, and their file."""

import json
import warnings
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fgr_accel._core.arrays import Scores, Values, as_tensor, two_columns
from fgr_accel._core.files import StrPath, check_stamp, read_tensors, write_tensors


class Decision(ABC):
    """A rule that compares a score of each row with fitted thresholds.

    Attributes:
        settings: The constructor's arguments.
        measured: What was measured on the rows of the fit.
        num_classes: The number of classes, or None until it is fitted.
        subject: A digest of the weights and the calibrator that it belongs to, once it was saved with them.
    """

    kind: ClassVar[str]

    def __init__(self, **settings: Any) -> None:
        self.settings = settings
        self.measured: dict[str, Any] = {}
        self.num_classes: int | None = None
        self.subject: str | None = None
        self._thresholds = torch.zeros(0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.settings.items())})"

    def fit(self, logits: Values, labels: Values) -> Self:
        """Fit on random rows of the traffic that fitted nothing else: neither the model nor its calibrator.

        Args:
            logits: Logits or log-probabilities [N, K], calibrated as they will be in use. One column is the logit of
                class 1 of two.
            labels: Class indices [N]. Rows labelled −100 are left out.

        Returns:
            The rule itself.
        """
        scores = Scores(logits, labels, from_logits=True).require_rows().check()
        matrix = scores.matrix[scores.source_rows(slice(None))].cpu().float()
        self._thresholds, self.measured = self._fit(matrix, torch.tensor(scores.labels))
        self.num_classes, self.subject = scores.classes, None
        if problem := self._shortfall():
            warnings.warn(problem, stacklevel=2)
        return self

    def __call__(self, logits: Values) -> Tensor:
        """Decide on the device of `logits` [N, K]. Scores are compared in float32, as they were in the fit."""
        self._require_fitted()
        matrix = two_columns(as_tensor(logits, "logits")).float()
        if matrix.ndim != 2 or matrix.shape[1] != self.num_classes:
            raise ValueError(
                f"This rule was fitted on {self.num_classes} classes, but the logits come as {list(matrix.shape)}. "
                f"Give [rows, {self.num_classes}]."
            )
        return self._decide(matrix)

    def save(self, path: StrPath) -> None:
        """Write the fitted rule, atomically.

        Args:
            path: The safetensors file to write.
        """
        self._require_fitted()
        facts = {name: getattr(self, name) for name in ("settings", "measured", "num_classes", "subject")}
        metadata = {"kind": self.kind} | {name: json.dumps(value) for name, value in facts.items()}
        write_tensors(path, "decision", {"thresholds": self._thresholds}, metadata)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a rule of this class.

        Args:
            path: A file that `save` wrote.

        Returns:
            The fitted rule.
        """
        tensors, header = read_tensors(path)
        check_stamp(header, "decision", path)
        if header.get("kind") != cls.kind:
            raise ValueError(f"{path} holds a rule of the kind {header.get('kind')!r}, and no {cls.__name__}.")
        try:
            rule = cls(**json.loads(header["settings"]))
            for name in ("measured", "num_classes", "subject"):
                setattr(rule, name, json.loads(header[name]))
            rule._thresholds = tensors["thresholds"].float()
            if rule._thresholds.shape not in ((1,), (rule.num_classes,)) or rule._thresholds.isnan().any():
                raise ValueError("its thresholds do not fit its classes")
            rule.summary()
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged ({error}). Fit the rule again.") from None
        return rule

    @abstractmethod
    def summary(self) -> str:
        """Describe the guarantee, and what was measured.

        Returns:
            A few plain sentences.
        """

    @abstractmethod
    def _fit(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The thresholds, and what was measured."""

    @abstractmethod
    def _shortfall(self) -> str | None:
        """What makes the fitted rule useless, in whole or in part."""

    @abstractmethod
    def _decide(self, logits: Tensor) -> Tensor: ...

    def _require_fitted(self) -> None:
        if self.num_classes is None:
            raise ValueError(f"{type(self).__name__} is not fitted. Call fit() first.")


def checked_share(name: str, value: float, example: float) -> float:
    if not 0 < value < 1:
        raise ValueError(f"{name} must lie between 0 and 1, such as {example}; got {value!r}.")
    return float(value)


def percent(share: float) -> str:
    """A setting as a percentage, with as many decimals as it has."""
    return f"{100 * share:g}%"
