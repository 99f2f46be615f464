import copy
import json
import threading

import pytest
import scipy.fft
import timm
import torch
from PIL import Image
from torch import nn

from fgr_accel import Calibrated, load_calibrated, metrics, save_calibrated
from fgr_accel.calibrators import CORD, ShiftAwareTemperature, TemperatureScaling, cross_validate, load_calibrator
from fgr_accel.calibrators._shift._layers import find_layers, observe
from fgr_accel.calibrators._shift._signals import Gaussian, spectrum
from fgr_accel.cli import main
from fgr_accel.data import corrupt
from fgr_accel.data._pipeline import Pixels
from fgr_accel.data._splits import load_splits
from fgr_accel.predictions import Predictions, collect
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:The temperature")
PLAIN = {"input_size": (3, 16, 16), "crop_pct": 1.0, "mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}


def batches(images, labels):
    return list(zip(images.split(100), labels.split(100), strict=True))


@pytest.fixture(scope="module")
def digits():
    """A trained model, its validation and test images with labels, and the fitted calibrator."""
    torch.manual_seed(0)
    splits = load_splits("digits")
    train, validation, test = ((Pixels(part, PLAIN).cache / 255, torch.tensor(part.labels)) for part in splits.parts())
    model = timm.create_model("resnet10t", channels=[8, 16, 16, 32], stem_width=8, output_stride=8, num_classes=10)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for rows in torch.randint(len(train[1]), (120, 48)):
        nn.functional.cross_entropy(model(train[0][rows]), train[1][rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval().requires_grad_(False)
    return model, validation, test, ShiftAwareTemperature().fit(model, iter(batches(*validation)), progress=False)


def test_it_keeps_the_clean_temperature_and_beats_it_under_shift(digits):
    model, validation, (images, labels), calibrator = digits
    plain = TemperatureScaling().fit(model(validation[0]), validation[1])
    assert calibrator.temperature == pytest.approx(plain.temperature, rel=1e-4)

    def figures(images):
        ours, score = Calibrated(model, calibrator).with_unfamiliarity(images)
        assert metrics.tpcr(model(images), ours, from_logits=True) == 0
        return [metrics.nll(side, labels, from_logits=True) for side in (ours, plain(model(images)))], score.mean()

    (ours, theirs), score = figures(images)
    assert ours < theirs + 0.02
    assert abs(score) < 0.3
    for name in ("contrast", "fog"):
        (ours, theirs), score = figures(corrupt(images, name, 4, strengths="tiny_imagenet"))
        assert ours < theirs
        assert score > 1


def test_signals_against_scipy():
    grey = torch.rand(2, 16, 24)
    energy = torch.tensor(scipy.fft.dctn(grey.numpy(), axes=(1, 2), norm="ortho")) ** 2
    radius = torch.hypot(torch.arange(16)[:, None] / 16, torch.arange(24) / 24)
    assert torch.allclose(
        spectrum(grey)[:, 1], energy[:, (radius >= 1 / 8) & (radius < 2 / 8)].mean(1).log(), atol=1e-3
    )

    rows, others = torch.randn(4000, 6) @ torch.randn(6, 6).add(3 * torch.eye(6)), torch.randn(5, 6)
    inverse = torch.linalg.inv(rows.T.cov()).numpy()
    exact = [scipy.spatial.distance.mahalanobis(row, rows.mean(0), inverse) ** 2 / 6 for row in others]
    assert Gaussian.fit(rows).log_distance(others).exp().tolist() == pytest.approx(exact, rel=0.05)


def test_odd_images_give_finite_and_humble_output(digits):
    model, _, (images, _), calibrator = digits
    calibrated = Calibrated(model, calibrator)
    for odd in (torch.zeros(4, 3, 16, 16), torch.rand(4, 3, 16, 16), torch.rand(4, 3, 40, 23), 1e4 * images[:4]):
        output, score = calibrated.with_unfamiliarity(odd)
        assert torch.allclose(output.exp().sum(1), torch.ones(4))
        assert torch.equal(output.argmax(1), model(odd).argmax(1))
        assert (output.amax(1) <= (model(odd) / calibrator.temperature).log_softmax(1).amax(1) + 1e-5).all()
        assert (score > 2).all()
    assert torch.allclose(calibrated(images[:1]), calibrated(images)[:1], atol=1e-4)


def test_one_forward_pass_that_exports_compiles_and_leaves_no_hook(digits):
    model, _, (images, _), calibrator = digits
    calibrated, calls = Calibrated(model, calibrator), []
    with model.register_forward_hook(lambda *_: calls.append(1)):
        expected = calibrated(images[:9])
    assert len(calls) == 1
    assert not any(module._forward_hooks for module in model.modules())
    exported = torch.export.export(calibrated, (images[:4],), dynamic_shapes=(({0: torch.export.Dim.AUTO},),))
    assert torch.allclose(exported.module()(images[:9]), expected, atol=1e-4)
    assert torch.allclose(torch.compile(calibrated, backend="eager")(images[:9]), expected, atol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        assert (calibrated(images[:9]).exp() - expected.exp()).abs().max() < 0.1


def test_threads_do_not_read_each_others_activations(digits):
    model, _, (images, _), calibrator = digits
    calibrated, own = Calibrated(model, calibrator), threading.get_ident()

    def intrude(*_):
        if threading.get_ident() == own:
            other = threading.Thread(target=calibrated, args=(torch.rand(5, 3, 16, 16),))
            other.start()
            other.join()

    expected = calibrated(images[:5])
    with model.fc.register_forward_hook(intrude):
        assert torch.equal(calibrated(images[:5]), expected)


def test_checkpoint_and_commands(digits, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("fgr_accel.calibrators._shift._network._STEPS", 10)
    model, (images, labels), test, calibrator = digits
    sides = tuple(collect(side, batches(*test)) for side in (model, Calibrated(model, calibrator)))
    save_calibrated(model, calibrator, tmp_path / "saved", preprocessing=PLAIN, evaluation=sides)
    assert torch.equal(load_calibrated(tmp_path / "saved")(images), Calibrated(model, calibrator)(images))
    assert "look unfamiliar" in (tmp_path / "saved" / "README.md").read_text()
    for other in ({"mean": (0.5,) * 3}, {"input_size": (3, 32, 32)}):
        with pytest.raises(ValueError, match="preprocessing of the fit"):
            save_calibrated(model, calibrator, tmp_path / "other", preprocessing=PLAIN | other)
    with pytest.raises(ValueError, match="cannot be folded"):
        save_calibrated(model, calibrator, tmp_path / "folded", preprocessing=PLAIN, fold=True)

    command = ["calibrate", str(tmp_path / "saved"), "--data", "digits", "--method", "shift_aware"]
    main([*command, "--max-images", "200", "--out", str(tmp_path / "again")])
    assert "On 40 other images" in capsys.readouterr().out
    groups = json.loads((tmp_path / "again" / "calibration.json").read_text())["evaluation"]["groups"]
    assert {name: group["rows"] for name, group in groups.items()} == {"clean": 40, "mean of shifts": 160}
    assert groups["clean"]["before"]["accuracy"] == groups["clean"]["after"]["accuracy"]
    Image.new("RGB", (16, 16), "red").save(tmp_path / "red.png")
    main(["predict", str(tmp_path / "again"), str(tmp_path / "red.png"), "--json"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["unfamiliarity"] > 2
    Predictions(logits=model(images), labels=labels).save(tmp_path / "p.safetensors")
    assert main(["calibrate", str(tmp_path / "p.safetensors"), "--method", "shift_aware"])
    assert "Give --data" in capsys.readouterr().err


def test_the_stored_format():
    folder = ROOT / "tests" / "formats" / "shift-aware-1"
    images = torch.linspace(0, 40, 4 * 3 * 16 * 16).sin().view(4, 3, 16, 16).abs()
    got = torch.column_stack(load_calibrated(folder).with_unfamiliarity(images))
    assert torch.allclose(got, torch.tensor(json.loads((folder / "outputs.json").read_text())), atol=2e-3)


def hosts():
    import transformers as hf

    small = {"hidden_size": 8, "num_hidden_layers": 7, "num_attention_heads": 1, "intermediate_size": 8}
    stages = {"hidden_sizes": [8, 12], "depths": [1, 1]}
    yield timm.create_model("test_vit", img_size=32), [64] * 5
    yield timm.create_model("test_convnext"), [24, 32, 48, 64]
    swin = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1), "window_size": 2, "img_size": 32}
    yield timm.create_model("swin_tiny_patch4_window7_224", **swin), [8, 16]
    yield hf.ViTForImageClassification(hf.ViTConfig(image_size=32, **small)), [8] * 5
    yield hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=4, **stages)), [8, 12]
    yield hf.ConvNextForImageClassification(hf.ConvNextConfig(num_stages=2, **stages)), [8, 12]
    yield hf.TimmWrapperForImageClassification(hf.TimmWrapperConfig(architecture="test_convnext")), [24, 32, 48, 64]


def test_layers_are_found_in_timm_and_transformers_models():
    for model, widths in hosts():
        _, pooled = observe(model.eval(), find_layers(model), torch.rand(3, 3, 32, 32))
        assert [tuple(part.shape) for part in pooled[::2]] == [(3, width) for width in widths], type(model)


def test_any_module_with_named_layers_one_logit_grey_images_and_many_rows(monkeypatch):
    monkeypatch.setattr("fgr_accel.calibrators._shift._signals._FOR_GAUSSIANS", 100)
    monkeypatch.setattr("fgr_accel.calibrators._shift._network._STEPS", 10)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(4 * 6 * 7, 1))
    images, labels = torch.rand(400, 1, 8, 9) * 2 - 1, torch.arange(400) % 2
    labels[:20] = -100
    with pytest.raises(ValueError, match="layers="):
        ShiftAwareTemperature(0.5, 0.5).fit(model, batches(images, labels))
    with torch.inference_mode():
        calibrator = ShiftAwareTemperature(0.5, 0.5, ["0", "2"], max_images=250).fit(model, batches(images, labels))
    output, score = Calibrated(model, calibrator).with_unfamiliarity(images)
    assert (output.shape, model.training) == ((400, 2), True)
    assert score[300:].mean().abs() < 0.5


def test_refusals(digits, tmp_path):
    model, (images, labels), _, fitted = digits
    logits, loader = model(images), batches(images, labels)
    cases = {
        "Calibrated": [
            lambda: fitted(logits),
            lambda: fitted.predict_proba(logits),
            lambda: CORD(ShiftAwareTemperature()).fit(logits, labels),
            lambda: cross_validate(fitted, Predictions(logits=logits, labels=labels)),
        ],
        "not on logits": [lambda: ShiftAwareTemperature().fit(logits, labels)],
        "at least 100": [lambda: ShiftAwareTemperature().fit(model, [(images[:60], labels[:60])])],
        "needs labels": [lambda: ShiftAwareTemperature().fit(model, images.split(50))],
        "no module 'layer9'": [lambda: ShiftAwareTemperature(layers="layer9").fit(model, loader)],
        "range does not fit": [lambda: ShiftAwareTemperature().fit(model, batches(4 * images - 2, labels))],
        "out of range|Label|label": [lambda: ShiftAwareTemperature().fit(model, batches(images, labels + 5))],
        "does not look at images": [
            lambda: Calibrated(copy.copy(model), TemperatureScaling().fit(logits, labels)).with_unfamiliarity(images)
        ],
    }
    for message, calls in cases.items():
        for call in calls:
            with pytest.raises((TypeError, ValueError), match=message):
                call()
    broken = copy.deepcopy(fitted)
    del broken.directions_3
    broken.save(tmp_path / "c.safetensors")
    with pytest.raises(ValueError, match="damaged"):
        load_calibrator(tmp_path / "c.safetensors")
