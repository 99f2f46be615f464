import gc

import pytest
import torch
from scipy.stats import beta
from torch import nn

from fgr_accel import Calibrated
from fgr_accel.calibrators import TemperatureScaling, VectorScaling
from fgr_accel.decisions import AcceptThreshold, PredictionSets
from fgr_accel.deployment import Reference, adapt, check
from fgr_accel.reference import _sample
from fgr_accel.reference._sample import Sample
from tests.deployment import world
from tests.deployment.world import SKEWED, accuracy, draw, foggy

MODEL = world.model()


@pytest.fixture(scope="module")
def reference():
    return Reference().fit(MODEL, [draw(600, 0)])


@pytest.mark.parametrize(("held_out", "traffic"), [(40, 60), (300, 500), (60, 2000)])
def test_false_alarms_are_rare(held_out, traffic):
    references = [Reference().fit(MODEL, [draw(held_out, seed)]) for seed in range(25)]
    even = [check(MODEL, one, [draw(traffic, 100 + seed)]).changed for seed, one in enumerate(references)]
    skewed = [check(MODEL, one, [draw(traffic, 200 + seed, SKEWED)]).kind for seed, one in enumerate(references)]
    assert sum(even) <= 2
    assert skewed.count("images") <= 2


def test_many_folders_share_one_rate_of_false_alarms(reference):
    features, _ = draw(400, 1)
    first = next(n for n in range(1, 99) if check(MODEL, reference, [partly_changed(features, n)]).changed)
    weeks = {f"week {week}": [draw(400, week)[0]] for week in range(2, 12)} | {
        "last": [partly_changed(features, first)]
    }
    verdict = check(MODEL, reference, weeks)
    assert (verdict.status, verdict.images, list(verdict.parts)) == (0, 4400, list(weeks))
    verdict = check(MODEL, reference, weeks | {"last": [partly_changed(features, 60)]})
    assert (verdict.status, verdict.parts["last"].kind) == (4, "images")
    assert set(verdict.unfamiliar[:60]) == set(range(4000, 4060))


def partly_changed(features, count):
    """The first rows move far in a way that changes no answer, half of them each way, so that the mean stays."""
    changed = features.clone()
    changed[:count, 8:] += 3 * (-1) ** torch.arange(count)[:, None]
    return changed


@pytest.mark.parametrize("count", [50, 100, 300])
def test_a_partial_change_is_measured_and_listed(count, reference):
    verdict = check(MODEL, reference, partly_changed(draw(500, 1)[0], count).split(64))
    assert verdict.kind == "images"
    assert verdict.changed_share == pytest.approx(count / 500, abs=0.06)
    assert verdict.changed_share_interval.low < count / 500 < verdict.changed_share_interval.high
    assert set(verdict.unfamiliar[:count]) == set(range(count))
    assert len(verdict.unfamiliar) < count + 50
    assert min(verdict.ordinary) >= count


def test_objects_that_fit_no_class_are_a_change(reference):
    features, _ = draw(500, 1)
    features[:150, :4] = 0.55 + 0.3 * torch.randn(150, 4)
    assert check(MODEL, reference, [features]).kind == "images"


def test_an_unchanged_verdict_says_what_it_could_have_missed(reference):
    few, many = (check(MODEL, reference, [draw(rows, 1)]) for rows in (60, 3000))
    assert (few.changed_share, many.changed_share) == (0, 0)
    assert few.changed_share_interval.high > many.changed_share_interval.high > 0.03
    assert f"up to {many.changed_share_interval.high:.0%} of the images could have been missed" in str(many)


def test_one_extreme_image_neither_hides_nor_makes_a_change(reference):
    for features, kind in ((draw(300, 1)[0], "unchanged"), (draw(300, 1)[0] + 0.3, "images")):
        features[0] *= 1e4
        verdict = check(MODEL, reference, [features])
        assert (verdict.kind, verdict.unfamiliar[0]) == (kind, 0)


@pytest.mark.parametrize(
    ("before", "now"),
    [([32, 32, 32, 4], [25, 25, 25, 25]), ([33, 33, 33, 0], [25, 25, 25, 25]), ([33, 33, 33, 0], [60, 20, 20, 0])],
    ids=["rare", "lacking", "in neither"],
)
def test_the_prevalence_of_a_class_that_the_reference_hardly_has(before, now):
    reference = Reference().fit(MODEL, [draw(2000, 0, torch.tensor(before).float())])
    verdict = check(MODEL, reference, [draw(2000, 1, torch.tensor(now).float())])
    assert verdict.kind == "class_shares"
    assert verdict.class_shares == pytest.approx([share / 100 for share in now], abs=0.07)


def test_the_accuracy_is_that_of_the_model_with_its_calibrator():
    biased, (features, labels) = world.model(), draw(600, 0)
    biased.bias[0] = -20
    model = Calibrated(biased, VectorScaling().fit(biased(features), labels))
    verdict, truth = check(model, Reference().fit(model, [(features, labels)]), [draw(999, 1)]), 0.86
    assert accuracy(biased, features, labels) < truth - 0.1
    assert (verdict.accuracy, verdict.reference_accuracy) == pytest.approx((truth, truth), abs=0.04)


@pytest.mark.parametrize(
    ("traffic", "kind"),
    [(draw(2000, 1), "unchanged"), (draw(2000, 1, SKEWED), "class_shares"), (foggy(2000, 1), "images")],
)
def test_the_kind_of_change_and_the_accuracy(reference, traffic, kind):
    verdict = check(MODEL, reference, [traffic[0]])
    assert (verdict.kind, verdict.changed, verdict.images) == (kind, kind != "unchanged", 2000)
    assert verdict.accuracy == pytest.approx(accuracy(MODEL, *traffic), abs=0.04)
    assert verdict.confidence == pytest.approx(float(MODEL(traffic[0]).softmax(1).amax(1).mean()))
    assert "estimate" in str(verdict)
    if kind == "class_shares":
        assert verdict.class_shares == pytest.approx((SKEWED / SKEWED.sum()).tolist(), abs=0.04)
        assert "0 from 2" in str(verdict)


def test_labels_and_batching_do_not_matter_and_the_order_hardly(reference):
    features, labels = foggy(900, 1)
    verdict = check(MODEL, reference, [features])
    nonsense = [(part, ["no label"] * len(part)) for part in features.split(64)]
    assert check(MODEL, reference, nonsense).accuracy == pytest.approx(verdict.accuracy, abs=1e-5)
    by_class = check(MODEL, reference, features[labels.argsort()].split(64))
    assert by_class.accuracy == pytest.approx(verdict.accuracy, abs=0.015)
    assert len(set(labels.sort().values[by_class.to_label].tolist())) == 4
    assert len(set(by_class.to_label)) == 50


def test_the_most_unusual_images_come_first(reference):
    features, _ = draw(500, 1)
    features[[7, 300], 10:] += torch.tensor([[3.0], [5.0]])
    assert check(MODEL, reference, features.split(64)).unusual[:2] == [300, 7]


def test_labels_give_the_exact_interval(reference):
    features, labels = foggy(500, 1)
    right = int((MODEL(features[:50]).argmax(1) == labels[:50]).sum())
    measured = check(MODEL, reference, [features], labelled=[(features[:50], labels[:50])]).measured_accuracy
    assert measured == pytest.approx(
        (right / 50, beta.ppf(0.025, right, 51 - right), beta.ppf(0.975, right + 1, 50 - right))
    )


def with_rules(features, labels, per_class=True):
    model = Calibrated(MODEL, TemperatureScaling().fit(MODEL(features), labels))
    model.accept = AcceptThreshold(0.9).fit(model(features), labels)
    model.sets = PredictionSets(per_class=per_class).fit(model(features), labels)
    return model


def test_which_guarantees_survive(reference):
    model = with_rules(*draw(1000, 5))
    verdicts = [check(model, reference, [traffic]) for traffic in (draw(500, 1), draw(500, 1, SKEWED), foggy(500, 1))]
    assert [(one.threshold_holds, one.sets_hold) for one in verdicts] == [(True, True), (False, True), (False, False)]
    assert [one.status for one in verdicts] == [0, 3, 4]
    assert "accept threshold has no guarantee" in str(verdicts[2])


@pytest.mark.parametrize("own", ["other classes", "easy images"])
def test_a_rule_is_tied_to_the_images_of_its_fit(own, reference):
    features, labels = draw(1000, 5, SKEWED if own == "other classes" else world.EVEN)
    if own == "easy images":
        features = features + 0.25 * world.MEANS[labels]
    verdict = check(with_rules(features, labels, per_class=False), reference, [draw(1000, 1)])
    assert (verdict.kind, verdict.status) == ("unchanged", 5)
    assert verdict.rules == {"accept": "other_images", "sets": "other_images"}


@pytest.mark.parametrize("wrong", ["another class", "no class"])
def test_labels_refute_a_rule(wrong, reference):
    model, (features, labels) = with_rules(*draw(1000, 5)), draw(500, 1)
    assert check(model, reference, [features], labelled=[(features, labels)]).status == 0
    labels[::4] = (labels[::4] + 1) % 4 if wrong == "another class" else -1
    verdict = check(model, reference, [features], labelled=[(features, labels)])
    assert (verdict.changed, verdict.status, verdict.rules["accept"]) == (False, 5, "refuted")
    assert verdict.sets_hold == (wrong == "no class")
    assert verdict.measured_accuracy.value == pytest.approx(accuracy(model, features, labels))


def test_labels_decide_whether_the_accuracy_is_too_low(reference):
    features, labels = draw(500, 1)
    assert [check(MODEL, reference, [features], min_accuracy=least).status for least in (0.8, 0.95)] == [0, 6]
    labels[::4] = -1
    assert check(MODEL, reference, [features], labelled=[(features, labels)], min_accuracy=0.8).status == 6
    with pytest.raises(ValueError, match="between 0 and 1"):
        check(MODEL, reference, [features], min_accuracy=80)


def test_long_traffic_is_sampled_evenly_and_never_held_whole(reference, monkeypatch):
    monkeypatch.setattr(_sample, "MOST_IMAGES", 200)

    def loader():
        for seed in range(100):
            yield draw(100, seed)
        assert sum(len(part) for part in gc.get_objects() if type(part) is Sample) < 1000

    verdict = check(MODEL, reference, loader())
    assert verdict.images == 10_000
    assert 3500 < sum(verdict.to_label) / 50 < 6500


def test_more_classes_than_images_or_features():
    model = nn.Linear(16, 200).requires_grad_(False)
    model.weight.normal_()

    def labelled(rows):
        features = torch.randn(rows, 16)
        return features, torch.multinomial(model(features).softmax(1), 1)[:, 0]

    reference, traffic = Reference().fit(model, [labelled(400)]), labelled(1000)
    verdict = check(model, reference, [traffic])
    assert not verdict.changed
    assert verdict.accuracy == pytest.approx(accuracy(model, *traffic), abs=0.06)
    assert check(model, reference, [traffic[0] + 1]).kind == "images"


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = world.model()

    def forward(self, features):
        return nn.functional.normalize(self.fc(features))


def test_refusals(reference):
    other = nn.Sequential(nn.Linear(32, 32), MODEL)
    for call, message in [
        (lambda: check(MODEL, reference, [draw(49, 1)]), "49 images are too few. Give at least 50"),
        (lambda: check(MODEL, reference, [draw(50, 1)], labelled=[draw(9, 1)]), "at least 10"),
        (lambda: check(MODEL, reference, []), "no batch"),
        (lambda: check(MODEL, None, [draw(50, 1)]), "Reference is needed"),
        (lambda: check(MODEL, Reference(), [draw(50, 1)]), "not fitted"),
        (lambda: check(other, reference, [draw(50, 1)]), "other weights"),
        (lambda: check(MODEL, reference, [draw(50, 1)[0] * torch.nan]), "NaN"),
        (lambda: Reference().fit(MODEL, [draw(29, 1)]), "needs 30 labelled images"),
        (lambda: Reference().fit(MODEL, [draw(99, 1)[0]]), "needs 30 labelled images, got 0"),
        (lambda: Reference().fit(Normalised(), [draw(99, 1)]), "not the output of a linear layer"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_labels_of_other_traffic_are_refused(reference):
    for traffic, few in ((foggy(500, 1), draw(50, 2)), (draw(500, 1), foggy(50, 2))):
        for function in (check, adapt):
            with pytest.raises(ValueError, match="do not look like the traffic"):
                function(MODEL, reference, [traffic], labelled=[few])


@pytest.mark.filterwarnings("ignore:The accuracy of")
@pytest.mark.parametrize("labels", [10, 50])
def test_labels_of_the_same_traffic_are_taken(labels, reference):
    for seed in range(30):
        for kind in (draw, foggy):
            assert (
                check(MODEL, reference, [kind(200, seed)], labelled=[kind(labels, 100 + seed)]).labelled_images
                == labels
            )


def test_labels_overrule_the_estimate_and_show_a_wrong_class_order(reference):
    features, labels = draw(500, 1)
    with pytest.warns(UserWarning, match="labels do not match"):
        verdict = check(MODEL, reference, [features], labelled=[(features[:50], 3 - labels[:50])])
    assert "On the 50 labelled images" in str(verdict)
    assert "The labels refute it" in str(verdict)
