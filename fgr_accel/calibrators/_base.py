"""The interface that all calibrators share, and their file format."""

import json
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fgr_accel._files import StrPath, check_stamp, read_tensors, write_tensors
from fgr_accel.predictions._arrays import Scores, Values, score_matrix

KINDS: dict[str, type["Calibrator"]] = {}


class Calibrator(nn.Module):
    """A map from a classifier's logits to calibrated probabilities.

    `fit` learns it, `predict_proba` gives probabilities, and calling it gives log-probabilities, so that it can
    follow any model. It runs on the device of its input and returns float32, or float64 for float64.
    """

    kind: ClassVar[str]
    preserves_prediction = False

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.kind, KINDS[kind] = kind, cls

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = settings
        self.num_classes: int | None = None

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.settings.items())

    def fit(self, logits: Values, labels: Values, *, from_logits: bool = True) -> Self:
        """Fit on rows that the model was not trained on. `from_logits=False` takes probabilities."""
        scores = Scores(logits, labels, from_logits).require_rows().check()
        matrix = scores.matrix[scores.source_rows(slice(None))]
        with torch.no_grad(), torch.autocast(matrix.device.type, enabled=False):
            self._fit(as_logits(matrix, from_logits), torch.tensor(scores.labels, device=matrix.device))
        self.num_classes = scores.classes
        return self

    def forward(self, logits: Tensor) -> Tensor:
        """Calibrated log-probabilities. Values are not checked, so nothing waits for the device."""
        if logits.shape[1:] in ((), (1,)):
            logits = torch.stack([torch.zeros_like(logits), logits], dim=-1).reshape(-1, 2)
        self._require_fitted()
        if logits.ndim != 2 or logits.shape[1] != self.num_classes:
            raise ValueError(
                f"This calibrator was fitted on {self.num_classes} classes, but the scores have shape "
                f"{list(logits.shape)}. Fit it on this model's logits."
            )
        logits = as_logits(logits, True)
        with torch.autocast(logits.device.type, enabled=False):
            result = self._log_proba(logits)
        return keep_top(result, logits.argmax(1)) if self.preserves_prediction else result

    def predict_proba(self, logits: Values, *, from_logits: bool = True) -> Tensor:
        """Calibrated probabilities [N, K]. `from_logits=False` takes probabilities."""
        matrix = Scores(score_matrix(logits, from_logits), None, from_logits).check().matrix
        probs = self(as_logits(matrix, from_logits)).exp()
        return keep_top(probs, matrix.argmax(1)) if self.preserves_prediction else probs

    def save(self, path: StrPath) -> None:
        """Write a safetensors file, atomically."""
        self._require_fitted()
        header = {"kind": self.kind, "num_classes": str(self.num_classes), "settings": json.dumps(self.settings)}
        write_tensors(path, "calibrator", self.state_dict(), header)

    def _fit(self, logits: Tensor, labels: Tensor) -> None:
        raise NotImplementedError

    def _log_proba(self, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def _require_fitted(self) -> None:
        if self.num_classes is None:
            raise ValueError(f"{type(self).__name__} is not fitted. Call fit() first, or use load_calibrator().")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `model.half()` must not round the fitted values: follow the device alone.
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)


def as_logits(scores: Tensor, from_logits: bool) -> Tensor:
    """Logits in float32 or better. A probability of 0 counts as the smallest normal number of that precision."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    return scores if from_logits else scores.clamp_min(torch.finfo(scores.dtype).tiny).log()


def keep_top(scores: Tensor, top: Tensor) -> Tensor:
    """`scores`, with each row's `top` entry lifted just past the others where rounding has cost it the lead."""
    own = scores.gather(1, top[:, None])
    largest, leader = scores.detach().max(1, keepdim=True)
    limits = torch.finfo(scores.dtype)
    lifted = largest + (largest.abs() * limits.eps).clamp_min(limits.tiny)
    return scores.scatter(1, top[:, None], torch.where(leader == top[:, None], own, lifted))


def load_calibrator(path: StrPath) -> Calibrator:
    """Read a calibrator that `save` wrote. No code from the file is run."""
    tensors, header = read_tensors(path)
    check_stamp(header, "calibrator", path)
    calibrator = KINDS[header["kind"]](**json.loads(header["settings"]))
    calibrator.num_classes = int(header["num_classes"])
    for name, tensor in tensors.items():
        calibrator.register_buffer(name, tensor)
    return calibrator
