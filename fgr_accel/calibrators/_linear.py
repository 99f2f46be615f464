"""Calibrators that are a linear layer on the logits or log-probabilities. They can change a prediction."""

import math
import warnings

import torch
from torch import Tensor
from torch.nn import functional as F

from fgr_accel._core.devices import beside, widened
from fgr_accel.calibrators import _solvers
from fgr_accel.calibrators._base import Calibrator, Rows, describe_values
from fgr_accel.calibrators._rows import unusually_wide_rows
from fgr_accel.calibrators._solvers import fit_inverse_temperature
from fgr_accel.calibrators._tensors import fold_numbers, row_blocks

_MOST_MATRIX_CLASSES = 2000


class SeparableWarning(UserWarning):
    """The samples gave no finite best fit, so a penalty was added."""


class _Linear(Calibrator):
    """softmax(W x + b). `coefficients` holds W, or its diagonal as one column, and then b."""

    diagonal: bool
    coefficients: Tensor

    def __init__(self) -> None:
        super().__init__()
        if not self.diagonal:
            self.max_classes = _MOST_MATRIX_CLASSES

    def summary(self) -> str:
        scales = self.coefficients[:, 0] if self.diagonal else self.coefficients.diagonal()
        described = f"{describe_values('scales', scales)}, {describe_values('biases', self.coefficients[:, -1])}"
        return described if self.diagonal else f"a full matrix with {described}"

    def _features(self, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def log_proba(self, logits: Tensor) -> Tensor:
        # A full matrix sums terms that nearly cancel, which float32 would blur.
        features = self._features(logits if self.diagonal else widened(logits))
        return _solvers.scores(features, beside(self.coefficients, features)).log_softmax(1)

    def _table(self, logits: Tensor, diagonal: float, others: float, bias: float) -> Tensor:
        """One number for each coefficient."""
        classes = logits.shape[1]
        table = torch.full((classes, 2 if self.diagonal else classes + 1), others, dtype=torch.float64)
        (table[:, 0] if self.diagonal else table.diagonal()).fill_(diagonal)
        table[:, -1] = bias
        return table.to(logits.device)

    def _solve(self, features: Tensor, labels: Tensor, scale: float, ridge: Tensor) -> Tensor:
        """Where the data leave the minimum at infinity, every coefficient is held near temperature scaling."""
        start = self._table(features, scale, 0, 0)
        bounded = bool(ridge.all()) or _has_every_class_and_an_error(features, labels)
        solution = _solvers.solve(features, labels, start, ridge) if bounded else None
        if solution is None or solution.separated:
            warnings.warn(
                f"The calibration samples are separable or lack a class, so {type(self).__name__} has no finite best "
                "fit. It was held near temperature scaling. Use more samples, or a structured method.",
                SeparableWarning,
                stacklevel=2,
            )
            ridge = torch.maximum(ridge, _structured_ridge(self, features))
            solution = _solvers.solve(features, labels, start, ridge)
        if not solution.converged:
            warnings.warn(
                f"{type(self).__name__} did not converge in {_solvers.MAX_ITERATIONS} iterations, which suggests "
                "too few samples for its coefficients. Use a structured method.",
                stacklevel=2,
            )
        return solution.parameters


def _without_wide_rows(rows: Rows) -> Rows:
    """In a linear map, a mask on any class gives a sample enormous weight, unless most samples have such a mask."""
    wide = unusually_wide_rows(rows.logits)
    if wide.any():
        warnings.warn(
            f"In {int(wide.sum()):,} of {len(wide):,} samples the logits span a far wider range than in the others, as "
            "with a masked class. They would decide a linear map alone, so they were left out of the fit.",
            stacklevel=2,
        )
    return rows.without(wide)


def _has_every_class_and_an_error(features: Tensor, labels: Tensor) -> bool:
    errors = (features[rows].max(1).indices != labels[rows] for rows in row_blocks(features))
    return len(labels.unique()) == features.shape[1] and any(block.any() for block in errors)


def _structured_ridge(calibrator: _Linear, features: Tensor) -> Tensor:
    rows, classes = features.shape
    return calibrator._table(features, classes / rows, classes * (classes - 1) / rows, classes / rows)


class _OnLogits(_Linear):
    """Adding a constant to a sample's logits changes these maps, so they record which form they were fitted on."""

    on_logits: Tensor

    def fit_values(self, rows: Rows) -> dict[str, Tensor | float]:
        rows = _without_wide_rows(rows)
        features = (rows.logits if rows.from_logits else rows.logits.log_softmax(1)).nan_to_num(neginf=-1e3)
        scale = fit_inverse_temperature(features, rows.labels)
        coefficients = self._solve(features, rows.labels, scale, self._table(features, 0, 0, 0))
        return {"coefficients": coefficients, "on_logits": float(rows.from_logits)}

    def _features(self, logits: Tensor) -> Tensor:
        shift = torch.where(beside(self.on_logits, logits) > 0, 0, logits.logsumexp(1, keepdim=True))
        return (logits - shift).nan_to_num(math.nan, neginf=-1e3)

    def _check_form(self, from_logits: bool) -> None:
        if self.num_classes is not None and self.on_logits and not from_logits:
            raise ValueError(
                f"{type(self).__name__} was fitted on logits, which probabilities do not determine. Give it logits, "
                "or fit it with from_logits=False."
            )

    def affine(self) -> tuple[Tensor, Tensor] | None:
        weight = self.coefficients[:, 0] if self.diagonal else self.coefficients[:, :-1]
        return (weight, self.coefficients[:, -1]) if self.on_logits else None


class VectorScaling(_OnLogits, kind="vector"):
    """softmax(v ⊙ z + b): a scale and a bias for each class, by NLL with no penalty.

    It can change a prediction, and it can be folded into a model's head.

    It changes if a constant is added to a sample's logits, so once fitted on logits it refuses probabilities. The same
    holds for `MatrixScaling`.

    Examples:
        A model that favours class 0, whatever it is shown:

        >>> logits = torch.tensor([[3.0, 0.0]] * 4 + [[1.0, 0.0]] * 4)
        >>> calibrator = VectorScaling().fit(logits, [0, 0, 0, 1, 0, 1, 1, 1])
        >>> calibrator.predict_proba(logits[-1:]).round(decimals=3)
        tensor([[0.2500, 0.7500]])
    """

    diagonal = True


class MatrixScaling(_OnLogits, kind="matrix"):
    """softmax(W z + b), by NLL with no penalty. It overfits unless there are many more samples than K²."""

    diagonal = False


class Dirichlet(_Linear, kind="dirichlet"):
    """softmax(W log p + b), with a penalty on all but W's diagonal (ODIR; Kull et al., arXiv 1910.12656).

    Probabilities are floored at e⁻¹⁰⁰. Give both penalties or neither; by default they are chosen together by
    3-fold cross-validated NLL, from 100 down to 0.001 times those of `StructuredMatrixScaling`.

    Args:
        off_diagonal: the weight of the mean square of W's off-diagonal entries.
        intercept: the weight of the mean square of b.
    """

    diagonal = False

    def __init__(self, off_diagonal: float | None = None, intercept: float | None = None) -> None:
        super().__init__()
        given = [float(value) for value in (off_diagonal, intercept) if value is not None]
        if len(given) == 1 or not all(0 < value < math.inf for value in given):
            raise ValueError("Give positive values for both off_diagonal and intercept, or for neither.")
        self.settings = dict(zip(("off_diagonal", "intercept"), given, strict=False))

    def _features(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1).clamp_min(-100)

    def fit_values(self, rows: Rows) -> dict[str, Tensor | float]:
        rows = _without_wide_rows(rows)
        features, classes = self._features(rows.logits.double()), rows.logits.shape[1]
        scale = fit_inverse_temperature(features, rows.labels)
        if self.settings:
            off_diagonal, intercept = self.settings["off_diagonal"], self.settings["intercept"]
            ridge = self._table(features, 0, off_diagonal / classes / (classes - 1), intercept / classes)
        else:
            ridge = self._choose(features, rows.labels, scale)
        return {"coefficients": self._solve(features, rows.labels, scale, ridge)}

    def _choose(self, features: Tensor, labels: Tensor, scale: float) -> Tensor:
        best, lowest = _structured_ridge(self, features).fill_diagonal_(0), math.inf
        if len(labels) < 3:
            return best
        folds, unit = fold_numbers(labels, 3), best
        for strength in (100, 10, 1, 0.1, 0.01, 0.001):
            loss = 0.0
            for held in (folds == fold for fold in range(3)):
                with warnings.catch_warnings(action="ignore"):
                    coefficients = self._solve(features[~held], labels[~held], scale, strength * unit)
                loss += float(F.cross_entropy(_solvers.scores(features[held], coefficients), labels[held]))
            if loss > lowest + 0.01:  # weaker penalties only overfit more, and are the slowest to solve
                break
            if loss < lowest:
                best, lowest = strength * unit, loss
        return best


class _Structured(_Linear):
    inverse_temperature: Tensor
    uniform_share: Tensor

    def _features(self, logits: Tensor) -> Tensor:
        return _softened(logits, beside(self.inverse_temperature, logits), beside(self.uniform_share, logits))

    def fit_values(self, rows: Rows) -> dict[str, Tensor | float]:
        inverse, share = fit_inverse_temperature(rows.logits, rows.labels), 1 / (len(rows.labels) + 1)
        features = torch.empty_like(rows.logits)
        for block in row_blocks(features):
            features[block] = _softened(rows.logits[block], inverse, share)
        coefficients = self._solve(features, rows.labels, 1, _structured_ridge(self, features))
        return {"coefficients": coefficients, "inverse_temperature": inverse, "uniform_share": share}

    def summary(self) -> str:
        return f"temperature {1 / float(self.inverse_temperature):.4g}, then {super().summary()}"


def _softened(logits: Tensor, inverse: Tensor | float, share: Tensor | float) -> Tensor:
    return ((logits * inverse).softmax(1) * (1 - share) + share / logits.shape[1]).log()


class StructuredVectorScaling(_Structured, kind="structured_vector"):
    """Temperature scaling, then a vector correction under a ridge of K/n (Berta et al., with probmetrics' defaults).

    The ridge follows the counts of classes and samples, so there is nothing to tune.
    """

    diagonal = True


class StructuredMatrixScaling(_Structured, kind="structured_matrix"):
    """`StructuredVectorScaling` with a full matrix, whose off-diagonal entries have a ridge of K(K − 1)/n."""

    diagonal = False
