import pytest
import torch
from torchvision.transforms import functional as T

from fgr_accel.data._pipeline import shift_for


@pytest.mark.parametrize(
    ("augment", "asked", "margin", "border"),
    [
        ("crop", None, 8, "constant"),
        ("crop_flip", 4, 4, "constant"),
        ("crop_flip", 0, 0, "constant"),
        ("alternating_flip", None, 4, "reflect"),
    ],
)
def test_a_batch_is_shifted_as_torchvision_shifts_each_image(augment, asked, margin, border):
    images, shift = torch.randint(256, (100, 3, 64, 70), dtype=torch.uint8), shift_for(augment, 64, asked)
    draws = torch.tensor([shift.draw(index, 0) for index in range(100)])
    assert set(draws[:, :2].flatten().tolist()) == set(range(2 * margin + 1))
    assert set(draws[:, 2].tolist()) == ({0} if augment == "crop" else {0, 1})
    for image, (top, left, mirrored), shifted in zip(images, draws.tolist(), shift(images, draws), strict=True):
        expected = T.crop(T.pad(image, margin, padding_mode=border), top, left, 64, 70)
        assert torch.equal(shifted, T.hflip(expected) if mirrored else expected)


@pytest.mark.parametrize(("augment", "margin"), [("crop", 32), ("resized_crop", 4)])
def test_a_padding_that_makes_no_sense_is_refused(augment, margin):
    with pytest.raises(ValueError, match="--crop-padding"):
        shift_for(augment, 32, margin)
