"""A reference on single images: what it records, whom it finds familiar, and what its file holds."""

import threading

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from scipy.spatial.distance import cdist
from torch import nn
from torch.nn import functional as F

from fgr_accel._core.files import read_tensors
from fgr_accel._core.inference import Outputs, run_model
from fgr_accel.deployment import Reference, check
from fgr_accel.reference._familiarity import Gaussians
from fgr_accel.reference._recording import recorder
from fgr_accel.reference._reference import reference_of
from fgr_accel.reference._sample import Sample
from tests.deployment import world

pytestmark = pytest.mark.filterwarnings("ignore:The accuracy of", "ignore:The labels do not match")


def recorded(model, images):
    return Outputs.joined(run_model(model, [images], record=recorder(model))).recorded


def plain_cnn():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))


def hugging_face_convnext():
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    return transformers.ConvNextForImageClassification(config)


MODELS = {
    "resnet": lambda: timm.create_model("test_resnet", num_classes=2),
    "vit": lambda: timm.create_model("test_vit", num_classes=2, img_size=32),
    "convnext": lambda: timm.create_model("test_convnext", num_classes=2),
    "transformers": hugging_face_convnext,
    "no normalisation": plain_cnn,
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_another_camera_is_unfamiliar_to_any_architecture(make):
    model, images = make().eval(), torch.randn(300, 3, 32, 32)
    familiarity = Reference().fit(model, [(images[:150], torch.arange(150) % 2)]).familiarity
    whole = recorded(model, images[150:])
    assert familiarity(whole).float().mean() > 0.85
    assert familiarity(recorded(model, 0.3 * images[150:200] + 1)).float().mean() < 0.1
    torch.testing.assert_close(recorded(model, images[150:151])["style"], whole["style"][:1], atol=1e-3, rtol=1e-3)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(3), nn.GroupNorm(1, 3), timm.layers.LayerNorm2d(3)], ids=str)
def test_style_is_each_channels_mean_and_log_variance(layer):
    images = torch.randn(4, 3, 3, 3) * torch.tensor([1.0, 2, 3]).view(3, 1, 1) + 1
    style = recorded(nn.Sequential(layer, nn.Flatten(), nn.Linear(27, 2)), images)["style"]
    expected = np.hstack([images.numpy().mean((2, 3)), np.log(images.numpy().var((2, 3)))])
    assert style.numpy() == pytest.approx(expected, abs=2e-3)


def test_another_thread_that_runs_the_model_is_not_recorded():
    model, images = plain_cnn(), torch.randn(2, 3, 8, 8)
    with recorder(model)() as found:
        for batch in (images, images + 2):  # one other call comes before this thread's, and one after
            other = threading.Thread(target=model, args=[batch + 1])
            other.start()
            other.join()
            if batch is images:
                model(images)
    torch.testing.assert_close(found, recorded(model, images))


def test_the_distance_is_mahalanobis_under_the_covariance_that_is_kept():
    """Two strong directions and one variance for the rest are the true covariance here."""
    mixing, groups = torch.linalg.qr(torch.randn(12, 12)).Q * torch.tensor([6.0, 3] + [1] * 10), torch.arange(9000) % 3
    means = 20 * torch.eye(3, 12)
    values = means[groups] + torch.randn(9000, 12) @ mixing.T
    fitted = Gaussians.fit(values, groups, groups >= 0, standardise=False)
    exact = cdist(values, means, "mahalanobis", VI=(mixing @ mixing.T).inverse()).min(1)
    assert np.corrcoef(fitted(values), np.log(exact))[0, 1] > 0.995


def test_up_to_one_new_image_in_twenty_is_unfamiliar_although_features_outnumber_images():
    model, rates = nn.Linear(256, 4), []
    for _ in range(12):
        familiarity = Reference().fit(model, [(torch.randn(120, 256), torch.arange(120) % 4)]).familiarity
        rates.append(1 - float(familiarity({"features": torch.randn(500, 256)}).float().mean()))
    assert 0.02 < np.mean(rates) < 0.06


def test_familiarity_is_exported_with_any_batch_size_and_outlives_a_new_head():
    model, images = MODELS["resnet"]().eval(), torch.randn(80, 3, 32, 32)
    familiarity = Reference().fit(model, [(images[:60], torch.arange(60) % 2)]).familiarity

    class Served(nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.familiarity = model, familiarity

        def forward(self, batch):
            with recorder(self.model)() as found:
                self.model(batch)
            return self.familiarity(found)

    images[75:] += 1
    expected = Served()(images[60:])
    model.fc.weight.data *= 0.1
    exported = torch.export.export(Served(), (images[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert exported.module()(images[60:]).tolist() == expected.tolist()
    assert (expected[:15].sum() > 10, expected[15:].any()) == (True, False)


@pytest.mark.parametrize("rare", [1, 2])
def test_the_file_gives_no_image_away(rare, tmp_path):
    """The images of a class that is too rare for a mean leave no trace in any vector, nor does any image stand out."""
    features, labels = world.draw(301, 0, torch.tensor([1.0, 1.0, 1.0, 0.0]))
    labels[:rare], files = 3, []
    for shift in (0, 5):
        features[:rare, 4:] += shift
        Reference().fit(world.model(), [(features, labels)]).save(tmp_path / "reference.safetensors")
        files.append(load_file(tmp_path / "reference.safetensors"))
    torch.testing.assert_close(*files)
    assert all(301 not in tensor.shape for tensor in files[0].values())


@pytest.mark.parametrize("factor", [3, 255])
def test_an_odd_image_is_no_stored_vector_and_does_not_blind_the_reference(factor):
    features, model = torch.randn(90, 400), nn.Linear(400, 2)
    features[0] *= factor
    reference = Reference().fit(model, [(features, torch.arange(90) % 2)])
    style = reference.familiarity.style
    vectors = torch.cat([style.directions.T * style.scale, reference.statistics.class_means])
    assert (F.normalize(features) @ F.normalize(vectors).T).abs().max() < 0.8
    assert not reference.familiarity({"features": 1.5 * torch.randn(50, 400)}).any()


def test_a_reference_comes_back_from_its_file_and_damage_is_named(tmp_path):
    model, path, traffic = world.model(), tmp_path / "reference.safetensors", [world.foggy(300, 1)]
    reference = Reference().fit(model, [world.draw(300, 0)])
    reference.save(path)
    assert check(model, Reference.load(path), traffic) == check(model, reference, traffic)
    tensors, header = read_tensors(path)
    for name in ("familiarity.edges", "familiarity.style.means", "within"):
        for damaged in (tensors[name][..., 1:].contiguous(), tensors[name] * torch.nan):
            save_file(tensors | {name: damaged}, tmp_path / "damaged.safetensors", header)
            with pytest.raises(ValueError, match="is damaged"):
                Reference.load(tmp_path / "damaged.safetensors")


def test_the_largest_reference_of_a_resnet_50_is_under_10_mb(tmp_path):
    """It has 1,000 outputs, and as many class means as are ever kept."""
    head, labels = nn.Linear(2048, 1000).requires_grad_(False), torch.arange(768) % 256
    style = recorded(timm.create_model("resnet50"), torch.randn(1, 3, 32, 32))["style"]
    features = torch.randn(768, 2048)
    sample = Sample(features, torch.randn(768, style.shape[1]), head(features), labels, torch.arange(768))
    reference_of(head, sample).save(tmp_path / "reference.safetensors")
    assert (tmp_path / "reference.safetensors").stat().st_size < 8.5e6


def test_a_compiled_model_gets_the_verdict_of_the_plain_one():
    model, images = plain_cnn().eval(), torch.randn(160, 3, 8, 8)
    reference, traffic = Reference().fit(model, [(images[:60], torch.arange(60) % 2)]), images[60:].split(50)
    assert check(torch.compile(model, backend="eager"), reference, traffic) == check(model, reference, traffic)
