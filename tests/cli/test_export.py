import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

from fgr_accel import calibrate, load_calibrated, save_calibrated, threshold
from fgr_accel._core.models import logits_of
from fgr_accel.calibrators import PlattScaling, ShiftAwareTemperature, TemperatureScaling
from fgr_accel.cli import main
from fgr_accel.hub import Preprocessing
from fgr_accel.hub._onnx import _true_steps
from tests.helpers import ROOT, risks
from tests.hub.models import NAMES, fitted, make


def exported(folder):
    assert main(["export", str(folder), "--onnx", str(folder / "model.onnx")]) == 0
    return onnxruntime.InferenceSession(folder / "model.onnx")


@pytest.mark.parametrize(("host", "method"), [("timm", "shift_aware"), ("transformers", "temperature")])
def test_onnxruntime_equals_the_checkpoint(host, method, tmp_path):
    model, stored = make(host)
    preprocessing, calibrator = Preprocessing(stored), fitted(TemperatureScaling)
    images = preprocessing.normalise(torch.nn.functional.interpolate(255 * torch.rand(400, 3, 4, 4), 16))
    if method == "shift_aware":
        calibrator = ShiftAwareTemperature(preprocessing.mean, preprocessing.std, layers=["layer1", "layer4"])
        calibrator.fit(model, [(images[:120], torch.arange(120) % 3)], progress=False)
    labels = torch.multinomial((3 * logits_of(model(images))).softmax(1), 1)[:, 0]
    served = calibrate(model, [(images[:120], labels[:120])], method=calibrator, labels=NAMES, preprocessing=stored)
    threshold(served, [(images[120:], labels[120:])], precision=0.3, coverage=0.8).save(tmp_path)
    session, served = exported(tmp_path), load_calibrated(tmp_path)
    for batch in (images[:1], torch.cat([images[:30], images[30:37] + 3 * torch.randn(7, 3, 16, 16)])):
        names = [output.name for output in session.get_outputs()]
        found = dict(zip(names, session.run(None, {"pixel_values": batch.numpy()}), strict=True))
        decided = served.decide(batch)._asdict()
        decided["prediction_set"] = decided.pop("sets")
        expected = {name: values for name, values in decided.items() if values is not None}
        assert ("unfamiliarity" in expected, "familiar" in expected) == (method == "shift_aware", True)
        assert found.keys() == {*expected, "strangeness"}
        for name, values in expected.items():
            tolerance = 1e-2 if name == "unfamiliarity" else 1e-4  # that score is in standard deviations
            np.testing.assert_allclose(found[name], values, atol=tolerance, rtol=1e-4, err_msg=name)
    assert 0 < found["familiar"].sum() < 37
    assert not (found["accepted"] & ~found["familiar"]).any()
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


def test_the_metadata_states_only_the_steps_that_a_processor_takes():
    size, crop = {"shortest_edge": 56}, {"height": 56, "width": 56}
    plain, other = (
        kind(size=size, crop_size=crop) for kind in (transformers.BitImageProcessor, transformers.LevitImageProcessor)
    )
    assert _true_steps(Preprocessing(plain))["resize_to"] == [56, 56]
    assert _true_steps(Preprocessing(other)) == {"input_size": (3, 56, 56)}  # it enlarges by 256/224 first
