"""Any checkpoint gives its own model, preprocessing and class names."""

import argparse

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn

from fgr_accel import Calibrated, load_calibrated, save_calibrated
from fgr_accel.cli import main
from fgr_accel.hub import Preprocessing, load_checkpoint
from tests.hub.models import DATA_CONFIG, NAMES, PHOTO, SMALL_RESNET, fitted, make

IMAGES = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
SIZE = {"height": 16, "width": 24}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViT", {"size": SIZE, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.25}),
        ("ViT", {"size": SIZE, "do_normalize": False}),
        ("ViT", {"size": SIZE, "do_rescale": False, "do_normalize": False}),
        ("MobileViT", {"size": {"shortest_edge": 28}, "crop_size": SIZE}),
        ("EfficientNet", {"size": SIZE, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("ConvNext", {"size": {"shortest_edge": 16}, "crop_pct": 0.8}),
    ],
)
def test_both_routes_equal_the_processor(kind, options):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**options)
    preprocessing, expected = Preprocessing(processor), processor(PHOTO, return_tensors="pt").pixel_values[0].float()
    assert torch.equal(preprocessing(PHOTO), expected)
    torch.testing.assert_close(preprocessing.normalise(preprocessing.pixels(PHOTO)), expected, atol=1e-4, rtol=1e-5)
    assert preprocessing.pixels(Image.new("RGB", (30, 30), (250, 100, 0)))[:, 8, 8].tolist() == [250, 100, 0]
    assert preprocessing.input_size == expected.shape
    assert preprocessing.changed(image_size=None) is preprocessing


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (4, "RGBA")])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_a_data_config_equals_timms_transform(channels, mode, crop_mode):
    photo = Image.merge("RGBA", [*PHOTO.split(), PHOTO.getchannel(1)]) if channels == 4 else PHOTO
    config = {"input_size": (channels, 16, 24), "mean": (0.3,) * channels, "std": (0.2,) * channels}
    config |= {"crop_mode": crop_mode, "crop_pct": 0.9}
    expected = timm.data.create_transform(**config)(photo.convert(mode))
    assert torch.equal(Preprocessing(config)(photo), expected)


@pytest.mark.parametrize("channels", [1, 4])
def test_a_processor_for_other_channels(channels):
    processor = transformers.ViTImageProcessor(size=SIZE, image_mean=[0.5] * channels, image_std=[0.5] * channels)
    preprocessing, image = Preprocessing(processor, channels), Image.new("RGBA", (9, 3), (255, 255, 255, 51))
    image.putpixel((0, 0), (0, 0, 0, 51))
    assert preprocessing(image)[:, 15, 23].tolist() == pytest.approx([1, 1, 1, -0.6][:channels])
    assert preprocessing.pixels(image)[:, 15, 23].tolist() == [255, 255, 255, 51][:channels]


def test_changed_settings_and_limits():
    changed = Preprocessing(transformers.ViTImageProcessor(size=SIZE)).changed(image_size=8, mean=[0.1])
    assert (changed.input_size, changed.mean, changed.std) == ((3, 8, 8), (0.1,) * 3, (0.5,) * 3)
    assert Preprocessing(transformers.ViTImageProcessor(do_normalize=False)).mean is None
    with pytest.raises(ValueError, match="one size"):
        Preprocessing(transformers.ViTImageProcessor(do_resize=False)).pixels(PHOTO)
    with pytest.raises(ValueError, match="too narrow"):
        Preprocessing({"input_size": (3, 224, 224)})(Image.new("L", (1, 10_000)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: weights,
        lambda weights: {"model": weights, "epoch": 3},
        lambda weights: {"model_state_dict": {f"module.{name}": value for name, value in weights.items()}},
        lambda weights: {"state_dict": {f"model.{name}": value for name, value in weights.items()}},
    ],
)
def test_weights_under_the_usual_keys(wrap, tmp_path):
    model = timm.create_model("test_resnet", num_classes=3, in_chans=1)
    torch.save(wrap(model.state_dict()), tmp_path / "weights.pth")
    checkpoint = load_checkpoint(tmp_path / "weights.pth", model="test_resnet")
    torch.testing.assert_close(checkpoint.model.state_dict(), model.state_dict())
    assert (checkpoint.num_classes, checkpoint.preprocessing(PHOTO).shape[0], checkpoint.calibrator) == (3, 1, None)


def test_a_timm_file_has_its_own_preprocessing_and_a_run_its_checkpoint(tmp_path):
    model = timm.create_model("test_resnet", num_classes=3)
    arguments = argparse.Namespace(model="test_resnet", input_size=[3, 16, 24], mean=[0.2], std=[0.4], crop_pct=0.7)
    torch.save({"state_dict": model.state_dict(), "args": arguments}, tmp_path / "last.pth.tar")
    first = load_checkpoint(tmp_path / "last.pth.tar", labels=NAMES)
    expected = {"input_size": (3, 16, 24), "mean": (0.2,) * 3, "std": (0.4,) * 3, "crop_pct": 0.7}
    assert first.preprocessing.data_config.items() >= expected.items()
    assert load_checkpoint(tmp_path / "last.pth.tar", image_size=32).preprocessing.input_size == (3, 32, 32)

    folder = tmp_path / "run" / "ce-seed0" / "checkpoint"
    save_calibrated(first.model, fitted(), folder, labels=first.labels, preprocessing=first.preprocessing)
    for source in (folder / "model.safetensors", folder.parent, tmp_path / "run"):
        again = load_checkpoint(source)
        assert (again.labels, again.calibrator.kind) == (NAMES, "vector")
        assert again.preprocessing.data_config == first.preprocessing.data_config


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.second = nn.Conv2d(3, 3, 1)
        self.fc = nn.Linear(3, 3)

    def forward(self, images):
        return self.fc(self.second(self.first(images)).mean((2, 3)))


@pytest.mark.parametrize("fold", [False, True])
def test_any_module_loads_once_it_is_built_again(fold, tmp_path):
    model, calibrator = Tied(), fitted()
    save_calibrated(model, calibrator, tmp_path, labels=NAMES, preprocessing=DATA_CONFIG, fold=fold)
    loaded = load_calibrated(tmp_path, model=Tied())
    torch.testing.assert_close(loaded(IMAGES), calibrator(model(IMAGES)))
    assert loaded.labels == NAMES
    assert torch.equal(loaded.transform(PHOTO), timm.data.create_transform(**DATA_CONFIG)(PHOTO))
    with pytest.raises(ValueError, match="model=module"):
        load_calibrated(tmp_path)
    with pytest.raises(ValueError, match="do not fit this Linear"):
        load_calibrated(tmp_path, model=nn.Linear(3, 3))
    torch.testing.assert_close(loaded.model.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("error:This calibrator was fitted to other weights")
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_peft_adapters_are_saved_merged(library, tmp_path):
    peft = pytest.importorskip("peft")
    base, preprocessing = make(library)
    head = "fc" if library == "timm" else "classifier"
    inner = [name for name, part in base.named_modules() if isinstance(part, nn.Linear | nn.Conv2d) and name != head]
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=inner[1:3], modules_to_save=[head], init_lora_weights=False)
    ).eval()
    expected = Calibrated(model, calibrator := fitted())(IMAGES)
    save_calibrated(model, calibrator, tmp_path, preprocessing=preprocessing)
    torch.testing.assert_close(load_calibrated(tmp_path)(IMAGES), expected, atol=1e-3, rtol=1e-3)
    assert torch.equal(Calibrated(model, calibrator)(IMAGES), expected)


def test_an_adapter_folder_with_a_new_head(tmp_path):
    peft = pytest.importorskip("peft")
    for part in make("transformers", classes=5):
        part.save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForImageClassification.from_pretrained(
        str(tmp_path / "base"), num_labels=3, ignore_mismatched_sizes=True
    )
    config = peft.LoraConfig(target_modules="all-linear", modules_to_save=["classifier"], init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path / "adapter")
    checkpoint = load_checkpoint(tmp_path / "adapter")
    torch.testing.assert_close(checkpoint.model(IMAGES).logits, model(IMAGES).logits, atol=1e-3, rtol=1e-3)
    assert (checkpoint.num_classes, checkpoint.preprocessing.mean) == (3, (0.2, 0.3, 0.4))


def test_an_adapter_on_sharded_weights_by_their_hub_ids(tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    base, processor = make("transformers")
    base.save_pretrained(tmp_path / "me" / "base", max_shard_size="1KB")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    model.peft_config["default"].base_model_name_or_path = "me/base"
    model.peft_config["default"].revision = "v1"
    model.save_pretrained(tmp_path / "me" / "adapter", save_embedding_layers=False)
    processor.save_pretrained(tmp_path / "me" / "adapter")
    asked = {}

    def download(name, *, revision, allow_patterns, **_):
        asked[name] = revision
        for file in (tmp_path / name).iterdir():
            if not any(map(file.match, allow_patterns)):
                file.unlink()
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    loaded = load_checkpoint("me/adapter").model
    torch.testing.assert_close(loaded(IMAGES).logits, model(IMAGES).logits, atol=1e-3, rtol=1e-3)
    assert asked == {"me/adapter": None, "me/base": "v1"}
    assert not (tmp_path / "me" / "base" / "model.safetensors").exists()


def test_a_model_that_classifies_nothing_and_wrong_names_are_refused(tmp_path):
    shape = transformers.DistilBertConfig(vocab_size=9, dim=8, hidden_dim=8, n_layers=1, n_heads=1, num_labels=3)
    tagger = transformers.DistilBertForTokenClassification(shape)
    tagger.save_pretrained(tmp_path / "tagger")
    with pytest.raises(ValueError, match="neither images nor text"):
        load_checkpoint(tmp_path / "tagger")
    with pytest.raises(ValueError, match="classifiers only"):
        save_calibrated(tagger, fitted(), tmp_path / "out")
    with pytest.raises(ValueError, match="2 class names for 3"):
        Calibrated(nn.Identity(), fitted(), labels=np.array(["a", "b"]))


def test_a_timm_model_inside_transformers_keeps_its_preprocessing(tmp_path):
    model, preprocessing = make("timm")
    save_calibrated(model, fitted(), tmp_path / "timm", labels=NAMES, preprocessing=preprocessing)
    wrapper = transformers.AutoModelForImageClassification.from_pretrained(str(tmp_path / "timm"))
    save_calibrated(wrapper, fitted(), tmp_path / "wrapper")
    own, wrapped = load_checkpoint(tmp_path / "timm"), load_checkpoint(tmp_path / "wrapper")
    assert wrapped.labels == NAMES
    assert torch.equal(wrapped.preprocessing(PHOTO), own.preprocessing(PHOTO))
    assert wrapped.preprocessing.changed(image_size=8)(PHOTO).shape == (3, 8, 8)


def test_a_fixed_size_model_is_built_for_another_size(tmp_path):
    model, preprocessing = make("distilled")
    save_calibrated(model, fitted(), tmp_path, preprocessing=preprocessing)
    checkpoint = load_checkpoint(tmp_path, image_size=32)
    assert checkpoint.model(checkpoint.preprocessing(PHOTO)[None]).shape == (1, 3)
    assert (checkpoint.preprocessing.input_size, checkpoint.preprocessing.mean) == ((3, 32, 32), DATA_CONFIG["mean"])


def test_predict_refuses_a_model_that_gives_nan(tmp_path, capsys):
    model, preprocessing = make("timm")
    model.fc.bias.data[0] = torch.nan
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True, data_config=preprocessing)
    PHOTO.save(tmp_path / "photo.png")
    assert main(["predict", str(tmp_path), str(tmp_path / "photo.png"), "--json"]) == 1
    printed, messages = capsys.readouterr()
    assert (printed, "gives NaN" in messages) == ("", True)


def test_a_checkpoint_of_timms_multilabel_task_says_so(tmp_path):
    stored = {"state_dict": make("timm")[0].state_dict()}
    settings = {"model": "resnet10t", "model_kwargs": SMALL_RESNET}
    torch.save(stored | {"args": settings | {"task": "multilabel"}}, tmp_path / "multi.pth.tar")
    assert load_checkpoint(tmp_path / "multi.pth.tar").task == "multilabel"
    torch.save(stored | {"args": settings | {"task": "multiclass"}}, tmp_path / "single.pth.tar")
    assert load_checkpoint(tmp_path / "single.pth.tar").num_classes == 3
