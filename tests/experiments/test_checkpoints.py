"""The recipes take a checkpoint as it is, and know the images that it has seen."""

import argparse
import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

from fgr_accel.experiments import Config, evaluate_checkpoint, run_experiment
from fgr_accel.hub import ImageDigests, load_checkpoint
from tests.experiments.common import NAMES, OWN, perfect_model, train, write_photos

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def timm_file(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("timm") / "last.pth.tar"
    arguments = argparse.Namespace(model="test_resnet", num_classes=4, img_size=16, mean=[0.2] * 3, std=[0.1] * 3)
    arguments.crop_pct = 1.0
    torch.save({"state_dict": perfect_model().state_dict(), "args": arguments}, path)
    return str(path)


@pytest.fixture(scope="module")
def first_run(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    train(folder, data=photos)
    return folder / "ce-seed0" / "checkpoint"


def second_stage(checkpoint, data, output=None):
    settings = {"method": "ce", "epochs": 1, "lr": 1e-7, "shifts": "none", "output": output and str(output)}
    return run_experiment(Config(checkpoint=str(checkpoint), data=data, **settings))


def score(checkpoint, data, *flags):
    return evaluate_checkpoint([str(checkpoint), "--data", str(data), "--shifts", "none", *map(str, flags)])


def test_a_timm_file_keeps_its_class_order_and_preprocessing(timm_file, photos, tmp_path):
    assert score(timm_file, photos, "--whole")["test"]["clean"]["accuracy"] == 1
    folder = second_stage(timm_file, photos, tmp_path)
    assert json.loads((folder / "results.json").read_text())["runs"][0]["test"]["clean"]["accuracy"] == 1
    saved = load_checkpoint(folder / "ce-seed0")
    assert saved.labels == NAMES
    assert OWN.items() <= saved.preprocessing.data_config.items()


def test_classes_are_matched_by_name(photos, tmp_path):
    model, order = perfect_model(), [2, 0, 3, 1]
    model.fc.weight.data = model.fc.weight.data[order]
    timm.models.save_for_hf(model, tmp_path / "model", safe_serialization=True, data_config=OWN)
    (tmp_path / "names.txt").write_text("\n".join(NAMES[index] for index in order))
    named = score(tmp_path / "model", photos, "--whole", "--labels", tmp_path / "names.txt")
    assert named["test"]["clean"]["accuracy"] == 1
    with pytest.raises(ValueError, match="order of the classes is not known"):
        score(tmp_path / "model", photos, "--whole")


def test_a_checkpoint_records_the_images_that_fitted_it(first_run, photos):
    digests = load_checkpoint(first_run).digests
    everything = ImageDigests.of(map(Image.open, Path(photos).glob("*/*.png")))
    trained, calibrated = digests.was_trained_on(everything), digests.was_calibrated_on(everything)
    assert (trained.sum(), calibrated.sum(), (trained & calibrated).sum()) == (64, 8, 0)


def test_scoring_leaves_those_images_out(first_run, photos, tmp_path, capsys):
    with pytest.warns(UserWarning, match="Left out 64 of 80 test images, which the checkpoint was trained on"):
        whole = score(first_run, photos, "--whole")
    assert "8 clean test images" in capsys.readouterr().out
    (stored,) = json.loads((first_run.parents[1] / "results.json").read_text())["runs"]
    assert whole["test"]["clean"]["nll"] == pytest.approx(stored["test"]["clean"]["nll"], rel=1e-4)
    score(first_run, write_photos(tmp_path, each=5, first=100), "--whole")
    assert "20 clean test images" in capsys.readouterr().out


def test_a_second_stage_is_not_tested_on_the_first_ones_images_and_adds_its_own(first_run, photos, tmp_path):
    mixed = write_photos(shutil.copytree(photos, tmp_path / "mixed"), first=100)
    with pytest.warns(UserWarning, match="Left out .* test images, which the checkpoint was trained on"):
        folder = second_stage(first_run, mixed, tmp_path / "run")
    before, after = (load_checkpoint(path).digests for path in (first_run, folder / "ce-seed0"))
    assert set(before.trained) < set(after.trained)
    assert not set(after.trained) & set(after.calibrated)


def test_copies_across_the_splits_are_counted(tmp_path):
    write_photos(tmp_path / "data" / "train")
    write_photos(tmp_path / "data" / "test", each=5, first=18)
    with pytest.warns(UserWarning, match="8 of 20 test images are copies"):
        train(tmp_path / "run", data=str(tmp_path / "data"))
    assert "8 of its images are copies" in (tmp_path / "run" / "ce-seed0" / "checkpoint" / "README.md").read_text()


def test_the_checkpoint_of_cached_features_has_the_random_backbone_that_made_them(photos, tmp_path):
    (run,) = train(tmp_path, data=photos, cache_features=True, shifts="none")
    scored = evaluate_checkpoint([str(tmp_path / "ce-seed0"), "--data", photos, "--shifts", "none"])
    assert scored["test"]["clean"]["nll"] == pytest.approx(run["test"]["clean"]["nll"], rel=1e-4)
