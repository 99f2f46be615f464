"""Agreement with exact fractions, with peers, and with published figures."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy import optimize
from sklearn import metrics as sk

from fgr_accel import metrics as m
from fgr_accel.predictions import Predictions
from tests.helpers import synthetic

LOGITS, LABELS = synthetic()
PROBS, Y = LOGITS.softmax(1).numpy(), LABELS.numpy()
CONFIDENCE, CORRECT = PROBS.max(1), PROBS.argmax(1) == Y


def exact_error(scores, outcomes, bins, equal_mass=False):
    scores, rows = [Fraction(float(score)) for score in scores], len(scores)
    edges = [Fraction(i / bins) for i in range(1, bins)]
    if equal_mass:
        edges = [sorted(scores)[math.ceil(Fraction(i * rows, bins)) - 1] for i in range(1, bins)]
    gaps = [0] * bins
    for score, outcome in zip(scores, outcomes, strict=True):
        gaps[sum(score > edge for edge in edges)] += int(outcome) - score
    return float(sum(map(abs, gaps)) / rows)


@pytest.mark.parametrize("seed", range(40))
def test_binned_errors_against_fractions_with_ties_and_edges(seed):
    rng = np.random.default_rng(seed)
    rows, classes, bins = (
        rng.integers(1, 40),
        rng.integers(2, 40 if seed % 5 == 0 else 5),
        int(rng.choice([1, 2, 5, 10, 15])),
    )
    probs = (rng.multinomial(10, rng.dirichlet([0.3] * classes, rows)) / 10).astype([np.float64, np.float32][seed % 2])
    labels, order = rng.integers(classes - 1, size=rows), rng.permutation(rows)  # the last class never occurs
    for top, classwise, mass in ((m.ece, m.classwise_ece, False), (m.adaptive_ece, m.ace, True)):
        expected = exact_error(probs.max(1), probs.argmax(1) == labels, bins, mass)
        assert top(probs[order], labels[order], bins) == pytest.approx(expected, abs=1e-12)
        expected = np.mean([exact_error(probs[:, k], labels == k, bins, mass) for k in range(classes)])
        assert classwise(probs[order], labels[order], bins) == pytest.approx(expected, abs=1e-12)


def test_worked_examples():
    edge = {"confidence": [0.75, 0.875], "correct": [1, 0], "bins": 4}
    assert (m.ece(**edge), m.ece(**edge, norm="max")) == (0.5625, 0.875)
    assert m.ece(confidence=[0.95, 1.0], correct=[1, 0]) == pytest.approx(0.475)
    assert m.ece(confidence=[0.0, 0.05], correct=[1, 0]) == pytest.approx(0.475)
    figures = m.measure(Predictions(probs=[[0.9, 0.1], [0.2, 0.8], [0.6, 0.4], [0.45, 0.55]], labels=[0, 1, 1, 1]), 2)
    expected = {"ece": 0.0375, "adaptive_ece": 0.1125, "classwise_ece": 0.2875, "ace": 0.2875, "nll": 0.460658}
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert (figures["brier"], figures["overconfidence"]) == pytest.approx((0.30625, -0.0375))


def test_scikit_learn():
    assert m.accuracy(PROBS, Y) == sk.accuracy_score(Y, PROBS.argmax(1))
    assert m.nll(PROBS, Y) == pytest.approx(sk.log_loss(Y, PROBS), abs=1e-9)
    assert m.brier(PROBS, Y) == pytest.approx(sk.brier_score_loss(Y, PROBS), abs=1e-9)
    tied = CONFIDENCE.round(1)
    assert m.error_auroc(confidence=tied, correct=CORRECT) == pytest.approx(sk.roc_auc_score(CORRECT, tied), abs=1e-9)


@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
def test_torchmetrics(norm):
    from torchmetrics.functional.classification import multiclass_calibration_error

    expected = float(multiclass_calibration_error(torch.tensor(PROBS), LABELS, 5, norm=norm))
    assert m.ece(PROBS, Y, norm=norm) == pytest.approx(expected, abs=1e-6)


def test_netcal():
    from netcal.metrics import ECE, MCE, MMCE

    assert m.ece(PROBS, Y) == pytest.approx(ECE(15).measure(PROBS, Y), abs=1e-9)
    assert m.ece(PROBS, Y, norm="max") == pytest.approx(MCE(15).measure(PROBS, Y), abs=1e-9)
    assert m.mmce(PROBS, Y) == pytest.approx(MMCE().measure(PROBS, Y), abs=1e-9)
    assert m.classwise_ece(CONFIDENCE, CORRECT) == pytest.approx(ECE(15).measure(CONFIDENCE, CORRECT * 1), abs=1e-9)


def test_uncertainty_calibration():
    import calibration as uc

    assert m.debiased_ece(PROBS, Y) == pytest.approx(uc.get_top_calibration_error(PROBS, Y), abs=1e-9)
    assert m.adaptive_ece(PROBS, Y) == pytest.approx(uc.get_ece_em(PROBS, Y), abs=1e-9)
    assert m.ace(PROBS, Y) == pytest.approx(uc.get_ece_em(PROBS, Y, mode="marginal"), abs=1e-9)
    assert m.classwise_ece(PROBS, Y) == pytest.approx(uc.get_ece(PROBS, Y, mode="marginal"), abs=1e-9)


@pytest.mark.parametrize("power", [1, 0.02])  # the second piles confidences up at 1
def test_smooth_ece_against_a_direct_sum_of_mirrored_gaussians(power):
    confidence, correct = CONFIDENCE[:80] ** power, CORRECT[:80] | (CONFIDENCE[:80] < 0.5)
    grid = np.linspace(0, 1, 8001)[:, None]

    def error(sigma):
        images = [sign * confidence + shift for sign in (1, -1) for shift in (-2, 0, 2)]
        kernel = sum(np.exp(-0.5 * ((grid - image) / sigma) ** 2) for image in images) / sigma / math.sqrt(2 * math.pi)
        return np.trapezoid(np.abs(kernel @ (correct - confidence)), grid[:, 0]) / 80

    expected = optimize.brentq(lambda sigma: error(sigma) - sigma, 0.01, 0.5)
    assert m.smooth_ece(confidence=confidence, correct=correct) == pytest.approx(expected, abs=1e-6)


def test_aurc_is_the_mean_over_all_orders_of_the_ties():
    rows = [(0.9, 1), (0.9, 0), (0.7, 1), (0.7, 1), (0.7, 0), (0.4, 0)]
    areas = []
    for order in itertools.permutations(rows):
        errors = np.cumsum([1 - right for _, right in sorted(order, key=lambda row: -row[0])])
        areas.append((errors / np.arange(1, 7)).mean())
    confidence, correct = zip(*rows, strict=True)
    assert m.aurc(confidence=confidence, correct=correct) == pytest.approx(np.mean(areas), abs=1e-12)


def test_prediction_changes():
    before, after = np.eye(3)[[0, 0, 0, 0, 0, 0]], np.eye(3)[[0, 1, 1, 1, 1, 2]]
    assert m.tpcr(before, after) == 5 / 6
    expected = {"tpcr": 0.8, "helped": 2, "hurt": 1, "neutral": 1}
    assert m.prediction_changes(before, after, [0, 1, 1, 0, 2, -100]) == expected
    assert m.tpcr([[0.5, 0.5]], [[0.6, 0.4]]) == 0


@pytest.mark.parametrize(
    ("name", "bins", "accuracy", "ece"),
    [
        ("cifar10_resnet50_brier", 15, 95.00, 1.82),
        ("cifar100_resnet50_brier", 15, 76.61, 6.52),
        ("imagenet_resnet101_top1", 10, 77.37, 4.91),
        ("imagenet_resnet34_top1", 10, 75.11, 7.79),
        ("imagenet_tf_inception_v3_top1", 10, 77.86, 1.66),
        ("cifar10_wrn16_4_probs", 15, 91.09, 5.37),
        ("imagenet_sample_resnet18", 15, 79.00, 4.41),
    ],
)
def test_published_figures(shared, name, bins, accuracy, ece):
    predictions = Predictions.load(shared / "logits" / f"{name}.npz")
    figures = m.measure(predictions, bins)
    assert (100 * figures["accuracy"], 100 * figures["ece"]) == pytest.approx((accuracy, ece), abs=0.005)
    if "brier" in name:
        scaled = m.ece(predictions.logits / 1.1, predictions.labels, from_logits=True)
        assert round(100 * scaled, 2) == (1.08 if name.startswith("cifar10_") else 3.64)
