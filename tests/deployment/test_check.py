import gc

import pytest
import torch
from safetensors.torch import load_file
from scipy.stats import beta
from torch import nn

from fgr_accel import Calibrated
from fgr_accel.calibrators import TemperatureScaling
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
    references = [Reference().fit(MODEL, [draw(held_out, seed)]) for seed in range(60)]
    even = [check(MODEL, one, [draw(traffic, 100 + seed)]).changed for seed, one in enumerate(references)]
    skewed = [check(MODEL, one, [draw(traffic, 200 + seed, SKEWED)]).kind for seed, one in enumerate(references)]
    assert sum(even) <= 3
    assert skewed.count("images") <= 3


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


def test_which_guarantees_survive(reference):
    features, labels = draw(1000, 5)
    model = Calibrated(MODEL, TemperatureScaling().fit(MODEL(features), labels))
    model.accept = AcceptThreshold(0.9).fit(model(features), labels)
    model.sets = PredictionSets(per_class=True).fit(model(features), labels)
    verdicts = [check(model, reference, [traffic]) for traffic in (draw(500, 1), draw(500, 1, SKEWED), foggy(500, 1))]
    assert [(one.threshold_holds, one.sets_hold) for one in verdicts] == [(True, True), (False, True), (False, False)]
    assert "accept threshold no longer has its guarantee" in str(verdicts[2])


def test_long_traffic_is_sampled_evenly_and_never_held_whole(reference, monkeypatch):
    monkeypatch.setattr(_sample, "MOST_IMAGES", 200)

    def loader():
        for seed in range(100):
            yield draw(100, seed)
        assert sum(len(part) for part in gc.get_objects() if type(part) is Sample) < 1000

    verdict = check(MODEL, reference, loader())
    assert verdict.images == 10_000
    assert 3500 < sum(verdict.to_label) / 50 < 6500


def test_the_file_holds_no_row_for_an_image(tmp_path):
    features, labels = draw(301, 0, torch.tensor([1.0, 1.0, 1.0, 0.0]))
    labels[0] = 3  # the mean of this class would be that image
    reference = Reference().fit(MODEL, [(features, labels)])
    reference.save(tmp_path / "reference.safetensors")
    stored = load_file(tmp_path / "reference.safetensors")
    assert all(301 not in tensor.shape for tensor in stored.values())
    assert torch.cdist(stored["class_means"], features).min() > 2
    traffic = [foggy(300, 1)]
    assert check(MODEL, Reference.load(tmp_path / "reference.safetensors"), traffic) == check(MODEL, reference, traffic)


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
    with pytest.warns(UserWarning, match="accuracy of"):
        verdict = check(MODEL, reference, [features], labelled=[(features[:50], 3 - labels[:50])])
    assert str(verdict).splitlines()[1].startswith("On the 50 labelled images")
    assert "The labels refute it" in str(verdict)
