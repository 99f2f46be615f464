import datasets
import numpy as np
import pytest
from PIL import Image

from fgr_accel.data._splits import load_splits


def fill(folder, classes, count=6):
    for name in classes:
        (folder / name).mkdir(parents=True)
        for index in range(count):
            Image.new("RGB", (8, 8), (index, 0, 0)).save(folder / name / f"{index}.png")


def parquet(folder, **splits):
    for name, columns in splits.items():
        rows = len(next(iter(columns.values())))
        table = datasets.Dataset.from_dict({"picture": [Image.new("L", (8, 8))] * rows, **columns})
        table.to_parquet(folder / f"{name}.parquet")
    return str(folder)


def test_flat_folder_gets_three_disjoint_splits_with_every_class(tmp_path):
    fill(tmp_path, ["dog", "cat", "train"], 10)
    splits = load_splits(str(tmp_path))
    assert splits.classes == ["cat", "dog", "train"]
    parts = [splits.train, splits.validation, splits.test]
    assert sorted(np.concatenate([part.rows for part in parts])) == list(range(30))
    assert all(set(part.labels) == {0, 1, 2} for part in parts)


@pytest.mark.parametrize(("train", "val"), [("Train", "val"), ("seg_train", "Validation Set")])
def test_val_folder_is_the_test_set_and_classes_match_by_name(tmp_path, train, val):
    fill(tmp_path / train, ["ant", "bee", "cat"])
    fill(tmp_path / val, ["Cat", "bee"], 2)
    (tmp_path / "test").mkdir()
    Image.new("L", (8, 8)).save(tmp_path / "test" / "unlabelled.png")
    splits = load_splits(str(tmp_path))
    assert splits.test.labels.tolist() == [2, 2, 1, 1]
    assert len(splits.train) + len(splits.validation) == 18


def test_files_that_people_really_have(tmp_path):
    fill(tmp_path / "train", ["a", "b", ".ipynb_checkpoints", "__MACOSX"])
    folder = tmp_path / "test" / "a"
    folder.mkdir(parents=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (8, 4), 100).save(folder / "0 grey.JPG")
    Image.new("RGBA", (8, 4), (0, 0, 0, 0)).save(folder / "1 transparent.png")
    Image.new("CMYK", (8, 4), (0, 255, 255, 0)).save(folder / "2 cmyk.jpeg")
    Image.new("RGB", (4, 8), (0, 0, 255)).save(folder / "3 rotated.jpg", exif=exif)
    Image.new("I;16", (8, 4), 100 << 8).save(folder / "4 deep.png")
    for junk in ("._0 grey.JPG", ".DS_Store", "Thumbs.db", "notes.txt"):
        (folder / junk).write_text("junk")
    splits = load_splits(str(tmp_path))
    images = [splits.test.open(index) for index in range(len(splits.test))]
    assert splits.classes == ["a", "b"]
    assert {(image.mode, image.size) for image in images} == {("RGB", (8, 4))}
    expected = [(100, 100, 100), (255, 255, 255), (255, 0, 0), (0, 0, 255), (100, 100, 100)]
    assert np.abs(np.array([image.getpixel((0, 0)) for image in images]) - expected).max() <= 2


def test_bad_folders(tmp_path):
    for source, message in ((tmp_path / "absent", "no folder"), (tmp_path, "No images")):
        with pytest.raises(ValueError, match=message):
            load_splits(str(source))
    fill(tmp_path / "train", ["a", "b"])
    fill(tmp_path / "val", ["c"])
    with pytest.raises(ValueError, match="label 'c', which is not among"):
        load_splits(str(tmp_path))
    (tmp_path / "train" / "a" / "broken.jpg").write_text("<html>")
    with pytest.raises(ValueError, match=r"broken\.jpg"):
        [part.digests() for part in load_splits(str(tmp_path / "train")).parts()]


def test_parquet_with_names_for_labels(tmp_path):
    source = parquet(tmp_path, train={"Kind": ["b", "a", None] * 5}, test={"Kind": ["b"]})
    splits = load_splits(source, label_column="kind")
    assert (splits.classes, splits.test.labels.tolist()) == (["a", "b"], [1])
    assert len(splits.train) + len(splits.validation) == 10


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"train": {"kind": [0, 1] * 5}}, "no column 'label'.*--label-column"),
        ({"train": {"label": [[0, 1]] * 5}}, "multi-label"),
        ({"train": {"label": [0.5] * 5}}, "not class indices"),
        ({"train": {"label": [0] * 5}}, "one class"),
        ({"train": {"label": [0, 1] * 5}, "test": {"label": [2]}}, "not among the 2 classes"),
    ],
)
def test_bad_tables(tmp_path, splits, message):
    with pytest.raises(ValueError, match=message):
        load_splits(parquet(tmp_path, **splits))


def test_classes_that_are_named_by_numbers_keep_their_order(tmp_path):
    table = datasets.Dataset.from_dict({"image": [Image.new("L", (8, 8))] * 10, "label": [0, 1] * 5})
    table.cast_column("label", datasets.ClassLabel(names=["2021", "2020"])).to_parquet(tmp_path / "train.parquet")
    assert load_splits(str(tmp_path)).classes == ["2021", "2020"]


def test_cifar10(shared):
    splits = load_splits(str(shared / "cifar10"))
    assert (len(splits.train), len(splits.validation), len(splits.test)) == (45_000, 5_000, 10_000)
    assert splits.test.labels[:5].tolist() == [3, 8, 8, 0, 6]
