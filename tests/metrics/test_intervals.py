import numpy as np
import pytest
from scipy import stats

from fgr_accel import metrics as m
from fgr_accel.predictions import Predictions
from tests.helpers import synthetic


def model(rng, rows, gap, luck=None):
    """Its true ECE is `gap`, and each row is right if its `luck` is below its confidence minus that."""
    confidence = rng.uniform(0.3, 1, rows).round(2)  # few distinct values make the simulated floor quick
    right = (rng.random(rows) if luck is None else luck) < confidence - gap
    return Predictions(confidences=confidence, predictions=right, labels=np.ones(rows))


@pytest.mark.parametrize("gap", [0, 0.02, 0.15])
def test_the_ece_interval_covers_the_truth_and_is_not_idly_wide(gap):
    rng = np.random.default_rng(0)
    intervals = [m.interval(model(rng, 1000, gap), resamples=200) for _ in range(40)]
    assert sum(low <= gap <= high for _, low, high in intervals) >= 36
    assert np.mean([high - low for _, low, high in intervals]) < 0.09


def test_paired_intervals_hold_zero_for_equals_and_find_a_real_difference():
    rng = np.random.default_rng(0)
    held = 0
    for _ in range(30):
        luck = rng.random(1000)
        _, low, high = m.paired_interval(model(rng, 1000, 0.03, luck), model(rng, 1000, 0.03, luck), resamples=200)
        held += low <= 0 <= high
    assert held >= 28
    assert m.paired_interval(*[model(rng, 1000, 0)] * 2) == (0, 0, 0)
    value, low, high = m.paired_interval(model(rng, 4000, 0.2), model(rng, 4000, 0.1))
    assert 0 < low < 0.1 < high
    assert low < value < high


def test_means_agree_with_scipys_bootstrap_and_pairing_narrows_them():
    logits, labels = synthetic(2000)
    first, second = (Predictions(logits=logits * scale, labels=labels) for scale in (1, 0.95))
    losses = -logits.log_softmax(1).numpy()[np.arange(2000), labels]
    expected = stats.bootstrap([losses], np.mean, method="percentile", n_resamples=2000, rng=0).confidence_interval
    assert m.interval(first, "nll")[1:] == pytest.approx(tuple(expected), abs=0.012)
    assert m.paired_interval(first, second, "nll").low > 0
    assert m.interval(first, "nll").low < m.interval(second, "nll").high
    exact = stats.binomtest(int((logits.argmax(1) == labels).sum()), 2000).proportion_ci()
    assert m.interval(first, "accuracy")[1:] == pytest.approx(tuple(exact))
    for name in ("adaptive_ece", "overconfidence", "brier", "aurc", "error_auroc"):
        value, low, high = m.interval(first, name, resamples=50)
        assert low < value == pytest.approx(m.measure(first)[name])
        assert value < high


def test_many_rows_are_subsampled_to_the_right_width():
    predictions = model(np.random.default_rng(0), 800_000, 0.1)
    _, low, high = m.interval(predictions, "overconfidence", resamples=300)
    error = (predictions.confidences - predictions.predictions).std() / 800_000**0.5
    assert high - low == pytest.approx(2 * 1.96 * float(error), rel=0.15)


def test_the_floor_is_the_ece_of_simulated_calibrated_models():
    rng = np.random.default_rng(0)
    confidence = rng.beta(5, 1, 400)
    errors = [m.ece(confidence=confidence, correct=rng.random(400) < confidence) for _ in range(1000)]
    floor = m.ece_floor(confidence=confidence, correct=np.ones(400))
    assert floor == pytest.approx((np.mean(errors), *np.quantile(errors, [0.025, 0.975])), rel=0.07)


def test_refusals():
    first, second = (Predictions(probs=[0.2, 0.7], labels=labels) for labels in ([0, 1], [1, 0]))
    with pytest.raises(ValueError, match="same samples"):
        m.paired_interval(first, second)
    with pytest.raises(ValueError, match="no interval for 'mce'"):
        m.interval(first, "mce")
    with pytest.raises(ValueError, match="level"):
        m.interval(first, level=95)
