"""Every image counts once and looks as it does in a viewer, or a message says why not."""

import os

import datasets
import numpy as np
import pytest
from PIL import Image

from fgr_accel.data._labelled import renumber_labels
from fgr_accel.data._rgb import to_rgb
from fgr_accel.data._tables import load_labelled
from fgr_accel.hub import ImageDigests

RAMP = np.tile(np.linspace(0, 1, 32), (4, 1))


def fill(root, *folders):
    for folder in folders:
        (root / folder).mkdir(parents=True)
        for index in range(2):
            Image.new("L", (4, 4), index).save(root / folder / f"{index}.png")


def read(root):
    parts, classes = load_labelled(str(root), None, None)
    return {role: len(part) for role, part in parts.items()}, classes


def reopened(values, path):
    Image.fromarray(values).save(path)
    return np.asarray(to_rgb(Image.open(path)))[..., 0]


@pytest.mark.parametrize(
    ("white", "dtype", "suffix"),
    [(65535, "u2", "pgm"), (65535, "u2", "png"), (65535, "i4", "tif"), (1, "f4", "tif"), (255, "f4", "tif")],
)
def test_deep_images_keep_their_picture(white, dtype, suffix, tmp_path):
    assert np.abs(reopened((white * RAMP).astype(dtype), tmp_path / f"a.{suffix}") - 255 * RAMP).max() <= 1


def test_an_unknown_range_is_never_silent(tmp_path):
    for values in ((255 * RAMP).astype("u2"), (RAMP - 0.5).astype("f4"), (3 * RAMP).astype("f4")):
        with pytest.raises(ValueError, match="which of them is white"):
            reopened(values, tmp_path / "a.tif")
    with pytest.warns(UserWarning, match="12 or 14 bits"):
        reopened((4095 * RAMP).astype("u2"), tmp_path / "a.png")
    with pytest.warns(UserWarning, match="blank"):
        to_rgb(Image.new("RGBA", (4, 4), (255, 255, 255, 9)))


@pytest.mark.parametrize("links", [{"a/all": "."}, {"a/up": "..", "b/up": ".."}, {"all": "."}, {"a/2.png": "0.png"}])
def test_links_repeat_no_image(links, tmp_path):
    fill(tmp_path, "a", "b")
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    with pytest.warns(UserWarning, match="link"):
        assert read(tmp_path) == ({"train": 4}, ["a", "b"])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["bus", "car", "night train/x", "night train/y"], ({"train": 8}, ["bus", "car", "night train"])),
        (["train/a", "train/b", "eval/a"], ({"train": 4, "validation": 2}, ["a", "b"])),
        (["val/a", "val/b"], ({"validation": 4}, ["a", "b"])),
    ],
)
def test_layouts(folders, expected, tmp_path):
    fill(tmp_path, *folders)
    assert read(tmp_path) == expected


def test_what_is_left_out_is_counted(tmp_path):
    fill(tmp_path, "train/a", "train/b", "extra/a")
    (tmp_path / "train" / "a" / "1.HEIC").write_bytes(b"?")
    (tmp_path / "train" / "c").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "train" / "loose.png")
    with pytest.warns(UserWarning, match=".") as caught:
        assert read(tmp_path) == ({"train": 4}, ["a", "b"])
    for part in ("2 image(s) in ['extra']", ".heic: 1", "no images: ['c']", "1 image(s) outside"):
        assert part in " ".join(str(warning.message) for warning in caught)


def test_doubtful_folders_are_refused(tmp_path):
    fill(tmp_path / "vehicles", "bus", "car", "train/old", "train/new")
    with pytest.raises(ValueError, match="a split, or a class"):
        read(tmp_path / "vehicles")
    fill(tmp_path / "pets", "a", "b")
    (tmp_path / "pets" / "c").mkdir()
    (tmp_path / "pets" / "c" / "1.heic").write_bytes(b"?")
    with pytest.raises(ValueError, match="no readable image, only 1 file"):
        read(tmp_path / "pets")
    Image.new("L", (4, 4)).save(tmp_path / "pets" / "c" / os.fsdecode(b"caf\xe9.png"))
    with pytest.warns(UserWarning, match="heic"), pytest.raises(ValueError, match=r"caf.*not UTF-8"):
        read(tmp_path / "pets")


def labels_for(source, outputs, known=None):
    parts, names = load_labelled(str(source), None, None)
    renumber_labels(str(source), [parts["train"]], names, known=known, outputs=outputs, folder_order="natural")
    return parts["train"].labels.tolist()


@pytest.mark.filterwarnings("ignore:.*hold no images")
def test_labels_are_numbered_as_the_outputs(tmp_path):
    fill(tmp_path, "named/c10", "named/c2", "numbered/1", "numbered/2")
    with pytest.warns(UserWarning, match="different orders"):
        assert labels_for(tmp_path / "named", 2) == [1, 1, 0, 0]
    with pytest.raises(ValueError, match="from 0 or from 1"):
        labels_for(tmp_path / "numbered", 3)
    (tmp_path / "numbered" / "0").mkdir()
    assert labels_for(tmp_path / "numbered", 3) == [1, 1, 2, 2]
    table = datasets.Dataset.from_dict({"image": [Image.new("L", (4, 4))] * 3, "label": [3, 1, 2]})
    table.to_parquet(tmp_path / "t.parquet")
    assert labels_for(tmp_path / "t.parquet", 3) == [2, 0, 1]
    assert labels_for(tmp_path / "t.parquet", 3, ["3", "2", "1"]) == [0, 2, 1]


def test_a_data_sets_digests_are_those_of_its_images(tmp_path):
    fill(tmp_path, "a", "b")
    images = load_labelled(str(tmp_path), None, None)[0]["train"]
    expected = ImageDigests.of(Image.new("RGB", (4, 4), (value,) * 3) for value in (0, 1, 0, 1))
    assert images.digests().tolist() == expected.tolist()
    assert len({*expected, *ImageDigests.of([Image.new("RGB", (2, 8))])}) == 3
