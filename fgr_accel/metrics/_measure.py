"""All metrics at once, for the whole and by domain."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from fgr_accel._core.arrays import IGNORE
from fgr_accel.metrics._classwise import ace, classwise_error
from fgr_accel.metrics._kernel import mmce, smooth_ece
from fgr_accel.metrics._selective import aurc, error_auroc
from fgr_accel.metrics._table import Table, scores_of
from fgr_accel.metrics._top_label import accuracy, adaptive_ece, debiased_ece, ece, overconfidence
from fgr_accel.predictions import Predictions

MAX_DOMAINS = 1000
_HIGHER_IS_BETTER = ("accuracy", "error_auroc")


def measure(predictions: Predictions, bins: int = 15) -> dict[str, float]:
    """Every metric under its function's name, with `ece_l2`, `mce` (the max-norm ECE) and the count of `rows`.

    `classwise_ece`, `ace`, `nll` and `brier` are absent if the predictions hold the top class's score alone.
    """
    table = Table.of(predictions, bins)
    top = table.top
    figures = {
        "rows": len(table.label),
        "accuracy": accuracy(**top),
        "ece": ece(bins=bins, **top),
        "ece_l2": ece(bins=bins, norm="l2", **top),
        "mce": ece(bins=bins, norm="max", **top),
        "adaptive_ece": adaptive_ece(bins=bins, **top),
        "debiased_ece": debiased_ece(bins=bins, **top),
        "smooth_ece": smooth_ece(**top),
        "mmce": mmce(**top),
        "overconfidence": overconfidence(**top),
        "aurc": aurc(**top),
        "error_auroc": error_auroc(**top),
    }
    if table.class_gaps is None or table.nll is None or table.brier is None:
        return figures
    matrix, from_logits = scores_of(predictions)
    return figures | {
        "classwise_ece": classwise_error(table.class_gaps, len(table.label)),
        "ace": ace(matrix, predictions.labels, bins, from_logits),
        "nll": float(table.nll.mean()),
        "brier": float(table.brier.mean()),
    }


def measure_domains(predictions: Predictions, bins: int = 15) -> dict[str, Any]:
    """`measure` for each of up to 1,000 domains: {"domains": {name: figures}, "mean": figures, "worst": figures}.

    The mean is unweighted, as the FGR paper's is over corruptions. Errors of opposite sign cancel in a pool, so it
    is not the pooled figure. Each metric has its own worst domain; for `overconfidence`, the farthest from 0.
    """
    domains = {name: measure(part, bins) for name, part in by_domain(predictions)}
    mean, worst = {}, {}
    for metric in [name for name in next(iter(domains.values())) if name != "rows"]:
        values = [figures[metric] for figures in domains.values() if not math.isnan(figures[metric])] or [math.nan]
        mean[metric] = float(np.mean(values))
        worst[metric] = min(values) if metric in _HIGHER_IS_BETTER else max(values, key=abs)
    return {"domains": domains, "mean": mean, "worst": worst}


def by_domain(predictions: Predictions) -> Iterator[tuple[str, Predictions]]:
    """Each domain's rows, in natural order of the names: "camera 2" before "camera 10"."""
    if predictions.domains is None:
        raise ValueError("These predictions have no domains. Give domains=, or a `domain` column in the file.")
    kept = np.flatnonzero(predictions.labels.numpy() != IGNORE)
    names, codes, counts = np.unique(predictions.domains[kept], return_inverse=True, return_counts=True)
    if not 0 < len(names) <= MAX_DOMAINS:
        raise ValueError(f"There are {len(names)} domains with labels; the limit is 1 to {MAX_DOMAINS}. Group them.")
    rows = dict(zip(map(str, names), np.split(kept[np.argsort(codes, kind="stable")], counts.cumsum()), strict=False))
    for name in sorted(rows, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold())):
        yield name, predictions[rows[name]]
