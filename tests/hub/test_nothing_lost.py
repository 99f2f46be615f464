"""Saves that are killed, that fail or that replace another model, and images that a checkpoint has seen."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from PIL import Image
from safetensors import SafetensorError

from fgr_accel import load_calibrated, save_calibrated
from fgr_accel.calibrators import TemperatureScaling
from fgr_accel.cli import main
from fgr_accel.hub import ImageDigests, load_checkpoint
from fgr_accel.hub._card import _dataset_type
from fgr_accel.hub._layout import atomic_files, restore_if_interrupted
from fgr_accel.predictions import Predictions
from tests.helpers import synthetic
from tests.hub.models import DATA_CONFIG, NAMES, fitted, make

pytestmark = pytest.mark.filterwarnings("always::UserWarning")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def states_at_each_rename(folder, action, monkeypatch):
    """Copies of `folder` as a kill before each rename of `action` would leave it."""
    replace, copies, numbers = os.replace, [], itertools.count()

    def copying(*paths):
        copies.append(Path(shutil.copytree(folder, f"{folder}-{next(numbers)}")))
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying)
        action()
    return copies


def test_a_kill_at_any_rename_even_of_the_repair_leaves_the_old_files(monkeypatch):
    old, new = (
        {"config.json": b"1", "weights": b"1", "stale": b"1"},
        {"config.json": b"2", "weights": b"2", "added": b"2"},
    )
    Path("out").mkdir()
    for name, content in old.items():
        Path("out", name).write_bytes(content)

    def save():
        with atomic_files("out") as (scratch, remove):
            remove.append("stale")
            for name, content in new.items():
                (scratch / name).write_bytes(content)

    killed = states_at_each_rename("out", save, monkeypatch)
    assert (files("out"), len(killed), len(os.listdir("out"))) == (new, 8, 3)
    for state in killed:
        again = states_at_each_rename(state, lambda state=state: restore_if_interrupted(state), monkeypatch)
        for folder in (state, *again):
            assert "config.json" not in files(folder) or files(folder) in (old, new)
            restore_if_interrupted(folder)
            assert files(folder) == old


def test_loading_after_a_kill_gives_the_old_checkpoint(monkeypatch):
    save_calibrated(make("timm")[0], fitted(), "out", labels=NAMES)
    before = files("out")
    killed = states_at_each_rename("out", lambda: save_calibrated(make("timm")[0], fitted(), "out"), monkeypatch)
    assert load_calibrated(killed[-3]).labels == NAMES
    assert files(killed[-3]) == before


def test_a_full_disk_and_a_cut_record_are_named(monkeypatch):
    save_calibrated(model := make("timm")[0], fitted(), "out")
    before = files("out")

    def full(*_):
        raise SafetensorError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("safetensors.torch.save_file", full)
        with pytest.raises(OSError, match="out could not be written"):
            save_calibrated(model, fitted(), "out")
    assert files("out") == before
    Path("out/calibration.json").write_text("{")
    with pytest.raises(ValueError, match=r"calibration\.json is cut off"):
        save_calibrated(model, fitted(), "out")


def test_another_model_inherits_no_file():
    held_out = Predictions(**dict(zip(["logits", "labels"], synthetic(classes=3), strict=True)))
    model, digests = make("timm")[0], ImageDigests(np.array([1, 2]), np.array([3]))
    save_calibrated(model, fitted(), "out", digests=digests)
    save_calibrated(model, fitted(TemperatureScaling), "out", fold=True, evaluation=held_out)
    assert {"unfolded_head.safetensors", "reliability.png"} < files("out").keys()
    kept = load_checkpoint("out").digests
    assert (kept.trained.tolist(), kept.calibrated.tolist()) == ([1, 2], [])
    loaded = load_calibrated("out")
    save_calibrated(loaded.model, loaded.calibrator, "copy")
    assert load_checkpoint("copy").digests.trained.tolist() == [1, 2]
    save_calibrated(make("timm")[0], fitted(), "out", fold=False)
    assert not {"unfolded_head.safetensors", "reliability.png", "image_digests.safetensors"} & files("out").keys()


@pytest.fixture
def photos():
    generator = np.random.default_rng(0)
    images = [Image.fromarray(generator.integers(256, size=(2, 2, 3), dtype="u1")).resize((9, 9)) for _ in range(45)]
    for index, image in enumerate(images):
        Path("Vögel", NAMES[index % 3]).mkdir(parents=True, exist_ok=True)
        image.save(f"Vögel/{NAMES[index % 3]}/{index}.{'bmp' if index % 2 else 'png'}")
    return images


def calibrate(source, flags=""):
    return main(f"calibrate {source} --data Vögel --method temperature {flags}".split())


def test_calibrate_leaves_out_the_training_images(photos, capsys):
    digests, model = ImageDigests.of(photos), make("timm")[0]
    options = {"labels": NAMES, "preprocessing": DATA_CONFIG}
    save_calibrated(model, fitted(), "model", digests=ImageDigests(digests[:15]), **options)
    for source in ("model", "calibrated"):
        assert calibrate(source) == 0
        printed, messages = capsys.readouterr()
        assert "Left out 15 of 45" in messages
        assert "by name" in printed
        assert "Plain timm and transformers will give these probabilities" in printed
    checkpoint = load_checkpoint("calibrated")
    assert checkpoint.digests.was_calibrated_on(digests).tolist() == [False] * 15 + [True] * 30
    assert checkpoint.digests.was_trained_on(digests).tolist() == [True] * 15 + [False] * 30
    with torch.no_grad():
        logits = model(torch.stack([checkpoint.preprocessing(photo) for photo in photos[15:]]))
    expected = TemperatureScaling().fit(logits, np.arange(30) % 3).temperature
    assert checkpoint.calibrator.temperature == pytest.approx(expected, rel=1e-3)
    assert {result.dataset_type for result in ModelCard.load("calibrated/README.md").data.eval_results} == {"Vogel"}

    assert not list(Path("calibrated").glob("replaced*"))
    assert calibrate("model", "--max-images 20") == 0
    assert load_checkpoint("calibrated").digests.was_calibrated_on(digests[15:]).sum() == 20
    assert load_calibrated("calibrated/replaced-1").reference.images == 30  # 20 are too few for a new one
    save_calibrated(model, fitted(), "model", digests=ImageDigests(digests), **options)
    assert calibrate("model") == 1
    assert "trained on all 45" in capsys.readouterr().err


def test_calibrate_keeps_the_checkpoint_that_it_replaces(photos, capsys):
    for folder in ("model", "calibrated"):
        save_calibrated(make("timm")[0], fitted(), folder, labels=NAMES, preprocessing=DATA_CONFIG)
    before = files("calibrated")
    assert calibrate("model") == 0
    assert files("calibrated/replaced-1") == before
    assert str(Path("calibrated/replaced-1")) in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("me/pets (test)", "me/pets"),
        ("写真", "unknown"),
        ("ward 3, 12/03/2026", "ward-3-12-03-2026"),
        ("a.b/c", "a.b-c"),
    ],
)
def test_the_dataset_type_is_one_that_the_hub_takes(name, expected):
    assert _dataset_type(name) == expected
