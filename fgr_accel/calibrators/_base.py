"""The interface that all calibrators share, and their file format."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import Scores, Values
from fgr_accel._core.files import StrPath, check_stamp, read_tensors, write_tensors
from fgr_accel._core.models import weights_digest
from fgr_accel.calibrators._tensors import as_logits, keep_top, row_blocks, two_columns
from fgr_accel.predictions import domain_array

FILE_NAME = "calibrator.safetensors"
_KINDS: dict[str, type["Calibrator"]] = {}


class Rows(NamedTuple):
    """Checked rows to fit on. `domains` holds one mask for each domain."""

    logits: Tensor
    labels: Tensor
    from_logits: bool = True
    domains: list[Tensor] | None = None

    def masks(self) -> list[Tensor]:
        if self.domains is None:
            raise ValueError("A robust calibrator needs to know each row's domain. Give domains=, or a domain column.")
        return self.domains


class Calibrator(nn.Module):
    """A map from a classifier's logits to calibrated probabilities.

    `fit` learns it, `predict_proba` gives probabilities, and calling it gives log-probabilities, so that it can
    follow any model. It runs on the device of its input and returns float32, or float64 for float64.

    Attributes:
        num_classes: None until it is fitted.
        preserves_prediction: whether the top class of its output is always that of its input.
    """

    kind: ClassVar[str]
    preserves_prediction = False

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.kind, _KINDS[kind] = kind, cls

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = settings
        self.num_classes: int | None = None
        self._weights: str | None = None  # the digest of the model that it belongs to

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.settings.items())

    def fit(
        self,
        logits: Values,
        labels: Values,
        *,
        from_logits: bool = True,
        domains: Values | None = None,
        model: nn.Module | None = None,
    ) -> Self:
        """Fit on rows that the model was not trained on. Rows labelled −100 are left out.

        Args:
            from_logits: False takes probabilities.
            domains: each row's domain, which the robust calibrators need. The others pool the domains.
            model: the model that gave the logits. The calibrator then warns beside any other weights. Without
                it, the calibrator belongs to the first model that it is joined with.
        """
        scores = Scores(logits, labels, from_logits).require_rows().check()
        kept = scores.source_rows(slice(None))
        matrix, masks = scores.matrix[kept], None
        if domains is not None:
            names = domain_array(domains, len(scores.matrix))[slice(None) if scores.kept is None else scores.kept]
            masks = [torch.from_numpy(names == name).to(matrix.device) for name in np.unique(names)]
        seen = len(np.unique(scores.labels))
        if seen < scores.classes:
            warnings.warn(
                f"Only {seen} of the {scores.classes} classes occur in the calibration labels, so the fit may not "
                "hold for the others. Use rows of every class.",
                stacklevel=2,
            )
        rows = Rows(
            as_logits(matrix, from_logits), torch.tensor(scores.labels, device=matrix.device), from_logits, masks
        )
        return self._fit_rows(rows, model)

    def forward(self, logits: Tensor) -> Tensor:
        """Calibrated log-probabilities. Values are not checked, so nothing waits for the device."""
        if not isinstance(logits, Tensor):
            raise TypeError(f"A calibrator is called on a tensor, got {type(logits).__name__}. Use predict_proba.")
        logits = two_columns(logits)
        self._check_width(logits)
        logits = as_logits(logits, True)
        if torch.compiler.is_compiling() or logits.requires_grad:
            return self._map(logits)
        result = torch.empty_like(logits)
        for rows in row_blocks(logits, 4):
            result[rows] = self._map(logits[rows])
        return result

    def predict_proba(self, logits: Values, *, from_logits: bool = True) -> Tensor:
        """Calibrated probabilities [N, K]. `from_logits=False` takes probabilities."""
        scores = Scores(logits, None, from_logits)
        top = torch.from_numpy(np.concatenate([top for *_, top in scores.blocks()]))[:, None].to(scores.matrix.device)
        self._check_form(from_logits)
        probs = self(as_logits(scores.matrix, from_logits)).exp_()
        if self.preserves_prediction:
            for rows in row_blocks(probs, 4):
                probs[rows] = keep_top(probs[rows], top[rows], logarithms=False)
        return probs

    def save(self, path: StrPath) -> None:
        """Write a safetensors file, atomically."""
        self._require_fitted()
        header = {
            key: value if isinstance(value, str) else json.dumps(value) for key, value in self._describe().items()
        }
        write_tensors(path, "calibrator", self.state_dict(), header)

    def _fit(self, rows: Rows) -> dict[str, Tensor | float]:
        """The fitted values, which become buffers of these names."""
        raise NotImplementedError

    def _log_proba(self, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def _affine(self) -> tuple[Tensor, Tensor] | None:
        """(W, b) if the map is softmax(W z + b), with W as a vector where it is diagonal."""
        return None

    def _check_form(self, from_logits: bool) -> None:
        """Refuse probabilities if the map needs the logits themselves."""

    def _check_logits_suffice(self) -> None:
        """Refuse if the calibrator needs the model itself."""

    def _trial(self) -> Tensor:
        """Some output, for which every fitted value must be in place."""
        return self(torch.zeros(1, self.num_classes or 0, dtype=torch.float64))

    def _fit_rows(self, rows: Rows, model: nn.Module | None = None) -> Self:
        with torch.no_grad(), torch.autocast(rows.logits.device.type, enabled=False):
            self._store(self._fit(rows), rows.logits)
        self._weights = None if model is None else weights_digest(model)
        return self

    def _store(self, values: dict[str, Tensor | float], scores: Tensor) -> None:
        for name, value in values.items():
            self.register_buffer(name, torch.as_tensor(value, dtype=torch.float64, device=scores.device).clone())
        self.num_classes = scores.shape[1]

    def _map(self, logits: Tensor) -> Tensor:
        result = self._log_proba(logits).to(logits.dtype)
        if self.preserves_prediction:
            return keep_top(result, logits.max(1, keepdim=True).indices, logarithms=True)
        return result

    def _require_fitted(self) -> None:
        if self.num_classes is None:
            raise ValueError(f"{type(self).__name__} is not fitted. Call fit() first, or use load_calibrator().")

    def _check_width(self, scores: Tensor) -> None:
        self._require_fitted()
        if scores.ndim != 2 or scores.shape[1] != self.num_classes:
            raise ValueError(
                f"This calibrator was fitted on {self.num_classes} classes, but the scores come as "
                f"{list(scores.shape)} (one column counts as two). Give [rows, {self.num_classes}], "
                "or fit it on this model's logits."
            )

    def _describe(self) -> dict[str, Any]:
        parts = {name: part._describe() for name, part in self.named_children() if isinstance(part, Calibrator)}
        described = {"kind": self.kind, "num_classes": self.num_classes, "settings": self.settings, "parts": parts}
        return described | {"weights": self._weights or ""}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `model.half()` must not round the fitted values: follow the device alone.
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)


class Folded(Calibrator, kind="folded"):
    """Stands in for a calibrator of the kind `method` that is already part of the model's head."""

    def __init__(self, method: str) -> None:
        super().__init__(method=method)

    def _log_proba(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1)


def load_calibrator(path: StrPath) -> Calibrator:
    """Read a calibrator from its file, or from a checkpoint folder. No code from the file is run."""
    path = Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"There is no calibrator at {path}. Fit one with `fgr-accel calibrate`.")
    tensors, header = read_tensors(path)
    check_stamp(header, "calibrator", path)
    try:
        calibrator = _build(header | {key: json.loads(header.get(key, "{}")) for key in ("settings", "parts")})
        for name, tensor in tensors.items():
            owner, _, leaf = name.rpartition(".")
            calibrator.get_submodule(owner).register_buffer(leaf, tensor)
        if not all(tensor.isfinite().all() for tensor in [*tensors.values(), calibrator._trial()]):
            raise ValueError("its values are not finite")
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged, or a newer fgr-accel wrote it ({error}). Upgrade, or fit it again."
        ) from None
    return calibrator


def _build(description: dict[str, Any]) -> Calibrator:
    if description["kind"] not in _KINDS:
        raise ValueError(f"unknown kind {description['kind']!r}")
    parts = {name: _build(part) for name, part in description["parts"].items()}
    calibrator = _KINDS[description["kind"]](**parts, **description["settings"])
    calibrator.num_classes, calibrator._weights = int(description["num_classes"]), description.get("weights") or None
    return calibrator
