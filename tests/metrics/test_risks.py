"""Binary and multi-label tasks, against scikit-learn and torchmetrics."""

import evaluate
import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn
from sklearn.linear_model import LogisticRegression
from torchmetrics.functional import classification as torchmetrics

from fgr_accel import metrics
from fgr_accel.metrics._registry import METRICS
from fgr_accel.predictions import Predictions
from tests.helpers import ROOT, risks

LOGITS, LABELS = risks()
PROBS = LOGITS.sigmoid()
Z, P, Y = LOGITS[:, 2], PROBS[:, 2], LABELS[:, 2]
WITH_TASK = ["accuracy", "overconfidence", "ece", "adaptive_ece", "debiased_ece", "smooth_ece", "mmce", "nll", "brier"]
WITH_TASK += ["ace", "classwise_ece"]


@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
def test_binary_ece_is_that_of_torchmetrics(norm):
    expected = float(torchmetrics.binary_calibration_error(P, Y, n_bins=15, norm=norm))
    two = torch.stack([0 * Z, Z], 1) + 3
    for scores, from_logits in ((P, False), (Z[:, None], True), (two, True), (two.softmax(1), False)):
        assert metrics.ece(scores, Y, from_logits=from_logits, norm=norm, task="binary") == pytest.approx(expected)


def test_the_other_metrics_are_those_of_scikit_learn():
    result = metrics.measure(Predictions(logits=Z, labels=Y, task="binary"))
    line = LogisticRegression(C=np.inf, tol=1e-10).fit(Z[:, None], Y)
    assert result["risk_brier"] == metrics.brier(P, Y, task="binary") == pytest.approx(sklearn.brier_score_loss(Y, P))
    assert [result["risk_nll"], metrics.nll(P, Y, task="binary")] == pytest.approx([sklearn.log_loss(Y, P)] * 2)
    assert result["calibration_slope"] == pytest.approx(line.coef_[0, 0], rel=1e-5)
    assert float((Z + result["calibration_intercept"]).sigmoid().mean()) == pytest.approx(result["prevalence"])
    tied = metrics.measure(Predictions(probs=P.round(decimals=1), labels=Y, task="binary"))
    assert tied["auroc"] == pytest.approx(sklearn.roc_auc_score(Y, P.round(decimals=1)))
    assert np.isfinite(tied["calibration_slope"])
    assert result["high_risk_ece"] == pytest.approx(metrics.ece(P[P > 0.5], Y[P > 0.5], task="binary"))
    assert metrics.measure(Predictions(logits=Z, labels=Y)).items() < result.items()  # the other keys keep their values


def test_multilabel_means_are_those_of_the_peers():
    result = metrics.measure(Predictions(logits=LOGITS, labels=LABELS, task="multilabel"))
    assert list(result) == ["rows", *metrics.list_metrics(task="multilabel")]
    assert result["auroc"] == pytest.approx(sklearn.roc_auc_score(LABELS, PROBS, average="macro"))
    assert result["risk_nll"] == pytest.approx(float(torch.nn.BCELoss()(PROBS, LABELS.double())))
    expected = float(torchmetrics.multilabel_accuracy(PROBS, LABELS, 4))
    assert metrics.accuracy(PROBS, LABELS, task="multilabel") == pytest.approx(expected)
    assert metrics.compute_metrics((LOGITS.numpy(), LABELS.float().numpy())) == result


@pytest.mark.parametrize("name", WITH_TASK)
def test_several_labels_are_the_mean_of_binary_tasks_on_the_known_rows(name):
    metric, labels = getattr(metrics, name), LABELS.clone()
    labels[::3, 1], labels[:, 3], labels[5] = 255, 255, 255
    known = labels != 255
    each = [metric(PROBS[known[:, k], k], labels[known[:, k], k], task="binary") for k in range(3)]
    value = metric(LOGITS, labels, from_logits=True, task="multilabel", ignore_index=255)
    assert value == pytest.approx(np.mean(each))


@pytest.mark.parametrize("name", metrics.list_metrics(task="multilabel"))
@pytest.mark.parametrize("task", ["binary", "multilabel"])
def test_each_record_is_true(name, task):
    labels = LABELS.masked_fill(torch.rand(LABELS.shape) < 0.1, -100)
    columns = slice(None) if task == "multilabel" else 2
    predictions = Predictions(logits=LOGITS[:, columns], labels=labels[:, columns], task=task)
    info, value = METRICS[name], metrics.measure(predictions)[name]
    assert value == pytest.approx(np.mean([label[name] for label in metrics.measure_labels(predictions).values()]))
    if info.interval is not None:
        found = metrics.interval(predictions, name, resamples=100)
        assert found.low < found.value == pytest.approx(value)
        assert found.high > value
    if info.streaming is not None:
        accumulator = metrics.Accumulator(from_logits=True, task=task)
        for rows in (slice(1), slice(1, 700), slice(700, None)):
            accumulator.update(LOGITS[rows, columns], labels[rows, columns])
        assert accumulator.compute()[name] == pytest.approx(value)
    assert f"`{name}`" in (ROOT / "docs" / "metrics.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["calibration_slope", "calibration_intercept", "auroc", "risk_brier", "risk_ece"])
def test_intervals_cover_the_true_value(name):
    def sample(rows, seed):
        logits, labels = risks(rows, 2, seed)
        return Predictions(logits=logits, labels=labels, task="multilabel")

    truth = metrics.measure(sample(200_000, 999), names=[name])[name]
    found = [metrics.interval(sample(1000, seed), name, resamples=200, level=0.8) for seed in range(60)]
    assert 0.65 <= np.mean([low <= truth <= high for _, low, high in found]) <= 0.97


def test_a_label_with_one_outcome_has_no_auroc_and_leaves_the_mean():
    labels = LABELS.index_fill(1, torch.tensor([0]), 0)
    predictions = Predictions(logits=LOGITS, labels=labels, classes=list("abcd"), task="multilabel")
    assert np.isnan(metrics.measure_labels(predictions)["a"]["auroc"])
    assert metrics.measure(predictions)["auroc"] == pytest.approx(sklearn.roc_auc_score(LABELS[:, 1:], PROBS[:, 1:]))


@pytest.mark.parametrize(("name", "function"), [("ece", metrics.ece), ("ace", metrics.adaptive_ece)])
@pytest.mark.parametrize(("task", "columns"), [("binary", 2), ("multilabel", slice(None))])
def test_the_evaluate_modules_take_a_task(name, function, task, columns):
    module = evaluate.load(metrics.module_path(name), task=task, from_logits=True)
    for rows in (slice(500), slice(500, None)):
        module.add_batch(predictions=LOGITS[rows, columns], references=LABELS[rows, columns])
    assert module.compute()[name] == pytest.approx(function(PROBS[:, columns], LABELS[:, columns], task=task))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.ece(PROBS, LABELS), 'task="multilabel"'),
        (lambda: metrics.ece(PROBS.softmax(1), Y, task="binary"), "two classes"),
        (lambda: metrics.ece(LOGITS, LABELS, task="multilabel"), "from_logits=True"),
        (lambda: metrics.ece(PROBS, Y, task="multilabel"), "shape of the scores"),
        (lambda: metrics.ece(PROBS, LABELS * 2, task="multilabel"), "0, 1, or -100"),
        (lambda: metrics.ece(P, Y, task="Binary"), "task must be"),
        (lambda: metrics.ece(confidence=P, correct=Y, task="binary"), "probs and labels"),
        (lambda: metrics.interval(Predictions(probs=PROBS, labels=LABELS, task="multilabel")), "no metric 'ece'"),
        (lambda: metrics.measure(Predictions(probs=P, labels=Y), names=["auroc"]), "task="),
    ],
)
def test_bad_input_names_its_cure(call, message):
    with pytest.raises(ValueError, match=message):
        call()
