import argparse
import json
import sys

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from fgr_accel import load_calibrated, save_calibrated
from fgr_accel.calibrators import TemperatureScaling, load_calibrator
from fgr_accel.cli import main
from fgr_accel.predictions import Predictions
from tests.helpers import synthetic
from tests.hub.models import NAMES, SMALL_RESNET, fitted, make

LOGITS, LABELS = synthetic(900, 3)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Predictions(logits=LOGITS + torch.tensor([3, 0, 0]), labels=LABELS, domains=np.arange(900) % 2).save(
        "p.safetensors"
    )


def run(command):
    return main(command.split())


def photos(folder, names):
    rng = np.random.default_rng(0)
    for index in range(30):
        (folder / names[index % len(names)]).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(2, 2, 3), dtype=np.uint8)).resize((20, 20))
        image.save(folder / names[index % len(names)] / f"{index}.png")


def test_a_named_method_is_fitted_on_all_rows():
    assert run("calibrate p.safetensors --method temperature --out t.safetensors") == 0
    expected = TemperatureScaling().fit(LOGITS + torch.tensor([3, 0, 0]), LABELS).temperature
    assert load_calibrator("t.safetensors").temperature == expected
    assert run("calibrate p.safetensors --method robust_isotonic --cord --out t.safetensors") == 0
    assert load_calibrator("t.safetensors").base.settings["robust"]


def test_auto_takes_a_clear_winner_and_says_what_it_does(capsys):
    assert run("calibrate p.safetensors") == 0
    printed, warned = capsys.readouterr()
    _, candidates, choice, _, table = printed.split("\n\n")[:5]
    losses = {cells[1].strip(): float(cells[2]) for cells in (line.split("|") for line in candidates.splitlines()[2:])}
    calibrator = load_calibrator(".")
    assert choice.startswith(f"auto chose {calibrator.kind}.")
    assert losses[calibrator.kind] == min(losses.values()) < losses["temperature"] - 0.02 < losses["none"]
    assert "TPCR" in table
    assert calibrator.summary() in printed
    assert ("It changes some predictions" in printed, warned) == (True, "")
    assert run("calibrate p.safetensors --cord") == 0
    assert not capsys.readouterr().err


def test_the_temperature_is_printed_and_harm_or_chance_draws_a_warning(capsys):
    np.savez("sure.npz", logits=[[4.0, 0.0], [0.0, 4.0]] * 40, labels=[0, 1] * 30 + [1, 0] * 10)
    assert run("calibrate sure.npz --method temperature") == 0
    printed, warned = capsys.readouterr()
    assert (f"temperature {4 / np.log(3):.3f}" in printed, warned) == (True, "")
    np.savez("fine.npz", logits=LOGITS[:150] / 2, labels=LABELS[:150])
    assert run("calibrate fine.npz --method isotonic") == 0
    assert "NLL is worse" in capsys.readouterr().err
    np.savez("shuffled.npz", logits=LOGITS, labels=LABELS.flip(0))
    assert run("calibrate shuffled.npz --method temperature") == 0
    assert capsys.readouterr().err.count("near chance") == 1


def test_a_masked_label_is_named_and_its_nll_shown_as_infinite(capsys):
    logits = LOGITS.clone()
    logits[7, LABELS[7]] = -torch.inf
    np.savez("masked.npz", logits=logits, labels=LABELS)
    assert run("calibrate masked.npz --method temperature") == 0
    printed, warned = capsys.readouterr()
    assert (" inf " in printed, "row 7," in warned) == (True, True)
    assert load_calibrator(".").temperature == pytest.approx(2, abs=0.15)


def test_a_calibrator_of_ones_own_in_the_current_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "halving.py").write_text(
        "from fgr_accel.calibrators import Calibrator\n"
        "class Half(Calibrator):\n"
        "    def fit_values(self, rows): return {'factor': 0.5}\n"
        "    def log_proba(self, logits): return (logits * self.factor).log_softmax(1)\n"
    )
    assert run("calibrate p.safetensors --method halving:Half") == 0
    assert "factor 0.5" in capsys.readouterr().out
    assert torch.allclose(load_calibrator(".")(LOGITS), (LOGITS / 2).log_softmax(1))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("p.safetensors --out p.safetensors", "is new or holds a calibrator"),
        ("p.safetensors --method pseudocal", "Give --data"),
        ("p.safetensors --method temprature", "Did you mean 'temperature'"),
        ("p.safetensors --method absent_module:Mine", "cannot be imported"),
        ("p.safetensors --folds 1", "2 folds"),
        ("top.npz", "top class's alone"),
        (". --data . --method isotonic --fold", "can be folded"),
        (". --data .", "no timm or transformers checkpoint"),
        ("pickle.pth --data .", "not unpickled"),
    ],
)
def test_refusals(command, message, capsys):
    np.savez("top.npz", confidences=[1.0], predictions=[0], labels=[0])
    torch.save({"state_dict": print}, "pickle.pth")
    assert run(f"calibrate {command}") == 1
    assert message in capsys.readouterr().err
    assert len(Predictions.load("p.safetensors")) == 900


@pytest.mark.parametrize("ema", [True, False])
def test_a_checkpoint_of_timms_script_then_predict(tmp_path, capsys, ema):
    photos(tmp_path / "data" / "train", ["B2", "a", "b10"])
    photos(tmp_path / "data" / "val", ["B2", "a", "b10"])
    models = make("timm")[0], make("timm")[0]
    settings = {"num_classes": 3, "img_size": 16, "mean": [0.1], "crop_pct": 0.9, "model_kwargs": SMALL_RESNET}
    stored = {"state_dict": models[0].state_dict(), "state_dict_ema": models[1].state_dict()}
    torch.save(stored | {"args": argparse.Namespace(model="resnet10t", **settings)}, "model_best.pth.tar")
    assert run(f"calibrate model_best.pth.tar --data data --method temperature --{'ema' if ema else 'no-ema'}") == 0
    loaded = load_calibrated("calibrated")
    config = loaded.model.pretrained_cfg
    assert torch.equal(loaded.model.fc.weight, models[ema].fc.weight)
    assert (loaded.labels, list(config["input_size"]), list(config["mean"])) == (
        ["a", "B2", "b10"],
        [3, 16, 16],
        [0.1] * 3,
    )

    capsys.readouterr()
    (tmp_path / "broken.png").write_text("no image")
    assert run("predict calibrated data/val/a broken.png --top 2 --json") == 1
    printed, error = capsys.readouterr()
    assert (len(printed.splitlines()), "broken.png" in error) == (10, True)
    first = json.loads(printed.splitlines()[0])
    expected = loaded(loaded.transform(Image.open(first["image"]))[None]).exp()[0]
    assert first["top"][0]["label"] == loaded.labels[expected.argmax()]
    assert first["top"][0]["confidence"] == pytest.approx(expected.max().item(), abs=1e-5)


def test_a_transformers_folder_with_domains_pseudocal_and_folding(tmp_path, capsys):
    model, processor = make("transformers")
    save_calibrated(model, fitted(), "model", labels=NAMES, preprocessing=processor)
    photos(tmp_path / "data", ["OWL", "cat"])
    images = [Image.open(path) for path in sorted(tmp_path.glob("data/*/*"))]
    datasets.Dataset.from_dict({"image": images, "label": ["dog"] * 30, "site": [0, 1] * 15}).to_parquet("t.parquet")
    assert run("calibrate model --data t.parquet --domain-column site --method robust_temperature --out robust") == 0
    assert "mean of domains" in capsys.readouterr().out
    assert run("calibrate model --data data/cat --method pseudocal --out pseudo") == 0
    assert load_calibrated("pseudo").calibrator.kind == "pseudocal"
    model.save_pretrained("other")
    assert run("calibrate model --data data --out other") == 1
    assert run("calibrate model --data data --method temperature --out folded") == 0
    assert run("calibrate folded --data data --out again") == 0
    assert torch.equal(load_calibrated("again").model.classifier.weight, model.classifier.weight)
    (tmp_path / "folded" / "unfolded_head.safetensors").unlink()
    assert run("calibrate folded --data data --method temperature --out twice") == 1
    assert "calibrated twice" in capsys.readouterr().err
