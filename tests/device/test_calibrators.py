"""Every calibrator, the metrics and `Calibrated` on the simulated device."""

import copy
import functools

import pytest
import torch

from fgr_accel import Calibrated, load_calibrated, metrics, save_calibrated
from fgr_accel.calibrators import CORD, Calibrator, create_calibrator, list_calibrators, load_calibrator
from fgr_accel.calibrators._shift._perturb import image_settings, perturbed_batches
from fgr_accel.predictions import Predictions, collect
from tests.device.simulated import DEVICE, no_waits, record_waits
from tests.helpers import synthetic
from tests.hub.models import fitted, make

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def rows(count, seed=0, temperature=2.0):
    logits, labels = synthetic(count, 3, seed, temperature)
    return logits.float() + torch.arange(3), labels


LOGITS, LABELS = rows(300)
NEW, DOMAINS = rows(300, seed=1)[0], torch.arange(300) % 2
IMAGES = torch.nn.functional.interpolate(torch.rand(100, 3, 4, 4, generator=torch.Generator().manual_seed(0)), 16)
ON_LOGITS = [
    *(name for name in list_calibrators(needs_images=False) if name != "platt"),
    "cord_vector",
    "cord_isotonic",
]


@functools.cache
def fitted_on_the_cpu(name):
    return create_calibrator(name).fit(LOGITS, LABELS, domains=DOMAINS)


def assert_close(on_the_device, expected, tolerance=1e-4):
    assert on_the_device.device == torch.device(DEVICE)
    torch.testing.assert_close(on_the_device.cpu(), expected, atol=tolerance, rtol=0)


@pytest.mark.usefixtures("each_kind_of_device")
@pytest.mark.parametrize("name", ON_LOGITS)
def test_fit_apply_and_save(name, tmp_path):
    expected, new = fitted_on_the_cpu(name), NEW.to(DEVICE)
    calibrator = create_calibrator(name).fit(LOGITS.to(DEVICE), LABELS.to(DEVICE), domains=DOMAINS.to(DEVICE))
    with no_waits():
        log_probs = calibrator(new)
    assert_close(log_probs.exp(), expected(NEW).exp())
    assert_close(calibrator.predict_proba(new), expected.predict_proba(NEW))
    assert calibrator.summary()
    calibrator.save(tmp_path / "calibrator.safetensors")
    torch.testing.assert_close(load_calibrator(tmp_path).predict_proba(NEW), expected.predict_proba(NEW))


@pytest.mark.usefixtures("each_kind_of_device")
@pytest.mark.parametrize("name", ON_LOGITS)
def test_a_calibrator_need_not_be_moved_and_loses_nothing_if_it_is(name):
    expected, new = fitted_on_the_cpu(name), NEW.to(DEVICE)
    with no_waits():
        log_probs = expected(new)
    model = Calibrated(torch.nn.Identity(), copy.deepcopy(expected)).to(DEVICE)
    with no_waits():
        moved = model(new)
    assert_equal = functools.partial(torch.testing.assert_close, atol=0, rtol=0)
    assert_equal(moved, log_probs)
    assert_equal(model(NEW), expected(NEW))
    assert_equal(model.cpu().calibrator.state_dict(), expected.state_dict())


@pytest.mark.parametrize("name", ["isotonic", "pooled_isotonic", "histogram", "dirichlet", "cord_isotonic"])
def test_float32_is_enough_for_probabilities_that_round_to_one(name):
    (logits, labels), (new, _) = rows(2000, temperature=12), rows(2000, seed=1, temperature=12)
    assert (new.softmax(1).amax(1) == 1).float().mean() > 0.3
    calibrator = create_calibrator(name).fit(logits, labels)
    assert_close(calibrator(new.to(DEVICE)).exp(), calibrator(new).exp(), 1e-3)


def test_cord_keeps_tiny_probabilities_in_float32():
    calibrator, new = fitted_on_the_cpu("cord_vector"), 10 * NEW
    assert calibrator(new).amax(1).exp().max() == 1
    assert_close(calibrator(new.to(DEVICE)), calibrator(new), 1e-3)


@pytest.mark.usefixtures("each_kind_of_device")
def test_rounded_probabilities_ignored_rows_and_pairs():
    probs, labels = LOGITS.softmax(1).round(decimals=3), LABELS.masked_fill(DOMAINS > 0, -100)
    expected = create_calibrator("isotonic_temperature").fit(probs, labels, from_logits=False)
    calibrator = create_calibrator("isotonic_temperature").fit(probs.to(DEVICE), labels, from_logits=False)
    assert float(calibrator.zero_logit) == pytest.approx(float(expected.zero_logit))
    before, after = NEW.softmax(1), expected.predict_proba(NEW.softmax(1), from_logits=False)
    assert_close(calibrator.predict_proba(before.to(DEVICE), from_logits=False), after, 1e-3)
    pair = before.tolist(), after.to(DEVICE)
    assert_close(CORD().fit_pairs(*pair).repair(*pair), CORD().fit_pairs(before, after).repair(before, after))


class Bias(Calibrator):
    def fit_values(self, rows):
        return {"bias": rows.logits.double().mean(0)}

    def log_proba(self, logits):
        return (logits - self.bias.to(logits)).log_softmax(1)


@pytest.mark.usefixtures("each_kind_of_device")
def test_a_users_calibrator_as_the_docs_write_it(tmp_path):
    calibrator = Bias().fit(LOGITS.to(DEVICE), LABELS)
    calibrator.save(tmp_path / "calibrator.safetensors")
    assert_close(calibrator(NEW.to(DEVICE)), (NEW - LOGITS.mean(0)).log_softmax(1))


def small_model():
    """Its stages can be found, and its predictions vary."""
    torch.manual_seed(0)
    model, _ = make("timm")
    with torch.no_grad():
        model.train()(IMAGES)
        logits = model.eval()(IMAGES)
        model.fc.bias.sub_(logits.mean(0)).div_(logits.std(0))
        model.fc.weight.div_(logits.std(0)[:, None])
    return model


@pytest.mark.parametrize("name", list_calibrators(needs_images=True))
def test_a_calibrator_that_is_fitted_on_images(name, tmp_path, monkeypatch):
    monkeypatch.setattr("fgr_accel.calibrators._shift._network._STEPS", 10)
    model = small_model()
    labels = torch.multinomial(model(IMAGES).softmax(1), 1)[:, 0]
    expected = Calibrated(model, create_calibrator(name).fit(model, [(IMAGES, labels)], progress=False))

    model, images = copy.deepcopy(model).to(DEVICE), IMAGES.to(DEVICE)
    calibrator = create_calibrator(name).fit(model, [(IMAGES, labels)], progress=False)
    calibrator.save(tmp_path / "calibrator.safetensors")
    for joined in (Calibrated(model, calibrator), Calibrated(expected.model, load_calibrator(tmp_path))):
        reference = expected(IMAGES).exp()
        joined = copy.deepcopy(joined).to(DEVICE)
        with no_waits():
            log_probs = joined(images)
        assert_close(log_probs.exp(), reference, 1e-3)


def test_the_perturbed_views_are_made_on_the_models_device_without_waiting():
    model = torch.nn.Linear(1, 1).to(DEVICE)
    batches = perturbed_batches([(IMAGES[:4], LABELS[:4])] * 2, model, image_settings(None, None, 100, 0), False)
    with record_waits() as waits:
        next(batches)
    assert waits  # the first batch's range is checked
    with no_waits():
        views = next(batches).copies
    assert {view.device for view in views} == {torch.device(DEVICE)}


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_model_on_the_device_is_saved_and_served(library, fold, tmp_path):
    (model, preprocessing), images = make(library), IMAGES[:4]
    expected = Calibrated(model, fitted())(images)
    save_calibrated(model.to(DEVICE), fitted().to(DEVICE), tmp_path, fold=fold, preprocessing=preprocessing)
    assert next(model.parameters()).device == torch.device(DEVICE)
    assert_close(load_calibrated(tmp_path).to(DEVICE)(images.to(DEVICE)), expected)


SCORE_METRICS = ["accuracy", "ace", "adaptive_ece", "aurc", "brier", "classwise_ece", "debiased_ece", "ece"]
SCORE_METRICS += ["ece_floor", "error_auroc", "mmce", "nll", "overconfidence", "smooth_ece"]


@pytest.mark.parametrize("name", SCORE_METRICS)
def test_a_metric_is_the_cpus(name):
    metric, labels = getattr(metrics, name), LABELS.masked_fill(torch.arange(300) < 9, -100)
    for scores, from_logits in ((LOGITS, True), (LOGITS.softmax(1), False), (LOGITS.bfloat16(), True)):
        expected = metric(scores, labels, from_logits=from_logits)
        assert metric(scores.to(DEVICE), labels.to(DEVICE), from_logits=from_logits) == expected


def test_predictions_and_what_is_measured_from_them():
    logits, labels, domains = LOGITS.to(DEVICE), LABELS.to(DEVICE), DOMAINS.to(DEVICE)
    expected = Predictions(logits=LOGITS, labels=LABELS, domains=DOMAINS)
    predictions = Predictions(logits=logits, labels=labels, domains=domains)
    assert metrics.measure_domains(predictions) == metrics.measure_domains(expected)
    assert torch.equal(predictions[labels == 1].logits, LOGITS[LABELS == 1])
    assert metrics.tpcr(logits, NEW.to(DEVICE), from_logits=True) == metrics.tpcr(LOGITS, NEW, from_logits=True)
    accumulator = metrics.Accumulator(from_logits=True, keep_scores=True)
    accumulator.update(logits, labels)
    assert accumulator.compute() == metrics.measure(expected)

    model = torch.nn.Linear(3, 3)
    on_the_cpu = model(LOGITS).detach()
    torch.testing.assert_close(collect(model.to(DEVICE), [(LOGITS, LABELS, DOMAINS)]).logits, on_the_cpu)


@pytest.mark.usefixtures("each_kind_of_device")
@pytest.mark.parametrize(("task", "columns"), [("binary", 0), ("multilabel", slice(None))])
def test_platt_scaling(task, columns):
    logits, labels = LOGITS[:, columns], torch.nn.functional.one_hot(LABELS)[:, columns]
    expected, new = create_calibrator("platt", task=task).fit(logits, labels), NEW[:, columns].to(DEVICE)
    calibrator = create_calibrator("platt", task=task).fit(logits.to(DEVICE), labels.to(DEVICE))
    with no_waits():
        log_probs = calibrator(new)
    assert_close(log_probs, expected(NEW[:, columns]))
