import numpy as np
import pytest
import torch
from scipy.optimize import minimize, minimize_scalar
from sklearn.calibration import _sigmoid_calibration

from fgr_accel import metrics
from fgr_accel.calibrators import PlattScaling, PriorShift, TemperatureScaling, cross_validate, load_calibrator
from fgr_accel.calibrators._auto import compare_calibrators
from fgr_accel.predictions import Predictions
from tests.helpers import risks, synthetic

LOGITS, LABELS = risks(3000)
NEW, NEW_LABELS = risks(20_000, seed=1)


@pytest.mark.parametrize("rows", [12, 3000])
def test_binary_platt_is_that_of_scikit_learn(rows):
    slope, intercept = _sigmoid_calibration(LOGITS[:rows, 0].numpy(), LABELS[:rows, 0].numpy())
    for scores, from_logits in ((LOGITS[:rows, 0], True), (LOGITS[:rows, 0].sigmoid(), False)):
        calibrator = PlattScaling().fit(scores, LABELS[:rows, 0], from_logits=from_logits)
        assert [float(calibrator.scale), float(calibrator.bias)] == pytest.approx([-slope, -intercept], abs=1e-4)


def test_auto_takes_platt_for_a_biased_risk_and_never_for_more_classes():
    assert compare_calibrators(Predictions(logits=LOGITS[:400, 3], labels=LABELS[:400, 3])).chosen.info.name == "platt"
    logits, labels = synthetic(60)
    assert "platt" not in [
        trial.info.name for trial in compare_calibrators(Predictions(logits=logits, labels=labels)).trials
    ]


def test_reversed_scores_are_not_turned_round_in_silence():
    with pytest.raises(ValueError, match="predicts 0 as 1, 1 as 0"):
        PlattScaling().fit(-LOGITS[:, 0], LABELS[:, 0])


def test_each_label_is_repaired_and_survives_saving(tmp_path):
    calibrator = PlattScaling("multilabel").fit(LOGITS, LABELS)
    probs = calibrator.predict_proba(NEW)
    before = metrics.ece(NEW, NEW_LABELS, from_logits=True, task="multilabel")
    assert metrics.ece(probs, NEW_LABELS, task="multilabel") < before / 5
    calibrator.save(tmp_path / "c.safetensors")
    loaded = load_calibrator(tmp_path / "c.safetensors")
    assert torch.equal(loaded(NEW).exp(), probs)
    assert torch.allclose(loaded.predict_proba(NEW.sigmoid(), from_logits=False), probs)
    held_out = cross_validate(calibrator, Predictions(logits=LOGITS, labels=LABELS, task="multilabel"))
    assert torch.allclose(held_out.logits.sigmoid(), calibrator.predict_proba(LOGITS), atol=0.1)


def test_a_label_is_fitted_under_its_prior_and_one_outcome_takes_the_shared_pair():
    logits, labels = LOGITS[:200], LABELS[:200].index_fill(1, torch.tensor([0]), 0)
    with pytest.warns(UserWarning, match=r"columns \[0\]"):
        calibrator = PlattScaling("multilabel").fit(logits, labels)
    shared = -np.array(_sigmoid_calibration(logits.flatten().numpy(), labels.flatten().numpy()))
    pairs = torch.stack([calibrator.scale, calibrator.bias], 1).numpy()

    def loss(pair):
        z = pair[0] * logits[:, 3].numpy() + pair[1]
        prior = (((pair - shared) / [0.3 * shared[0], 1.5]) ** 2).sum() / 2
        return (np.logaddexp(0, z) - labels[:, 3].numpy() * z).sum() + prior

    assert pairs[0] == pytest.approx(shared, abs=1e-4)
    assert pairs[3] == pytest.approx(minimize(loss, shared).x, abs=1e-3)


def test_shrinking_helps_rare_labels():
    shrunk, alone = [], []
    for seed in range(10):
        logits, labels = risks(150, seed=seed + 2)
        both = PlattScaling("multilabel").fit(logits, labels).predict_proba(NEW)[:, 3]
        single = PlattScaling().fit(logits[:, 3], labels[:, 3]).predict_proba(NEW[:, 3])
        shrunk.append(metrics.nll(both, NEW_LABELS[:, 3], task="binary"))
        alone.append(metrics.nll(single, NEW_LABELS[:, 3], task="binary"))
    assert np.mean(shrunk) < np.mean(alone)


def thinned(logits, labels, kept):
    rows = torch.rand(len(labels)) < torch.tensor(kept)[labels]
    return logits[rows], labels[rows]


@pytest.mark.parametrize("given", [True, False])
def test_a_prior_shift_recovers_the_true_probabilities(given):
    logits, labels = synthetic(20_000, 3)
    new, new_labels = thinned(*synthetic(30_000, 3, seed=1), [1, 0.3, 0.05])
    shares = np.array([1, 0.3, 0.05]) / 1.35
    calibrator = PriorShift(shares if given else None).fit(
        logits + torch.arange(3), labels, unlabelled=None if given else new + torch.arange(3)
    )
    truth = (new / 2 + torch.tensor(shares).log()).softmax(1)
    assert (calibrator.predict_proba(new + torch.arange(3)) - truth).abs().mean() < 0.006
    assert calibrator.prevalence.tolist() == pytest.approx((new_labels.bincount() / len(new)).tolist(), abs=0.01)


def test_em_maximises_the_likelihood():
    logits, labels = synthetic(3000, 2)
    new, _ = thinned(*synthetic(3000, 2, seed=1), [1, 0.1])
    source = PriorShift().fit(logits, labels)
    ratios, old = (source.predict_proba(new) / source.prevalence).numpy(), source.prevalence.numpy()

    def loss(share):  # with the two added rows
        shares = np.array([1 - share, share])
        return -np.log(ratios @ shares).sum() - 2 * old @ np.log(shares)

    best = minimize_scalar(loss, bounds=(1e-6, 1 - 1e-6), options={"xatol": 1e-9}).x
    assert float(PriorShift().fit(logits, labels, unlabelled=new).prevalence[1]) == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PlattScaling().fit(*synthetic()), "two classes"),
        (lambda: PlattScaling("multiclass"), "task must be"),
        (lambda: PriorShift(2), "such as 0.02"),
        (lambda: PriorShift([0.5, 0.2]), "sum of 1"),
        (lambda: PriorShift(0.1).fit(*synthetic()), "2 values, but the scores have 5"),
        (lambda: PriorShift(0.1).fit(LOGITS[:, 0], LABELS[:, 0], unlabelled=NEW[:, 0]), "not both"),
        (lambda: PriorShift().fit(LOGITS[:, 0], 0 * LABELS[:, 0]), "class 1 has none"),
        (lambda: TemperatureScaling().fit(LOGITS, LABELS), "multilabel"),
        (
            lambda: cross_validate(TemperatureScaling(), Predictions(logits=LOGITS, labels=LABELS, task="multilabel")),
            "PlattScaling",
        ),
    ],
)
def test_bad_input_names_its_cure(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_prior_shift_takes_about_as_many_passes_for_many_classes_as_for_few(monkeypatch):
    passes = []
    monkeypatch.setattr("fgr_accel.calibrators._prior_shift.row_blocks", lambda _: passes.append(1) or [slice(None)])
    for classes in (10, 300):
        passes.clear()
        labels = torch.arange(600) % classes
        logits = 6 * (torch.randn(600, classes) + 3 * torch.eye(classes)[labels]) + torch.randn(classes)
        probs = PriorShift().fit(logits, labels).predict_proba(logits)
        assert len(passes) < 100
        assert (probs.sum(0) - 600 / classes).abs().max() < 0.1  # as at the NLL's minimum, but for the weak pull
