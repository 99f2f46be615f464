"""Real pretrained models on real photographs."""

import copy
import json

import datasets
import pytest
import timm
import torch

from fgr_accel import Calibrated, load_calibrated
from fgr_accel.calibrators import load_calibrator
from fgr_accel.cli import main
from tests.helpers import python

IN_A_NEW_PROCESS = """
import sys, torch
from PIL import Image
from fgr_accel import load_calibrated
model = load_calibrated(sys.argv[1])
with torch.no_grad():
    print(model(model.transform(Image.open(sys.argv[2]))[None])[0].tolist())
"""


@pytest.mark.parametrize(
    ("name", "count"),
    [("timm/resnet18.a1_in1k", 96), pytest.param("google/vit-base-patch16-224", 32, marks=pytest.mark.slow)],
)
def test_calibrated_saved_and_loaded_with_identical_output(shared, tmp_path, name, count):
    data, out = str(shared / "imagenet-sample"), tmp_path / "out"
    assert (
        main(
            [
                "calibrate",
                name,
                "--data",
                data,
                "--max-images",
                str(count),
                "--method",
                "temperature",
                "--out",
                str(out),
            ]
        )
        == 0
    )
    results = json.loads((out / "calibration.json").read_text())
    assert results["evaluation"]["groups"]["all"]["before"]["accuracy"] > 0.65

    photo = datasets.load_dataset(data, split="train")[1]["image"]
    photo.save(tmp_path / "photo.png")
    if name.startswith("timm"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    else:
        from transformers import AutoModelForImageClassification

        model = AutoModelForImageClassification.from_pretrained(name)
    original = Calibrated(copy.deepcopy(model), load_calibrator(out))
    with torch.no_grad():
        expected = original(original.transform(photo)[None])[0]
    assert json.loads(python("-c", IN_A_NEW_PROCESS, out, tmp_path / "photo.png")) == expected.tolist()
    assert load_calibrated(out).labels[expected.argmax()].startswith("goldfish")
