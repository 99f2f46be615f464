"""One model and one folder, through Python, the commands and the recipe."""

import contextlib
import io
import shutil

import pytest
import timm
import torch

from fgr_accel import calibrate, load_calibrated, threshold
from fgr_accel.cli import main
from fgr_accel.experiments import Config, run_experiment
from tests.experiments.common import NAMES, OWN, perfect_model, picture, write_noisy_photos

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def through_python(model, data, out):
    calibrate(model, data, method="temperature").save(out)
    return out


def through_the_command(model, data, out):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        status = main(["calibrate", str(model), "--data", str(data), "--method", "temperature", "--out", str(out)])
    if status:
        raise ValueError(errors.getvalue())
    return out


def through_the_recipe(model, data, out):
    """The rate is too small to move a weight."""
    settings = {"method": "ce", "epochs": 1, "lr": 1e-20, "shifts": "none"}
    return (
        run_experiment(Config(checkpoint=str(model), data=str(data), output=str(out), **settings))
        / "ce-seed0/checkpoint"
    )


WAYS = [through_python, through_the_command, through_the_recipe]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    torch.manual_seed(0)
    timm.models.save_for_hf(
        perfect_model(), root / "model", {"label_names": NAMES}, safe_serialization=True, data_config=OWN
    )
    for split, each, first in (("train", 5, 0), ("validation", 75, 100), ("test", 10, 200)):
        write_noisy_photos(root / "data" / split, each, first)
    return root / "model", root / "data"


@pytest.fixture(scope="module")
def folders(inputs, tmp_path_factory):
    return [way(*inputs, tmp_path_factory.mktemp("out") / "saved") for way in WAYS]


@torch.no_grad()
def test_the_same_probabilities_with_this_library_and_without(folders):
    first = load_calibrated(folders[0])
    batch = torch.stack([first.transform(picture(label % 4, 500 + label)) for label in range(12)])
    expected = first(batch).exp()
    assert expected.amax(1).mean() == pytest.approx(0.8, abs=0.03)  # the share of the labels that are right
    for folder in folders:
        torch.testing.assert_close(load_calibrated(folder)(batch).exp(), expected, atol=1e-4, rtol=0)
        plain = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        torch.testing.assert_close(plain(batch).softmax(1), expected, atol=1e-4, rtol=0)


def test_the_same_files_hashes_and_reference(folders):
    first = load_calibrated(folders[0])
    for folder in folders[1:]:
        assert {path.name for path in folder.iterdir()} == {path.name for path in folders[0].iterdir()}
        other = load_calibrated(folder)
        assert (other.labels, other.transform.data_config) == (NAMES, first.transform.data_config)
        assert other.digests.calibrated.tolist() == first.digests.calibrated.tolist()
        assert (other.reference.images, other.reference.accuracy) == (300, pytest.approx(0.8))
        torch.testing.assert_close(other.reference.statistics.mean, first.reference.statistics.mean)


def test_no_checkpoint_takes_a_threshold_on_the_images_that_calibrated_it(folders, inputs):
    for folder in folders:
        with pytest.raises(ValueError, match="calibrated on all 300 images"):
            threshold(load_calibrated(folder), inputs[1] / "validation", precision=0.5)


@pytest.mark.parametrize("way", WAYS)
def test_the_same_refusals(way, inputs, folders, tmp_path):
    model, data = inputs[0], shutil.copytree(inputs[1], tmp_path / "data")
    (data / "train").rename(tmp_path / "trained")
    (data / "validation").rename(data / "train")
    (tmp_path / "trained").rename(data / "validation")
    with pytest.raises(ValueError, match="The model was trained on all 20 images"):
        way(folders[2], data, tmp_path / "out")

    for split in data.iterdir():
        (split / "class0").rename(split / "zebra")
    with pytest.raises(ValueError, match="no class 'zebra'"):
        way(model, data, tmp_path / "out")
    assert not (tmp_path / "out").exists()
