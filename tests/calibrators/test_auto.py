"""The rule by which `auto` chooses."""

import math

import pytest
import torch
from scipy import stats

from fgr_accel.calibrators import cross_validate
from fgr_accel.calibrators._auto import Trial, _choose, compare_calibrators, harms_labels
from fgr_accel.calibrators._registry import calibrator_info
from fgr_accel.predictions import Predictions
from tests.helpers import synthetic

pytestmark = pytest.mark.filterwarnings("ignore")


def compared(logits, labels, **options):
    return compare_calibrators(Predictions(logits=logits, labels=labels), **options)


@pytest.mark.parametrize("seed", range(5))
def test_noise_does_not_lead_away_from_the_true_model(seed):
    assert compared(*synthetic(80, 5, seed, temperature=3)).chosen.info.name == "temperature"


def test_a_real_gain_does_and_its_test_is_the_paired_t_test():
    logits, labels = synthetic(200, 5)
    comparison = compared(logits + torch.tensor([8, 0, 0, 0, 0]), labels)
    assert not comparison.chosen.info.preserves_prediction
    gain, standard_error = comparison.chosen.gain_over(comparison.default)
    expected = stats.ttest_rel(comparison.default.losses, comparison.chosen.losses).statistic
    assert gain / standard_error == pytest.approx(expected)
    assert compared(logits + torch.tensor([8, 0, 0, 0, 0]), labels, foldable=True).chosen.info.name == "vector"


def test_two_errors_are_no_reason_to_raise_the_confidence():
    logits, labels = torch.tensor([[2.5, 0.0]] * 20 + [[0.1, 0.0], [1.5, 0.0]]), [0] * 20 + [1, 1]
    comparison = compared(logits, labels)
    assert comparison.chosen.info.name == "none"
    assert torch.allclose(comparison.fit().predict_proba(logits), logits.softmax(1))


def test_an_extreme_row_is_reported_but_does_not_choose():
    logits, labels = synthetic(100, 5, temperature=3)
    logits[0, labels[0]], labels[1] = -math.inf, -100
    comparison = compared(logits, labels)
    assert (comparison.chosen.info.name, len(comparison.chosen.losses)) == ("temperature", 98)
    assert math.isfinite(comparison.trials[0].nll)
    assert len(comparison.before_and_after()[1]) == 100


def test_the_reported_rows_are_those_of_cross_validation(monkeypatch):
    logits, labels = synthetic(100, 5, temperature=3)
    info = calibrator_info("temperature")
    expected = cross_validate(info.create(), Predictions(logits=logits, labels=labels)).logits
    assert torch.equal(compared(logits, labels, method=info).before_and_after()[1].logits, expected)
    monkeypatch.setattr("fgr_accel.calibrators._auto._MANY_SCORES", 500)
    monkeypatch.setattr("fgr_accel.calibrators._auto._ENOUGH_ROWS", 30)
    comparison = compared(logits, labels)
    first, second = comparison.held_out
    before, after = comparison.before_and_after()
    assert torch.equal(before.logits, logits[first | second])
    assert torch.equal(after.logits, expected[first | second])


def trial(name, losses, correct):
    return Trial(calibrator_info(name), fold_losses=[losses], correct=[torch.arange(200) < correct])


def test_a_lower_nll_does_not_pay_for_lost_accuracy():
    losses = torch.linspace(1, 2, 200).double()
    trials = [trial("none", losses, 150), trial("temperature", 0.9 * losses, 150)]
    chosen, reason = _choose([*trials, trial("vector", 0.5 * losses, 149)], 50, False)
    assert (chosen.info.name, "loses held-out accuracy" in reason) == ("temperature", True)
    others = [trial("vector", 0.5 * losses, 149), trial("matrix", 0.6 * losses, 150)]
    assert _choose(trials + others, 50, False)[0].info.name == "matrix"


def test_nothing_that_is_significantly_worse_than_none_is_chosen_however_small_the_loss():
    losses = torch.linspace(1, 2, 200).double()
    trials = [trial("none", losses, 150), trial("temperature", 1.0005 * losses, 150)]
    assert _choose(trials, 50, False)[0].info.name == "none"


def test_harm_to_several_labels_is_told_from_noise():
    logits = 2 * torch.randn(400, 5)
    labels = torch.bernoulli(logits.sigmoid()).long().masked_fill(torch.rand(400, 5) < 0.1, -100)
    right = Predictions(probs=logits.sigmoid(), labels=labels, task="multilabel")
    sharp, same = (Predictions(logits=scale * logits, labels=labels, task="multilabel") for scale in (3, 1.001))
    assert (harms_labels(right, sharp), harms_labels(sharp, right), harms_labels(right, same)) == (True, False, False)
