import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from torch import nn

from fgr_accel import Calibrated, load_calibrated, save_calibrated, threshold
from fgr_accel._core.models import logits_of, weights_digest
from fgr_accel.calibrators import Isotonic, TemperatureScaling, VectorScaling, load_calibrator
from fgr_accel.decisions import AcceptThreshold
from fgr_accel.deployment import Reference, adapt, check
from fgr_accel.deployment._refit import ridge_softmax
from fgr_accel.metrics import ece
from tests.deployment import world
from tests.deployment.world import SKEWED, accuracy, draw, foggy, restyled
from tests.helpers import python
from tests.hub.models import make

pytestmark = pytest.mark.filterwarnings("ignore:The accuracy of")

MODEL, HELD_OUT = world.model(), draw(600, 0)
ONE_CLASS = torch.tensor([1.0, 0, 0, 0])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def calibrated(kind=TemperatureScaling):
    return Calibrated(MODEL, kind().fit(MODEL(HELD_OUT[0]), HELD_OUT[1]), labels=list("abcd"))


def error(model, features, labels):
    return ece(model(features), labels, from_logits=True)


def faded(rows, seed, shares=world.EVEN):
    """The classes are much harder to tell apart, and features that the model ignores show that something changed."""
    features, labels = draw(rows, seed, shares)
    features[:, 4:] += 1.5
    return features - 0.65 * world.MEANS[labels], labels


def harmless(rows, seed, shares=world.EVEN):
    """Only features that the model ignores have changed."""
    features, labels = draw(rows, seed, shares)
    features[:, 4:] += 1.5
    return features, labels


def stated(model):
    return model._record.results["adaptation"]


@pytest.fixture(scope="module")
def reference():
    return Reference().fit(MODEL, [HELD_OUT])


@pytest.mark.parametrize("kind", [TemperatureScaling, VectorScaling, Isotonic])
def test_by_default_only_the_confidence_of_the_changed_images_falls(kind, reference):
    model, test, old, before = calibrated(kind), faded(4000, 2), draw(4000, 3), weights_digest(MODEL)
    adapted = adapt(model, reference, [faded(500, 1)[0]])
    assert torch.equal(adapted(test[0]).argmax(1), model(test[0]).argmax(1))
    assert error(model, *test) > 0.2
    assert error(adapted, *test) < error(model, *test) - 0.04
    assert (adapted(old[0]) == model(old[0])).all(1).float().mean() > 0.97
    assert error(adapted, *old) < error(model, *old) + 0.01
    assert (weights_digest(MODEL), adapted.labels) == (before, list("abcd"))


def test_adapt_acts_on_the_estimate_that_check_reports(reference):
    model, (features, _) = calibrated(), faded(500, 1)
    verdict, adapted = check(model, reference, [features]), adapt(model, reference, [features])
    assert float(adapted(features).exp().amax(1).mean()) == pytest.approx(verdict.accuracy, abs=0.02)
    assert stated(adapted)["accuracy"][0] == pytest.approx(list(verdict.accuracy_range))
    assert verdict.accuracy_range.low < verdict.accuracy < verdict.accuracy_range.high
    assert "50 labelled images" in adapted.summary()


@pytest.mark.parametrize("keep_predictions", [True, False])
@pytest.mark.parametrize("shares", [world.EVEN, SKEWED, ONE_CLASS], ids=["even", "skewed", "one class"])
@pytest.mark.parametrize("changed", [0.3, 1.0])
def test_a_change_that_costs_nothing_is_not_made_to_cost(changed, shares, keep_predictions, reference):
    def mixed(rows, seed):
        parts = harmless(int(changed * rows), seed, shares), draw(rows - int(changed * rows) + 1, seed + 1, shares)
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    model, test = calibrated(), mixed(4000, 3)
    adapted = adapt(model, reference, [mixed(500, 1)[0]], keep_predictions=keep_predictions)
    assert error(adapted, *test) < error(model, *test) + 0.03
    assert accuracy(adapted, *test) > accuracy(model, *test) - 0.03


@pytest.mark.parametrize("stands_out", [False, True])
def test_without_labels_a_common_move_is_taken_back(stands_out, reference):
    """Where single images show that they have moved, the old ones are spared. Otherwise the cost is stated."""
    model, old, (features, labels) = calibrated(), draw(4000, 2), foggy(4500, 1)
    features[:, 4:] += 1 if stands_out else -0.2
    adapted, test = adapt(model, reference, [features[:500]], keep_predictions=False), (features[500:], labels[500:])
    assert accuracy(model, *test) < 0.6
    assert accuracy(adapted, *test) > accuracy(model, *old) - 0.03
    assert error(adapted, *test) < 0.06
    assert (accuracy(adapted, *old) > accuracy(model, *old) - 0.01) == stands_out
    assert stated(adapted)["old_accuracy"][1] == pytest.approx(accuracy(adapted, *old), abs=0.06)


@pytest.mark.parametrize("options", [{"prior_shift": True}, {"keep_predictions": False}])
def test_a_new_prevalence_gives_the_bayes_classifier_for_it(options, reference):
    adapted, (features, _) = adapt(calibrated(), reference, [draw(2000, 1, SKEWED)], **options), draw(2000, 2, SKEWED)
    assert adapted.calibrator.prevalence.tolist() == pytest.approx((SKEWED / SKEWED.sum()).tolist(), abs=0.03)
    assert (adapted(features).exp() - (world.model(1.0)(features) + SKEWED.log()).softmax(1)).abs().mean() < 0.02


def test_a_prior_shift_is_refused_where_it_would_be_wrong(reference):
    with pytest.raises(ValueError, match="50 labelled images would settle"):
        adapt(MODEL, reference, [foggy(500, 1)], prior_shift=True)
    with pytest.raises(ValueError, match="Leave out --prior-shift"):
        adapt(MODEL, reference, [draw(500, 1)], prior_shift=True, keep_predictions=True)


def test_a_few_labels_repair_what_the_images_cannot_show_and_the_cost_is_stated(reference):
    few, test, old = restyled(60, 3), restyled(4000, 2), draw(4000, 2)
    adapted = adapt(MODEL, reference, iter([restyled(500, 1)]), labelled=iter([few]))
    assert accuracy(adapted, *test) > 0.62
    assert error(adapted, *test) < 0.12
    (before, *_), (_, low, high) = stated(adapted)["accuracy"]
    assert before == pytest.approx(accuracy(MODEL, *few))
    assert low < accuracy(adapted, *test) < high
    assert stated(adapted)["commonest_class"] == pytest.approx(float(few[1].bincount().max()) / 60)
    assert stated(adapted)["old_accuracy"][1] == pytest.approx(accuracy(adapted, *old), abs=0.08)
    assert "the accuracy may fall" in adapted.summary()
    measured = adapt(MODEL, reference, [restyled(500, 1)], labelled=[few], old_images=[draw(300, 5)])
    expected = [accuracy(one, *draw(300, 5)) for one in (MODEL, measured)]
    assert stated(measured)["old_accuracy"] == pytest.approx(expected)


def test_labels_do_not_undo_a_repair_that_they_agree_with():
    for seed in range(3):
        torch.manual_seed(seed)
        model, labels = nn.Linear(8, 1), torch.arange(600) % 2
        model.load_state_dict({"weight": torch.eye(1, 8), "bias": torch.zeros(1)})
        images = torch.randn(600, 8) + torch.eye(1, 8) * (4 * labels[:, None] - 2)
        own, shifted = Reference().fit(model, [(images[:300], labels[:300])]), images[300:] + 3
        adapted = adapt(model, own, [shifted], labelled=[(shifted[:50], labels[300:350])])
        assert accuracy(adapted, shifted, labels[300:]) > 0.95


def test_a_few_images_that_changed_much_lower_the_estimate(reference):
    features = torch.cat([faded(100, 1)[0], draw(900, 2)[0]])
    adapted = adapt(calibrated(), reference, [features])
    assert (adapted(features).amax(1) < calibrated()(features).amax(1))[:100].float().mean() > 0.9


def test_labels_that_keep_the_predictions_settle_the_confidence(reference):
    model, test = calibrated(), foggy(4000, 2)
    adapted = adapt(model, reference, [foggy(500, 1)], labelled=[foggy(100, 3)], keep_predictions=True)
    assert torch.equal(adapted(test[0]).argmax(1), model(test[0]).argmax(1))
    assert error(adapted, *test) < 0.5 * error(model, *test)


@pytest.mark.parametrize("labels", [0, 50])
def test_unchanged_traffic_changes_nothing_and_keeps_the_rules(labels, reference):
    model = calibrated()
    model.accept = AcceptThreshold(0.9).fit(model(HELD_OUT[0]), HELD_OUT[1])
    for seed in range(3):
        adapted = adapt(model, reference, [draw(300, 10 + seed)], labelled=[draw(50, 40 + seed)] if labels else None)
        assert torch.equal(adapted(HELD_OUT[0]), model(HELD_OUT[0]))
        assert adapted.accept is not None


def test_the_result_can_be_checked_and_given_a_threshold_but_not_adapted_again(reference):
    model = calibrated()
    model.accept = AcceptThreshold(0.9).fit(model(HELD_OUT[0]), HELD_OUT[1])
    adapted = adapt(model, reference, [harmless(500, 1)])
    assert adapted.accept is None
    again, back = (check(adapted, adapted.reference, [traffic]) for traffic in (harmless(500, 2), draw(500, 2)))
    assert (again.kind, back.kind) == ("unchanged", "images")
    assert threshold(adapted, [harmless(1000, 3)], precision=0.9).decide(harmless(500, 4)[0]).accepted.sum() > 150
    assert "copied as it is" in adapt(adapted, adapted.reference, [harmless(500, 2)]).summary()
    with pytest.raises(ValueError, match="adapted before"):
        adapt(adapted, adapted.reference, [draw(500, 2)])
    refitted = adapt(model, reference, [restyled(500, 1)], labelled=[restyled(60, 3)])
    with pytest.raises(ValueError, match="adapted before"):
        adapt(refitted, reference, [foggy(500, 2)])


@pytest.mark.parametrize("kind", [TemperatureScaling, VectorScaling])
def test_a_fold_gives_one_temperature_for_all(kind, reference, tmp_path):
    model, (features, _) = calibrated(kind), faded(500, 1)
    adapted, linear = (adapt(model, reference, [features], foldable=foldable) for foldable in (False, True))
    assert torch.equal(linear(features).argmax(1), model(features).argmax(1))
    assert abs((linear(features).exp().amax(1) - adapted(features).exp().amax(1)).mean()) < 1e-3
    adapted.calibrator.save(tmp_path / "calibrator.safetensors")
    loaded = Calibrated(MODEL, load_calibrator(tmp_path))
    torch.testing.assert_close(loaded(features), adapted(features))
    torch.testing.assert_close(loaded.calibrator.for_folding()(MODEL(features)), linear(features))


def test_a_reference_of_version_1_gives_one_cautious_temperature():
    model = load_calibrated(Path(__file__).parents[1] / "formats" / "attachments-1", model=world.model())
    adapted, test = adapt(model, model.reference, [faded(500, 1)]), faded(2000, 2)
    assert adapted.calibrator.kind == "temperature"
    assert error(adapted, *test) < error(model, *test)
    mostly_one = harmless(2000, 2, ONE_CLASS)
    assert error(adapt(model, model.reference, [mostly_one]), *mostly_one) < error(model, *mostly_one) + 0.03
    refitted = adapt(model, model.reference, [restyled(500, 1)], labelled=[restyled(60, 3)])
    assert accuracy(refitted, *restyled(2000, 2)) > 0.62


def test_the_refit_is_a_ridge_logistic_regression():
    features, labels = draw(80, 0)
    features = features @ torch.linalg.svd(features).Vh.T / features.norm(dim=1).mean()
    masks = torch.arange(80) >= torch.tensor([[0], [20]])
    for mask, found in zip(masks, ridge_softmax(features, torch.zeros(80, 4), labels, masks, 0.2), strict=True):
        oracle = LogisticRegression(C=1 / (2 * 0.2), fit_intercept=False, tol=1e-8)
        np.testing.assert_allclose(found.T, oracle.fit(features[mask].double(), labels[mask]).coef_, atol=0.02)


def stripes(rows, seed):
    """Four classes, each with a bright row of its own."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (rows,), generator=generator)
    images = 2 * torch.eye(4)[labels].repeat(1, 2)[:, None, :, None] + torch.randn(rows, 3, 8, 8, generator=generator)
    return images, labels


def test_labels_choose_the_normalisation_layers_where_the_head_cannot_help():
    """The images get so dark that every unit is off, and the last layer has nothing to work with."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(512, 4)).eval()
    network[0].weight.abs_()
    images, labels = stripes(400, 0)
    network[4].weight.copy_(torch.linalg.lstsq(network[:4](images), 6 * torch.eye(4)[labels], rcond=0.05).solution.T)
    reference, (images, labels) = Reference().fit(network, [stripes(200, 1)]), stripes(700, 2)
    dark, order = 0.5 * images - 6, labels[:300].argsort()
    adapted = adapt(network, reference, dark[order].split(50), labelled=[(dark[:40], labels[:40])])
    assert accuracy(network, dark[300:], labels[300:]) < 0.35
    assert accuracy(adapted, dark[300:], labels[300:]) > accuracy(network, images[300:], labels[300:]) - 0.03
    assert "normalisation layers" in stated(adapted)["fitted"]
    assert adapted.calibrator.kind == "temperature"
    assert stated(adapted)["old_accuracy"][1] == pytest.approx(accuracy(adapted, images, labels), abs=0.35)
    assert not check(adapted, adapted.reference, [dark[300:]]).changed
    assert len(np.unique(adapted.digests.calibrated)) == 300


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("framework", "outputs"), [("timm", 3), ("timm", 1), ("transformers", 3), ("distilled", 3), ("conv head", 3)]
)
def test_every_kind_of_head_adapts_and_is_served_as_a_plain_network(framework, outputs, tmp_path):
    torch.manual_seed(0)
    model, preprocessing = make(framework, outputs)
    images, labels = torch.randn(120, 3, 16, 16), torch.arange(120) % max(outputs, 2)
    reference = Reference().fit(model, [(images[:60], labels[:60])])
    traffic = images[60:] + 8 * torch.eye(3)[labels[60:], :, None, None]
    adapted = adapt(model, reference, [traffic], labelled=[(traffic, labels[60:])])
    assert accuracy(adapted, traffic, labels[60:]) > 0.9
    save_calibrated(
        adapted.model, adapted.calibrator, tmp_path, preprocessing=preprocessing, reference=adapted.reference
    )
    loaded = load_calibrated(tmp_path)
    assert not check(loaded, loaded.reference, [traffic + 1e-3]).changed  # not the very images
    assert len(np.unique(loaded.digests.calibrated)) == 60
    assert "Always answering their commonest class" in (tmp_path / "README.md").read_text("utf-8")
    assert json.loads((tmp_path / "calibration.json").read_text())["folded"]
    if framework != "transformers":  # its files have other names for the weights
        model.load_state_dict(load_file(tmp_path / "model.safetensors"))
        plain = logits_of(model(traffic))
        plain = torch.cat([torch.zeros_like(plain), plain], 1) if outputs == 1 else plain
        torch.testing.assert_close(plain.softmax(1), adapted(traffic).exp(), atol=2e-3, rtol=0)


def test_its_calibrator_loads_in_a_process_that_imported_only_the_calibrators(reference, tmp_path):
    adapt(world.model(), reference, [foggy(300, 2)[0]]).calibrator.save(tmp_path / "calibrator.safetensors")
    script = "import sys; from fgr_accel.calibrators import load_calibrator; print(load_calibrator(sys.argv[1]).kind)"
    assert python("-c", script, tmp_path).split() == ["changed_images"]


def test_adapting_without_labels_does_not_make_check_surer_of_the_accuracy(reference, tmp_path):
    model, traffic = calibrated(TemperatureScaling), [faded(500, 1)[0]]
    before = check(model, reference, traffic).accuracy_range
    adapt(model, reference, traffic).save(tmp_path)
    adapted = load_calibrated(tmp_path, model=world.model())
    after = check(adapted, adapted.reference, [faded(500, 4)[0]], min_accuracy=before.low + 0.01)
    assert after.accuracy_range.low <= before.low + 1e-6
    assert (after.kind, after.status) == ("unchanged", 6)
