"""The moments of normalisation layers that a reference stores, and the corrections that restore them."""

import copy

import pytest
import torch
from timm.layers import BatchNormAct2d, LayerNorm2d
from torch import nn

from fgr_accel.deployment import Reference
from fgr_accel.reference import _moments

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def network(norm):
    layers = [nn.Conv2d(3, 6, 1), norm(6), nn.Tanh(), nn.Conv2d(6, 6, 1), norm(6)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3)).eval()


def pictures(labels):
    return torch.randn(len(labels), 3, 6, 6) + labels[:, None, None, None], labels


def test_they_are_those_of_each_class_and_survive_a_file(tmp_path):
    model, (images, labels) = network(nn.BatchNorm2d), pictures(torch.arange(60) % 3)
    Reference().fit(model, zip(images.split(25), labels.split(25), strict=True)).save(
        tmp_path / "reference.safetensors"
    )
    moments = Reference.load(tmp_path / "reference.safetensors").moments
    outputs = torch.cat([model[:2](images), model[:5](images)], 1)[labels == 1]
    torch.testing.assert_close(moments.means[1], outputs.mean((0, 2, 3)))
    torch.testing.assert_close(moments.deviations[1], outputs.std((0, 2, 3), correction=0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, BatchNormAct2d, LayerNorm2d, lambda size: nn.GroupNorm(2, size)])
def test_corrections_give_other_images_the_moments_of_their_own_classes(norm):
    model, (images, labels) = network(norm), pictures(torch.arange(90) % 3)
    moments = Reference().fit(model, [(images, labels)]).moments
    shifted, corrected = 0.5 * images[labels == 2] + torch.tensor([1.0, -1, 0])[:, None, None], copy.deepcopy(model)
    for correction in moments.corrections(model, [shifted], torch.tensor([0.0, 0, 1])):
        correction.write(corrected)
    found = Reference().fit(corrected, [(shifted, labels[labels == 2])]).moments
    torch.testing.assert_close(found.means[2], moments.means[2], atol=1e-3, rtol=0)
    torch.testing.assert_close(found.deviations[2], moments.deviations[2], atol=0.01, rtol=0.03)


def test_the_one_image_of_a_rare_class_leaves_no_trace():
    model, (images, labels) = network(nn.BatchNorm2d), pictures(torch.tensor([0, 1] * 20 + [2]))
    first = Reference().fit(model, [(images, labels)]).moments
    images[-1] += 5
    assert torch.equal(first.means, Reference().fit(model, [(images, labels)]).moments.means)


def test_very_many_classes_share_their_moments(monkeypatch):
    monkeypatch.setattr(_moments, "_MOST_ENTRIES", 20)
    model, (images, labels) = network(nn.BatchNorm2d), pictures(torch.arange(60) % 3)
    moments = Reference().fit(model, [(images, labels)]).moments
    assert moments.means.shape == (1, 12)
    for correction in moments.corrections(model, [images], torch.tensor([0.0, 0, 1])):
        assert (correction.scale - 1).abs().max() + correction.shift.abs().max() < 1e-3
