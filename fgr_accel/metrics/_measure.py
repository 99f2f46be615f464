"""All metrics at once, for the whole and by domain."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fgr_accel.metrics._registry import METRICS, list_metrics, metric_info
from fgr_accel.metrics._table import Table
from fgr_accel.predictions import Predictions

MAX_DOMAINS = 1000


def measure(predictions: Predictions, bins: int = 15, *, names: Sequence[str] | None = None) -> dict[str, float]:
    """Compute all metrics at once.

    Args:
        predictions: the scores and labels.
        bins: the number of bins of the binned metrics.
        names: compute only these of `list_metrics()`.

    Returns:
        The count of `rows`, and each metric under its function's name. `ece_l2` and `mce` are `ece` with the L2 and
        the max norm. `classwise_ece`, `ace`, `nll` and `brier` are absent if the predictions hold the top class's
        score alone. A binary task adds the metrics of the risk, and a multi-label task has only their means over the
        labels.

    Examples:
        >>> from fgr_accel.metrics import measure
        >>> from fgr_accel.predictions import Predictions
        >>> predictions = Predictions(probs=[[0.25, 0.75]] * 4, labels=[1, 1, 0, 0])
        >>> measure(predictions, names=["accuracy", "ece"])
        {'rows': 4, 'accuracy': 0.5, 'ece': 0.25}
    """
    return measure_table(Table.of(predictions, bins), names)


def measure_table(table: Table, names: Sequence[str] | None = None) -> dict[str, float]:
    """`measure`, for a table that is already built."""
    if names is None:
        names = [name for name, info in METRICS.items() if info.applies_to(table)]
    elif isinstance(names, str):
        names = [names]
    return {"rows": len(table)} | {name: metric_info(name, table.task).compute(table) for name in names}


def measure_domains(predictions: Predictions, bins: int = 15, *, names: Sequence[str] | None = None) -> dict[str, Any]:
    """Compute the metrics of each domain, and their mean and worst values.

    The mean is unweighted, as the FGR paper's is over corruptions. Errors of opposite sign cancel in a pool, so it
    is not the pooled value. Each metric has its own worst domain; for `overconfidence`, the farthest from 0.

    Args:
        predictions: scores and labels with up to 1,000 domains.
        bins: the number of bins of the binned metrics.
        names: compute only these of `list_metrics()`.

    Returns:
        `{"domains": {name: metrics}, "mean": metrics, "worst": metrics}`, with the metrics as `measure` gives them.

    Examples:
        >>> from fgr_accel.metrics import measure_domains
        >>> from fgr_accel.predictions import Predictions
        >>> domains = ["clean", "clean", "fog", "fog"]
        >>> predictions = Predictions(probs=[[0.25, 0.75]] * 4, labels=[1, 1, 1, 0], domains=domains)
        >>> result = measure_domains(predictions)
        >>> result["mean"]["accuracy"], result["worst"]["accuracy"]
        (0.75, 0.5)
    """
    return over_domains({name: measure(part, bins, names=names) for name, part in by_domain(predictions)})


def measure_labels(predictions: Predictions, bins: int = 15) -> dict[str, dict[str, float]]:
    """Compute the metrics of the risk for each label. `measure` gives their means.

    Args:
        predictions: scores and labels of a multi-label or binary task.
        bins: the number of bins of the binned metrics.

    Returns:
        The metrics under each label's name, with the `rows` in which it is known. A metric that needs both outcomes
        is NaN for a label that has one. A label that is known in no sample is left out.

    Examples:
        >>> from fgr_accel.metrics import measure_labels
        >>> from fgr_accel.predictions import Predictions
        >>> probs, labels = [[0.5, 0.75], [0.5, 0.25]], [[0, 1], [0, 0]]
        >>> result = measure_labels(Predictions(probs=probs, labels=labels, classes=["cat", "dog"], task="multilabel"))
        >>> result["cat"]["risk_gap"], result["dog"]["auroc"]
        (0.5, 1.0)
    """
    return measure_table_labels(Table.of(predictions, bins))


def measure_table_labels(table: Table) -> dict[str, dict[str, float]]:
    """`measure_labels`, for a table that is already built."""
    parts = {name: table.of_label(column) for column, name in enumerate(table.label_names)}
    return {name: measure_table(part, list_metrics(task="multilabel")) for name, part in parts.items() if len(part)}


def over_domains(domains: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The result of `measure_domains`, from each domain's metrics."""
    mean, worst = {}, {}
    for name in [name for name in next(iter(domains.values())) if name in METRICS]:
        values = [metrics[name] for metrics in domains.values() if not math.isnan(metrics[name])] or [math.nan]
        mean[name], worst[name] = float(np.mean(values)), METRICS[name].worst(values)
    return {"domains": domains, "mean": mean, "worst": worst}


def by_domain(predictions: Predictions) -> Iterator[tuple[str, Predictions]]:
    """Each domain's samples, in natural order of the names: "camera 2" before "camera 10"."""
    if predictions.domains is None:
        raise ValueError("These predictions have no domains. Give domains=, or a `domain` column in the file.")
    kept = np.flatnonzero(predictions.labelled.numpy())
    names, codes, counts = np.unique(predictions.domains[kept], return_inverse=True, return_counts=True)
    if not 0 < len(names) <= MAX_DOMAINS:
        raise ValueError(f"There are {len(names)} domains with labels; the limit is 1 to {MAX_DOMAINS}. Group them.")
    rows = dict(zip(map(str, names), np.split(kept[np.argsort(codes, kind="stable")], counts.cumsum()), strict=False))
    for name in sorted(rows, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold())):
        yield name, predictions[rows[name]]


def compute_metrics(prediction: Any) -> dict[str, float]:
    """`measure` for a transformers classifier: `Trainer(..., compute_metrics=compute_metrics)`.

    Args:
        prediction: the Trainer's `EvalPrediction`: logits [N, K], or a tuple that starts with them, and labels [N].
            Labels [N, K] mean a multi-label task, as they do to transformers.

    Returns:
        The result of `measure`. The Trainer puts `eval_` before each key.
    """
    outputs, labels = prediction[0], prediction[1]
    logits = outputs[0] if isinstance(outputs, tuple) else outputs
    several = np.ndim(labels) == 2 and np.shape(labels)[1] > 1
    return measure(Predictions(logits=logits, labels=labels, task="multilabel" if several else "multiclass"))


def module_path(name: Literal["ece", "ace", "tpcr"]) -> str:
    """Where an `evaluate` module lies in this package: `evaluate.load(module_path("ece"))` needs no network.

    Args:
        name: "ece", "ace" or "tpcr".

    Returns:
        The path of the module's Python file.
    """
    if name not in ("ece", "ace", "tpcr"):
        raise ValueError(f'The evaluate modules are "ece", "ace" and "tpcr", not {name!r}.')
    return str(Path(__file__).parent / "spaces" / name / f"{name}.py")
