"""Careful fine-tuning: the head that is fitted first, the rate that follows from it, and the floor that it sets."""

import json

import numpy as np
import pytest
import timm
import torch
import yaml
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression

from fgr_accel import load_calibrated
from fgr_accel.data._catalogue import write_miniature
from fgr_accel.experiments import Config, Experiment, _first_head, parse_config, run_experiment
from tests.experiments.common import OWN, TINY, perfect_model, run_and_kill, trained_weights, write_noisy_photos

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SHORT = {"epochs": 1, "shifts": "none", "workers": 0, "holdout": 0.25, "augment": "crop_flip"}


def saved(model, folder, **data_config):
    timm.models.save_for_hf(model, folder, safe_serialization=True, data_config=OWN | data_config)
    return str(folder)


@pytest.fixture
def backbone(tmp_path):
    return saved(perfect_model(), tmp_path / "model")


def only_run(folder):
    (run,) = json.loads((folder / "results.json").read_text())["runs"]
    return run


@pytest.mark.parametrize("class_weights", [None, torch.tensor([0.5, 1, 4])])
def test_the_head_equals_scikit_learns_whatever_the_features_scale(class_weights):
    labels = torch.arange(300) % 3
    features = torch.randn(300, 6) + torch.eye(3, 6)[labels]
    features = (features - features.mean(0)) / (features - features.mean(0)).square().mean().sqrt()
    by_sample = None if class_weights is None else (class_weights / class_weights.mean())[labels]
    peer = LogisticRegression(C=1 / _first_head._RIDGE, tol=1e-8).fit(features, labels, sample_weight=by_sample)
    moved = 50 * features + 7
    weight, bias = _first_head.fit_head(moved, labels, 3, class_weights)
    assert np.allclose((moved @ weight.T + bias).softmax(1), peer.predict_proba(features), atol=2e-3)


def test_a_class_without_images_is_never_predicted():
    weight, bias = _first_head.fit_head(torch.zeros(20, 4), torch.arange(20) % 2, 3, None)
    assert weight.isfinite().all()
    assert bias.softmax(0)[2] < 0.01


def test_with_no_flags_it_says_and_records_its_choice_and_keeps_the_batch_statistics(
    backbone, photos, tmp_path, capsys
):
    folder = run_experiment(Config(data=photos, model=backbone, output=str(tmp_path / "run"), **SHORT))
    stored = yaml.safe_load((folder / "config.yaml").read_text())
    assert (stored["pretrained"], stored["head_first"], stored["batch_size"]) == (True, True, 32)
    assert f"100.0% of the validation images right. All layers go on from there at --lr {stored['lr']:g}" in (
        capsys.readouterr().out
    )
    first, tuned = timm.create_model(f"local-dir:{backbone}", pretrained=True), load_calibrated(folder).model
    assert torch.equal(tuned.bn1.running_mean, first.bn1.running_mean)
    assert not torch.equal(tuned.bn1.weight, first.bn1.weight)

    run_experiment(parse_config(["--config", str(folder / "config.yaml")]))
    assert "finished already" in capsys.readouterr().out


def test_the_rate_follows_the_size_of_the_weights_and_the_heads_errors(photos, tmp_path):
    def rate(model, data, name):
        return Experiment(Config(data=data, model=saved(model, tmp_path / name), **SHORT)).config.lr

    model = perfect_model()
    size = np.median([float(w.detach().square().mean().sqrt()) for w in model.parameters() if w.ndim > 1])
    assert rate(model, photos, "a") == pytest.approx(6e-4 * size, rel=0.34)
    noisy = write_noisy_photos(tmp_path / "noisy", each=100)
    assert rate(model, noisy, "b") > 2.5 * 6e-4 * size


@pytest.mark.parametrize("method", ["ce", "weighted_ce"])
def test_a_ruinous_rate_does_not_end_below_the_head(method, backbone, photos, tmp_path, capsys):
    settings = {"method": method, "lr": 0.5, "batch_size": 8, "output": str(tmp_path / "run")}
    folder = run_experiment(Config(data=photos, model=backbone, **SHORT, **settings))
    (log,) = folder.glob("*/*/log.json")
    assert json.loads(log.read_text())["epochs"][-1]["accuracy"] < 0.9
    (outcome,) = only_run(folder)["validation"]
    assert outcome["accuracy"] == only_run(folder)["test"]["clean"]["accuracy"] == 1
    printed = capsys.readouterr().out
    assert f"keeps {outcome['fine_tuning_kept']:.0%} of the change" in printed
    assert "try a lower --lr" in printed
    assert ("the first head alone" in printed) == (outcome["fine_tuning_kept"] == 0)
    assert outcome["fine_tuning_kept"] < 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_vit", {"img_size": 16}),
        ("deit_tiny_distilled_patch16_224", {"img_size": 16, "depth": 1}),
        ("dpn68", {}),  # its head is a convolution
    ],
)
def test_other_kinds_of_head_are_fitted(name, options, photos, tmp_path):
    timm.models.save_for_hf(
        timm.create_model(name, **options), tmp_path / "model", model_args=options, safe_serialization=True
    )
    experiment = Experiment(Config(data=photos, model=str(tmp_path / "model"), image_size=16, **SHORT))
    assert experiment._task.first_head.accuracy == 1


def test_a_killed_run_resumes_to_the_same_weights(backbone, photos, tmp_path):
    flags = ["--data", photos, "--model", backbone, "--epochs", "2", "--shifts", "none", "--workers", "0", "--output"]
    run_and_kill("train_fgr.py", [*flags, tmp_path / "a"], saves=1)
    for name in "ab":
        run_experiment(parse_config([*flags, str(tmp_path / name)]))
    assert torch.equal(trained_weights(tmp_path / "a"), trained_weights(tmp_path / "b"))


def test_a_run_from_before_these_settings_resumes_as_it_began(backbone, photos, tmp_path, capsys):
    earlier = {"head_first": False, "kinds": Config().kinds, "image_size": 64, "lr": 1e-2, "method": "ce"}
    folder = tmp_path / "run"
    with Experiment(Config(data=photos, model=backbone, output=str(folder), **SHORT, **earlier)) as experiment:
        experiment.train("ce", 0)
    record, config = json.loads((folder / "run.json").read_text()), yaml.safe_load((folder / "config.yaml").read_text())
    for key in ("head_first", "kinds", "trained_on_data"):
        del record["settings"][key], config[key]
    (folder / "run.json").write_text(json.dumps(record))
    (folder / "config.yaml").write_text(yaml.safe_dump(config))

    with pytest.raises(ValueError, match=r"head_first was False.*--config .*config\.yaml"):
        run_experiment(Config(data=photos, model=backbone, image_size=64, output=str(folder), **SHORT))
    with Experiment(parse_config(["--config", str(folder / "config.yaml")])) as experiment:
        experiment.train("ce", 0)
    assert "1 of 1 epochs are already done" in capsys.readouterr().out


def test_it_needs_a_pretrained_backbone_that_trains(backbone, photos):
    for settings in (TINY, {"model": backbone, "freeze_backbone": True}):
        with pytest.raises(ValueError, match="head_first is for all layers of a pretrained model"):
            Experiment(Config(data=photos, head_first=True, **settings))


def test_weights_that_were_trained_on_the_data_are_validated_on_its_test_split(tmp_path, capsys):
    write_miniature("cifar10", tmp_path)
    save_file(timm.create_model("cifar_resnet20", num_classes=4).state_dict(), tmp_path / "weights.safetensors")
    settings = {"data": "cifar10", "data_root": str(tmp_path), "model": "cifar_resnet20", "shifts": "none"}
    Experiment(Config(checkpoint=str(tmp_path / "weights.safetensors"), trained_on_data=True, **settings))
    assert "half of the test split serves for validation" in capsys.readouterr().out
