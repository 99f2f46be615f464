"""The recipes on the simulated device, which has no float64 here."""

import contextlib

import pytest
import timm
import torch
from accelerate.state import AcceleratorState
from PIL import Image

from fgr_accel.data._catalogue import write_miniature
from fgr_accel.experiments import evaluate_checkpoint, reproduce
from fgr_accel.experiments._batches import TrainingBatches
from tests.device.simulated import DEVICE, no_waits
from tests.experiments.common import train, trained_weights
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CASES = {
    "the paper's": {"method": "fgr", "rho": 0.5, "optimizer": "momentum", "select": "ece"},
    "the fast network's": {"method": "fgr_wide", "augment": "alternating_flip", "optimizer": "nmuon"},
    "all scope, accumulated": {"method": "fgr_ce", "scope": "all", "accumulation": 2},
    "mixup": {"method": "mixup"},
    "augmix": {"method": "augmix"},
    "maxent": {"method": "maxent"},
    "clove": {"method": "clove"},
    "coral": {"method": "coral"},
    "cached features": {"method": "fgr", "rho": 0.5, "cache_features": True},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_miniature("pacs", root)
    return {"data": "pacs", "data_root": str(root), "test_domain": "sketch"}


@pytest.fixture(autouse=True)
def _skip_what_runs_on_the_cpu_anyway(monkeypatch):
    blank = Image.new("L", (1, 1))
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, file, **__: blank.save(file, "png"))
    monkeypatch.setattr("fgr_accel.calibrators._shift._network._STEPS", 10)


@pytest.fixture
def use_the_device(monkeypatch):
    """Returns a function that moves the recipes to the device. It returns a list of the steps that were watched."""
    watched, of_epoch = [], TrainingBatches.of_epoch

    def checked(batches, *args, **kwargs):
        """All after an epoch's first step is watched, with the making of its batches."""
        with contextlib.ExitStack() as watching:
            for index, batch in enumerate(of_epoch(batches, *args, **kwargs)):
                assert batches._loader.pin_memory
                assert batch[0].device == torch.device(DEVICE)
                yield batch
                if index:
                    watched.append(index)
                else:
                    watching.enter_context(no_waits())

    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")

    def use():
        AcceleratorState._reset_state(reset_partial_state=True)
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", DEVICE)
        monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
        monkeypatch.setattr(TrainingBatches, "of_epoch", checked)
        return watched

    return use


@pytest.mark.parametrize("case", CASES)
def test_training_gives_the_cpus_weights_without_waiting(case, data, use_the_device, tmp_path):
    settings = data | {"max_images": 16, "batch_size": 4, "save_checkpoint": False, "shifts": "none"} | CASES[case]
    if settings.get("cache_features"):
        timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path / "model", safe_serialization=True)
        settings |= {"model": str(tmp_path / "model"), "model_args": {}, "image_size": 32}
    assert train(tmp_path / "cpu", **settings)[0]["device"] == "cpu"
    watched = use_the_device()
    (run,) = train(tmp_path / "device", **settings)
    assert (run["device"], watched) == ("sim", [1, 2, 3])
    torch.testing.assert_close(*(trained_weights(tmp_path / name) for name in ("cpu", "device")), atol=1e-3, rtol=0)


def test_calibrating_scoring_saving_and_resuming(data, use_the_device, tmp_path, monkeypatch):
    monkeypatch.setattr("fgr_accel.experiments._tasks._classification.is_at_chance", lambda *_: False)
    use_the_device()
    settings = data | {"max_images": 100, "holdout": 0.34, "batch_size": 50, "calibrator": "shift_aware"}
    settings["compare"] = ["isotonic", "pseudocal", "transcal", "oracle"]
    (run,) = train(tmp_path, **settings)
    (tmp_path / "ce-seed0" / "results.json").unlink()
    (again,) = train(tmp_path, **settings)
    assert again["post_hoc"] == run["post_hoc"]
    flags = [f"--{key}={settings[key]}" for key in (*data, "holdout", "max_images")]
    scored = evaluate_checkpoint([str(tmp_path / "ce-seed0"), *flags])["test_calibrated"]
    assert scored["clean"]["nll"] == pytest.approx(run["post_hoc"]["shift_aware"]["clean"]["nll"], rel=1e-3)


def test_regression(use_the_device, tmp_path):
    watched = use_the_device()
    flags = ["--scale", "smoke", "--method", "irmv1", "--test-domain", "A", "--output", str(tmp_path)]
    reproduce(ROOT / "recipes" / "configs", ["wald_poverty", *flags])
    assert watched
