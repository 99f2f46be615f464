import pytest
import timm
import torch

import fgr_accel.networks  # noqa: F401
from fgr_accel import load_calibrated, save_calibrated
from fgr_accel.calibrators import TemperatureScaling
from tests.helpers import python, synthetic


def residual_parameters(layers, channels, stem, bottleneck):
    """Counted from the shapes in the paper's code: convolutions without bias, each with a batch norm."""

    def unit(inputs, outputs, side):
        return inputs * outputs * side**2 + 2 * outputs

    total, width = unit(3, stem, 3), stem
    for depth, planes in zip(layers, channels, strict=True):
        out = 4 * planes if bottleneck else planes
        for _ in range(depth):
            inner = unit(width, planes, 1) + unit(planes, out, 1) if bottleneck else unit(width, planes, 3)
            total += inner + unit(planes, planes, 3) + (unit(width, out, 1) if width != out else 0)
            width = out
    return total + 10 * width + 10


@pytest.mark.parametrize(
    ("name", "count", "last_map"),
    [
        ("cifar_resnet50", 23_520_842, (2048, 4, 4)),
        ("cifar_resnet110", residual_parameters((3, 4, 26, 3), (64, 128, 256, 512), 64, True), (2048, 4, 4)),
        ("cifar_wide_resnet26_10", residual_parameters((4, 4, 4), (160, 320, 640), 16, False), (640, 8, 8)),
        ("cifar_densenet121", 6_956_298, (1024, 4, 4)),
    ],
)
def test_shapes(name, count, last_map):
    with torch.device("meta"):
        model, images = timm.create_model(name), torch.zeros(2, 3, 32, 32)
        assert sum(parameter.numel() for parameter in model.parameters()) == count
        assert model.forward_features(images).shape[1:] == last_map
        assert model(images).shape == (2, 10)


def test_timms_usual_options():
    with torch.device("meta"):
        model = timm.create_model("cifar_wide_resnet26_10", features_only=True, drop_rate=0.1)
        assert [part.shape[1:3] for part in model(torch.zeros(2, 3, 32, 32))] == [(160, 32), (320, 16), (640, 8)]


def test_the_tiny_imagenet_head():
    with torch.device("meta"):
        model = timm.create_model("cifar_resnet50", pooled=2, num_classes=200)
        assert (model.fc.in_features, model(torch.zeros(2, 3, 64, 64)).shape) == (8192, (2, 200))


def test_a_checkpoint_loads_in_a_process_that_never_imported_them(tmp_path):
    model = timm.create_model("cifar_wide_resnet26_10", layers=[1], channels=[8], num_classes=5)
    save_calibrated(model, TemperatureScaling().fit(*synthetic()), tmp_path / "a")
    assert torch.equal(load_calibrated(tmp_path / "a").model.fc.weight, model.fc.weight)
    code = f"import fgr_accel; print(type(fgr_accel.load_calibrated({str(tmp_path / 'a')!r}).model).__name__)"
    assert "CifarResNet" in python("-c", code)
