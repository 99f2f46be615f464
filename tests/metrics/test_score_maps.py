import pickle

import evaluate
import numpy as np
import pytest
import torch
from torchmetrics.functional import classification as torchmetrics

from fgr_accel import Calibrated, metrics
from fgr_accel.calibrators import PlattScaling, TemperatureScaling, VectorScaling
from fgr_accel.predictions import Predictions
from tests.helpers import synthetic

ROWS, ROW_LABELS = synthetic(12 * 8 * 10, 5)
ROW_LABELS[::7] = 255
MAPS, MASKS = ROWS.reshape(12, 8, 10, 5).movedim(-1, 1).contiguous(), ROW_LABELS.reshape(12, 8, 10).to(torch.uint8)
KEPT = Predictions(logits=ROWS[ROW_LABELS != 255], labels=ROW_LABELS[ROW_LABELS != 255])


def test_ece_is_that_of_torchmetrics():
    expected = torchmetrics.multiclass_calibration_error(MAPS.softmax(1), MASKS.long(), 5, ignore_index=255)
    assert metrics.ece(MAPS.softmax(1), MASKS, ignore_index=255) == pytest.approx(float(expected), abs=1e-6)
    module = evaluate.load(metrics.module_path("ece"), ignore_index=255, from_logits=True)
    assert module.compute(predictions=MAPS, references=MASKS)["ece"] == pytest.approx(float(expected), abs=1e-6)


@pytest.mark.parametrize("name", sorted(set(metrics.list_metrics()) & set(metrics.__all__)))
def test_each_pixel_is_a_row(name):
    value = getattr(metrics, name)(MAPS, MASKS[:, None], from_logits=True, ignore_index=255)
    assert value == pytest.approx(metrics.measure(KEPT)[name])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("from_logits", [True, False])
def test_streamed_maps_equal_their_rows(dtype, from_logits):
    maps = (MAPS.round() if from_logits else MAPS.softmax(1)).to(dtype)  # rounding makes ties
    rows = maps.movedim(1, -1).reshape(-1, 5)[ROW_LABELS != 255]
    expected = metrics.measure(Predictions(**{"logits" if from_logits else "probs": rows}, labels=KEPT.labels))
    accumulator = metrics.Accumulator(from_logits=from_logits, ignore_index=255)
    for part in (slice(5), slice(5, None)):
        accumulator.update(maps[part], MASKS[part])
    accumulator.update(maps[:1], torch.full_like(MASKS[:1], 255))
    result = accumulator.compute()
    assert result == pytest.approx({name: expected[name] for name in result}, abs=1e-6)
    assert np.mean(accumulator.classwise()) == pytest.approx(result["classwise_ece"])


def test_the_foreground_and_a_binary_map():
    assert metrics.accuracy(MAPS, MASKS, from_logits=True, ignore_index=(0, 255)) == pytest.approx(
        metrics.measure(KEPT[KEPT.labels != 0])["accuracy"]
    )
    expected = metrics.ece(ROWS[:, 1], ROW_LABELS == 1, from_logits=True, task="binary")
    for scores in (MAPS[:, 1], MAPS[:, 1:2]):
        accumulator = metrics.Accumulator(from_logits=True, task="binary")
        accumulator.update(scores, MASKS == 1)
        assert accumulator.compute()["risk_ece"] == pytest.approx(expected)
        assert accumulator.interval("risk_ece").low < expected


def test_intervals_resample_images_in_constant_memory():
    """Each image is right or wrong as a whole, so 100 images are 100 observations, however many pixels they have."""
    probs = torch.tensor([0.3, 0.7])[None, :, None, None].expand(1, 2, 16, 16)
    halves, sizes = [metrics.Accumulator(), metrics.Accumulator()], []
    for index in range(100):
        jitter = 1e-4 * torch.rand(()) * torch.tensor([1, -1])[:, None, None]
        halves[index % 2].update(probs + jitter, torch.full((1, 16, 16), int(index % 5 < 3)))
        sizes.append(len(pickle.dumps(halves[0])))
    whole = halves[0].merge(halves[1])
    value, low, high = whole.interval("accuracy")
    assert value == 0.6
    assert high - low == pytest.approx(2 * 1.96 * (0.6 * 0.4 / 100) ** 0.5, rel=0.15)
    assert whole.interval("ece").low < 0.03 < 0.17 < whole.interval("ece").high
    assert sizes[-1] < 1.001 * sizes[0]


@pytest.mark.parametrize("kind", [TemperatureScaling, VectorScaling])
def test_calibrators_take_maps(kind):
    calibrator = kind().fit(MAPS, MASKS, ignore_index=255)
    expected = kind().fit(KEPT.logits, KEPT.labels).predict_proba(ROWS).reshape(12, 8, 10, 5).movedim(-1, 1)
    assert torch.allclose(calibrator.predict_proba(MAPS), expected)

    class Segmenter(torch.nn.Module):
        def forward(self, images):
            return {"out": images}

    assert torch.allclose(Calibrated(Segmenter(), calibrator)(MAPS).exp(), expected)


def test_a_sample_of_many_pixels_finds_the_temperature(monkeypatch):
    monkeypatch.setattr("fgr_accel.calibrators._base._MOST_PIXELS", 5000)
    logits, labels = synthetic(40_000, 5)
    maps = logits.reshape(4, 100, 100, 5).movedim(-1, 1)
    assert TemperatureScaling().fit(maps, labels.reshape(4, 100, 100)).temperature == pytest.approx(2, rel=0.05)
    several = PlattScaling("multilabel").fit(maps, torch.bernoulli((maps / 2).sigmoid()))
    assert several.scale.tolist() == pytest.approx([0.5] * 5, rel=0.1)
    assert several(maps).shape == maps.shape


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.ece(MAPS, MASKS, from_logits=True), "out of range"),
        (lambda: metrics.ece(MAPS.movedim(1, -1), MASKS, from_logits=True), "classes on axis 1"),
        (lambda: metrics.Accumulator(ignore_index=255).update(MAPS, MASKS), "from_logits=True"),
        (lambda: metrics.Accumulator(from_logits=True, ignore_index=255).update(MAPS / 0, MASKS), "NaN"),
        (lambda: Predictions(logits=MAPS, labels=MASKS), "Accumulator"),
    ],
)
def test_bad_maps_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
