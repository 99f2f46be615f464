"""RandomPerturbation alone and in the rectifier, and a function as the view."""

import contextlib
import copy

import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import scipy.special
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import nn
from torch.nn import functional as F
from torchvision import tv_tensors
from torchvision.transforms import v2

from fgr_accel import DCTLowPass, GradientRectifier, RandomPerturbation
from fgr_accel.training import _perturbation
from tests.training import reference as ref, stacks

KINDS = RandomPerturbation.KINDS
PHOTO = torch.tensor(load_sample_image("flower.jpg")[:416, 100:516]).permute(2, 0, 1) / 255


def photos(side, count=64):
    return F.interpolate(PHOTO[None], side, mode="area").expand(count, -1, -1, -1)


def seeded(view, images):
    torch.manual_seed(0)
    return view(images)


def draws(*columns):
    return _perturbation.Draws(np.array([columns]))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_changes_each_image_in_its_own_way_and_keeps_it_recognisable(kind):
    images = photos(32)
    changed = RandomPerturbation(kinds=kind)(images)
    assert 0 <= changed.min() <= changed.max() <= 1
    assert (changed - images).abs().mean() > 0.005
    assert len(changed.flatten(1).unique(dim=0)) > 8
    centred = (x.flatten(1) - x.mean((1, 2, 3))[:, None] for x in (images, changed))
    if kind not in ("random_convolution", "outline"):  # these keep the shapes alone, as the tests below show
        assert F.cosine_similarity(*centred).median() > 0.85


@pytest.mark.parametrize("shape", [(3, 1, 1), (1, 2, 5), (2, 3, 17, 9), (2, 2, 1, 28, 28), (0, 3, 8, 8), (3, 70, 130)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64])
def test_any_shape_and_dtype(shape, dtype):
    images = (torch.rand(shape) * (255 if dtype == torch.uint8 else 1)).to(dtype)
    before = images.clone()
    for kind in KINDS:
        changed = RandomPerturbation(kinds=[kind])(images)
        assert (changed.shape, changed.dtype) == (images.shape, dtype)
        assert changed.float().isfinite().all()
    assert torch.equal(images, before)


def test_normalised_uint8_channels_last_and_pil_images_get_the_same_change():
    pixels = (photos(24, 32) * 255).round()
    expected = seeded(RandomPerturbation(), pixels / 255)
    mean, std = (torch.tensor(values)[:, None, None] for values in (ref.MEAN, ref.STD))
    normalised = ((pixels / 255 - mean) / std).contiguous(memory_format=torch.channels_last)
    changed = seeded(RandomPerturbation(mean=ref.MEAN, std=ref.STD), normalised)
    assert changed.is_contiguous(memory_format=torch.channels_last)
    assert (changed * std + mean - expected).abs().mean() < 1e-3  # a value on a rounding edge may tip either way
    assert (seeded(RandomPerturbation(), pixels.byte()) - 255 * expected).abs().mean() < 0.5
    picture = Image.fromarray(pixels[0].byte().permute(1, 2, 0).numpy())
    picture.putalpha(77)
    changed = np.array(seeded(RandomPerturbation(), picture))
    assert (changed[..., 3] == 77).all()
    assert np.abs(changed[..., :3] - 255 * expected[0].permute(1, 2, 0).numpy()).mean() < 0.5


def test_p_is_the_share_of_changed_images():
    images = photos(8, 1000)
    assert (~ref.clean_rows(images, RandomPerturbation(p=0.3)(images))).sum() == pytest.approx(300, abs=45)


def test_kinds_leaves_the_others_out():
    grey = photos(16, 200).mean(1, keepdim=True).expand(-1, 3, -1, -1)
    kinds = [kind for kind in KINDS if kind not in ("colour", "patches", "noise", "stain", "random_convolution")]
    assert RandomPerturbation(kinds=kinds)(grey).std(1).max() < 1e-6
    assert RandomPerturbation()(grey).std(1).max() > 0.05
    for wrong in (["fog"], [], "color"):
        with pytest.raises(ValueError, match="low_pass"):
            RandomPerturbation(kinds=wrong)


def test_low_pass_and_blocks_equal_scipys_dct():
    images = photos(32, 1)[..., :24]
    cutoff, frequency = 0.8, np.hypot(np.arange(32)[:, None] / 32, np.arange(24) / 24)
    spectrum = scipy.fft.dctn(images.numpy(), axes=(2, 3)) / (1 + (frequency / cutoff) ** 4)
    assert np.allclose(
        _perturbation.low_pass(images, draws(1, 0.5, 0.5)), scipy.fft.idctn(spectrum, axes=(2, 3)), atol=1e-5
    )
    images = photos(32, 1)
    blocks = scipy.fft.dctn(images.numpy().reshape(3, 4, 8, 4, 8), axes=(2, 4), norm="ortho")
    expected = scipy.fft.idctn((blocks / 0.35).round() * 0.35, axes=(2, 4), norm="ortho").reshape(images.shape)
    assert np.allclose(_perturbation.blocks(images, draws(1)), expected, atol=1e-5)


NUMBERS = 0.8, 0.3, 0.6, 0.9


@pytest.mark.parametrize(("side", "reach"), [(40, 1), (200, 2)])
def test_random_convolution_equals_three_rounds_in_scipy(side, reach):
    drawn = draws(*NUMBERS)
    sigma, kernel = drawn.uniform(0.01, 1)[0], drawn.normal(3, 3, 3, 3)[0]
    scale, shift = drawn.normal(3)[0], 0.5 * drawn.normal(3)[0]
    spread = np.zeros((3, 3, 2 * reach + 1, 2 * reach + 1))
    spread[..., ::reach, ::reach] = kernel * np.exp(-(np.mgrid[-1:2, -1:2] ** 2).sum(0) / (2 * sigma**2))
    planes = photos(side, 1)[0].double().numpy() - 0.5
    for _ in range(3):
        sums = [
            sum(scipy.ndimage.correlate(plane, taps, mode="constant") for plane, taps in zip(planes, row, strict=True))
            for row in spread
        ]
        planes = np.stack(
            [np.tanh(a * (x - x.mean()) / x.std() + b) for x, a, b in zip(sums, scale, shift, strict=True)]
        )
    assert np.allclose(_perturbation.random_convolution(photos(side, 1), draws(*NUMBERS)), (planes + 1) / 2, atol=5e-3)


def test_stain_keeps_the_beer_lambert_law():
    """Two slides on top of each other absorb what each does alone, before and after the change."""
    first, second = 0.3 + 0.7 * torch.rand(2, 1, 3, 8, 8)
    a, b, both, blank = (
        _perturbation.stain(slide, draws(*NUMBERS)) for slide in (first, second, first * second, torch.ones_like(first))
    )
    torch.testing.assert_close(both * blank, a * b)
    assert (a - first).abs().mean() > 0.02


def test_outline_equals_scipys_sobel_and_leaves_a_blank_image_white():
    image = photos(48, 1)
    edges = np.sqrt(sum(scipy.ndimage.sobel(x, axis, mode="nearest") ** 2 for x in image[0].numpy() for axis in (0, 1)))
    paper = scipy.special.expit(4 * (1.9 - edges / edges.mean()))
    expected = paper * (0.5 + 0.5 * image.numpy())
    assert np.allclose(_perturbation.outline(image, draws(0.5, 0.5, 0.75)), expected, atol=5e-3)
    assert _perturbation.outline(torch.zeros(1, 3, 8, 8), draws(0.5, 0.5, 0)).min() > 0.99


def test_the_style_changes_by_default_from_64_pixels_and_three_times_as_often(monkeypatch):
    for number, kind in enumerate(KINDS):
        monkeypatch.setitem(_perturbation.KINDS, kind, lambda x, _, level=number / 255: torch.full_like(x, level))

    def prevalence(side, **options):
        images = torch.zeros(1700, 1, side, 64, dtype=torch.uint8)
        (in_rectifier,), _ = seen_by_model(RandomPerturbation(**options), images.float(), rho=1)
        levels = torch.cat([RandomPerturbation(**options)(images), (255 * in_rectifier).round().byte()])[:, 0, 0, 0]
        return (levels.bincount(minlength=11) / len(levels)).tolist()

    assert prevalence(63) == pytest.approx([1 / 8] * 8 + [0] * 3, abs=0.02)
    assert prevalence(64) == pytest.approx([1 / 17] * 8 + [3 / 17] * 3, abs=0.02)
    assert prevalence(8, kinds=["gain", "outline"])[-1] == pytest.approx(0.75, abs=0.03)


def test_a_mask_that_is_smaller_than_its_image_moves_when_that_does(monkeypatch):
    for kind in KINDS[1:]:
        monkeypatch.setitem(_perturbation.KINDS, kind, lambda images, _: images)
    images, masks = photos(64, 100), tv_tensors.Mask(torch.arange(48 * 48).view(48, 48).expand(100, -1, -1))
    changed, moved = RandomPerturbation()(images, masks)
    assert torch.equal(warped := (changed != images).flatten(1).any(1), (moved != masks).flatten(1).any(1))
    assert warped.any()


@pytest.mark.parametrize("tilt", [0, 0.5, 1])
def test_noise_has_the_level_that_was_drawn_whatever_its_spectrum(tilt):
    noise = _perturbation.noise(torch.zeros(1, 3, 32, 32), draws(0.9, 0.123, 1, tilt))
    assert noise.std() == pytest.approx(0.13, rel=0.1)


@pytest.mark.parametrize("kind", ["low_pass", "warp", "patches"])
def test_strengths_follow_the_size(kind):
    """Seen from afar, a large image changes about as much as a small one. Fixed lengths would leave it untouched."""
    small, large = (
        F.adaptive_avg_pool2d(seeded(RandomPerturbation(kinds=kind), photos(side, 24)) - photos(side, 24), 32).std()
        for side in (32, 192)
    )
    assert 0.3 < large / small < 1.5


def test_processes_that_share_a_seed_differ(monkeypatch):
    first = seeded(RandomPerturbation(), photos(8))
    assert torch.equal(first, seeded(RandomPerturbation(), photos(8)))
    monkeypatch.setattr("fgr_accel.training._perturbation.process_index", lambda: 1)
    assert not ref.clean_rows(first, seeded(RandomPerturbation(), photos(8))).any()


def test_it_never_reads_from_the_device(monkeypatch):
    """The meta device holds no values, so any read fails."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it does not know that device
    assert RandomPerturbation(mean=ref.MEAN, std=ref.STD)(torch.empty(64, 3, 64, 64, device="meta")).is_meta


def seen_by_model(view, images, steps=1, state=None, **options):
    model = nn.Sequential(nn.Flatten(), nn.Linear(images[0].numel(), 2))
    criterion, seen = GradientRectifier(model, view, **options), ref.record_inputs(model)
    if state is not None:
        criterion.load_state_dict(state)
    for _ in range(steps):
        criterion(model(images), torch.zeros(len(images), dtype=torch.long)).backward()
    return seen, criterion


@pytest.mark.parametrize(("view", "rho"), [(RandomPerturbation(), 0.6), (DCTLowPass(), 0.05), (torch.fliplr, 0.5)])
def test_rho_defaults_to_what_suits_the_view(view, rho):
    (seen,), criterion = seen_by_model(view, photos(8, 2000))
    assert criterion.stats()["filtered_rows"] / 2000 == pytest.approx(rho, abs=0.03)
    assert (~ref.clean_rows(photos(8, 2000), seen)).float().mean() == pytest.approx(rho, abs=0.03)


def test_the_rectifier_resumes_exactly_and_reads_no_global_generator():
    view, images = RandomPerturbation(), photos(16)
    whole, _ = seen_by_model(view, images, 3, seed=5)
    state = seen_by_model(view, images, 2, seed=5)[1].state_dict()
    assert torch.equal(seen_by_model(view, images, state=state)[0][0], whole[2])
    assert not torch.equal(whole[1], whole[2])


def test_each_process_gets_its_part_of_the_global_batch(monkeypatch):
    (whole,), _ = seen_by_model(RandomPerturbation(), photos(64, 64))
    monkeypatch.setattr("fgr_accel.training._steps.process_index", lambda: 1)
    (second_half,), _ = seen_by_model(RandomPerturbation(), photos(64, 32))
    assert (second_half - whole[32:]).abs().mean() < 1e-4


def darken_in_place(images):
    return images.sub_(0.5)


@pytest.mark.parametrize("view", [RandomPerturbation(mean=ref.MEAN, std=ref.STD), darken_in_place, nn.Dropout(0.3)])
def test_the_gradient_equals_two_backward_passes(view):
    model, images = ref.make_model(), ref.make_images(32)
    twin, criterion, seen = copy.deepcopy(model), GradientRectifier(model, view), ref.record_inputs(model)
    logits = model(images)
    target = ref.conflicting_targets(logits)
    criterion(logits, target).backward()
    clean = ref.clean_rows(ref.make_images(32), seen[0])
    expected, conflict = ref.naive_gradient(twin, ref.scope_of(twin, "head")[1], [(seen[0], target, clean)])
    assert conflict
    assert 0 < clean.sum() < 32
    assert torch.equal(images, ref.make_images(32))
    assert ref.relative_error(ref.flat_gradient(model.parameters()), expected) < 1e-8


@pytest.mark.parametrize("view", [RandomPerturbation(mean=ref.MEAN, std=ref.STD), darken_in_place])
@pytest.mark.parametrize("host", stacks.HOSTS)
def test_under_every_host(host, view):
    expected = stacks.by_hand(2, view=view)
    assert (host(2, view=view) - expected).abs().max() < 1e-6
    assert ref.relative_error(stacks.by_hand(2), expected) > 0.01


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda images: images[..., 1:], r"shape that it was given, \[\d+, 3, 8, 8\]"),
        (lambda images: None, "got NoneType"),
        (lambda images: (images * 255).byte(), "on the scale that the model takes"),
        (RandomPerturbation, "not a class"),
        (RandomPerturbation(p=0.5), "rho=0.5"),
        (RandomPerturbation(mean=5, std=1), "Give RandomPerturbation the mean and std"),
        (F.cross_entropy, "criterion="),
        ("noise", "function of one batch"),
    ],
)
def test_refusals(view, message):
    with pytest.raises((TypeError, ValueError), match=message):
        seen_by_model(view, photos(8))


@pytest.mark.parametrize("augmentation", [RandomPerturbation, DCTLowPass])
def test_a_transform_refuses_values_that_it_would_clamp(augmentation):
    transform, normalised = augmentation(), (photos(32, 2) - 0.45) / 0.25
    sparse = F.pad(torch.full((1, 8, 8), 255.0), (12, 12, 12, 12))  # as a digit from 0 to 255
    for wrong in (normalised, 255 * photos(32, 2), sparse):
        with pytest.raises(ValueError, match="would be clamped"):
            transform(wrong)
        transform(photos(32, 2))
    augmentation(mean=0.45, std=0.25)(normalised)
    with pytest.raises(ValueError, match="do not look normalised"):
        augmentation(mean=0.45, std=0.25)(PHOTO)
    erase = v2.RandomErasing(1, scale=(0.32, 0.33), value="random")
    assert all(transform(erase(photos(32, 1)[0])).isfinite().all() for _ in range(20))


@pytest.mark.parametrize("augmentation", [RandomPerturbation(kinds=KINDS[1:]), DCTLowPass()])
@pytest.mark.parametrize("wrap", [tv_tensors.Image, torch.as_tensor, v2.functional.to_pil_image])
def test_in_a_compose_only_the_images_change(augmentation, wrap):
    image = wrap((photos(16, 1)[0] * 255).byte())
    boxes = tv_tensors.BoundingBoxes([[1, 2, 8, 9]], format="XYXY", canvas_size=(16, 16))
    target = {"mask": tv_tensors.Mask(torch.eye(16)), "boxes": boxes, "weights": torch.rand(3, 4, 4), "name": "rose"}
    alone, compose = seeded(augmentation, image), v2.Compose([v2.Identity(), augmentation])
    torch.manual_seed(0)
    changed, label, passed = compose(image, 2, target)
    assert (type(changed), label) == (type(image), 2)
    assert all(passed[key] is target[key] for key in target)
    assert np.array_equal(changed, alone)
    assert not np.array_equal(changed, image)
    assert np.array_equal(seeded(compose, {"mask": target["mask"], "image": image})["image"], alone)


@pytest.mark.parametrize("augmentation", [RandomPerturbation(p=0.8), DCTLowPass((5, 30, 90), p=0.8)])
def test_the_frames_of_a_video_and_the_images_of_a_sample_get_one_change(augmentation):
    video = tv_tensors.Video(photos(16, 24)[:, None].repeat(1, 4, 1, 1, 1))
    changed, images = augmentation(video, tv_tensors.Image(photos(16, 24)))
    assert type(changed) is tv_tensors.Video
    assert (changed - images[:, None]).abs().max() < 1e-5
    assert len(images.flatten(1).unique(dim=0)) > 3


@pytest.mark.parametrize("shape", [(), (40,)])
def test_a_mask_follows_the_warp(shape):
    """The image is a drawing of its mask, so the two must still agree wherever no edge was blurred."""
    mask = (torch.arange(64)[:, None] // 8 + torch.arange(64) // 8) % 2
    image, masks = mask.float().expand(*shape, 3, 64, 64), tv_tensors.Mask(mask.bool().expand(*shape, 64, 64))
    augmentation = RandomPerturbation(kinds=["warp", "posterise"], p=0.7) if shape else RandomPerturbation(kinds="warp")
    moved, changed = augmentation(masks, image)
    assert (type(moved), moved.dtype, moved.shape) == (tv_tensors.Mask, torch.bool, masks.shape)
    assert not torch.equal(moved, masks)
    assert (moved.float() - changed[..., 0, :, :]).abs().max() < 0.76


def test_what_the_warp_cannot_move_is_refused():
    boxes = tv_tensors.BoundingBoxes([[1, 2, 8, 9]], format="XYXY", canvas_size=(16, 16))
    for target in (boxes, tv_tensors.KeyPoints([[1, 2]], canvas_size=(16, 16))):
        with pytest.raises(TypeError, match="Leave it out with kinds="):
            RandomPerturbation(p=0.01)(photos(16, 1)[0], target)
    with pytest.raises(ValueError, match="a mask for each image"):
        RandomPerturbation()(photos(16, 4), tv_tensors.Mask(torch.eye(16)))


@pytest.mark.parametrize("augmentation", [RandomPerturbation(), DCTLowPass()])
def test_the_rectifier_gives_a_clip_the_change_of_an_image_or_refuses_it_at_once(augmentation):
    clips = photos(8, 16)[:, None].repeat(1, 4, 1, 1, 1)
    (images,), _ = seen_by_model(augmentation, photos(8, 16), rho=0.5)
    (changed,), _ = seen_by_model(augmentation, clips, rho=0.5)
    assert (changed - images[:, None]).abs().max() < 1e-5
    for wrong in (clips.transpose(1, 2), clips[:, :3], clips[:3, 0, 0]):
        with pytest.raises(ValueError, match=r"C, H, W"):
            seen_by_model(augmentation, wrong, start_step=5)
