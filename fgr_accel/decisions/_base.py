"""What the decision rules share: checking their rows, and their file."""

import json
import warnings
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fgr_accel._core.arrays import IGNORE, NO_CLASS, Scores, Values, as_tensor, two_columns, vector
from fgr_accel._core.files import StrPath, read_stamped, write_tensors


class Decision(ABC):
    """A rule that compares a score of each row with fitted thresholds.

    Attributes:
        settings: The constructor's arguments.
        measured: What was measured on the rows of the fit.
        num_classes: The number of classes, or None until it is fitted.
        joint: Whether it was fitted together with a mask of familiar images.
        profile: What `check` compares traffic with, to tell whether it is like the images of the fit: see `counted`.
            None for a rule from a file of version 1.
        class_names: Their names, if a command fitted it on a file that has them; or None.
        subject: A digest of the weights and the calibrator that it belongs to, once it was saved with them.
    """

    kind: ClassVar[str]
    _counts_no_class: ClassVar[bool]
    class_names: list[str] | None = None

    def __init__(self, **settings: Any) -> None:
        self.settings = settings
        self.measured: dict[str, Any] = {}
        self.num_classes: int | None = None
        self.subject: str | None = None
        self.joint = False
        self.profile: Tensor | None = None
        self._thresholds = torch.zeros(0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.settings.items())})"

    def fit(self, logits: Values, labels: Values, *, familiar: Values | None = None) -> Self:
        """Fit on random rows of the traffic that fitted nothing else: neither the model nor its calibrator.

        Args:
            logits: Logits or log-probabilities [N, K], calibrated as they will be in use. One column is the logit of
                class 1 of two.
            labels: Class indices [N]. Rows labelled −100 are left out. −1 marks an image of none of the classes: it is
                wrong if a threshold accepts it, and sets leave it out.
            familiar: A mask [N] from `Calibrated.familiar`, by a reference of other images than these. A threshold is
                then also fitted for the rule that accepts familiar images alone. Sets do not use it.

        Returns:
            The rule itself.
        """
        given = vector(labels, "labels").astype(float)
        is_of_no_class = given == NO_CLASS
        given[is_of_no_class] = 0 if self._counts_no_class else IGNORE
        scores = Scores(logits, given, from_logits=True).require_rows().check()
        rows = scores.source_rows(slice(None))
        matrix = scores.matrix[rows].cpu().float()
        truth = torch.tensor(scores.labels).masked_fill(torch.tensor(is_of_no_class)[rows], NO_CLASS)
        mask = None if familiar is None else torch.tensor(vector(familiar, "familiar", len(given))).bool()[rows]
        self._fit(matrix, truth, mask)
        self.num_classes, self.subject = scores.classes, None
        self.profile = self.counted(matrix, mask)
        if problem := self._shortfall():
            warnings.warn(problem, stacklevel=2)
        return self

    def __call__(self, logits: Values, familiar: Tensor | None = None) -> Tensor:
        """Decide on the device of `logits` [N, K]. Scores are compared in float32, as they were in the fit.

        With the mask `familiar` [N], a threshold accepts no other image.
        """
        self._require_fitted()
        matrix = two_columns(as_tensor(logits, "logits")).float()
        if matrix.ndim != 2 or matrix.shape[1] != self.num_classes:
            raise ValueError(
                f"This rule was fitted on {self.num_classes} classes, but the logits come as {list(matrix.shape)}. "
                f"Give [rows, {self.num_classes}]."
            )
        return self._decide(matrix, familiar)

    def counted(self, logits: Tensor, familiar: Tensor | None) -> Tensor:
        """Count the images of each predicted class.

        Args:
            logits: Logits or log-probabilities [N, K].
            familiar: The mask [N] that the rule is called with, or None.

        Returns:
            Counts [2, K]: of the images that are accepted or get a set of one class, and of the others.
        """
        decided = self(logits, familiar)
        is_settled = decided if decided.ndim == 1 else decided.sum(1) == 1
        parts = (logits.argmax(1)[rows] for rows in (is_settled, ~is_settled))
        return torch.stack([torch.bincount(part, minlength=logits.shape[1]) for part in parts])

    def save(self, path: StrPath) -> None:
        """Write the fitted rule, atomically.

        Args:
            path: The safetensors file to write.
        """
        self._require_fitted()
        facts = {
            name: getattr(self, name) for name in ("settings", "measured", "num_classes", "subject", "class_names")
        }
        metadata = {"kind": self.kind} | {name: json.dumps(value) for name, value in facts.items()}
        tensors = {"thresholds": self._thresholds} | ({} if self.profile is None else {"profile": self.profile})
        write_tensors(path, "decision", tensors, metadata | {"joint": json.dumps(self.joint)})

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a rule of this class.

        Args:
            path: A file that `save` wrote.

        Returns:
            The fitted rule.
        """
        tensors, header = read_stamped(path, "decision")
        if header.get("kind") != cls.kind:
            raise ValueError(f"{path} holds a rule of the kind {header.get('kind')!r}, and no {cls.__name__}.")
        try:
            rule = cls(**json.loads(header["settings"]))
            for name in ("measured", "num_classes", "subject"):
                setattr(rule, name, json.loads(header[name]))
            rule.class_names = json.loads(header.get("class_names", "null"))
            rule._thresholds = tensors["thresholds"].float()
            rule.joint, rule.profile = header.get("joint") == "true", tensors.get("profile")
            count = rule.num_classes if rule.settings.get("per_class") else 1 + rule.joint
            if rule._thresholds.shape != (count,) or rule._thresholds.isnan().any():
                raise ValueError("its thresholds do not fit its classes")
            if rule.profile is not None and rule.profile.shape != (2, rule.num_classes):
                raise ValueError("its profile does not fit its classes")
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
    def _fit(self, logits: Tensor, labels: Tensor, familiar: Tensor | None) -> None:
        """Set the thresholds, `measured` and `joint`."""

    @abstractmethod
    def _shortfall(self) -> str | None:
        """What makes the fitted rule useless, in whole or in part."""

    @abstractmethod
    def _decide(self, logits: Tensor, familiar: Tensor | None) -> Tensor: ...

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
