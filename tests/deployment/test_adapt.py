import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from fgr_accel import Calibrated, load_calibrated, save_calibrated
from fgr_accel._core.models import logits_of, weights_digest
from fgr_accel.calibrators import Isotonic, TemperatureScaling, VectorScaling
from fgr_accel.decisions import AcceptThreshold
from fgr_accel.deployment import Reference, adapt, check
from fgr_accel.deployment._refit import _ridge_softmax
from fgr_accel.hub import load_checkpoint
from fgr_accel.metrics import ece
from tests.deployment import world
from tests.deployment.world import SKEWED, accuracy, draw, foggy, restyled
from tests.hub.models import make

MODEL, HELD_OUT = world.model(), draw(600, 0)


def calibrated(kind=TemperatureScaling):
    return Calibrated(MODEL, kind().fit(MODEL(HELD_OUT[0]), HELD_OUT[1]), labels=list("abcd"))


def error(model, features, labels):
    return ece(model(features), labels, from_logits=True)


@pytest.fixture(scope="module")
def reference():
    return Reference().fit(MODEL, [HELD_OUT])


@pytest.mark.parametrize("kind", [None, TemperatureScaling, VectorScaling])
def test_by_default_only_the_confidence_changes(kind, reference):
    model, test, before = MODEL if kind is None else calibrated(kind), foggy(4000, 2), weights_digest(MODEL)
    adapted = adapt(model, reference, [foggy(500, 1)])
    assert torch.equal(adapted(test[0]).argmax(1), model(test[0]).argmax(1))
    oracle = Calibrated(model, TemperatureScaling().fit(model(test[0]), test[1]))
    assert error(model, *test) > 0.2
    assert error(adapted, *test) < error(oracle, *test) + 0.03
    assert weights_digest(MODEL) == before
    assert adapted.labels == list("0123" if kind is None else "abcd")


def test_a_calibrator_that_is_not_linear_is_replaced_with_a_warning(reference):
    with pytest.warns(UserWarning, match="replaces the isotonic calibrator"):
        adapt(calibrated(Isotonic), reference, [foggy(500, 1)])


def test_without_labels_the_head_recovers_from_a_common_move(reference):
    adapted, test = adapt(MODEL, reference, [foggy(500, 1)], keep_predictions=False), foggy(4000, 2)
    assert accuracy(MODEL, *test) < 0.6
    assert accuracy(adapted, *test) > accuracy(MODEL, *draw(4000, 2)) - 0.03
    assert error(adapted, *test) < 0.06


def test_moved_class_shares_give_the_bayes_classifier_for_them(reference):
    adapted = adapt(calibrated(), reference, [draw(2000, 1, SKEWED)], keep_predictions=False)
    features, _ = draw(2000, 2, SKEWED)
    bayes = (world.model(1.0)(features) + SKEWED.log()).softmax(1)
    assert (adapted(features).exp() - bayes).abs().mean() < 0.015


def test_a_few_labels_repair_what_the_images_cannot_show(reference):
    traffic, few, test = [restyled(500, 1)], [restyled(60, 3)], restyled(4000, 2)
    assert accuracy(adapt(MODEL, reference, traffic, keep_predictions=False), *test) < 0.5
    adapted = adapt(MODEL, reference, traffic, keep_predictions=False, labelled=few)
    assert accuracy(adapted, *test) > 0.62
    assert error(adapted, *test) < 0.12


@pytest.mark.parametrize("shares", [world.EVEN, SKEWED], ids=["even", "skewed"])
@pytest.mark.parametrize("labels", [0, 50])
@pytest.mark.parametrize("keep_predictions", [True, False])
def test_unshifted_images_come_to_no_harm(keep_predictions, labels, shares, reference):
    model, test, harms = calibrated(), draw(8000, 2, shares), []
    for seed in range(12):  # enough for the mean to weigh a false alarm, which costs several points, by its rate
        few = [draw(labels, 40 + seed, shares)] if labels else None
        adapted = adapt(
            model, reference, [draw(500, 10 + seed, shares)], keep_predictions=keep_predictions, labelled=few
        )
        harms.append([accuracy(model, *test) - accuracy(adapted, *test), error(adapted, *test) - error(model, *test)])
    assert np.mean(harms, 0).max() < 0.01


def test_the_result_knows_its_new_traffic_and_has_lost_its_guarantees(reference):
    model = calibrated()
    model.accept = AcceptThreshold(0.9).fit(model(HELD_OUT[0]), HELD_OUT[1])
    assert adapt(model, reference, [draw(500, 1)]).accept is not None
    adapted = adapt(model, reference, [foggy(500, 1)], keep_predictions=False)
    assert adapted.accept is None
    again, back = (check(adapted, adapted.reference, [traffic]) for traffic in (foggy(500, 2), draw(500, 2)))
    assert (again.kind, back.kind) == ("unchanged", "images")
    assert "an estimated" in str(again)
    with pytest.warns(UserWarning, match="adapted before"):
        adapt(adapted, adapted.reference, [draw(500, 2)])


def test_the_refit_is_a_ridge_logistic_regression():
    features, labels = draw(80, 0)
    expected = LogisticRegression(C=1 / (2 * 0.3), fit_intercept=False, tol=1e-8).fit(features.double(), labels).coef_
    found = _ridge_softmax(features, torch.zeros(80, 4), torch.eye(4)[labels], 0.3)
    np.testing.assert_allclose(found.T, expected, atol=0.01)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("host", "outputs"), [("timm", 3), ("timm", 1), ("transformers", 3), ("distilled", 3), ("conv head", 3)]
)
def test_every_kind_of_head_adapts_folds_and_keeps_its_reference(host, outputs, tmp_path):
    model, preprocessing = make(host, outputs)
    images, labels = torch.randn(120, 3, 16, 16), torch.arange(120) % max(outputs, 2)
    reference = Reference().fit(model, [(images[:60], labels[:60])])
    traffic = images[60:] + 8 * torch.eye(3)[labels[60:], :, None, None]
    adapted = adapt(model, reference, [traffic], keep_predictions=False, labelled=[(traffic, labels[60:])])
    assert accuracy(adapted, traffic, labels[60:]) > 0.9
    options = {"fold": True, "preprocessing": preprocessing, "reference": adapted.reference}
    save_calibrated(adapted.model, adapted.calibrator, tmp_path, **options)
    plain = logits_of(load_checkpoint(tmp_path).model(traffic))
    plain = torch.cat([torch.zeros_like(plain), plain], 1) if outputs == 1 else plain
    torch.testing.assert_close(plain.softmax(1), adapted(traffic).exp(), atol=2e-3, rtol=0)
    folded = load_calibrated(tmp_path)
    assert not check(folded, folded.reference, [traffic]).changed
    again = adapt(folded, folded.reference, [images])
    assert torch.equal(again(images).argmax(1), folded(images).argmax(1))


def test_a_prior_shift_is_for_moved_class_shares_alone(reference):
    model, test = calibrated(), draw(4000, 2, SKEWED)
    adapted = adapt(model, reference, [draw(2000, 1, SKEWED)], prior_shift=True)
    assert adapted.calibrator.prevalence.tolist() == pytest.approx((SKEWED / SKEWED.sum()).tolist(), abs=0.03)
    truth = (test[0] @ world.MEANS.T + SKEWED.log()).softmax(1)
    assert (adapted(test[0]).exp() - truth).abs().mean() < 0.3 * (model(test[0]).exp() - truth).abs().mean()
    with pytest.raises(ValueError, match="not only the class shares"):
        adapt(model, reference, [foggy(500, 1)], prior_shift=True)
