import json

import numpy as np
import onnxruntime
import pytest
import torch

from fgr_accel import load_calibrated, save_calibrated
from fgr_accel.calibrators import PlattScaling, ShiftAwareTemperature, TemperatureScaling
from fgr_accel.cli import main
from fgr_accel.decisions import AcceptThreshold, PredictionSets
from fgr_accel.hub import Preprocessing
from tests.helpers import ROOT, risks, synthetic
from tests.hub.models import NAMES, fitted, make


def exported(folder):
    assert main(["export", str(folder), "--onnx", str(folder / "model.onnx")]) == 0
    return onnxruntime.InferenceSession(folder / "model.onnx")


@pytest.mark.parametrize("host", ["timm", "transformers"])
@pytest.mark.parametrize("method", ["temperature", "shift_aware"])
def test_onnxruntime_equals_the_checkpoint(host, method, tmp_path):
    model, stored = make(host)
    preprocessing, calibrator = Preprocessing(stored), fitted(TemperatureScaling)
    images = preprocessing.normalise(torch.nn.functional.interpolate(255 * torch.rand(120, 3, 4, 4), 16))
    if method == "shift_aware":
        calibrator = ShiftAwareTemperature(preprocessing.mean, preprocessing.std)
        calibrator.fit(model, [(images, torch.arange(120) % 3)], progress=False)
    rows = synthetic(2000, 3, temperature=1)
    rules = [AcceptThreshold(0.7).fit(*rows), PredictionSets(0.8).fit(*rows)]
    save_calibrated(model, calibrator, tmp_path, labels=NAMES, preprocessing=stored, decisions=rules)
    session, served = exported(tmp_path), load_calibrated(tmp_path)
    for batch in (images[:1], images[:37] + torch.randn(37, 3, 16, 16)):
        names = [output.name for output in session.get_outputs()]
        found = dict(zip(names, session.run(None, {"pixel_values": batch.numpy()}), strict=True))
        with torch.no_grad():
            log_probs = served(batch)
            expected = {"probabilities": log_probs.exp()}
            expected |= {"accepted": served.accept(log_probs), "prediction_set": served.sets(log_probs)}
            if method == "shift_aware":
                expected["unfamiliarity"] = served.with_unfamiliarity(batch)[1]
        assert found.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, atol=1e-4, rtol=1e-4 * (name == "unfamiliarity"))
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == NAMES
    assert json.loads(metadata["preprocessing"])["mean"] == pytest.approx([0.2, 0.3, 0.4])
    if host == "timm":
        assert json.loads(metadata["preprocessing"])["resize_to"] == [20, 20]
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()


def test_several_labels_and_a_wrong_name(tmp_path, capsys):
    model, preprocessing = make("timm")
    save_calibrated(model, PlattScaling("multilabel").fit(*risks(500, 3)), tmp_path, preprocessing=preprocessing)
    images = torch.randn(3, 3, 16, 16)
    (found,) = exported(tmp_path).run(None, {"pixel_values": images.numpy()})
    np.testing.assert_allclose(found, load_calibrated(tmp_path)(images).exp().detach(), atol=1e-4)
    assert main(["export", str(tmp_path), "--onnx", str(tmp_path / "config.json")]) == 1
    assert "must end in .onnx" in capsys.readouterr().err
