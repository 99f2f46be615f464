"""Regression on PovertyMap's satellite images, which have eight bands."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from scipy.optimize import isotonic_regression
from torch import nn

from fgr_accel._core.arrays import Array
from fgr_accel._core.models import evaluating
from fgr_accel.calibrators._nonparametric import hardest_mixture
from fgr_accel.calibrators._registry import calibrator_info
from fgr_accel.data._benchmarks.wilds import FOLDS, read_poverty
from fgr_accel.data._catalogue import locate
from fgr_accel.data._images import Images
from fgr_accel.data._tables import read_official
from fgr_accel.experiments._batches import scoring_batches
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._method_info import Method
from fgr_accel.experiments._objectives import Objective
from fgr_accel.experiments._task import Scores, Task, TestSet
from fgr_accel.experiments._tasks._wilds import check_supported, use_splits


class RegressionTask(Task):
    """Every method minimises the squared error, and its calibrators are functions from outputs [N] to outputs."""

    is_regression = True

    def __init__(self, config: Config, accelerator: Any) -> None:
        check_supported(config, ["ce", "coral", "irmv1"], ["isotonic", "robust_isotonic"])
        if config.select not in ("last", "worst_group"):
            raise ValueError("A regression has no ECE or accuracy. Give --select last or worst_group.")
        if config.test_domain not in tuple(FOLDS):
            raise ValueError(f"For poverty, --test-domain is the fold: one of {', '.join(FOLDS)}.")
        super().__init__(config, accelerator)
        folder = Path(locate(config.data, config.data_root))
        parts, self.classes = read_official(lambda path: read_poverty(path, str(config.test_domain)), folder)
        use_splits(self, parts)

    @classmethod
    def title_of(cls, method: Method) -> str:
        return "Squared error" if method.penalty is None else method.title

    def new_model(self) -> nn.Module:
        config = self.config
        return timm.create_model(config.model, config.pretrained, in_chans=8, num_classes=1, **config.model_args)

    def objective(self, method: Method, gamma: float | None) -> Objective:
        return Objective(lambda output, target: nn.functional.mse_loss(output[:, 0], target))

    def validate(self, model: nn.Module) -> dict[str, float]:
        return summarise(self._predict(model, TestSet("validation", self.validation)), self.validation.images)

    def describe_validation(self, metrics: Mapping[str, float]) -> str:
        return f"validation r {metrics['pearson']:.3f}"

    def calibrate(self, model: nn.Module, seed: int) -> dict[str, Any]:
        output, rows = self._predict(model, TestSet("validation", self.validation)), self.validation.images
        return {
            name: fit_isotonic(output, rows.labels, rows.domains if calibrator_info(name).needs_domains else None)
            for name in self.config.compare
        }

    def score(self, model: nn.Module, calibrators: Mapping[str, Any], seed: int) -> Scores:
        test: dict[str, Any] = {}
        post_hoc: dict[str, Any] = {name: {} for name in calibrators}
        for test_set in self.test_sets():
            output, images = self._predict(model, test_set), test_set.rows.images
            test[test_set.name] = summarise(output, images)
            for name, calibrator in calibrators.items():
                post_hoc[name][test_set.name] = summarise(calibrator(output), images)
        return Scores({"corruptions": None, "test": test, "post_hoc": post_hoc})

    def _predict(self, model: nn.Module, test_set: TestSet) -> Array:
        gather = self.accelerator.gather_for_metrics
        with evaluating(model), torch.no_grad():
            outputs = [gather(model(bands)[:, 0]).cpu() for bands, _ in scoring_batches(self, test_set)]
        return torch.cat(outputs).double().numpy()


def summarise(output: Array, images: Images) -> dict[str, float]:
    """Pearson's r, its lowest value among the groups, and the mean squared error. A constant output has r = 0."""

    def pearson(rows: Any) -> float:
        return float(np.corrcoef(output[rows], images.labels[rows])[0, 1]) if np.ptp(output[rows]) else 0.0

    groups: Any = images.groups
    worst = min(pearson(group) for group in groups.T if group.sum() > 1)
    return {"pearson": pearson(slice(None)), "worst_group": worst, "mse": float(np.mean((output - images.labels) ** 2))}


def fit_isotonic(output: Array, target: Array, domains: Array | None) -> Callable[[Array], Array]:
    """The non-decreasing map with the least squared error: of the pool, or with `domains` of the worst of them."""
    knots, knot_of_row = np.unique(output, return_inverse=True)
    names = np.zeros(len(output)) if domains is None else domains
    _, domain_of_row, counts = np.unique(names, return_inverse=True, return_counts=True)

    def fit(domain_weights: Array) -> Array:
        row_weights = (np.maximum(domain_weights, 1e-12) / counts)[domain_of_row]
        mass = np.bincount(knot_of_row, row_weights)
        return isotonic_regression(np.bincount(knot_of_row, row_weights * target) / mass, weights=mass).x

    def errors(domain_weights: Array) -> Array:
        return np.bincount(domain_of_row, (fit(domain_weights)[knot_of_row] - target) ** 2) / counts

    values = fit(np.ones(1) if len(counts) == 1 else hardest_mixture(errors, len(counts)))
    return lambda new: np.interp(new, knots, values)
