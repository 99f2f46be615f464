import colorsys

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from sklearn.datasets import load_sample_images

from fgr_accel import DCTLowPass
from fgr_accel.data import CORRUPTIONS, EXTRA_CORRUPTIONS, corrupt

PHOTOS = [Image.fromarray(photo).resize((32, 32)) for photo in load_sample_images().images]
PIXELS = torch.tensor(np.stack(PHOTOS)).permute(0, 3, 1, 2)
IMAGES = PIXELS / 255
every = pytest.mark.parametrize("name", CORRUPTIONS + EXTRA_CORRUPTIONS)


def test_the_suite_has_fifteen_and_four():
    assert (len(CORRUPTIONS), len(EXTRA_CORRUPTIONS)) == (15, 4)


@every
def test_seeded_private_and_the_same_for_bytes_and_floats(name):
    state, original = torch.get_rng_state(), IMAGES.clone()
    result = corrupt(IMAGES, name, 3, seed=1)
    assert torch.equal(corrupt(PIXELS, name, 3, seed=1), (result * 255).round().byte())
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(IMAGES, original)
    assert 0.01 < (result - IMAGES).abs().mean() < 0.3


@every
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 3, 2, 7), (2, 1, 1, 33, 17), (0, 3, 8, 8), (3, 50, 60), (3, 112, 120)]
)
def test_any_size_grey_or_colour(name, shape):
    for severity, images in enumerate([torch.rand(shape)] * 3 + [torch.zeros(shape), torch.ones(shape).half()], 1):
        result = corrupt(images, name, severity)
        assert (result.shape, result.dtype) == (shape, images.dtype)
        assert ((result >= 0) & (result <= 1)).all()


@pytest.mark.parametrize("name", [name for name in CORRUPTIONS if name != "elastic_transform"])
@pytest.mark.parametrize("strengths", ["cifar", "tiny_imagenet", "imagenet"])
def test_severity_5_does_more_than_severity_1(name, strengths):
    images = IMAGES.repeat(4, 1, 1, 1)
    first, last = (
        (corrupt(images, name, severity, strengths=strengths) - images).square().mean() for severity in (1, 5)
    )
    assert first < last


def test_noise_has_its_published_strength():
    grey = torch.full((8, 3, 32, 32), 0.5)
    for name, spread in (("gaussian_noise", 0.1), ("shot_noise", 0.1), ("speckle_noise", 0.1)):
        assert float(corrupt(grey, name, 5).std()) == pytest.approx(spread, rel=0.03)
    salted = corrupt(grey, "impulse_noise", 5)
    assert [float((salted == value).float().mean()) for value in (0, 1)] == pytest.approx([0.035] * 2, rel=0.1)


def test_colour_changes_against_colorsys():
    for name, change in (("brightness", lambda s, v: (s, v + 0.3)), ("saturate", lambda s, v: (2.5 * s + 0.2, v))):
        pixels = torch.cat([torch.rand(50, 3), torch.zeros(1, 3), torch.full((1, 3), 0.5)])
        hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels.tolist()]
        expected = [colorsys.hsv_to_rgb(h, *np.minimum(change(s, v), 1)) for h, s, v in hsv]
        assert corrupt(pixels[:, :, None, None], name, 5).flatten(1).numpy() == pytest.approx(
            np.array(expected), abs=1e-5
        )


def test_filters_against_scipy_and_pillow():
    images = IMAGES.numpy()
    for name, expected in (
        ("gaussian_blur", ndimage.gaussian_filter(images, (0, 0, 1, 1), mode="nearest")),
        ("defocus_blur", ndimage.uniform_filter(images, (1, 1, 3, 3), mode="mirror")),  # a disc of radius 1.5
    ):
        assert corrupt(IMAGES, name, 5).numpy() == pytest.approx(expected, abs=1e-5)
    boxed = [photo.resize((20, 20), Image.Resampling.BOX).resize((32, 32), Image.Resampling.BOX) for photo in PHOTOS]
    compressed = [DCTLowPass(40)(photo) for photo in PHOTOS]
    for name, expected in (("pixelate", boxed), ("jpeg_compression", compressed)):
        assert np.abs(corrupt(PIXELS, name, 5).permute(0, 2, 3, 1).int().numpy() - np.stack(expected)).mean() < 0.5


def test_motion_blur_is_a_one_sided_trail_and_each_image_has_its_own():
    dots = torch.zeros(6, 1, 32, 32)
    dots[..., 16, 16] = 1
    trails = corrupt(dots, "motion_blur", 5)
    assert trails.sum((1, 2, 3)).tolist() == pytest.approx([1] * 6)
    assert not trails[..., 17:].any()
    assert len(trails.flatten(1).unique(dim=0)) > 3


def test_frost_from_a_folder(tmp_path):
    with pytest.raises(ValueError, match="no image"):
        corrupt(IMAGES, "frost", 1, frost=tmp_path)
    Image.new("RGB", (20, 50), (0, 255, 51)).save(tmp_path / "smaller than the images.png")
    assert corrupt(IMAGES * 0, "frost", 1, frost=tmp_path).mean((0, 2, 3)).tolist() == pytest.approx([0, 0.2, 0.04])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IMAGES, "rain", 1), "no corruption"),
        ((IMAGES, "fog", 0), "severity"),
        ((IMAGES * 2 - 1, "fog", 1), "before normalising"),
        ((IMAGES.permute(0, 2, 3, 1), "fog", 1), "1 or 3 channels"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        corrupt(*arguments)
