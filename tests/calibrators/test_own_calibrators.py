"""The registry, and subclasses that users write."""

import importlib
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from fgr_accel import Calibrated
from fgr_accel._core.files import read_tensors
from fgr_accel._core.plugins import source_digest
from fgr_accel.calibrators import (
    CORD,
    CalibratedOutput,
    Calibrator,
    ImageCalibrator,
    PseudoCal,
    TemperatureScaling,
    create_calibrator,
    list_calibrators,
    load_calibrator,
)
from fgr_accel.calibrators._on_images import NothingToFitError
from fgr_accel.calibrators._registry import calibrator_info
from tests.helpers import synthetic

LOGITS, LABELS = synthetic(400, 3)
SOURCE = """
from fgr_accel.calibrators import TemperatureScaling
class Mine(TemperatureScaling):
    pass
class Demanding(TemperatureScaling):
    def __init__(self, required): ...
"""


class Shifted(TemperatureScaling):
    def __init__(self, shift=(0, 0, 0)):
        super().__init__()
        self.shift = torch.as_tensor(shift)

    def log_proba(self, logits):
        return (super().log_proba(logits) + self.shift).log_softmax(1)


class WithLayer(Calibrator):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def fit_values(self, rows):
        return {}

    def log_proba(self, logits):
        return self.layer(logits.float()).log_softmax(1)


class Brightness(ImageCalibrator):
    """Divides the logits by how bright an image is, relative to the calibration images."""

    reads_model = True

    def fit_images(self, model, loader, progress):
        images = torch.cat([images for images, _ in loader])
        self.set_fitted({"usual": images.mean()}, model(images).shape[1])

    def run(self, model, images):
        logits = model(images)
        return CalibratedOutput(logits, (logits * self.usual / images.mean(1, keepdim=True)).log_softmax(1))


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "own_module.py").write_text(SOURCE)
    yield tmp_path / "own_module.py"
    sys.modules.pop("own_module", None)


def reloaded(calibrator, folder):
    calibrator.save(folder / "calibrator.safetensors")
    return load_calibrator(folder)


@pytest.mark.parametrize("name", list_calibrators(needs_images=False))
def test_a_record_says_what_its_calibrator_does(name):
    info = calibrator_info(name)
    logits, labels = LOGITS + torch.tensor([3, 0, 0]), LABELS
    if name == "platt":
        logits, labels = logits[LABELS < 2, :2], LABELS[LABELS < 2]
    if info.needs_domains:
        with pytest.raises(ValueError, match="domain"):
            info.create().fit(logits, labels)
    calibrator = info.create().fit(logits, labels, domains=labels % 2 if info.needs_domains else None)
    assert torch.equal(calibrator(logits).argmax(1), logits.argmax(1)) == info.preserves_prediction
    assert (calibrator.affine() is not None) == info.foldable
    if info.foldable:
        weight, bias = calibrator.affine()
        weight = weight.diag() if weight.ndim == 1 else weight
        assert torch.allclose((logits @ weight.T + bias).log_softmax(1), calibrator(logits))
    assert calibrator.summary()
    assert calibrator_info(f"cord_{name}").create().needs_domains == info.needs_domains


def test_a_subclass_comes_back_as_itself_with_its_arguments(tmp_path):
    shift = torch.tensor([2.0, 0, -2])
    expected = (LOGITS / TemperatureScaling().fit(LOGITS, LABELS).temperature + shift).log_softmax(1)
    loaded = reloaded(Shifted(shift).fit(LOGITS, LABELS), tmp_path)
    assert (type(loaded), loaded.foldable, loaded.preserves_prediction) == (Shifted, False, False)
    assert torch.allclose(loaded(LOGITS), expected)
    wrapped = reloaded(CORD(Shifted(shift)).fit(LOGITS, LABELS), tmp_path)
    assert torch.allclose(wrapped.base(LOGITS), expected)
    layered = WithLayer().fit(LOGITS, LABELS)
    assert torch.equal(reloaded(layered, tmp_path)(LOGITS), layered(LOGITS))


def test_a_subclass_or_mixin_that_replaces_the_map_has_no_affine_form():
    class Flatter:
        def log_proba(self, logits):
            return (logits / 9).log_softmax(1)

    class Mixed(Flatter, TemperatureScaling):
        pass

    for calibrator in (Shifted(), Mixed()):
        assert (calibrator.fit(LOGITS, LABELS).affine(), calibrator.foldable) == (None, False)


def test_state_that_a_file_would_lose_is_refused_when_saving(tmp_path):
    calibrator = Shifted().fit(LOGITS, LABELS)
    calibrator.shift = torch.tensor([1.0, 0, 0])
    with pytest.raises(ValueError, match="Shifted was not saved"):
        calibrator.save(tmp_path / "c.safetensors")
    assert not list(tmp_path.iterdir())
    with pytest.raises(TypeError, match="belongs to TemperatureScaling"):
        type("Impostor", (Calibrator,), {}, kind="temperature")


def test_loading_never_imports_what_a_file_names(module):
    sys.path.append(str(module.parent))
    module.write_text(SOURCE.replace("Mine", "NotYetImported"))
    TemperatureScaling().fit(LOGITS, LABELS).save("c.safetensors")
    tensors, header = read_tensors("c.safetensors")
    save_file(tensors, "own.safetensors", header | {"kind": "own_module:NotYetImported"})
    with pytest.raises(ValueError, match=r"own_module:NotYetImported.*import its module"):
        load_calibrator("own.safetensors")
    assert "own_module" not in sys.modules
    own_class = importlib.import_module("own_module").NotYetImported
    assert type(load_calibrator("own.safetensors")) is own_class


def test_names_of_own_calibrators(module):
    assert type(create_calibrator("cord_own_module:Mine").base).__name__ == "Mine"
    before = calibrator_info("own_module:Mine")
    assert (before.title, before.foldable, before.source_digest) == ("Mine", True, source_digest("own_module:Mine"))
    module.write_text(SOURCE.replace("pass", "preserves_prediction = False"))
    assert source_digest("own_module:Mine") != before.source_digest
    mistakes = {
        "own_module:Absent": "has no 'Absent'",
        "./own_module.py:Mine": "no file path",
        "own_module:Demanding": "without arguments",
        "torch.nn:Identity": "not a calibrator",
        "cord_pseudocal": "fitted on images",
    }
    for name, message in mistakes.items():
        with pytest.raises(ValueError, match=message):
            create_calibrator(name)


def test_an_own_calibrator_that_reads_the_model(tmp_path):
    model, images = nn.Linear(4, 3), torch.rand(20, 4)
    calibrator = reloaded(Brightness().fit(model, [(images, LABELS[:20])]), tmp_path)
    expected = (model(images) * images.mean() / images.mean(1, keepdim=True)).log_softmax(1)
    assert torch.allclose(Calibrated(model, calibrator)(images), expected)


def test_pseudocal_with_nothing_to_blend_has_its_own_error():
    with pytest.raises(NothingToFitError):
        PseudoCal().fit(nn.Linear(4, 3), [torch.ones(8, 4)])


def test_the_perturbed_temperature_is_fitted_on_eleven_views():
    model, seen = nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), []
    images = torch.rand(120, 3, 8, 8)
    labels = model(images).argmax(1)
    with model.register_forward_hook(lambda _module, _inputs, output: seen.append(output)):
        calibrator = create_calibrator("perturbed_temperature").fit(model, [(images, labels)])
    assert calibrator.temperature == TemperatureScaling().fit(torch.cat(seen), labels.repeat(11)).temperature
