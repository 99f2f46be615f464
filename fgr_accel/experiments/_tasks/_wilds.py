"""The two WILDS benchmarks without RGB images: CivilComments' text, and the regression on PovertyMap's eight bands."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import timm
from scipy.optimize import isotonic_regression
from torch import Tensor, nn

from fgr_accel._core.arrays import Array
from fgr_accel.calibrators._nonparametric import hardest_mixture
from fgr_accel.calibrators._registry import calibrator_info
from fgr_accel.data._benchmarks.wilds import FOLDS, read_civilcomments, read_poverty
from fgr_accel.data._catalogue import locate
from fgr_accel.data._images import IN_DOMAIN, Images
from fgr_accel.data._pipeline import Inputs
from fgr_accel.data._tables import read_official
from fgr_accel.experiments._batches import run_on
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._methods import Method
from fgr_accel.experiments._model import TRANSFORMERS
from fgr_accel.experiments._objectives import Objective
from fgr_accel.experiments._task import Scores, Task, TestSet
from fgr_accel.experiments._tasks._classification import ClassificationTask

_MOST_TOKENS = 300
_METHODS = ["ce", "coral", "irmv1", "clove", "ce_clove", "coral_clove", "irmv1_clove"]
_POST_HOC = ["temperature", "isotonic", "robust_isotonic", "robust_temperature", "oracle"]


class TextModel(nn.Module):
    """Takes padded token ids [N, T] alone, and returns logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def get_classifier(self) -> nn.Module:
        return self.model.classifier

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, attention_mask=ids != self.model.config.pad_token_id).logits


class TextTask(ClassificationTask):
    miniature_model = "civilcomments_v1.0/model"

    def __init__(self, config: Config, accelerator: Any) -> None:
        from transformers import AutoTokenizer

        _check_supported(config, _METHODS, _POST_HOC)
        super().__init__(config, accelerator)
        self._model_name = config.model.removeprefix(TRANSFORMERS)
        parts, self.classes = read_official(read_civilcomments, Path(locate(config.data, config.data_root)))
        tokenizer = AutoTokenizer.from_pretrained(self._model_name, trust_remote_code=False)
        tokenizer.model_max_length = min(tokenizer.model_max_length, _MOST_TOKENS)
        _use_splits(self, parts, tokenizer)

    def new_model(self) -> nn.Module:
        from transformers import AutoModelForSequenceClassification as Auto

        options = {"use_safetensors": True, "trust_remote_code": False, "dtype": "float32", **self.config.model_args}
        return TextModel(Auto.from_pretrained(self._model_name, num_labels=2, **options))


class RegressionTask(Task):
    """Every method minimises the squared error, and its calibrators are functions from outputs [N] to outputs."""

    is_regression = True

    def __init__(self, config: Config, accelerator: Any) -> None:
        _check_supported(config, ["ce", "coral", "irmv1"], ["isotonic", "robust_isotonic"])
        if config.select not in ("last", "worst_group"):
            raise ValueError("A regression has no ECE or accuracy. Give --select last or worst_group.")
        if config.test_domain not in tuple(FOLDS):
            raise ValueError(f"For poverty, --test-domain is the fold: one of {', '.join(FOLDS)}.")
        super().__init__(config, accelerator)
        folder = Path(locate(config.data, config.data_root))
        parts, self.classes = read_official(lambda path: read_poverty(path, str(config.test_domain)), folder)
        _use_splits(self, parts)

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
        return run_on(self, model, test_set).logits[:, 0].double().numpy()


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


def _check_supported(config: Config, methods: Sequence[str], post_hoc: Sequence[str]) -> None:
    for_images = config.checkpoint or config.cache_features or config.penalty or config.calibrator != "temperature"
    if for_images or not set(config.method) <= set(methods) or not set(config.compare) <= set(post_hoc):
        raise ValueError(
            f"{config.data} takes --method from {methods}, --compare from {post_hoc}, and no option for RGB images."
        )


def _use_splits(task: Task, parts: Mapping[str, Images], tokenizer: Any = None) -> None:
    """Give `task` its sets and their digest, and fill in its config's defaults."""
    config = task.config
    config.shifts, config.save_checkpoint, config.freeze_backbone = [], False, False
    config.lr, config.fgr_start = config.lr or 1e-3, config.fgr_start or 0

    sets = {role: Inputs(part.sample(config.max_images), tokenizer) for role, part in parts.items()}
    task.train, task.validation = sets["train"], sets["validation"]
    # CivilComments has no other domain: its shift is to the worst group, and its validation split stands for "clean".
    task.test = sets.get(IN_DOMAIN, sets["validation"])
    task.unseen = {config.test_domain or "test": sets["test"]}

    digest = hashlib.sha256()
    for rows in sets.values():
        domains: Any = rows.images.domains
        first_input, _ = rows[0]
        digest.update(rows.images.labels.tobytes() + domains.tobytes() + first_input.numpy().tobytes())
    task.digests = {"data": digest.hexdigest()}
