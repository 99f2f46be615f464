"""A file of weights is rebuilt as it was trained, or the loader asks."""

import argparse

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn

from fgr_accel import save_calibrated
from fgr_accel._core.models import find_head
from fgr_accel.data._images import Images
from fgr_accel.data._labelled import match_data
from fgr_accel.data._pipeline import Pixels
from fgr_accel.data._tables import Labelled
from fgr_accel.hub import Preprocessing, load_checkpoint
from fgr_accel.hub._assumptions import check_assumptions
from fgr_accel.hub._save import what_serves
from tests.hub.models import fitted

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IMAGES = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def reopen(tmp_path):
    """Loads a model from a file as timm's train.py writes it."""

    def reopen(model, arguments=None, extra=None, **options):
        name = model.pretrained_cfg["architecture"]
        namespace = argparse.Namespace(model=name, num_classes=model.num_classes, img_size=32, **(arguments or {}))
        torch.save({"arch": name, "state_dict": model.state_dict(), "args": namespace} | (extra or {}), tmp_path / "a")
        return load_checkpoint(tmp_path / "a", **options)

    return reopen


@torch.no_grad()
def test_arguments_that_leave_no_trace_in_the_weights(reopen):
    model = timm.create_model("test_efficientnet", num_classes=3, bn_eps=0.5, global_pool="max", act_layer="relu")
    checkpoint = reopen(model, {"bn_eps": 0.5, "gp": "max", "model_kwargs": {"act_layer": "relu"}})
    assert torch.equal(checkpoint.model(IMAGES), model.eval()(IMAGES))
    assert (checkpoint.folder_order, checkpoint.preprocessing.assumed) == ("natural", [])


def test_split_batch_norms(reopen):
    model = timm.layers.convert_splitbn_model(timm.create_model("test_resnet", num_classes=3), 2)
    model(IMAGES)
    assert torch.equal(reopen(model, {"split_bn": True}).model(IMAGES), model.eval()(IMAGES))


@pytest.mark.parametrize("arguments", [{"split_bn": True}, {"naflex_loader": True}, {"input_img_mode": "YCbCr"}])
def test_what_cannot_be_rebuilt_is_refused(arguments, reopen):
    with pytest.raises(ValueError, match=next(iter(arguments)).replace("_", "-")):
        reopen(timm.create_model("test_efficientnet", num_classes=3), arguments)


def test_averaged_weights_are_taken_once_they_have_caught_up(reopen):
    model = timm.create_model("test_resnet", num_classes=3)

    def takes_average(scale, steps=None, **options):
        averaged = model.state_dict() | {"fc.weight": scale * model.fc.weight.data}
        extra = {"state_dict_ema": averaged, "optimizer": {"state": {0: {"step": steps} if steps else {}}}}
        loaded = reopen(model, {"model_ema_decay": 0.9998}, extra, **options).model
        return not torch.equal(loaded.fc.weight, model.fc.weight)

    assert [takes_average(0.95), takes_average(0.5, 10**5), takes_average(0.1, 10, ema=True)] == [True] * 3
    assert [takes_average(0.95, 500), takes_average(0.95, ema=False)] == [False] * 2
    with pytest.warns(UserWarning, match="trained weights.*90%"):
        assert not takes_average(0.1)


def test_spare_outputs(reopen):
    model = timm.create_model("test_resnet").eval()
    assert reopen(model, {"data_dir": "/data/imagenette"}).labels is None
    assert reopen(model, {"data_dir": "/data/ILSVRC2012/"}).labels[1].startswith("goldfish")
    named = reopen(model, labels=["cat", "dog"])
    torch.testing.assert_close(named.model(IMAGES), model(IMAGES)[:, :2])
    with pytest.raises(ValueError, match="2 class names for 3"):
        reopen(timm.create_model("test_resnet", num_classes=3), labels=["cat", "dog"])


def test_bare_weights_are_imagenets_only_if_the_data_is():
    def match(names, order="unknown"):
        data = Labelled({"test": Images.of_files("ab", [0, 1])}, names, names, ordered=False)
        return match_data(data, None, 1000, order, {})

    assert match(["hen", "n01443537"]).outputs.tolist() == [8, 1]
    assert match(["0", "1"]).output_names is None
    for names, order in ((["hen", "yak"], "unknown"), (["hen", "goose"], "natural")):
        with pytest.raises(ValueError, match="--labels"):
            match(names, order)


def test_a_transformers_size_is_read_from_its_weights(tmp_path):
    torch.save(timm.create_model("test_vit", num_classes=3, img_size=48).state_dict(), tmp_path / "a.pth")
    preprocessing = load_checkpoint(tmp_path / "a.pth", model="test_vit").preprocessing
    assert (preprocessing.input_size, preprocessing.assumed) == ((3, 48, 48), ["mean", "std", "crop_pct"])


def test_a_backbone_is_called_one(tmp_path):
    torch.save(timm.create_model("test_resnet", num_classes=0).state_dict(), tmp_path / "a.pth")
    with pytest.raises(ValueError, match="backbone without a classifier"):
        load_checkpoint(tmp_path / "a.pth", model="test_resnet")
    timm.models.save_for_hf(timm.create_model("test_resnet", num_classes=0), tmp_path / "b", safe_serialization=True)
    with pytest.raises(ValueError, match="backbone without a classifier"):
        load_checkpoint(tmp_path / "b")


class Stripes(nn.Module):
    """Says whether neighbouring columns differ, which enlarging an image hides."""

    def forward(self, images):
        contrast = images.diff().abs().mean((1, 2, 3))
        return torch.stack([1 - contrast, contrast - 1], 1)


def test_an_assumed_size_is_tested_on_the_labels():
    labels = np.arange(40) % 2
    pixels = np.zeros((40, 16, 16, 3), np.uint8)
    pixels[labels == 1, :, ::2] = 255
    images = Images(pixels, np.arange(40), labels)
    small, large = (Preprocessing({"input_size": (3, side, side), "crop_pct": 1.0}) for side in (16, 160))
    assert check_assumptions(Stripes(), large, images) == []
    small.assumed = large.assumed = ["image_size", "mean", "std"]
    assert "taken to be --image-size 16 --mean 0.485" in check_assumptions(Stripes(), small, images)[0]
    with pytest.raises(ValueError, match=r"50% on 40 images, but --image-size 16 gives 100%"):
        check_assumptions(Stripes(), large, images)


def test_given_settings_are_no_longer_assumed(tmp_path):
    model = timm.create_model("test_resnet", num_classes=3)
    torch.save(model.state_dict(), tmp_path / "a.pth")
    found = load_checkpoint(
        tmp_path / "a.pth", model="test_resnet", image_size=32, mean=[0.1], crop_pct=1
    ).preprocessing
    assert (found.input_size, found.mean, found.data_config["crop_pct"]) == ((3, 32, 32), (0.1,) * 3, 1)
    assert found.assumed == ["std"]


def test_a_trimmed_border_survives_a_save(tmp_path):
    config = {"input_size": (3, 32, 32), "crop_border_pixels": 6, "crop_pct": 1.0, "interpolation": "bicubic"}
    config |= {"mean": (0.5,) * 3, "std": (0.5,) * 3}
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(48, 48, 3), dtype="u1"))
    save_calibrated(timm.create_model("test_resnet", num_classes=3), fitted(), tmp_path, preprocessing=config)
    for source in (tmp_path, f"local-dir:{tmp_path}"):
        assert torch.equal(load_checkpoint(source).preprocessing(image), timm.data.create_transform(**config)(image))
    for text in (what_serves(tmp_path), (tmp_path / "README.md").read_text()):
        assert "crop_border_pixels=6" in text
        assert "the same probabilities" not in text
    of_its_size = Images(np.array(image)[None, :32, :32], np.arange(1), np.zeros(1, int))
    assert torch.equal(Pixels(of_its_size, config).cache[0], Preprocessing(config).pixels(of_its_size.open(0)))


@pytest.mark.parametrize(
    "name", ["me/net", "hf-hub:me/net@v2", "transformers:me/net", "https://huggingface.co/me/net/"]
)
def test_every_spelling_of_a_hub_id_and_a_backbone_by_its_id(name, tmp_path, monkeypatch):
    shape = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetModel(shape).save_pretrained(tmp_path)
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *id_, **k: asked.append(k["revision"]) or tmp_path)
    with pytest.raises(ValueError, match=r"^me/net is a backbone without a classifier"):
        load_checkpoint(name)
    assert asked == ["v2" if "@" in name else None]


def module_of(**layers):
    module = nn.Module()
    for name, layer in layers.items():
        module.add_module(name, layer)
    return module


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (module_of(conv=nn.Conv2d(3, 8, 1), linear=nn.Linear(8, 3)), "linear"),
        (module_of(fc=nn.Linear(8, 6), out=nn.Linear(6, 3)), "out"),
        (module_of(last=nn.Linear(6, 3), first=nn.Linear(8, 6), conv=nn.Conv2d(3, 8, 1)), "last"),
        (module_of(fc1=nn.Linear(3, 6), fc2=nn.Linear(6, 3)), "fc2"),
        (module_of(fc=nn.Linear(8, 3), projection=nn.Linear(8, 5)), "fc"),
        (module_of(logits=nn.Linear(8, 3), aux_logits=nn.Linear(4, 3)), "logits"),
        (module_of(stem=nn.Conv2d(3, 8, 3), top=nn.Conv2d(8, 3, 1)), "top"),
        (torchvision.models.VisionTransformer(8, 4, 1, 1, 4, 4, num_classes=3), "heads.head"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_head_may_have_any_name(model, name):
    assert find_head(model) == [model.get_submodule(name)]
