"""The recipes take a checkpoint as it is, and know the images that it has seen."""

import argparse
import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

from fgr_accel import save_calibrated
from fgr_accel.calibrators import TemperatureScaling
from fgr_accel.data._catalogue import locate, write_miniature
from fgr_accel.data._splits import load_splits
from fgr_accel.experiments import Config, Experiment, evaluate_checkpoint, run_experiment
from fgr_accel.hub import ImageDigests, load_checkpoint
from fgr_accel.predictions import Predictions
from tests.experiments.common import NAMES, OWN, TINY, perfect_model, train, write_photos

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
    with pytest.warns(UserWarning, match="Left out 72 of 80 images"):
        whole = score(first_run, photos, "--whole")
    assert "8 clean test images" in capsys.readouterr().out
    (stored,) = json.loads((first_run.parents[1] / "results.json").read_text())["runs"]
    assert whole["test"]["clean"]["nll"] == pytest.approx(stored["test"]["clean"]["nll"], rel=1e-4)
    score(first_run, write_photos(tmp_path, each=5, first=100), "--whole")
    assert "20 clean test images" in capsys.readouterr().out


def test_a_second_stage_is_not_tested_on_the_first_ones_images_and_adds_its_own(first_run, photos, tmp_path):
    mixed = write_photos(shutil.copytree(photos, tmp_path / "mixed"), first=100)
    with pytest.warns(UserWarning, match="Left out .* images, as the model was trained on"):
        folder = second_stage(first_run, mixed, tmp_path / "run")
    before, after = (load_checkpoint(path).digests for path in (first_run, folder / "ce-seed0"))
    assert set(before.trained) < set(after.trained)
    assert not set(after.trained) & set(after.calibrated)


def test_copies_of_training_images_are_left_out_of_a_given_test_split(tmp_path, capsys):
    write_photos(tmp_path / "data" / "train")
    write_photos(tmp_path / "data" / "test", each=5, first=18)
    shutil.copy(tmp_path / "data/test/class0/22.png", tmp_path / "data/test/class0/again.png")
    train(tmp_path / "run", data=str(tmp_path / "data"), shifts="none")
    assert "Left out 9 of the 21 images of the test split" in capsys.readouterr().out
    assert len(Predictions.load(tmp_path / "run" / "ce-seed0" / "test.safetensors")) == 12


def test_a_folder_with_every_image_twice_keeps_its_held_out_images_and_trains_on_none_of_them(tmp_path):
    data = Path(write_photos(tmp_path / "data", each=15))
    for file in list(data.glob("*/*.png")):
        shutil.copy(file, file.with_stem(f"copy-{file.stem}"))
    with Experiment(Config(**TINY, data=str(data), output=str(tmp_path / "run"))) as experiment:
        task = experiment._task
        trained, validation, test = (part.images.digests() for part in (task.train, task.validation, task.test))
    assert len(set(trained)) + len(validation) + len(test) == len({*trained, *validation, *test}) == 60
    assert min(len(validation), len(test)) >= 8  # of the 12 that were drawn for each


def test_splits_that_are_the_same_are_refused(tmp_path):
    for split in ("train", "test"):
        write_photos(tmp_path / "data" / split, each=5)
    with pytest.raises(ValueError, match="Every image of the test split is in another split"):
        train(tmp_path / "run", data=str(tmp_path / "data"))


def test_without_hashes_the_record_of_its_run_shows_what_a_checkpoint_has_trained_on(first_run, photos, tmp_path):
    run = shutil.copytree(first_run.parents[1], tmp_path / "run")
    (run / "ce-seed0" / "checkpoint" / "image_digests.safetensors").unlink()
    assert score(run, photos)["test"]
    with pytest.raises(ValueError, match=r"split photos by another --holdout"):
        score(run, photos, "--holdout", 0.3)


def test_a_timm_file_is_not_validated_on_the_data_that_it_names_as_its_own(timm_file, tmp_path):
    stored = torch.load(timm_file, weights_only=False)
    stored["args"].data_dir = "/elsewhere/birds"
    torch.save(stored, tmp_path / "last.pth.tar")
    write_photos(tmp_path / "birds" / "train")
    with pytest.raises(ValueError, match="birds holds the checkpoint's training images"):
        second_stage(tmp_path / "last.pth.tar", str(tmp_path / "birds"), tmp_path / "run")
    new = Path(write_photos(tmp_path / "birds" / "val", each=6, first=100))
    saved = load_checkpoint(second_stage(tmp_path / "last.pth.tar", str(tmp_path / "birds"), tmp_path / "run"))
    assert saved.digests.was_calibrated_on(ImageDigests.of(map(Image.open, new.glob("*/*")))).sum() == 12
    assert len(saved.digests.calibrated) == 12


def test_an_official_corrupted_set_loses_the_copies_of_seen_images_and_is_never_imitated(tmp_path):
    write_miniature("cifar10", tmp_path)
    test = load_splits(locate("cifar10", str(tmp_path))).test
    model, seen = timm.create_model("test_resnet", num_classes=4), ImageDigests(test.digests()[:3])
    calibrator = TemperatureScaling().fit(torch.randn(40, 4), torch.arange(40) % 4)
    save_calibrated(model, calibrator, tmp_path / "model", preprocessing=OWN, digests=seen)
    flags = ["--data-root", tmp_path, "--shifts", "fog", "--severities", 1]
    score(tmp_path / "model", "cifar10", *flags, "--predictions", tmp_path / "scores.safetensors")
    scores = Predictions.load(tmp_path / "scores.safetensors")
    assert scores[scores.domains == "fog/1"].labels.tolist() == test.labels[3:].tolist()

    shutil.rmtree(tmp_path / "CIFAR-10-C")
    (tmp_path / "CIFAR-10-C.tar").touch()
    with pytest.raises(ValueError, match=r"not unpacked.*--corrupted generated"):
        score(tmp_path / "model", "cifar10", *flags)
