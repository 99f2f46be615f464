import shutil

import pytest
import timm
import torch

from fgr_accel import calibrate
from tests.experiments.common import NAMES, OWN, perfect_model, write_photos


@pytest.fixture(scope="session")
def _prepared(tmp_path_factory):
    root = tmp_path_factory.mktemp("workflow")
    torch.manual_seed(0)
    extra = {"label_names": NAMES, "label_descriptions": dict.fromkeys(NAMES, "a colour"), "owner": "us"}
    timm.models.save_for_hf(perfect_model(), root / "plain", extra, safe_serialization=True, data_config=OWN)
    write_photos(root / "held-out", 25)
    for index, name in enumerate(NAMES):  # some wrong labels, so that a temperature has something to fit
        (root / "held-out" / name / "0.png").rename(root / "held-out" / NAMES[index - 1] / "wrong.png")
    write_photos(root / "fresh", 25, first=100)
    calibrate(root / "plain", root / "held-out", method="temperature").save(root / "model")
    return root


@pytest.fixture
def folders(_prepared, tmp_path, monkeypatch):
    """Works in a folder with a model plain/, photos in held-out/ and fresh/, and model/ calibrated on held-out/."""
    monkeypatch.chdir(shutil.copytree(_prepared, tmp_path / "work"))


@pytest.fixture(autouse=True)
def _no_diagrams(undrawn):
    pass
