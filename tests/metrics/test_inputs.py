"""Every form of input gives the same figures, and bad input is named."""

import math

import numpy as np
import pytest
import torch

from fgr_accel import metrics as m
from fgr_accel.predictions import Predictions
from tests.helpers import synthetic

TOP = [m.accuracy, m.ece, m.adaptive_ece, m.debiased_ece, m.smooth_ece, m.mmce, m.overconfidence, m.aurc, m.error_auroc]
ALL = [*TOP, m.classwise_ece, m.ace, m.nll, m.brier]
LOGITS, LABELS = synthetic(300)
PROBS = LOGITS.softmax(1)


@pytest.mark.parametrize("metric", ALL)
def test_forms_agree(metric, monkeypatch):
    expected = metric(PROBS, LABELS)
    assert type(expected) is float
    monkeypatch.setattr("fgr_accel._core.arrays.BLOCK_ENTRIES", 64)
    frozen = PROBS.numpy().astype(">f8")[::-1]
    frozen.flags.writeable = False
    padded = torch.cat([torch.full((7, 5), math.nan), LOGITS]), torch.cat([torch.full((7,), -100), LABELS])
    masked = torch.nn.functional.pad(LOGITS, (0, 1), value=-math.inf)
    values = [
        metric(PROBS.tolist(), LABELS.tolist()),
        metric(frozen, LABELS.numpy()[::-1].astype(np.uint8)),
        metric(list(PROBS), LABELS.double()[:, None]),
        metric(LOGITS.clone().requires_grad_() + 1000, LABELS, from_logits=True),
        metric(*padded, from_logits=True),
        metric(masked, LABELS, from_logits=True) * (6 / 5 if metric in (m.classwise_ece, m.ace) else 1),
        m.measure(Predictions(logits=padded[0], labels=padded[1]))[metric.__name__],
    ]
    if metric in TOP:
        values.append(metric(confidence=PROBS.amax(1), correct=PROBS.argmax(1) == LABELS))
    assert values == pytest.approx([expected] * len(values), abs=1e-8)


@pytest.mark.parametrize("metric", ALL)
def test_binary_scores_as_one_column_or_two(metric):
    logits, labels = synthetic(200, 2)
    probs = logits.softmax(1)
    values = [metric(probs[:, 1], labels), metric(probs[:, 1:], labels == 1)]
    values.append(metric(logits[:, 1] - logits[:, 0], labels, from_logits=True))
    assert values == pytest.approx([metric(probs, labels)] * 3, abs=1e-8)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", ["logits", "probs"])
def test_half_precision_is_read_exactly(dtype, form):
    scores = (LOGITS if form == "logits" else PROBS).to(dtype)
    half, double = (m.measure(Predictions(**{form: x}, labels=LABELS)) for x in (scores, scores.double()))
    assert half == pytest.approx(double, abs=1e-12)


def test_one_row_and_a_label_of_probability_zero():
    figures = m.measure(Predictions(probs=[[1, 0]], labels=[1]))
    assert [figures[name] for name in ("ece", "adaptive_ece", "ace", "mmce", "smooth_ece")] == pytest.approx([1] * 5)
    assert (figures["nll"], figures["brier"], figures["debiased_ece"]) == (math.inf, 2, 0)
    assert math.isnan(figures["error_auroc"])
    assert m.nll([[0, -5000]], [1], from_logits=True) == 5000
    assert m.smooth_ece([[1, 0]], [0]) == 0


def test_twenty_million_rows_do_not_drift():
    probs = np.tile(np.float32([0.1, 0.9]), (20_000_000, 1))
    labels = np.tile(np.uint8([1, 1, 1, 0]), 5_000_000)
    assert m.ece(probs, labels) == pytest.approx(float(probs[0, 1]) - 0.75, abs=1e-9)
    assert m.classwise_ece(probs, labels) == pytest.approx(0.15, abs=1e-7)


def test_domains_with_their_mean_and_worst():
    domains = np.repeat(["site 10", "site 2", "unlabelled"], [250, 40, 10])
    labels = LABELS.masked_fill(torch.arange(300) >= 290, -100)
    result = m.measure_domains(Predictions(probs=PROBS, labels=labels, domains=domains))
    parts = [(PROBS[250:290], LABELS[250:290]), (PROBS[:250], LABELS[:250])]
    errors = [m.ece(*part) for part in parts]
    assert [(name, d["rows"]) for name, d in result["domains"].items()] == [("site 2", 40), ("site 10", 250)]
    assert (result["mean"]["ece"], result["worst"]["ece"]) == pytest.approx((np.mean(errors), max(errors)))
    assert result["worst"]["accuracy"] == min(m.accuracy(*part) for part in parts)
    with pytest.raises(ValueError, match="limit"):
        m.measure_domains(Predictions(probs=np.ones(1001), labels=np.ones(1001), domains=np.arange(1001)))


@pytest.mark.parametrize("metric", [m.ece, m.ace, m.nll])
@pytest.mark.parametrize(
    ("probs", "labels", "message"),
    [
        ([[0.5, 0.5], [math.nan, 1]], [0, 1], "NaN.*row 1"),
        (LOGITS, LABELS, "from_logits=True"),
        ([[0.2, 0.3]], [0], "sums to 0.5"),
        ([[-0.2, 0.6, 0.6]], [0], "not probabilities"),
        ([1.5], [0], "not probabilities"),
        ([[0.5, 0.5]], [2], "out of range"),
        ([[0.5, 0.5]], [-1], "out of range"),
        ([[0.5, 0.5]], [0.9], "whole class indices"),
        ([[0.5, 0.5]], ["cat"], "not names"),
        ([[0.5, 0.5]], [[0, 1]], "one value for each row"),
        ([[0.5, 0.5]], [0, 1], "Unequal lengths"),
        ([[0.5, 0.5], [1.0]], [0, 1], "differ in length"),
        ([], [], "at least one row"),
        ([[0.5, 0.5]], [-100], "no sample"),
    ],
)
def test_bad_input(metric, probs, labels, message):
    with pytest.raises(ValueError, match=message):
        metric(probs, labels)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: m.ece(PROBS, LABELS, bins=0), "bins"),
        (lambda: m.ece(PROBS, LABELS, bins=10**9), "bins"),
        (lambda: m.ece(PROBS, LABELS, norm="l3"), "norm"),
        (lambda: m.ece(PROBS), "either"),
        (lambda: m.ece(confidence=[90], correct=[1]), "percent"),
        (lambda: m.ece(confidence=[0.9], correct=[3]), "booleans"),
        (lambda: m.tpcr(PROBS, PROBS[:5]), "same samples"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("offset", [0, 200, -200])
@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
def test_large_float32_logits_give_the_ece_of_float64(offset, norm):
    logits, labels = synthetic(3000, 60)
    logits = (logits + offset).float()
    logits[:300] = -math.inf
    logits[:300, :3] = offset  # a confidence of 1/3, which is an edge, and which float32 rounds up
    labels[:200], labels[250:350] = 0, -100
    values = [m.ece(scores, labels, from_logits=True, norm=norm) for scores in (logits, logits.double())]
    assert values[0] == pytest.approx(values[1], abs=2e-7)


def test_extended_precision():
    assert m.ece(PROBS.numpy().astype(np.longdouble), LABELS) == m.ece(PROBS, LABELS)


@pytest.mark.parametrize(
    ("make", "task"),
    [
        (lambda z: z.softmax(1), "multiclass"),
        (lambda z: z.softmax(1).bfloat16(), "multiclass"),
        (lambda z: z.softmax(1).round(decimals=2), "multiclass"),
        (lambda z: 100 * z.softmax(1), "multiclass"),
        (lambda z: z.softmax(1).T.reshape(1, 3, 20, 10), "multiclass"),
        (lambda z: z[:, 0].sigmoid(), "binary"),
        (lambda z: (z[:, 0] / 3 - 4).sigmoid(), "binary"),
        (lambda z: z.sigmoid(), "multilabel"),
    ],
)
def test_probabilities_are_refused_as_logits(make, task):
    scores = make(3 * torch.randn(200, 3, generator=torch.Generator().manual_seed(0)))
    labels = torch.zeros_like(scores[:, 0] if task == "multiclass" else scores).long()
    with pytest.raises(ValueError, match="from_logits=False"):
        m.Accumulator(from_logits=True, task=task).update(scores, labels)


@pytest.mark.parametrize(
    "make",
    [
        lambda z: z.log_softmax(1),
        lambda z: z.relu(),
        lambda z: z + 100 / 3,
        lambda z: torch.tensor([0.2, 0.3, 0.505]) + z / 1000,
        lambda z: 100 * torch.eye(3)[z.argmax(1)],
        lambda z: torch.full_like(z, 1 / 3),
        lambda z: 0.3 + z[:, 0] / 20,
        lambda z: z[:, 0].abs(),
    ],
)
def test_unusual_logits_are_taken(make):
    logits = make(torch.randn(200, 3, generator=torch.Generator().manual_seed(0))).double()
    probs = logits.softmax(1) if logits.ndim == 2 else logits.sigmoid()
    assert m.nll(logits, [0] * 200, from_logits=True) == pytest.approx(m.nll(probs, [0] * 200))
