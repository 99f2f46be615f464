"""The interface that all calibrators share."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import IGNORE, NO_LABELS, Array, Scores, Values, as_tensor, two_columns
from fgr_accel._core.classes import warn_if_near_chance
from fgr_accel._core.devices import float64_device
from fgr_accel._core.files import StrPath
from fgr_accel._core.models import logits_of, weights_digest
from fgr_accel._core.score_maps import Ignored, as_maps, as_maps_again, mark_ignored, pixel_rows, sample_pixels
from fgr_accel._core.tasks import Task, label_scores
from fgr_accel.calibrators import _rows
from fgr_accel.calibrators._rows import Rows
from fgr_accel.calibrators._storage import Storable, save_calibrator
from fgr_accel.calibrators._tensors import as_logits, keep_top, row_blocks
from fgr_accel.predictions._predictions import domain_array

_MOST_PIXELS = 500_000


class CalibratedOutput(NamedTuple):
    """What `Calibrator.run` returns.

    Attributes:
        logits: the model's own logits [N, K].
        log_probs: the calibrated log-probabilities [N, K].
        unfamiliarity: how unlike the calibration images each image is [N], or None if the calibrator cannot tell.
    """

    logits: Tensor
    log_probs: Tensor
    unfamiliarity: Tensor | None = None


class Calibrator(Storable):
    """A map from a classifier's logits to calibrated probabilities, and the base class for your own.

    `fit` learns it, `predict_proba` gives probabilities, and calling it gives log-probabilities, so that it can
    follow any model. It runs on the device of its input and returns float32, or float64 for float64.

    Its fitted values are float64, which only CPUs and CUDA devices are taken to have. Elsewhere they stay on the CPU,
    `fit` runs there, and the map is applied on the device in float32. Calling a built-in calibrator does not wait for
    the device, except on MPS, whose non-blocking copies can read freed memory; `fit` and `predict_proba` do wait.

    A subclass implements `fit_values` and `log_proba`, and sets those of the attributes below that differ. It is
    saved with its constructor's arguments under the name "module:Class", or as `class Mine(Calibrator, kind="mine")`
    says. A file never causes an import, so import that module before loading, or give the command `--import MODULE`.
    `save` refuses one that would load with another output. A subclass that replaces its parent's `log_proba` inherits
    none of `preserves_prediction`, `foldable` and `affine`.

    Args:
        **settings: values to keep in `settings`, which is printed and saved.

    Attributes:
        num_classes: the number of classes, or None until it is fitted.
        class_names: the names of the classes, if a command fitted it on named ones; or None.
        weights_digest: a hash of the weights of the model that it belongs to, or None if that is not known yet.
        task: "multilabel" if it gives each column a probability of its own, and not one distribution for a sample.
        preserves_prediction: whether the top class of its output is always that of its input.
        foldable: whether it implements `affine`, so that it can be merged into a model's head.
        needs_domains: whether `fit` needs each sample's domain.
        needs_images: whether it is fitted on a model and images. See `ImageCalibrator`.
        needs_labels: False if it is fitted on unlabelled images of the domain where it will be used.
        reads_model: whether applying it needs the model too, so that only `run` and `Calibrated` can.
        gives_unfamiliarity: whether `run` returns an unfamiliarity.
        min_rows: the fewest samples that it can be fitted on.
        max_classes: the most classes that it accepts.
        max_scores: the largest product of samples and classes that it can be fitted on.

    Examples:
        >>> class ClassBias(Calibrator):
        ...     def fit_values(self, rows):
        ...         observed = torch.bincount(rows.labels, minlength=rows.logits.shape[1]) / len(rows.labels)
        ...         return {"bias": (observed / rows.logits.softmax(1).mean(0)).log()}
        ...
        ...     def log_proba(self, logits):
        ...         return (logits + self.bias.to(logits)).log_softmax(1)
        >>> ClassBias().fit(torch.zeros(4, 2), [0, 0, 0, 1]).predict_proba(torch.zeros(1, 2))
        tensor([[0.7500, 0.2500]])
    """

    task: Task = "multiclass"
    preserves_prediction = False
    foldable = False
    needs_domains = False
    needs_images = False
    needs_labels = True
    reads_model = False
    gives_unfamiliarity = False
    min_rows = 1
    max_classes = 1_000_000
    max_scores = 2_000_000_000

    _fitted_rows: Array | None = None  # not saved

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__(kind)
        # What a parent promises about its map does not hold for a subclass, or a mixin, that replaces the map.
        defined: dict[str, Any] = {}
        for base in cls.__mro__:
            if base is not cls and issubclass(base, Calibrator):
                break
            defined = dict(vars(base)) | defined
        if defined.keys() & {"log_proba", "forward", "run"}:
            cls.preserves_prediction = defined.get("preserves_prediction", False)
            cls.foldable = defined.get("foldable", False)
            if not cls.foldable and "affine" not in defined:
                cls.affine = Calibrator.affine  # type: ignore[method-assign]
        if "affine" in defined:
            cls.foldable = True

    def fit(
        self,
        logits: Values,
        labels: Values,
        *,
        from_logits: bool = True,
        domains: Values | None = None,
        model: nn.Module | None = None,
        ignore_index: Ignored = IGNORE,
    ) -> Self:
        """Fit on samples that the model was not trained on.

        A sample whose label has a logit of −inf, or one extremely far below the others, is left out with a warning.
        In rounded probabilities, the value that a 0 stands for is fitted too.

        "Extremely far" is more than 50 below the top logit, and more than ten times the distance that nine in ten
        samples stay within. Vector, matrix and Dirichlet scaling also leave out the few samples in which another class
        is masked. The value of a 0 is stored, and used when probabilities are given again. Fitted on such zeros,
        isotonic regression after a temperature gives every class at least a tenth of what that temperature gives a 0.

        Samples that are separable, or lack a class, have no finite best fit. You get a warning and a finite calibrator.
        Solvers run to convergence, or warn. The limits are 1,000,000 classes and 2 billion scores; a full matrix takes
        2,000 classes and is slow past a few hundred, and pooled isotonic regression takes 250 million scores.

        Args:
            logits: the model's logits [N, K]. One column [N] is the logit of class 1 of two. Of score maps
                [N, K, H, W], a fixed subset of 500,000 pixels is used.
            labels: class indices [N], or [N, H, W]. Samples labelled −100 are left out.
            from_logits: False takes probabilities in place of logits.
            domains: each sample's domain [N], which the robust calibrators need. The others pool the domains.
            model: the model that gave the logits. The calibrator then refuses any other weights. Without
                it, the calibrator belongs to the first model that it is joined with.
            ignore_index: another label to leave out, or several.

        Returns:
            The calibrator itself.
        """
        logits, labels, domains = _rows_to_fit(logits, labels, domains, self.task, ignore_index)
        self._fitted_rows = _rows.row_keys(self._fit_scores(logits, labels, from_logits, domains))
        self.weights_digest = None if model is None else weights_digest(model)
        return self.to(logits.device)

    def forward(self, logits: Tensor) -> Tensor:
        """Calibrate logits. Their values are not checked, so nothing waits for the device.

        Args:
            logits: a tensor [N, K], or score maps [N, K, H, W]. One column is the logit of class 1 of two.

        Returns:
            Calibrated log-probabilities [N, K] or [N, K, H, W].
        """
        if not isinstance(logits, Tensor):
            raise TypeError(f"A calibrator is called on a tensor, got {type(logits).__name__}. Use predict_proba.")
        if logits.ndim > 2:
            return as_maps_again(self.forward(pixel_rows(logits)), logits)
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
        """Check scores and calibrate them.

        Args:
            logits: a tensor, array or list [N, K], or score maps. One column is the score of class 1 of two.
            from_logits: False takes probabilities in place of logits.

        Returns:
            Calibrated probabilities [N, K] or [N, K, H, W].
        """
        logits = as_tensor(logits, "logits" if from_logits else "probs")
        if logits.ndim > 2:
            return as_maps_again(self.predict_proba(pixel_rows(logits), from_logits=from_logits), logits)
        if self.task == "multilabel":
            return self(self._as_logits(label_scores(logits, from_logits), from_logits)).exp_()
        scores = Scores(logits, None, from_logits)
        top = torch.from_numpy(np.concatenate([top for *_, top in scores.blocks()]))[:, None].to(scores.matrix.device)
        probs = self(self._as_logits(scores.matrix, from_logits)).exp_()
        if self.preserves_prediction:
            for rows in row_blocks(probs, 4):
                probs[rows] = keep_top(probs[rows], top[rows], logarithms=False)
        return probs

    def run(self, model: nn.Module, *args: Any, **kwargs: Any) -> CalibratedOutput:
        """Run a model once and calibrate its output. This works for every calibrator, whatever it reads.

        Args:
            model: the classifier that the calibrator was fitted for.
            *args: the model's positional arguments, usually a batch of images [N, C, H, W].
            **kwargs: the model's keyword arguments.

        Returns:
            The `logits` [N, K], the calibrated `log_probs` [N, K], and `unfamiliarity` [N] or None.
        """
        logits = logits_of(model(*args, **kwargs))
        return CalibratedOutput(logits, self(logits))

    def save(self, path: StrPath) -> None:
        """Write the fitted calibrator, atomically. `load_calibrator` reads it.

        Args:
            path: the safetensors file to write.
        """
        self.require_fitted()
        save_calibrator(self, path)

    # What a subclass implements.

    def fit_values(self, rows: Rows) -> Mapping[str, Tensor | float]:
        """Compute the fitted values. It runs without gradients; use `torch.enable_grad()` if you need them.

        Args:
            rows: checked samples, with `logits` [N, K], `labels` [N] and `domains`. Do not change them in place.

        Returns:
            Tensors or numbers by name. Each becomes a float64 attribute of that name, and is saved.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement fit_values(rows).")

    def log_proba(self, logits: Tensor) -> Tensor:
        """Apply the fitted map. Each sample must be treated on its own, since long inputs arrive in blocks.

        Args:
            logits: [N, K], in float32 or float64. Use `.to(logits)` on the fitted values, which may be on the CPU.

        Returns:
            Log-probabilities [N, K].
        """
        raise NotImplementedError(f"{type(self).__name__} must implement log_proba(logits).")

    def affine(self) -> tuple[Tensor, Tensor] | None:
        """Describe a linear map, so that it can be folded into a model's head.

        Returns:
            W [K, K], or its diagonal [K], and b [K], if the map is softmax(W z + b), or sigmoid(W z + b) for
            several labels. Otherwise None, as for vector or matrix scaling that was fitted on probabilities.
        """
        return None

    def summary(self) -> str:
        """Describe the fitted values.

        Returns:
            One line of text. A long tensor is given by its range.
        """
        self.require_fitted()
        values = {name: value for name, value in self.named_buffers(recurse=False) if name != "zero_logit"}
        return ", ".join(describe_values(name, value) for name, value in values.items()) or "no values"

    def check_model(self, model: nn.Module) -> None:
        """Raise an error if the calibrator cannot work with this model. Recipes call it before they train.

        Args:
            model: the classifier, which need not be trained yet.
        """

    def check_preprocessing(
        self, mean: Sequence[float] | None, std: Sequence[float] | None, size: Sequence[int]
    ) -> None:
        """Raise a ValueError if the calibrator does not hold for images that are prepared like this.

        Args:
            mean: the mean of each channel that is subtracted, or None for images in [0, 1].
            std: the standard deviation of each channel, or None.
            size: the height and width.
        """

    # What a subclass may call.

    def set_fitted(self, values: Mapping[str, Tensor | float], num_classes: int) -> None:
        """Store fitted values, and mark the calibrator as fitted. `fit` does this with the result of `fit_values`.

        Args:
            values: tensors or numbers by name. Each becomes a float64 buffer.
            num_classes: the number of classes that they are for.
        """
        for name, value in values.items():
            self.register_buffer(name, torch.as_tensor(value, dtype=torch.float64).detach().clone())
        self.num_classes = num_classes

    def require_fitted(self) -> None:
        """Raise a ValueError unless the calibrator is fitted."""
        if self.num_classes is None:
            raise ValueError(f"{type(self).__name__} is not fitted. Call fit() first, or use load_calibrator().")

    def check_size(self, rows: int, classes: int) -> None:
        """Raise a ValueError if scores of this size are past the calibrator's limits.

        Args:
            rows: the number of samples to fit on.
            classes: the number of classes.
        """
        name = type(self).__name__
        if classes > self.max_classes:
            raise ValueError(
                f"{name} takes at most {self.max_classes:,} classes, got {classes:,}. Use a method with fewer "
                "parameters, such as temperature or vector scaling."
            )
        if rows * classes > self.max_scores:
            raise ValueError(
                f"{name} fits on at most {self.max_scores:,} scores, got {rows:,} samples of {classes:,}. Use a random "
                f"subset of {self.max_scores // classes:,} samples or fewer."
            )

    def extra_repr(self) -> str:
        """Return the settings, for `print`."""
        return ", ".join(f"{name}={value!r}" for name, value in self.settings.items())

    def _fit_scores(self, logits: Tensor, labels: Tensor, from_logits: bool, domains: Values | None) -> Tensor:
        """Check and repair the samples, and fit on them. Returns the scores [N, K] of those that have a label."""
        scores = Scores(logits, labels, from_logits).require_rows()
        self.check_size(len(scores), scores.classes)
        _warn_of_doubtful_labels(scores)
        matrix = scores.matrix.to(float64_device(scores.matrix.device))[scores.source_rows(slice(None))]
        targets = torch.tensor(scores.labels, device=matrix.device)
        row_numbers = np.arange(len(scores)) if scores.kept is None else scores.kept

        masks = None
        if domains is not None:
            names = domain_array(domains, len(scores.matrix))[row_numbers]
            masks = [torch.from_numpy(names == name).to(matrix.device) for name in np.unique(names)]

        zero_logit = None if from_logits else _rows.estimate_zero_logit(matrix, targets)
        if zero_logit is None:
            rows = Rows(as_logits(matrix, from_logits), targets, from_logits, masks)
        else:
            _rows.warn_of_zeros(matrix, targets, zero_logit)
            rows = Rows(_rows.fill_zeros(matrix, zero_logit), targets, from_logits, masks)

        extreme = _rows.extreme_rows(rows.logits, targets)
        if extreme.any():
            _rows.warn_of_extreme_rows(row_numbers[extreme.cpu().numpy()].tolist(), len(targets))

        self._fit_rows(rows.without(extreme))
        stored = None if zero_logit is None else torch.tensor(zero_logit, dtype=torch.float64, device=matrix.device)
        self.register_buffer("zero_logit", stored)
        return matrix

    def _fit_rows(self, rows: Rows) -> None:
        if len(rows.labels) < self.min_rows:
            raise ValueError(f"{type(self).__name__} needs at least {self.min_rows} samples, got {len(rows.labels)}.")
        with torch.no_grad(), torch.autocast(rows.logits.device.type, enabled=False):
            self.set_fitted(self.fit_values(rows), rows.logits.shape[1])
        self.to(rows.logits.device)

    def _as_logits(self, scores: Tensor, from_logits: bool) -> Tensor:
        """The logits that the calibrator takes these checked scores for."""
        self._check_form(from_logits)
        if self.task == "multilabel" and not from_logits:
            scores = as_logits(scores, True)
            precision = torch.finfo(scores.dtype)
            return scores.clamp(precision.tiny, 1 - precision.eps / 2).logit()
        zero_logit = getattr(self, "zero_logit", None)
        if from_logits or zero_logit is None:
            return as_logits(scores, from_logits)
        return _rows.fill_zeros(scores, float(zero_logit))

    def _map(self, logits: Tensor) -> Tensor:
        result = self.log_proba(logits).to(logits.dtype)
        if self.preserves_prediction:
            return keep_top(result, logits.max(1, keepdim=True).indices, logarithms=True)
        return result

    def _check_form(self, from_logits: bool) -> None:
        """Refuse probabilities if the map needs the logits themselves."""

    def _check_width(self, scores: Tensor) -> None:
        self.require_fitted()
        if scores.ndim != 2 or scores.shape[1] != self.num_classes:
            raise ValueError(
                f"This calibrator was fitted on {self.num_classes} classes, but the scores come as "
                f"{list(scores.shape)} (one column counts as two). Give [N, {self.num_classes}], "
                "or fit it on this model's logits."
            )

    def _trial(self) -> Tensor:
        self.check_size(1, self.num_classes or 0)
        if self.reads_model:
            return torch.zeros(0)
        logits = torch.randn(4, self.num_classes or 0, generator=torch.Generator().manual_seed(0))
        return self(logits.to(next(self.buffers(), logits).device))


class Folded(Calibrator, kind="folded"):
    """Stands in for a calibrator of the kind `method` that is already part of the model's head."""

    def __init__(self, method: str, task: Task = "multiclass") -> None:
        super().__init__(method=method)
        if task == "multilabel":
            self.task = self.settings["task"] = task

    def log_proba(self, logits: Tensor) -> Tensor:
        return nn.functional.logsigmoid(logits) if self.task == "multilabel" else logits.log_softmax(1)


def _rows_to_fit(
    logits: Values, labels: Values, domains: Values | None, task: Task, ignore_index: Ignored
) -> tuple[Tensor, Tensor, Values | None]:
    """Samples as they are, and score maps as a subset of their pixels."""
    scores, targets = as_maps(as_tensor(logits, "logits"), as_tensor(labels, "labels"), task)
    targets = mark_ignored(targets, ignore_index)
    if scores.ndim <= 2:
        return scores, targets, domains
    pixels, targets, images = sample_pixels(scores, targets, _MOST_PIXELS)
    if not len(pixels):
        raise ValueError(NO_LABELS)
    return pixels, targets, None if domains is None else domain_array(domains, len(scores))[images.numpy()]


def describe_values(name: str, values: Tensor) -> str:
    """A name with its few values, or with the range of its many."""
    if values.numel() <= 3:
        return f"{name} {' '.join(f'{value:.4g}' for value in values.flatten().tolist())}"
    return f"{values.numel():,} {name} from {float(values.min()):.3g} to {float(values.max()):.3g}"


def _warn_of_doubtful_labels(scores: Scores) -> None:
    """This is also the pass that checks the scores' values."""
    warn_if_near_chance(np.concatenate([top for *_, top in scores.blocks()]), scores.labels, fitting=True)
    seen = len(np.unique(scores.labels))
    if seen < scores.classes:
        cure = "Use samples of every class."
        if seen <= scores.classes / 2:
            cure += " If the model needs no others, give --only-classes (only_classes=True in calibrate)."
        warnings.warn(
            f"Only {seen} of the {scores.classes} classes occur in the calibration labels, so the fit may not hold for "
            f"the others. {cure}",
            stacklevel=4,
        )
