"""Published models on real photographs, by their Hub ids."""

import json

import datasets
import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers

from fgr_accel import load_calibrated
from fgr_accel.cli import main
from fgr_accel.deployment import check
from fgr_accel.hub._remote import locate

SLOW = pytest.mark.slow


@pytest.mark.filterwarnings("ignore::UserWarning")  # 60 images cannot hold all of 1,000 classes
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("timm/resnet18.a1_in1k", ""),
        pytest.param("timm/resnet18.a1_in1k", "--method temperature", marks=SLOW),
        pytest.param("microsoft/resnet-50", "", marks=SLOW),
        pytest.param("microsoft/resnet-50", "--method temperature", marks=SLOW),
        pytest.param("google/vit-base-patch16-224", "", marks=SLOW),
    ],
)
def test_every_way_to_serve_gives_the_same_probabilities(shared, tmp_path, name, flags):
    try:
        locate(name, None, None)
    except OSError:
        pytest.skip("the Hub cannot be reached")
    data, out = shared / "imagenet-sample", tmp_path / "out"
    assert main(["calibrate", name, "--data", str(data), "--max-images", "60", "--out", str(out), *flags.split()]) == 0
    results = json.loads((out / "calibration.json").read_text())
    assert results["evaluation"]["groups"]["all"]["before"]["accuracy"] > 0.65

    model, photos = load_calibrated(out), datasets.load_dataset(str(data), split="train")[1::20]["image"]
    inputs = torch.stack([model.transform(photo) for photo in photos])
    assert check(model, model.reference, [inputs]).kind != "images"
    photos, inputs = photos[:4], inputs[:4]
    decided = model.decide(inputs)
    assert model.labels[decided.probabilities[0].argmax()].startswith("goldfish")

    best = [answers[0]["score"] for answers in transformers.pipeline("image-classification", str(out))(photos)]
    np.testing.assert_allclose(best, decided.probabilities.amax(1), atol=1e-4)
    if name.startswith("timm"):
        plain = timm.create_model(f"local-dir:{out}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_data_config(model=plain))
        found = plain(torch.stack([transform(photo.convert("RGB")) for photo in photos])).softmax(1)
        torch.testing.assert_close(found, decided.probabilities, atol=1e-4, rtol=0)

    assert main(["export", str(out), "--onnx", str(tmp_path / "model.onnx")]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    probabilities, familiar = session.run(["probabilities", "familiar"], {"pixel_values": inputs.numpy()})
    np.testing.assert_allclose(probabilities, decided.probabilities, atol=1e-4)
    assert familiar.tolist() == decided.familiar.tolist()
    assert "resize_to" in json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
