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
        ("cifar_fast", 9 * (24 * 64 + 64 * 64 + 64 * 128 + 3 * 128 * 128) + 4 * 320 + 1290, (128, 3, 3)),
        ("cifar_densenet121", 6_956_298, (1024, 4, 4)),
    ],
)
def test_shapes(name, count, last_map):
    with torch.device("meta"):
        model, images = timm.create_model(name), torch.zeros(2, 3, 32, 32)
        assert sum(parameter.numel() for parameter in model.parameters()) == count
        assert model.forward_features(images).shape[1:] == last_map
        assert model(images).shape == (2, 10)


@pytest.mark.parametrize(("name", "count"), [("cifar_resnet20", 269_722), ("cifar_resnet56", 853_018)])
def test_the_thin_networks_have_the_published_sizes(name, count):
    model = timm.create_model(name)
    assert sum(parameter.numel() for parameter in model.parameters()) == count
    assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 10)


def test_timms_usual_options():
    with torch.device("meta"):
        model = timm.create_model("cifar_wide_resnet26_10", features_only=True, drop_rate=0.1)
        assert [part.shape[1:3] for part in model(torch.zeros(2, 3, 32, 32))] == [(160, 32), (320, 16), (640, 8)]


def test_the_fast_networks_stem_whitens_photographs_and_does_not_train():
    from sklearn.datasets import load_sample_image

    model = timm.create_model("cifar_fast")
    photo = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)[None] / 255
    photo = (torch.nn.functional.avg_pool2d(photo, 8) - 0.5) / 0.2
    whitened = torch.nn.functional.conv2d(photo, model.stem.filters[:12])[0].flatten(1)
    raw = torch.nn.functional.unfold(photo, 2)[0]
    assert torch.corrcoef(whitened).abs().median() < 0.15 < 0.8 < torch.corrcoef(raw).abs().median()
    assert not list(model.stem.parameters())
    assert torch.allclose(model.stages[1][4](features := torch.rand(1, 128, 5, 5)), features)
    assert timm.create_model("cifar_fast", in_chans=1)(torch.rand(2, 1, 28, 28)).shape == (2, 10)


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
