"""An image looks to the model as it does in a viewer. One that would turn blank or black is unreadable."""

import numpy as np
import pytest
from PIL import Image

from fgr_accel.data._images import Images, to_rgb
from fgr_accel.hub import ImageDigests

RAMP = np.tile(np.linspace(0, 1, 32), (4, 1))


def ramps(folder, *whites, dtype="u2", suffix="png"):
    files = [folder / f"{index}.{suffix}" for index in range(len(whites))]
    for file, white in zip(files, whites, strict=True):
        Image.fromarray((white * RAMP).astype(dtype)).save(file)
    return Images.of_files(files)


def grey(images, index=0):
    return np.asarray(images.open(index))[..., 0]


@pytest.mark.parametrize(
    ("white", "dtype", "suffix"),
    [(65535, "u2", "pgm"), (65535, "u2", "png"), (65535, "i4", "tif"), (1, "f4", "tif"), (255, "f4", "tif")],
)
def test_deep_images_keep_their_picture(white, dtype, suffix, tmp_path):
    assert np.abs(grey(ramps(tmp_path, white, dtype=dtype, suffix=suffix)) - 255 * RAMP).max() <= 1


@pytest.mark.parametrize(("white", "dtype"), [(255, "u2"), (4000, "u2"), (-1, "f4"), (3, "f4"), (1e-3, "f4")])
def test_an_unknown_range_is_refused(white, dtype, tmp_path):
    with pytest.raises(ValueError, match=r"0\.tif.*which of them is white"):
        grey(ramps(tmp_path, white, dtype=dtype, suffix="tif"))


def test_a_dark_image_among_bright_ones_is_dark(tmp_path):
    images = ramps(tmp_path, 5120, 4095, 65535, 50000, 40000)
    assert grey(images.subset([0])).max() == 20
    with pytest.raises(ValueError, match="4095"):  # where a 12-bit camera saturates
        grey(images, 1)
    with pytest.raises(ValueError, match="3000"):  # one hot pixel does not make a camera a 16-bit one
        grey(ramps(tmp_path, 3000, 3500, 65535))


def test_a_white_drawing_on_nothing_is_refused():
    drawing = Image.new("RGBA", (4, 4), (255, 255, 255, 0))
    assert to_rgb(drawing).getpixel((0, 0)) == (255, 255, 255)
    drawing.putpixel((1, 1), (255, 255, 255, 255))
    with pytest.raises(ValueError, match="blank"):
        to_rgb(drawing)


def test_hashes_are_those_of_the_pixels(tmp_path):
    images = ramps(tmp_path, 0, 255, 0, dtype="u1")
    expected = ImageDigests.of(Image.open(images.file(index)).convert("RGBA") for index in range(3))
    assert images.digests().tolist() == expected.tolist()
    assert len({*expected, *ImageDigests.of([Image.new("RGB", (4, 32))])}) == 3
