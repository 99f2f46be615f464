import math
import runpy

import numpy as np
import pytest
import torch
from scipy.stats import binom

from fgr_accel.decisions import AcceptThreshold, PredictionSets
from tests.helpers import ROOT, synthetic

LOGITS, LABELS = synthetic(20_000, temperature=1.0)


def draws(rows, count):
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(len(LABELS), (rows,), generator=generator) for _ in range(count))


@pytest.mark.filterwarnings("ignore:A precision")
@pytest.mark.parametrize("rows", [60, 1000])
@pytest.mark.parametrize("errors", ["calibrated", "just too many everywhere", "among the surest"])
def test_the_precision_is_missed_in_at_most_delta_of_the_fits(errors, rows):
    """The 20,000 rows are the whole traffic, so a rule's precision on them is its true one."""
    predicted, chance = LOGITS.argmax(1), torch.rand(len(LABELS))
    margin = -LOGITS.topk(2).values.diff()[:, 0]
    wrong = {
        "calibrated": predicted != LABELS,
        "just too many everywhere": chance < 0.21,
        "among the surest": chance < torch.where(margin > margin.quantile(0.7), 0.25, 0.18),
    }[errors]
    labels, missed = (predicted + wrong) % 5, 0
    for chosen in draws(rows, 200):
        accepted = margin >= AcceptThreshold(0.8, 0.1).fit(LOGITS[chosen], labels[chosen]).margin
        missed += bool(wrong[accepted].sum() > 0.2 * accepted.sum())
    assert missed <= binom.ppf(0.99, 200, 0.1)


def test_with_many_rows_the_threshold_accepts_nearly_all_that_could_be():
    accept, right = AcceptThreshold(0.85).fit(LOGITS, LABELS), LOGITS.argmax(1) == LABELS
    accepted = accept(LOGITS)
    assert 0.85 < right[accepted].double().mean() < 0.865
    assert accept.measured["accepted"] == pytest.approx(accepted.double().mean())
    assert (accept(LOGITS.log_softmax(1)) != accepted).sum() < 3


def test_a_target_out_of_reach_accepts_nothing_and_says_how_many_labels_would_do():
    logits = 1 + torch.rand(400, 1) * torch.tensor([1.0, 0.0])
    with pytest.warns(UserWarning, match=r"out of reach with 100 labelled images.*About \d+ would do"):
        accept = AcceptThreshold(0.99).fit(logits[:100], [0] * 100)
    assert not accept.reachable
    assert not accept(torch.tensor([[0.0, -math.inf]])).any()
    needed = accept.measured["labels_needed"]
    assert math.log(0.1) / math.log(0.99) <= needed <= 400
    assert AcceptThreshold(0.99).fit(logits[:needed], [0] * needed).reachable
    with pytest.warns(UserWarning, match="more labels are unlikely to help"):
        AcceptThreshold(0.99).fit(logits, torch.arange(400) % 2)


@pytest.mark.parametrize(("rows", "coverage", "rank"), [(9, 0.3, 3), (99, 0.9, 90), (100, 0.9, 91), (19, 0.95, 19)])
def test_the_sets_threshold_is_the_conformal_order_statistic(rows, coverage, rank):
    sets = PredictionSets(coverage).fit(LOGITS[:rows], LABELS[:rows])
    assert sets(LOGITS[:rows])[torch.arange(rows), LABELS[:rows]].sum() == rank


def test_the_mean_coverage_is_what_theory_says():
    covered = [
        PredictionSets(0.9).fit(LOGITS[chosen], LABELS[chosen])(LOGITS[:4000])[torch.arange(4000), LABELS[:4000]]
        for chosen in draws(100, 200)
    ]
    assert torch.stack(covered).double().mean() == pytest.approx(91 / 101, abs=0.012)


def test_sets_for_each_class_cover_a_class_that_the_model_neglects():
    logits, rare = LOGITS - 3 * torch.eye(1, 5), LABELS == 0
    fit, test = slice(10_000), rare & (torch.arange(len(rare)) >= 10_000)
    pooled, apart = (PredictionSets(0.9, per_class).fit(logits[fit], LABELS[fit]) for per_class in (False, True))
    assert pooled(logits[test])[:, 0].double().mean() < 0.75
    assert apart(logits[test])[:, 0].double().mean() == pytest.approx(0.9, abs=0.025)


def test_sets_agree_with_mapie():
    from mapie.classification import SplitConformalClassifier
    from sklearn.linear_model import LogisticRegression

    x, y = LOGITS[:3000].numpy(), LABELS[:3000].numpy()
    model = LogisticRegression().fit(x[:1000], y[:1000])
    theirs = SplitConformalClassifier(model, confidence_level=0.9).conformalize(x[1000:2000], y[1000:2000])
    ours = PredictionSets(0.9).fit(model.predict_log_proba(x[1000:2000]), y[1000:2000])
    expected, found = theirs.predict_set(x[2000:])[1][..., 0], ours(model.predict_log_proba(x[2000:])).numpy()
    assert not (found & ~expected).any()  # its threshold can be one rank higher
    assert np.mean(found != expected) < 0.002


def test_too_few_rows_give_full_sets_and_a_warning():
    with pytest.warns(UserWarning, match="needs at least 9 labelled rows"):
        assert PredictionSets(0.9).fit(LOGITS[:8], LABELS[:8])(LOGITS).all()
    with pytest.warns(UserWarning, match="1 of the 5 classes are in every set"):
        sets = PredictionSets(0.9, per_class=True).fit(LOGITS[:500], LABELS[:500].masked_fill(LABELS[:500] == 4, -100))
    assert sets(LOGITS).all(0).tolist() == [False] * 4 + [True]


@pytest.mark.parametrize("rule", [AcceptThreshold(0.8), PredictionSets(0.8), PredictionSets(0.8, True)], ids=repr)
def test_a_rule_comes_back_from_its_file(rule, tmp_path):
    with pytest.raises(ValueError, match="not fitted"):
        type(rule)()(LOGITS)
    rule.fit(LOGITS, LABELS).save(tmp_path / "rule.safetensors")
    loaded = type(rule).load(tmp_path / "rule.safetensors")
    assert torch.equal(loaded(LOGITS), rule(LOGITS))
    assert loaded.summary() == rule.summary()
    with pytest.raises(ValueError, match="fitted on 5 classes"):
        loaded(LOGITS[:, :3])
    with pytest.raises(ValueError, match="holds a rule of the kind"):
        ({AcceptThreshold, PredictionSets} - {type(rule)}).pop().load(tmp_path / "rule.safetensors")


def test_one_logit_stands_for_two_classes():
    logit, labels = LOGITS[:, 0], (torch.rand(len(LOGITS)) < LOGITS[:, 0].sigmoid()).long()
    both = torch.stack([torch.zeros_like(logit), logit], 1)
    for kind in (AcceptThreshold, PredictionSets):
        assert torch.equal(kind(0.9).fit(logit, labels)(logit[:, None]), kind(0.9).fit(both, labels)(both))


@pytest.mark.parametrize(
    "make", [lambda: AcceptThreshold(95), lambda: AcceptThreshold(delta=0), lambda: PredictionSets(1)]
)
def test_settings_are_shares(make):
    with pytest.raises(ValueError, match="between 0 and 1"):
        make()


def test_the_guarantees_on_real_scores(shared):
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "decisions.py"))
    logits, labels = benchmark["load"](shared / "logits" / "cifar10_wrn16_4_probs.npz")
    missed, accepted, covered, _ = benchmark["simulate"](logits, labels, rows=1000, draws=100).mean(0)
    assert missed <= binom.ppf(0.99, 100, 0.1) / 100
    assert accepted > 2 / 3 * benchmark["best_in_hindsight"](logits, labels)
    assert covered == pytest.approx(0.9, abs=0.005)


def test_a_joint_rule_keeps_its_precision_with_and_without_the_mask(tmp_path):
    """A fifth of the images show no class, and most of those are unfamiliar."""
    unknown = torch.arange(len(LABELS)) % 5 == 0
    labels, familiar = LABELS.masked_fill(unknown, -1), torch.rand(len(LABELS)) < torch.where(unknown, 0.1, 0.95)
    AcceptThreshold(0.7).fit(LOGITS, labels, familiar=familiar).save(tmp_path / "accept.safetensors")
    accept = AcceptThreshold.load(tmp_path / "accept.safetensors")
    jointly, alone = accept(LOGITS, familiar), accept(LOGITS)
    for accepted in (jointly, alone):
        assert 0.7 < (LOGITS.argmax(1) == labels)[accepted].double().mean() < 0.75
    assert accept.joint
    assert not jointly[~familiar].any()
    assert jointly.sum() > 1.5 * alone.sum()
    assert accept.measured["accepted"] == pytest.approx(jointly.double().mean())


def test_sets_leave_out_images_of_no_class():
    of_no_class, ignored = (LABELS[:500].masked_fill(torch.arange(500) < 100, label) for label in (-1, -100))
    first, second = (PredictionSets().fit(LOGITS[:500], labels) for labels in (of_no_class, ignored))
    assert torch.equal(first(LOGITS), second(LOGITS))


@pytest.mark.parametrize("rule", [AcceptThreshold, PredictionSets])
def test_one_column_of_probabilities_is_not_taken_for_logits(rule):
    with pytest.raises(ValueError, match="probabilities"):
        rule().fit(LOGITS[:500, 0].sigmoid(), LABELS[:500] == 0)
