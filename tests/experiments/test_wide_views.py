"""The methods with `RandomPerturbation`, and the settings of the fast network."""

import numpy as np
import pytest
import timm
import torch

from fgr_accel import RandomPerturbation
from fgr_accel.data._catalogue import write_miniature
from fgr_accel.data._images import Images
from fgr_accel.data._pipeline import Pixels
from fgr_accel.experiments import Config, _methods, parse_config
from fgr_accel.experiments._loop import create_optimizer
from tests.experiments.common import train, trained_weights
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_wide_views_change_their_share_of_the_rows_from_their_start(photos, tmp_path, monkeypatch):
    kinds = []

    class Recorded(RandomPerturbation):
        def __init__(self, *args):
            super().__init__(*args)
            kinds.append(self.kinds)

    monkeypatch.setattr(_methods, "RandomPerturbation", Recorded)
    given = {"fgr_wide": {"rho": 1, "start": 1, "kinds": ["noise"]}, "views_only": {"rho": 0}}
    settings = {"data": photos, "epochs": 2, "save_checkpoint": False, "method_args": given}
    _, wide, _ = train(tmp_path, method=["ce", "fgr_wide", "views_only"], **settings)
    assert kinds == [("noise",), RandomPerturbation.KINDS[:8]]  # the images are too small for a change of style
    assert (wide["validation"][0]["steps"], wide["validation"][0]["filtered_rows"]) == (4, 64)
    plain = trained_weights(tmp_path, "ce")
    torch.testing.assert_close(trained_weights(tmp_path, "views_only"), plain)  # no view, and no projection
    assert not torch.allclose(trained_weights(tmp_path, "fgr_wide"), plain)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method_args": {"fgr_wide": {"rho": 1.5}}}, "fgr_wide.rho: input should be less than or equal to 1"),
        ({"method_args": {"fgr_wide": {"start": 10}}}, "from 0 to 9"),
        ({"method_args": {"fgr_wide": {"kinds": ["rain"]}}}, "kinds: input should be .*'noise'"),
        ({"cache_features": True}, "turn cache_features off"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        Config(method="fgr_wide", **settings)


def test_optimizer_args_reach_the_optimizer(photos, tmp_path):
    config = parse_config(["--optimizer", "sgd", "--lr", "0.1", "--optimizer-args", "{momentum: 0.6}"])
    assert {group["momentum"] for group in create_optimizer(torch.nn.Linear(2, 2), config).param_groups} == {0.6}
    with pytest.raises(ValueError, match="does not take these --optimizer-args"):
        train(tmp_path, data=photos, optimizer_args={"speed": 2})


def test_alternating_flip_mirrors_each_image_in_every_other_epoch():
    ramp = np.broadcast_to(np.arange(0, 256, 8, dtype="u1")[:, None], (4, 32, 32, 3)).copy()
    images = Images(ramp, np.arange(4), np.zeros(4, int))
    pixels, rising = Pixels(images, {"input_size": (3, 32, 32), "crop_pct": 1}, "alternating_flip"), []
    for epoch in range(2):
        pixels.epoch = epoch
        rows = [pixels[index][0][0, 0].int() for index in range(4)]
        assert all(set(row.diff().abs().tolist()) == {8} for row in rows)  # the border is a reflection, and not black
        rising.append([bool(row[20] > row[10]) for row in rows])
    assert rising == [[True, False, True, False], [False, True, False, True]]


@pytest.mark.parametrize(("name", "data"), [("cifar10_fast", "cifar10"), ("pacs_photo", "pacs")])
def test_the_configs_for_a_cpu_run_on_miniatures(name, data, tmp_path):
    write_miniature(data, tmp_path)
    config = parse_config(["--config", str(ROOT / "recipes" / "configs" / f"{name}.yaml")])
    assert timm.is_model(config.model)
    small = {"model": "cifar_fast", "model_args": {"channels": [8, 8, 8]}, "pretrained": False, "image_size": 32}
    small |= {"epochs": 1, "batch_size": 8, "max_images": 16, "shifts": "fog", "severities": 1, "compare": []}
    settings = config.model_dump(exclude_unset=True) | small | {"data_root": str(tmp_path), "save_checkpoint": False}
    plain, wide = train(tmp_path / "run", **settings)
    assert (plain["method"], wide["method"]) == ("ce", "fgr_wide")
    assert 0 < wide["validation"][0]["filtered_rows"] < 16
