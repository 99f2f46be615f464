"""Rounded probabilities, masked logits and inputs past the limits."""

import math
import warnings

import pytest
import torch

from fgr_accel.calibrators import TemperatureScaling, create_calibrator, list_calibrators, load_calibrator
from fgr_accel.metrics import ece, nll
from tests.helpers import synthetic

LOGITS, LABELS = synthetic(3000, 4, temperature=3)
NEW, NEW_LABELS = synthetic(3000, 4, seed=1, temperature=3)
DOMAINS = torch.arange(3000) % 2
FOR_MANY_CLASSES = [name for name in list_calibrators(needs_images=False) if name not in ("none", "platt")]
every = pytest.mark.parametrize("name", [*FOR_MANY_CLASSES, "cord_matrix"])


def rounded(logits, decimals):
    probs = logits.softmax(1).round(decimals=decimals)
    return probs / probs.sum(1, keepdim=True)


@pytest.mark.parametrize("decimals", [1, 2, 3, 4, 6])
@pytest.mark.filterwarnings("ignore:.*exactly 0")
def test_the_temperature_survives_rounding(decimals):
    logits, labels = synthetic(20_000, 4, temperature=3)
    fitted = TemperatureScaling().fit(rounded(logits, decimals), labels, from_logits=False)
    assert fitted.temperature == pytest.approx(3, rel=0.1 if decimals < 3 else 0.03)


@every
def test_rounded_probabilities_give_a_calibrator_for_both_forms(name, tmp_path):
    with pytest.warns(UserWarning, match="probability of exactly 0"):
        calibrator = create_calibrator(name).fit(rounded(LOGITS, 3), LABELS, from_logits=False, domains=DOMAINS)
    calibrator.save(tmp_path / "calibrator.safetensors")
    calibrator = load_calibrator(tmp_path)
    clean = create_calibrator(name).fit(LOGITS, LABELS, domains=DOMAINS)
    for probs in (NEW.softmax(1), rounded(NEW, 3)):
        calibrated = calibrator.predict_proba(probs, from_logits=False)
        assert nll(calibrated, NEW_LABELS) < 1.04 * nll(clean.predict_proba(NEW), NEW_LABELS)
        assert ece(calibrated, NEW_LABELS) < 0.04


def test_one_hot_rows_get_the_accuracy_as_their_confidence():
    with pytest.warns(UserWarning, match="exactly 0"):
        calibrator = TemperatureScaling().fit([[1.0, 0.0]] * 8, [0] * 6 + [1] * 2, from_logits=False)
    assert calibrator.predict_proba([[1.0, 0.0]], from_logits=False)[0].tolist() == pytest.approx([0.75, 0.25])


@every
def test_masked_labels_are_named_and_left_out(name):
    logits, labels = LOGITS[:600].clone(), LABELS[:600].clone()
    labels[0] = -100
    logits[[1, 2, 3], labels[1:4]] = torch.tensor([-math.inf, -1e4, -1e9]).double()
    with pytest.warns(UserWarning, match="row 1, 2, 3,"):
        calibrator = create_calibrator(name).fit(logits, labels, domains=DOMAINS[:600])
    expected = create_calibrator(name).fit(logits[4:], labels[4:], domains=DOMAINS[4:600])
    assert torch.equal(calibrator(NEW), expected(NEW))


@pytest.mark.parametrize("name", ["vector", "matrix", "dirichlet"])
def test_a_few_masks_on_other_classes_do_not_decide_a_linear_map(name):
    logits = LOGITS[:600].clone()
    logits[range(4), (LABELS[:4] + 1) % 4] = -1e4
    with pytest.warns(UserWarning, match="4 of 600 samples"):
        calibrator = create_calibrator(name).fit(logits, LABELS[:600])
    assert torch.equal(calibrator(NEW), create_calibrator(name).fit(logits[4:], LABELS[4:600])(NEW))


def test_large_logits_and_a_class_that_is_always_masked_are_ordinary():
    masked = torch.cat([LOGITS, torch.full((3000, 1), -1e4)], dim=1)
    expected = TemperatureScaling().fit(LOGITS, LABELS).temperature
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "Only 4 of the 5")
        assert TemperatureScaling().fit(100 * LOGITS, LABELS).temperature == pytest.approx(100 * expected)
        assert TemperatureScaling().fit(masked, LABELS).temperature == pytest.approx(expected)
    with pytest.raises(ValueError, match="In every sample"):
        TemperatureScaling().fit([[0, -math.inf]] * 3, [1] * 3)


def test_labels_of_other_rows_draw_a_warning():
    with pytest.warns(UserWarning, match="near chance|limit") as caught:
        TemperatureScaling().fit(LOGITS, LABELS.flip(0))
    assert "near chance" in str(caught[0].message)


@pytest.mark.parametrize(
    ("name", "rows", "classes", "message"),
    [
        ("dirichlet", 5000, 21_841, "2,000 classes"),
        ("cord_matrix", 5000, 21_841, "2,000 classes"),
        ("pooled_isotonic", 300_000, 1000, "250,000 samples or fewer"),
        ("temperature", 100_000, 100_000, "2,000,000,000 scores"),
    ],
)
def test_sizes_past_the_limits_are_refused_before_any_copy(name, rows, classes, message):
    with pytest.raises(ValueError, match=message):
        create_calibrator(name).fit(torch.zeros(1, 1).expand(rows, classes), torch.zeros(rows, dtype=torch.long))
