"""Scores a classifier on every test set, as it is and after each post-hoc method."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from sklearn.metrics import f1_score
from torch import Tensor
from tqdm.auto import tqdm

from fgr_accel._core.inference import Outputs
from fgr_accel.calibrators import Calibrator
from fgr_accel.experiments._batches import predict, run_on
from fgr_accel.experiments._post_hoc import Fitter
from fgr_accel.experiments._post_hoc_methods import post_hoc_method
from fgr_accel.experiments._task import CLEAN, UNSEEN, TestSet
from fgr_accel.metrics import measure, tpcr
from fgr_accel.metrics._intervals import table_interval
from fgr_accel.metrics._registry import recorded_metrics
from fgr_accel.metrics._table import Table
from fgr_accel.predictions import Predictions

UNCALIBRATED = "none"
FEWEST_TO_JUDGE = 40  # on fewer held-out images, a useful model can pass for a guess


@dataclass
class TestResults:
    """What `score_test_sets` returns.

    Attributes:
        metrics: By post-hoc method, then by test set, then by metric. "none" is the uncalibrated model.
        unfamiliarity: Its summary on each test set, if a calibrator gives one.
        predictions: By post-hoc method, for those that were asked for. A sample's domain is the name of its test set.
        intervals: The uncalibrated model's 95% intervals, by `kind_of_images` and then by metric.
    """

    metrics: dict[str, dict[str, dict[str, float]]]
    unfamiliarity: dict[str, dict[str, float]]
    predictions: dict[str, Any]
    intervals: dict[str, dict[str, list[float]]]


def score_test_sets(
    fitter: Fitter, calibrators: Mapping[str, Calibrator], compare: Sequence[str], keep: Sequence[str]
) -> TestResults:
    """Score the fitter's model. One test set is in memory at a time.

    Args:
        fitter: Holds the task and the model.
        calibrators: Fitted calibrators by name.
        compare: Names of post-hoc methods. Those that are not in `calibrators` are fitted for each test set.
        keep: The methods whose predictions are returned: on the clean set, and with `save_shifted` on all.
    """
    task, config = fitter.task, fitter.task.config
    results = TestResults(defaultdict(dict), {}, {}, {})
    labels: dict[str, Tensor] = {}
    tables: dict[str, dict[str, Table]] = defaultdict(dict)
    kept: dict[str, list[Tensor]] = {name: [] for name in keep}
    total = 1 + len(task.unseen) + len(config.shifts) * len(config.severities)
    quiet = None if task.accelerator.is_local_main_process else True
    for test_set in tqdm(task.test_sets(), "Testing", total, leave=False, disable=quiet):
        plain, outputs = _outputs(fitter, calibrators, compare, test_set)
        tables[kind_of_images(test_set.name)][test_set.name] = replace(Table.of(plain), full_scores=None)
        for name, output in outputs.items():
            calibrated = Predictions(logits=output.log_probs, labels=plain.labels)
            metrics = summarise(calibrated, test_set.rows.images.groups, final=True, macro_f1=task.records_macro_f1)
            metrics["tpcr"] = tpcr(plain.logits, output.log_probs, from_logits=True)
            results.metrics[name][test_set.name] = metrics
            if (values := output.recorded.get("unfamiliarity")) is not None:
                summary = {"mean": float(values.mean()), "above_2": float((values > 2).float().mean())}
                results.unfamiliarity.setdefault(test_set.name, summary)
        if test_set.name == CLEAN or config.save_shifted:
            if test_set.name in labels:  # a shift that was named twice
                continue
            labels[test_set.name] = plain.labels
            for name, parts in kept.items():
                parts.append(outputs[name].log_probs)

    domains = np.repeat(list(labels), [len(part) for part in labels.values()])
    rows: dict[str, Any] = {"labels": torch.cat(list(labels.values())), "domains": domains, "classes": task.classes}
    results.predictions = {name: Predictions(logits=torch.cat(parts), **rows) for name, parts in kept.items()}
    results.intervals = {kind: _intervals(list(parts.values())) for kind, parts in tables.items()}
    results.metrics = dict(results.metrics)
    return results


def kind_of_images(test_set: str) -> str:
    """The row of the final table that a test set counts towards."""
    if test_set == CLEAN:
        return "Clean"
    kind, _, domain = test_set.partition("/")
    return f"Unseen: {domain}" if kind == UNSEEN else "Shifted"


def _intervals(tables: list[Table]) -> dict[str, list[float]]:
    """For the means over test sets that hold the same images, which are resampled together."""
    if len({len(table) for table in tables}) > 1:
        return {}
    names = {"accuracy": "accuracy", "ece": "ece", "overconfidence": "overconfidence"}
    table = tables[0]
    if len(tables) > 1:  # each set is taken as a label, "the answer is right", whose risk is the confidence
        names = {"accuracy": "prevalence", "ece": "risk_ece", "overconfidence": "risk_gap"}
        confidence, correct = (np.stack([one.top[key] for one in tables], 1) for key in ("confidence", "correct"))
        table = Table.of_task(confidence, correct, False, "multilabel", table.bins)
    return {name: list(table_interval(table, metric)[1:]) for name, metric in names.items()}


def _outputs(
    fitter: Fitter, calibrators: Mapping[str, Calibrator], compare: Sequence[str], test_set: TestSet
) -> tuple[Any, dict[str, Any]]:
    """The model's own `Predictions` on one test set, and the outputs of each method."""
    run = functools.partial(run_on, fitter.task, fitter.model, test_set)
    passes = {name: run(calibrator) for name, calibrator in calibrators.items() if calibrator.reads_model}
    plain = predict(fitter.task, fitter.model, test_set, next((one.logits for one in passes.values()), None))

    @torch.no_grad()
    def apply(name: str) -> Outputs:
        calibrator = calibrators[name] if name in calibrators else fitter.fit_for_test_set(name, test_set, plain)
        if calibrator is not None and calibrator.reads_model:
            return run(calibrator)
        return Outputs(plain.logits, plain.logits if calibrator is None else calibrator(plain.logits))

    names = [name for name in compare if name in calibrators or post_hoc_method(name).for_each_test_set]
    outputs = {name: passes.get(name) or apply(name) for name in dict.fromkeys([*names, *calibrators])}
    return plain, {UNCALIBRATED: Outputs(plain.logits, plain.logits)} | outputs


def is_at_chance(*parts: Any) -> bool:
    """Whether these `Predictions` are right no more often than they would be with shuffled labels, within noise."""
    logits, labels = torch.cat([part.logits for part in parts]), torch.cat([part.labels for part in parts])
    prevalence = labels.bincount(minlength=logits.shape[1]) / len(labels)
    chance, accuracy = float(prevalence[logits.argmax(1)].mean()), float((logits.argmax(1) == labels).float().mean())
    if len(labels) < FEWEST_TO_JUDGE or accuracy > chance + 2 * math.sqrt(chance * (1 - chance) / len(labels)):
        return False
    if prevalence.max() <= 2 / 3:
        return True
    # Where one class dominates, a useful model may always predict it. Then its confidence must tell the classes apart.
    is_common, confidence = labels == prevalence.argmax(), logits.softmax(1)[:, prevalence.argmax()]
    if (~is_common).sum() < FEWEST_TO_JUDGE // 4:
        return False
    return bool(mannwhitneyu(confidence[is_common], confidence[~is_common], alternative="greater").pvalue > 0.05)


def summarise(predictions: Any, groups: Any = None, *, final: bool = False, macro_f1: bool = False) -> dict[str, float]:
    """The metrics that a run records. With `groups` [N, G], also the accuracy of the worst group.

    As in WILDS, the macro F1 is the mean over the classes that occur in the labels.
    """
    metrics = measure(predictions, names=recorded_metrics(final=final))
    del metrics["rows"]
    if groups is not None and groups.any():
        right = (predictions.logits.argmax(1) == predictions.labels).numpy()
        metrics["worst_group"] = min(float(right[group].mean()) for group in groups.T if group.any())
    if macro_f1:
        labels, predicted = predictions.labels.numpy(), predictions.logits.argmax(1).numpy()
        metrics["macro_f1"] = float(f1_score(labels, predicted, labels=np.unique(labels), average="macro"))
    return metrics
