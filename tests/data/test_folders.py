"""Every image of a folder counts once and has its own label, or a message says why not."""

import json
import os
import runpy
import sys

import datasets
import pytest
from PIL import Image

from fgr_accel.data._columns import Reading
from fgr_accel.data._labelled import open_data
from fgr_accel.data._splits import load_splits
from fgr_accel.data._tables import read_labelled

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PETS = ["owl", "sea lion", "cat"]


def fill(root, *folders):
    for folder in folders:
        touch(root / folder, "0.png", "1.png")


def touch(root, *names):
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), index).save(root / name)


def read(root, **options):
    data = read_labelled(str(root), Reading(**options))
    return {role: len(part) for role, part in data.parts.items()}, data.trained


def labels(root, known=PETS, outputs=3, **options):
    """Each file's label, under its path below `root`."""
    images = open_data(root, known=known, outputs=outputs, **options).images
    return {images.file(at).relative_to(root).as_posix(): images.labels[at].tolist() for at in range(len(images))}


def by_folder(root, *args, **options):
    return {name.rpartition("/")[0]: label for name, label in labels(root, *args, **options).items()}


def parquet(path, **columns):
    rows = len(next(iter(columns.values())))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        datasets.Dataset.from_dict({"image": [Image.new("L", (4, 4))] * rows, **columns}).to_parquet(file)


@pytest.mark.parametrize("links", [{"a/all": "."}, {"a/up": "..", "b/up": ".."}, {"all": "."}, {"a/2.png": "0.png"}])
def test_links_repeat_no_image(links, tmp_path):
    fill(tmp_path, "a", "b")
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    assert read(tmp_path) == ({"train": 4}, ["a", "b"])


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["bus", "car", "night train/x", "night train/y"], ({"train": 8}, ["bus", "car", "night train"])),
        (["bus", "train"], ({"train": 4}, ["bus", "train"])),
        (["train/a", "train/b", "eval/A"], ({"train": 4, "validation": 2}, ["a", "b"])),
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
    touch(tmp_path, "train/loose.png")
    with pytest.warns(UserWarning, match=".") as caught:
        assert read(tmp_path) == ({"train": 4}, ["a", "b"])
    for part in ("2 image(s) of", ".heic: 1", "1 image(s) with no label"):
        assert part in " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["bus", "car", "train/old", "train/new"], "a split, or a class"),
        (["cat/train", "cat/test", "owl/train", "owl/test"], "<split>/<class>"),
        (["x/a", "x/b", "y/a", "y/b"], "classes or domains"),
        (["train", "test"], "have a label"),
    ],
)
def test_doubtful_layouts_are_refused(folders, message, tmp_path):
    fill(tmp_path, *folders)
    with pytest.raises(ValueError, match=message):
        read(tmp_path)


def test_a_class_of_unreadable_files_does_not_vanish(tmp_path):
    fill(tmp_path, "a", "b")
    (tmp_path / "c").mkdir()
    (tmp_path / "c" / "1.heic").write_bytes(b"?")
    with pytest.warns(UserWarning, match="heic"), pytest.raises(ValueError, match="no readable image, only 1 file"):
        read(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="Other file systems cannot hold these names.")
def test_names_that_only_linux_allows(tmp_path):
    touch(tmp_path, "Cat/" + os.fsdecode(b"caf\xe9.png"), "cat/1.png")
    assert by_folder(tmp_path) == {"Cat": 2, "cat": 2}
    assert by_folder(tmp_path, ["cat", "Cat"], 2) == {"Cat": 1, "cat": 0}
    assert b"caf" in open_data(tmp_path, known=PETS, outputs=3).images.name(0).encode()
    with pytest.raises(ValueError, match="differ only in spelling"):
        load_splits(str(tmp_path))


def test_the_models_names_tell_classes_from_domains(tmp_path):
    fill(tmp_path, "a/cat/2023", "a/cat/2024", "a/owl/2023", "a/owl/2024", "b/x/cat", "b/x/owl", "b/y/cat", "b/y/owl")
    assert by_folder(tmp_path / "a") == {"cat/2023": 2, "cat/2024": 2, "owl/2023": 0, "owl/2024": 0}
    assert by_folder(tmp_path / "b") == {"x/cat": 2, "x/owl": 0, "y/cat": 2, "y/owl": 0}
    assert read(tmp_path / "a", label_column="label") == ({"train": 8}, ["cat", "owl"])
    opened = open_data(tmp_path / "b", known=PETS, outputs=3, domain_column="domain")
    assert opened.images.domains.tolist() == ["x"] * 4 + ["y"] * 4


def test_a_model_without_names(tmp_path):
    fill(tmp_path, "named/c10", "named/c2", "numbered/1", "numbered/2", "split/train/a", "split/train/b", "split/val/b")
    assert by_folder(tmp_path / "named", None, 2, folder_order="natural") == {"c10": 1, "c2": 0}
    assert by_folder(tmp_path / "split", None, 2) == {"val/b": 1}
    with pytest.raises(ValueError, match="timm puts 'c2' before 'c10'"):
        labels(tmp_path / "named", None, 2)
    with pytest.raises(ValueError, match="from 0 or from 1"):
        labels(tmp_path / "numbered", None)
    (tmp_path / "numbered" / "0").mkdir()
    (tmp_path / "numbered" / "notes").mkdir()
    assert by_folder(tmp_path / "numbered", None) == {"1": 1, "2": 2}


def test_the_split_and_the_name(tmp_path):
    fill(tmp_path / "pets", "train/cat", "train/owl", "val/cat", "test/owl")
    opened = open_data(tmp_path / "pets", known=PETS, outputs=3, preferred=["validation"])
    assert (opened.name, opened.split, opened.images.labels.tolist()) == ("pets (validation)", "validation", [2, 2])
    assert (opened.match.groups, opened.match.is_partial) == ({"owl": [0], "cat": [2]}, True)
    assert opened.match.restrict(opened.images.labels).tolist() == [1, 1]
    assert len(labels(tmp_path / "pets", labelled=False)) == 8
    assert by_folder(tmp_path / "pets", labelled=False, split="val") == {"val/cat": 0}
    with pytest.raises(ValueError, match="no holdout split"):
        labels(tmp_path / "pets", split="holdout")


@pytest.mark.parametrize("name", ["_none", "None", "__NONE__", "no class"])
def test_images_of_no_class(name, tmp_path):
    fill(tmp_path, "cat", "owl", name)
    assert by_folder(tmp_path, no_class=True) == {"cat": 2, "owl": 0, name: -1}
    assert by_folder(tmp_path, None, 2, no_class=True) == {"cat": 0, "owl": 1, name: -1}
    assert by_folder(tmp_path, ["cat", name, "owl"], no_class=True)[name] == 1
    with pytest.warns(UserWarning, match="2 image.s. of no class"):
        assert by_folder(tmp_path) == {"cat": 2, "owl": 0}


FILES = ["train_0.png", "stress test.png", "sub/007.png"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,label\ntrain_0.png,cat\nstress test.png,owl\nsub/007.png,sea lion\n"),
        ("Metadata.CSV", "Pets\n\nLabel;File Name\nCat ;TRAIN_0.PNG\n;\nowl;./stress test.png\nSea_Lion;sub\\007.png"),
        ("metadata.csv", ",id,target\n0,train_0,2.0\n1,stress test,0.0\n2,007,1.0\n"),
        ("metadata.tsv", "path\tclass\n/old/p[1]/train_0.png\t3\np[1]/stress test.png\t1\n007.png\t2\n007.png\t2\n"),
        ("metadata.csv", "image,cat,Owl,sea_lion\ntrain_0.png,1,0,0\nstress test.png,0,TRUE,0\n007.png,0,0,1.0\n"),
        (
            "metadata.jsonl",
            "\n".join(json.dumps({"file_name": f, "label": c}) for f, c in zip(FILES, [2, 0, 1], strict=True)),
        ),
    ],
)
def test_metadata_as_users_save_it(name, text, tmp_path):
    touch(root := tmp_path / "p[1]", *FILES)
    (root / name).write_text(text)
    assert labels(root) == dict(zip(FILES, [2, 0, 1], strict=True))


def test_metadata_beside_class_folders(tmp_path):
    fill(tmp_path, "cat", "owl")
    (tmp_path / "metadata.csv").write_text("file_name,caption\ncat/0.png,café\n", "cp1252")
    assert list(labels(tmp_path, encoding="cp1252").values()) == [2, 2, 0, 0]
    (tmp_path / "metadata.csv").write_text("file_name,label\ncat/0.png,cat\ncat/1.png,owl\nowl/0.png,owl\n")
    with pytest.warns(UserWarning, match="1 image.s. that metadata.csv does not list"):
        assert labels(tmp_path) == {"cat/0.png": 2, "cat/1.png": 0, "owl/0.png": 0}


@pytest.mark.parametrize(
    "tables",
    [
        {"metadata.csv": "file_name,label\ntrain/a.png,cat\ntest/b.png,owl"},
        {
            "train/metadata.csv": "file_name,label\na.png,cat",
            "test/metadata.jsonl": '{"file_name":"b.png","label":"owl"}',
        },
        {"metadata.csv": "file_name,label,Split\nx/a.png,cat,Train\nx/b.png,owl,test"},
    ],
)
def test_metadata_keeps_the_splits_apart(tables, tmp_path):
    touch(tmp_path, *(["x/a.png", "x/b.png"] if "Split" in str(tables) else ["train/a.png", "test/b.png"]))
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
    assert list(labels(tmp_path).values()) == [0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file_name,label\ngone.png,cat", "line 2: 'gone.png' is no image"),
        ("file_name,label\n0.png,cat", "may be .*0.png or .*0.png"),
        ("file_name,label\ncat/0.png,cat\ncat/0.png,owl", "line 3.*listed again"),
        ("file_name,category\ncat/0.png,indoor", "its folders or its metadata's column 'category'"),
        ("picture,label\ncat/0.png,cat", "--image-column"),
    ],
)
def test_doubtful_metadata_is_refused(text, message, tmp_path):
    touch(tmp_path, "cat/0.png", "owl/0.png")
    (tmp_path / "metadata.csv").write_text(text + "\nowl/0.png,outdoor")
    with pytest.raises(ValueError, match=message):
        labels(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "file_name;cat;Sea_Lion;owl\na.png;1;0;1\nb.png;0;1;0\nc.png;0;0;0",
        "file_name,labels\na.png,cat owl\nb.png,sea lion\nc.png,",
        "file_name,labels\na.png,Cat|owl\nb.png,sea_lion\nc.png,_none",
        "file_name,labels\na.png,\"['cat', 'owl']\"\nb.png,['sea lion']\nc.png,[]",
    ],
)
def test_several_labels_for_an_image(text, tmp_path):
    touch(tmp_path, "a.png", "b.png", "c.png")
    (tmp_path / "metadata.csv").write_text(text)
    assert list(labels(tmp_path, multilabel=True).values()) == [[1, 0, 1], [0, 1, 0], [0, 0, 0]]


def test_parquet(tmp_path):
    parquet(tmp_path / "v[2]" / "data" / "test-00000-of-00002.parquet", label=[3, 1])
    parquet(tmp_path / "v[2]" / "data" / "test-00001-of-00002.parquet", label=[2])
    parquet(tmp_path / "v[2]" / "data" / "train.parquet", label=[1])
    images = open_data(tmp_path / "v[2]", known=None, outputs=3).images
    assert (images.labels.tolist(), images.name(1), images.file(1), images.open(2).size) == (
        [2, 0, 1],
        "row 1",
        None,
        (4, 4),
    )
    assert open_data(tmp_path / "v[2]", known=["3", "2", "1"], outputs=3).images.labels.tolist() == [0, 2, 1]
    assert len(open_data(tmp_path / "v[2]" / "data" / "train.parquet", known=None, outputs=3).images) == 1


def test_folders_open_without_the_datasets_library(tmp_path, monkeypatch):
    fill(tmp_path, "cat")
    monkeypatch.setitem(sys.modules, "datasets", None)  # importing it now fails
    for name in [name for name in sys.modules if name.startswith("fgr_accel.data.")]:
        runpy.run_path(sys.modules[name].__file__)
    assert len(open_data(tmp_path, known=["cat"], outputs=1).images)
