"""What version 0.1.0 stored for a model in use. tests/workflow/test_saving.py saves these checkpoints again."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from fgr_accel import load_calibrated
from fgr_accel.cli import main
from tests.helpers import ROOT
from tests.hub.models import NAMES
from tests.hub.test_loader import Tied

FORMATS, ONES = ROOT / "tests" / "formats", torch.ones(1, 3, 16, 16)


def test_a_folded_checkpoint_opens_whole_and_gives_what_its_export_gives():
    model = load_calibrated(FORMATS / "folded-1")
    decided = model.decide(ONES)
    assert decided.probabilities[0].tolist() == pytest.approx([0.4727, 0.3268, 0.2005], abs=1e-4)
    assert (model.reference.images, model.digests.calibrated.tolist(), decided.familiar) == (60, [3], None)
    exported = onnxruntime.InferenceSession(FORMATS / "outputs-1" / "model.onnx").run(
        None, {"pixel_values": ONES.numpy()}
    )
    for found, expected in zip(exported, (decided.probabilities, decided.accepted, decided.sets), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_save_in_place_keeps_its_unfolded_weights(tmp_path):
    load_calibrated(folder := shutil.copytree(FORMATS / "folded-1", tmp_path / "copy")).save(folder)
    assert (folder / "unfolded.safetensors").read_bytes() == (
        FORMATS / "folded-1" / "unfolded.safetensors"
    ).read_bytes()


def test_a_plain_module_opens():
    model = load_calibrated(FORMATS / "module-1", model=Tied())
    assert model(ONES).exp()[0].tolist() == pytest.approx([0.3366, 0.2833, 0.3801], abs=1e-4)
    assert (model.labels, model.transform.input_size) == (NAMES, (3, 16, 16))


def test_a_verdict_has_the_keys_and_the_finding_that_it_had(tmp_path, capsys):
    random = np.random.default_rng(0)
    for index in range(50):
        Image.fromarray(random.integers(256, size=(16, 16, 3), dtype="u1")).save(tmp_path / f"{index}.png")
    main(["check", str(FORMATS / "folded-1"), str(tmp_path), "--json"])
    old, new = json.loads((FORMATS / "outputs-1" / "verdict.json").read_text()), json.loads(capsys.readouterr().out)
    assert old.keys() <= new.keys()
    assert (new["kind"], new["confidence"]) == (old["kind"], pytest.approx(old["confidence"], rel=1e-3))
