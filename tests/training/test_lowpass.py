import io
import pickle

import datasets
import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision.transforms import v2

from fgr_accel import DCTLowPass
from fgr_accel._core.dct import quantisation_tables

PHOTOS = [Image.fromarray(photo).crop((200, 100, 430, 293)) for photo in load_sample_images().images]
to_tensor = v2.functional.pil_to_tensor


def libjpeg(image, quality, subsampling="4:2:0"):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality, subsampling=subsampling)
    return Image.open(file)


def distance(image, quality, subsampling="4:2:0"):
    ours = DCTLowPass(quality, subsampling=subsampling)(to_tensor(image))
    return float((ours.float() - to_tensor(libjpeg(image, quality, subsampling))).abs().mean())


def test_tables_are_libjpegs_at_every_quality():
    for quality in range(1, 101):
        assert quantisation_tables()[quality - 1].tolist() == list(libjpeg(PHOTOS[0], quality).quantization.values())


@pytest.mark.parametrize("subsampling", ["4:2:0", "4:4:4"])
@pytest.mark.parametrize("quality", [1, 5, 15, 25, 50, 75, 95, 100])
def test_close_to_libjpeg(quality, subsampling):
    for photo in PHOTOS:
        assert distance(photo, quality, subsampling) < 0.5
        assert distance(photo.convert("L"), quality, subsampling) < 0.5


def test_close_to_libjpeg_on_imagenet_and_cifar(shared):
    for name, split, column in (("imagenet-sample", "train", "image"), ("cifar10", "test", "img")):
        images = datasets.load_dataset(str(shared / name), split=split)[:12][column]
        for quality in range(5, 96, 10):
            assert max(distance(image.convert("RGB"), quality) for image in images) < 1.5


@pytest.mark.parametrize("size", [(1, 1), (2, 9), (4, 4), (5, 3), (17, 8), (24, 18), (33, 47)])
def test_any_size(size):
    assert distance(PHOTOS[0].resize(size), 25) < 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_normalised_batches_match_bytes(dtype):
    pixels = torch.stack([to_tensor(photo) for photo in PHOTOS])[None]
    mean, std = torch.tensor([0.5, 0.4, 0.3])[:, None, None], torch.tensor([0.2, 0.3, 0.25])[:, None, None]
    images = ((pixels / 255 - mean) / std).to(dtype)
    untouched = images.clone()
    with torch.autocast("cpu"):
        result = DCTLowPass(18, mean, std)(images)
    assert (result.dtype, result.shape) == (dtype, pixels.shape)
    assert torch.equal(images, untouched)
    error = ((result * std + mean) * 255 - DCTLowPass(18)(pixels)).abs().mean()
    assert error < (1 if dtype == torch.bfloat16 else 0.05)


def test_keeps_channels_last_and_takes_an_empty_batch():
    images = torch.rand(2, 3, 16, 16).contiguous(memory_format=torch.channels_last)
    assert DCTLowPass()(images).is_contiguous(memory_format=torch.channels_last)
    assert DCTLowPass()(images[:0]).shape == (0, 3, 16, 16)


def test_each_image_draws_its_own_quality_and_chance():
    image = to_tensor(PHOTOS[0].resize((16, 16)))
    results = DCTLowPass({5, 60}, p=0.5)(image.expand(400, -1, -1, -1))
    options = [image, DCTLowPass(5)(image), DCTLowPass(60)(image)]
    counts = [int((results == option).flatten(1).all(1).sum()) for option in options]
    assert sum(counts) == 400
    assert counts == pytest.approx([200, 100, 100], abs=30)


@pytest.mark.parametrize(("mode", "result"), [("RGB",) * 2, ("L",) * 2, ("RGBA",) * 2, ("P", "RGB"), ("CMYK", "RGB")])
def test_pil_images(mode, result):
    image = PHOTOS[0].convert(mode)
    filtered = DCTLowPass(15)(image)
    base = "L" if mode == "L" else "RGB"
    assert filtered.mode == result
    assert np.array_equal(filtered.convert(base), libjpeg(image.convert(base), 15))


def test_in_pipelines_and_workers():
    lowpass = pickle.loads(pickle.dumps(DCTLowPass(15)))
    timm_steps = timm.data.create_transform(32).transforms
    before = v2.Compose([*timm_steps[:2], lowpass, *timm_steps[2:]])
    after = v2.Compose([*timm_steps, DCTLowPass(15, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)])
    table = datasets.Dataset.from_dict({"image": PHOTOS}).with_transform(
        lambda rows: {"x": [before(image) for image in rows["image"]]}
    )
    (batch,) = torch.utils.data.DataLoader(table, 2, num_workers=1)
    assert (batch["x"] - torch.stack([after(photo) for photo in PHOTOS])).abs().mean() < 0.01
    assert type(lowpass(v2.ToImage()(PHOTOS[0]))) is type(v2.ToImage()(PHOTOS[0]))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        *[(lambda q=quality: DCTLowPass(q), "quality") for quality in (0, 101, 0.5, (), (15, 0), "15")],
        (lambda: DCTLowPass(p=2), "probability"),
        (lambda: DCTLowPass(mean=0.5), "both mean and std"),
        (lambda: DCTLowPass(mean=0.5, std=0), "positive"),
        (lambda: DCTLowPass(subsampling="4:2:2"), "subsampling"),
        (lambda: DCTLowPass()(torch.zeros(8, 8, 3)), "permute"),
        (lambda: DCTLowPass()(np.zeros((3, 8, 8))), "ndarray"),
        (lambda: DCTLowPass()(Image.new("I;16", (8, 8))), "8-bit"),
        (lambda: DCTLowPass(mean=[0] * 3, std=[1] * 3)(torch.zeros(1, 8, 8)), "1 channel"),
    ],
)
def test_refusals(use, message):
    with pytest.raises((ValueError, TypeError), match=message):
        use()
