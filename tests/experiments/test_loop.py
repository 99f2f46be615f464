"""How the loop is fed. tests/device/test_recipe.py checks that it does not wait for a device."""

import os

import pytest
import torch

from fgr_accel.data._pipeline import Pixels
from fgr_accel.experiments import _loop, _state
from tests.experiments.common import TINY, train, trained_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_persistent_workers_last_and_neither_their_number_nor_a_break_changes_the_weights(
    photos, tmp_path, monkeypatch
):
    settings = {"data": photos, "augment": "resized_crop", "epochs": 3, "persistent_workers": True, "shifts": "none"}
    settings |= {"model_args": TINY["model_args"] | {"drop_rate": 0.2}, "save_checkpoint": False, "max_images": 32}
    unshifted, save = Pixels.unshifted, _state.save

    def recorded(pixels, index):
        if not pixels.in_memory:
            (tmp_path / f"worker-{os.getpid()}").touch()
            (tmp_path / f"crop-{index}-{torch.rand(()).item()}").touch()
        return unshifted(pixels, index)

    def save_and_stop(*args):
        save(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(Pixels, "unshifted", recorded)
    train(tmp_path / "whole", **settings, workers=1)
    assert len(list(tmp_path.glob("worker-*"))) == 1
    assert len(list(tmp_path.glob("crop-0-*"))) == 3  # an image has other random numbers in each epoch
    with monkeypatch.context() as patch:
        patch.setattr(_state, "save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "broken", **settings, workers=1)
    train(tmp_path / "broken", **settings, workers=2)
    assert torch.equal(trained_weights(tmp_path / "broken"), trained_weights(tmp_path / "whole"))


@pytest.mark.parametrize("benchmark", [True, False])
def test_cudnn_benchmarks_while_it_trains_and_a_full_device_is_explained(benchmark, photos, tmp_path, monkeypatch):
    def step(*_):
        assert torch.backends.cudnn.benchmark == benchmark
        raise torch.OutOfMemoryError

    monkeypatch.setattr(_loop.Training, "_step", step)
    with pytest.raises(ValueError, match="Halve --batch-size"):
        train(tmp_path, data=photos, cudnn_benchmark=benchmark)
    assert not torch.backends.cudnn.benchmark
