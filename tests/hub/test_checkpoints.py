import copy
import os
import shutil
import warnings

import pytest
import timm
import torch
from accelerate import Accelerator
from huggingface_hub import ModelCard
from torch import nn

from fgr_accel import Calibrated, GradientRectifier, load_calibrated, save_calibrated
from fgr_accel.calibrators import CORD, Isotonic, MatrixScaling, TemperatureScaling, VectorScaling
from fgr_accel.hub import load_checkpoint, push_to_hub
from fgr_accel.predictions import Predictions
from tests.helpers import ROOT, synthetic
from tests.hub.models import NAMES, PHOTO, fitted, make

IMAGES = torch.randn(5, 3, 16, 16, generator=torch.Generator().manual_seed(0))
HELD_OUT = Predictions(**dict(zip(["logits", "labels"], synthetic(classes=3, seed=1), strict=True)))
HOSTS = ["timm", "transformers"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def plain(folder, host):
    if host != "transformers":
        return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained(folder)


@pytest.mark.parametrize("host", HOSTS)
def test_round_trip_keeps_output_names_and_preprocessing(host, tmp_path):
    (model, preprocessing), calibrator = make(host), fitted(lambda: CORD(Isotonic()))
    original = Calibrated(
        model,
        calibrator,
        preprocessing={**preprocessing, "interpolation": "bicubic"} if host == "timm" else preprocessing,
    )
    save_calibrated(model, calibrator, tmp_path, labels=NAMES, preprocessing=preprocessing)
    with warnings.catch_warnings(action="error", category=UserWarning):
        loaded = load_calibrated(tmp_path)
    assert (loaded.labels, loaded.training) == (NAMES, False)
    assert torch.equal(loaded(IMAGES), original(IMAGES))
    assert torch.equal(loaded.transform(PHOTO.convert("RGBA")), original.transform(PHOTO))
    assert torch.equal(Calibrated(plain(tmp_path, host), calibrator)(IMAGES), original(IMAGES))
    exported = torch.export.export(loaded, (IMAGES,))
    assert torch.allclose(exported.module()(IMAGES), original(IMAGES), atol=1e-5)


def test_a_model_in_training_trim_is_saved_and_left_as_it_is(tmp_path):
    model, preprocessing = make("timm")
    expected = Calibrated(model, calibrator := fitted())(IMAGES)
    GradientRectifier(model.to(memory_format=torch.channels_last).train())
    model = Accelerator(mixed_precision="bf16").prepare(model)
    before = copy.deepcopy(model.state_dict())
    save_calibrated(torch.compile(model), calibrator, tmp_path, preprocessing=preprocessing, fold=True)
    assert model.training
    assert not model.conv1[0].weight.is_contiguous()
    assert all(map(torch.equal, before.values(), model.state_dict().values()))
    assert torch.allclose(load_calibrated(tmp_path)(IMAGES), expected, atol=1e-5)


@pytest.mark.parametrize("kind", [TemperatureScaling, VectorScaling, MatrixScaling])
@pytest.mark.parametrize(
    ("host", "outputs"), [*((host, 3) for host in [*HOSTS, "distilled", "conv head"]), ("timm", 1)]
)
def test_folding(host, outputs, kind, tmp_path):
    (model, preprocessing), calibrator = make(host, outputs), fitted(kind, max(outputs, 2))
    expected = Calibrated(model, calibrator)(IMAGES)
    save_calibrated(model, calibrator, tmp_path, fold=True, preprocessing=preprocessing)
    bare = plain(tmp_path, host)
    logits = getattr(bare(IMAGES), "logits", bare(IMAGES))
    assert torch.allclose(nn.functional.pad(logits, (int(outputs == 1), 0)).log_softmax(1), expected, atol=1e-4)
    loaded = load_calibrated(tmp_path)
    save_calibrated(loaded.model, loaded.calibrator, tmp_path / "again", fold=True)
    assert torch.allclose(load_calibrated(tmp_path / "again")(IMAGES), expected, atol=1e-4)
    assert "folded into the head" in (tmp_path / "again" / "README.md").read_text()
    with pytest.raises(ValueError, match="calibrated twice"):
        Calibrated(bare, calibrator)


@pytest.mark.parametrize("host", HOSTS)
def test_a_pipeline_serves_a_folded_folder(host, tmp_path):
    from transformers import pipeline

    (model, preprocessing), calibrator = make(host), fitted()
    save_calibrated(model, calibrator, tmp_path, fold=True, labels=NAMES, preprocessing=preprocessing)
    expected = Calibrated(model, calibrator)(load_calibrated(tmp_path).transform(PHOTO)[None]).exp()[0].tolist()
    served = {entry["label"]: entry["score"] for entry in pipeline("image-classification", str(tmp_path))(PHOTO)}
    assert served == pytest.approx(dict(zip(NAMES, expected, strict=True)), abs=1e-5)


@pytest.mark.parametrize(
    ("change", "calibrator", "message"),
    [
        (lambda model: None, lambda: fitted(Isotonic), "not linear"),
        (lambda model: None, lambda: fitted(lambda: CORD(VectorScaling())), "not linear"),
        (lambda model: setattr(model.fc, "bias", None), fitted, "no bias"),
        (lambda model: setattr(model, "fc", nn.Sequential(model.fc, nn.Tanh())), fitted, "plain output"),
        (lambda model: model.bfloat16(), fitted, "float32"),
    ],
)
def test_what_cannot_fold_exactly_is_refused(change, calibrator, message, tmp_path):
    model, preprocessing = make("timm")
    change(model)
    with pytest.raises(ValueError, match=message):
        save_calibrated(model, calibrator(), tmp_path / "out", fold=True, preprocessing=preprocessing)
    assert not list(tmp_path.iterdir())
    if message in ("not linear", "float32"):  # timm cannot build the other two heads again
        save_calibrated(model, calibrator(), tmp_path, preprocessing=preprocessing)
        assert "give uncalibrated probabilities**, since" in (tmp_path / "README.md").read_text()


def test_a_fold_is_undone_exactly_on_loading_and_others_can_read_the_files(tmp_path):
    model, calibrator = make("timm")[0], fitted()
    for fold in (False, True, None):
        assert save_calibrated(model, calibrator, tmp_path, fold=fold) is None
        loaded = load_calibrated(tmp_path)
        torch.testing.assert_close(loaded.model.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert torch.equal(loaded.calibrator.coefficients, calibrator.coefficients)
        assert torch.equal(plain(tmp_path, "timm").fc.weight, model.fc.weight) == (fold is False)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(("name", "layer"), [("maxpool", nn.Identity()), ("fc", nn.Sequential(nn.Linear(16, 3)))])
def test_a_model_that_its_config_does_not_describe_is_refused(name, layer, tmp_path):
    model, preprocessing = make("timm")
    setattr(model, name, layer)
    with pytest.raises(ValueError, match="would not load as it is"):
        save_calibrated(model, fitted(), tmp_path / "out", preprocessing=preprocessing)
    assert not list(tmp_path.iterdir())


def test_a_calibrator_is_refused_beside_other_weights(tmp_path):
    (model, _), (other, _) = make("timm"), make("timm")
    with pytest.raises(ValueError, match="other weights"):
        Calibrated(other, fitted(model=model))
    save_calibrated(model, fitted(), tmp_path)
    timm.models.save_for_hf(other, tmp_path, safe_serialization=True)
    assert torch.equal(load_checkpoint(tmp_path).model.fc.weight, other.fc.weight)  # the stored head is not its own
    for call in (lambda: load_calibrated(tmp_path), lambda: push_to_hub(tmp_path, "me/model")):
        with pytest.raises(ValueError, match=r"other weights|have changed"):
            call()


@pytest.mark.parametrize("moment", range(8))
def test_an_interrupted_save_leaves_the_old_folder_whole(moment, tmp_path, monkeypatch):
    save_calibrated(make("timm")[0], fitted(), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before, replace, calls = contents(tmp_path), os.replace, iter(range(100))

    def failing(*paths):
        if next(calls) == moment:
            raise KeyboardInterrupt
        replace(*paths)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(KeyboardInterrupt):
        save_calibrated(make("timm")[0], fitted(Isotonic), tmp_path, evaluation=HELD_OUT)
    assert contents(tmp_path) == before


def test_the_card_keeps_the_users_text_and_drops_figures_that_no_longer_hold(tmp_path):
    own = "- task: {type: t}\n    dataset: {type: d, name: D}\n    metrics: [{type: f1, value: 1}]"
    (tmp_path / "README.md").write_text(
        f"---\nlicense: mit\ntags: [pets]\nmodel-index:\n- name: m\n  results:\n  {own}\n---\n# Mine\n"
    )
    (model, _), calibrator = make("timm"), fitted()
    hostile = "<script>[x](y)\n<!-- fgr-accel: end -->: {{ 1 }}"
    save_calibrated(model, calibrator, tmp_path, evaluation=HELD_OUT, evaluated_on=hostile, fitted_on=hostile)
    with (tmp_path / "README.md").open("a") as file:
        file.write("\nMy afterword\n")
    first = contents(tmp_path)
    save_calibrated(model, calibrator, tmp_path)
    assert contents(tmp_path)["README.md"] == first["README.md"]
    card = ModelCard.load(tmp_path / "README.md")
    values = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert values["nll"] == pytest.approx(
        float(nn.functional.nll_loss(calibrator(HELD_OUT.logits), HELD_OUT.labels)), abs=1e-6
    )
    assert f"{values['ece']:.2%}" in card.text
    assert "<script>" not in card.text
    assert (card.data.license, card.data.tags[0], card.data.library_name) == ("mit", "pets", "timm")

    save_calibrated(model, fitted(TemperatureScaling), tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert [result.metric_type for result in card.data.eval_results] == ["f1"]
    assert card.text.startswith("# Mine")
    assert card.text.endswith("My afterword\n")
    assert card.text.count("## Calibrated confidence") == 1
    assert "reliability.png" not in card.text


def test_refusals(tmp_path):
    model, _ = make("timm")
    for call, message in (
        (lambda: save_calibrated(model, VectorScaling(), tmp_path), "not fitted"),
        (lambda: save_calibrated(model, fitted(classes=4), tmp_path), "4 classes, but the model has 3"),
        (lambda: save_calibrated(model, fitted(), tmp_path, labels=["a"]), "1 class names"),
        (lambda: save_calibrated(model, fitted(), tmp_path, labels={"b": 1, "a": 0, "c": 2}), "list of names"),
        (lambda: load_calibrated(tmp_path), "no calibrator"),
        (lambda: load_calibrated(tmp_path / "absent"), "no folder"),
    ):
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            call()
    save_calibrated(model, fitted(), tmp_path)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(ValueError, match="cut off"):
        load_calibrated(tmp_path)


def test_a_folder_of_format_version_1_still_loads_and_keeps_its_results(tmp_path):
    loaded = load_calibrated(ROOT / "tests" / "formats" / "checkpoint-1")
    assert loaded.labels == NAMES
    assert loaded(torch.ones(1, 3, 16, 16)).exp()[0].tolist() == pytest.approx([0.897059, 0.028236, 0.074705], abs=1e-5)
    shutil.copytree(ROOT / "tests" / "formats" / "checkpoint-1", tmp_path, dirs_exist_ok=True)
    save_calibrated(loaded.model, loaded.calibrator, tmp_path)
    assert ModelCard.load(tmp_path / "README.md").data.eval_results
