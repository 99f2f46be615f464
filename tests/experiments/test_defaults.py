"""What the recipe does when it is not told, and when it does not call a run a success."""

import json
import warnings

import pytest
import timm
import torch
import yaml

from fgr_accel import load_calibrated, threshold
from fgr_accel.experiments import Config, Experiment, _experiment, _model, evaluate_checkpoint, run_experiment
from fgr_accel.experiments._scoring import is_at_chance
from fgr_accel.predictions import Predictions
from tests.experiments.common import NAMES, OWN, perfect_model, train, write_noisy_photos, write_photos


@pytest.mark.parametrize(
    ("settings", "method"),
    [({}, "fgr_wide"), ({"gamma": 2}, "fgr"), ({"cache_features": True}, "fgr"), ({"rho": 0.1, "method": "ce"}, "ce")],
)
def test_the_default_method(settings, method):
    assert Config(**settings).method == [method]


@pytest.mark.parametrize(
    ("settings", "model", "pretrained"),
    [
        ({}, "resnet10t", False),
        ({"model": "resnet18"}, "resnet18", False),
        ({"data": "photos"}, "resnet18", True),
        ({"data": "photos", "pretrained": False}, "resnet10t", False),
        ({"data": "photos", "model": "vit_small_patch14_dinov2"}, "vit_small_patch14_dinov2", True),
        ({"data": "photos", "model": "transformers:model"}, "transformers:model", True),
        ({"data": "photos", "model": "cifar_fast"}, "cifar_fast", False),
        ({"data": "photos", "checkpoint": "model"}, "resnet10t", False),
    ],
)
def test_pretrained_weights_are_the_default_where_there_are_any(settings, model, pretrained):
    config = Config(**settings)
    assert config.model == model
    assert config.pretrained is pretrained


@pytest.mark.parametrize(
    ("architecture", "settings", "rates"),
    [
        ("test_vit", {}, (2e-5, 1e-3)),
        ("test_resnet", {}, (3e-4, 3e-3)),
        ("test_vit", {"lr": 1e-5}, (1e-5, 1e-4)),
        ("test_vit", {"head_lr_scale": 1}, (2e-5, 2e-5)),
    ],
)
def test_the_rates_for_a_trained_model_are_recorded(architecture, settings, rates, photos, tmp_path):
    timm.models.save_for_hf(timm.create_model(architecture), tmp_path / "model", safe_serialization=True)
    settings = settings | {"model": str(tmp_path / "model"), "head_first": False}
    with Experiment(Config(data=photos, output=str(tmp_path / "run"), **settings)):
        stored = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    assert stored["pretrained"]
    assert (stored["lr"], stored["lr"] * stored["head_lr_scale"]) == pytest.approx(rates)


@pytest.mark.parametrize(("key", "prefix"), [("architecture", "hf-hub:"), ("model_type", "transformers:")])
def test_a_hub_id_needs_no_prefix(key, prefix, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({key: "vit"}))
    monkeypatch.setattr(_model, "hf_hub_download", lambda _, name: tmp_path / name)
    assert _model._with_library("owner/name") == _model._with_library(f"{prefix}owner/name") == f"{prefix}owner/name"
    assert not Config(model="owner/name", pretrained=False).pretrained


def test_a_private_push_is_checked_before_anything_is_loaded(monkeypatch):
    def refuse(repo_id, _, private):
        raise ValueError(f"{repo_id}, private={private}")

    monkeypatch.setattr(_experiment, "check_push", refuse)
    for public in (False, True):
        with pytest.raises(ValueError, match=f"me/model, private={not public}"):
            Experiment(Config(data="absent", push_to_hub="me/model", public=public))


def test_chance_is_told_from_a_weak_model_and_from_one_for_a_rare_class():
    def at_chance(labels, classes, signal, bias=0):
        logits = torch.randn(len(labels), classes) + signal * torch.eye(classes)[labels]
        return is_at_chance(Predictions(logits=logits + bias * torch.eye(classes)[0], labels=labels))

    even, rare = torch.arange(200) % 5, (torch.arange(400) % 10 == 0).long()
    assert sum(at_chance(even, 5, 0) for _ in range(40)) >= 36
    assert at_chance(even, 5, 1, bias=20)  # it always gives one answer
    assert not at_chance(even, 5, 1)
    assert not at_chance(even[:30], 5, 0)  # too few to tell
    assert not at_chance(torch.arange(2000) % 1000, 1000, 2)  # about 10% of them are right
    assert not at_chance(rare, 2, 1, bias=8)
    assert sum(at_chance(rare, 2, 0, bias=8) for _ in range(40)) >= 34


@pytest.mark.filterwarnings("error:.*near chance")  # that warning would blame the order of the classes
@pytest.mark.filterwarnings("ignore:(?!.*near chance):UserWarning")
def test_a_run_at_chance_fails_every_time_and_has_no_checkpoint(tmp_path, capsys):
    settings = {"data": write_photos(tmp_path / "photos"), "holdout": 0.3, "lr": 1e-9, "shifts": "none"}
    for _ in range(2):
        with pytest.raises(ValueError, match=r"ce-seed0 did no better than chance.*--lr than 1e-09"):
            train(tmp_path / "run", **settings)
        assert "| Clean " in capsys.readouterr().out
    assert not list(tmp_path.glob("run/*/checkpoint"))


def test_a_model_without_validation_errors_draws_a_note_and_no_warning(photos, tmp_path, capsys):
    timm.models.save_for_hf(
        perfect_model(), tmp_path / "model", {"label_names": NAMES}, safe_serialization=True, data_config=OWN
    )
    settings = {"checkpoint": str(tmp_path / "model"), "epochs": 1, "lr": 1e-9, "shifts": "none"}
    with warnings.catch_warnings(action="error", category=UserWarning):
        run_experiment(Config(data=photos, output=str(tmp_path / "run"), **settings))
    assert "only a rough guess" in capsys.readouterr().out


def test_ordinary_images_raise_no_warning_and_the_test_images_fill_the_reference(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)  # fewer cores than workers
    timm.models.save_for_hf(
        perfect_model(), tmp_path / "model", {"label_names": NAMES}, safe_serialization=True, data_config=OWN
    )
    photos = write_noisy_photos(tmp_path / "photos", each=40)
    settings = {"data": photos, "checkpoint": str(tmp_path / "model"), "augment": "resized_crop", "holdout": 0.25}
    settings |= {"epochs": 1, "lr": 1e-6, "shifts": "none", "output": str(tmp_path / "run")}
    with warnings.catch_warnings(action="error", category=UserWarning):
        folder = run_experiment(Config(**settings)) / "fgr_wide-seed0"
    assert "conflict" not in capsys.readouterr().out

    model = load_calibrated(folder)
    assert (model.reference.images, len(model.digests.calibrated), len(model.digests.referenced)) == (72, 32, 40)
    with pytest.raises(ValueError, match="on all 160 images"):
        threshold(model, photos, precision=0.5)
    scored = evaluate_checkpoint([str(folder), "--data", photos, "--holdout", "0.25", "--shifts", "none"])
    stored = json.loads((folder / "results.json").read_text())["test_after_temperature"]["clean"]
    assert scored["test_calibrated"]["clean"]["nll"] == pytest.approx(stored["nll"], rel=1e-4)
    (card,) = json.loads((folder / "checkpoint" / "calibration.json").read_text())["evaluation"]["groups"].values()
    assert card["after"]["nll"] == pytest.approx(stored["nll"], rel=1e-4)


def test_a_metadata_file_and_class_names_are_read_in_the_given_encoding(tmp_path):
    names, folder = ["café", "crème", "pâté", "thé"], tmp_path / "photos"
    write_photos(folder, each=10)
    rows = [f"{NAMES[label]}/{index}.png,{name}" for label, name in enumerate(names) for index in range(10)]
    (folder / "metadata.csv").write_text("\n".join(["file_name,label", *rows]), encoding="cp1252")
    (tmp_path / "names.txt").write_text("\n".join(names), encoding="cp1252")
    timm.models.save_for_hf(perfect_model(), tmp_path / "model", safe_serialization=True, data_config=OWN)
    arguments = [tmp_path / "model", "--data", folder, "--labels", tmp_path / "names.txt", "--whole"]
    arguments = [*map(str, arguments), "--shifts", "none"]
    with pytest.raises(ValueError, match="--encoding"):
        evaluate_checkpoint(arguments)
    assert evaluate_checkpoint([*arguments, "--encoding", "cp1252"])["test"]["clean"]["accuracy"] == 1
