import io
import pickle

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fgr_accel.data._benchmarks import BENCHMARKS
from fgr_accel.data._catalogue import locate, write_miniature
from fgr_accel.data._corrupted import Corrupted
from fgr_accel.data._labelled import open_data
from fgr_accel.data._splits import load_splits


@pytest.fixture
def miniature(tmp_path):
    def make(name):
        write_miniature(name, tmp_path)
        return tmp_path / BENCHMARKS[name].folder

    return make


def brightness_class(images):
    return [round((np.mean(images.open(index)) - 50) / 50) for index in range(len(images))]


@pytest.mark.parametrize("name", sorted(set(BENCHMARKS) - {"civilcomments", "poverty", "mnist"}))
def test_every_image_has_its_own_label_and_one_split(name, miniature, tmp_path):
    miniature(name)
    domain = {"office_home": "real_world", "pacs": "sketch", "office31": "dslr", "blood_cells": "tecom"}.get(name)
    splits = load_splits(locate(name, str(tmp_path)), test_domain=domain)
    assert len(splits.unseen) == (BENCHMARKS[name].corrupted is None)
    pixels = [part.open(index).tobytes() for part in splits.parts() for index in range(len(part))]
    assert len(set(pixels)) == len(pixels)
    for part in splits.parts():
        assert brightness_class(part) == part.labels.tolist()


def test_the_domains_of_office31_are_not_taken_for_classes(miniature):
    with pytest.raises(ValueError, match="may be classes or domains"):
        load_splits(str(miniature("office31")))


def test_official_splits(miniature):
    def domains(splits):
        return [sorted(set(part.domains)) for part in splits.parts()]

    assert domains(load_splits(str(miniature("camelyon17")))) == [["0", "3", "4"], ["1"], ["0", "3", "4"], ["2"]]
    fmow = load_splits(str(miniature("fmow")))
    assert domains(fmow) == [["2009", "2010", "2012"], ["2014"], ["2011"], ["2016"]]
    assert fmow.classes == ["airport", "barn", "zoo"]
    assert [len(part) for part in load_splits(str(miniature("iwildcam"))).parts()] == [32, 8, 8, 8]
    assert domains(load_splits(str(miniature("pacs")), test_domain="Photo"))[::3] == [
        ["art_painting", "cartoon", "sketch"],
        ["photo"],
    ]


def test_a_strange_pickle_is_never_opened(miniature, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    folder = miniature("cifar10")
    for name in ("batches.meta", "test_batch"):
        own = (folder / name).read_bytes()
        (folder / name).write_bytes(pickle.dumps(Marker()))
        with pytest.raises(ValueError, match="checksums"):
            load_splits(str(folder))
        (folder / name).write_bytes(own)
    assert not (tmp_path / "opened").exists()


def test_an_unreadable_or_missing_image_is_named(miniature):
    folder = miniature("iwildcam")
    (folder / "train" / "00000001.jpg").write_bytes((folder / "train" / "00000001.jpg").read_bytes()[:-90])
    (folder / "train" / "00000002.jpg").unlink()
    train = load_splits(str(folder)).train
    for index, cause in ((1, "cannot be read"), (2, "is missing")):
        with pytest.raises(ValueError, match=f"0000000{index}.jpg {cause}"):
            train.open(index)


def test_what_is_missing_says_where_to_get_it(miniature, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"not on the Hub.*wilds\.stanford\.edu.*fmow_v1\.1"):
        locate("fmow", None)
    with pytest.raises(ValueError, match=r"no folder cifar-100-python.*toronto.*uoft-cs/cifar100"):
        locate("cifar100", str(tmp_path))
    with pytest.raises(ValueError, match="Zenodo"):
        Corrupted(str(tmp_path / "CIFAR-10-C"), ["a"])
    with pytest.raises(ValueError, match=r"Choose --test-domain from \['art_painting'"):
        load_splits(str(miniature("pacs")), test_domain="art")
    pd.read_csv(miniature("fmow") / "rgb_metadata.csv").drop(columns="split").to_csv(
        miniature("fmow") / "rgb_metadata.csv"
    )
    with pytest.raises(ValueError, match=r"fmow_v1\.1 is not as the official download.*split"):
        load_splits(str(miniature("fmow")))

    def offline(_):
        raise ConnectionError("offline")

    monkeypatch.setattr(datasets, "load_dataset", offline)
    with pytest.raises(ValueError, match=r"offline.*cs231n"):
        load_splits(locate("tiny_imagenet", None))


def test_a_folder_wrapped_by_its_archiver_is_found(miniature, tmp_path):
    (tmp_path / "data" / "pacs").mkdir(parents=True)
    inner = miniature("pacs").rename(tmp_path / "data" / "pacs" / "PACS")
    assert locate("pacs", str(tmp_path / "data")) == str(inner)
    inner.rename(inner.with_name("kfold"))
    assert len(load_splits(str(inner.parent), test_domain="sketch").unseen["sketch"]) == 150


def test_slips_with_domains_and_spreadsheets(miniature):
    folder = miniature("office_home")
    with pytest.raises(ValueError, match="--test-domain if they are domains"):
        load_splits(str(folder))
    (folder / "Art" / "dog").rename(folder / "Art" / "dogs")
    with pytest.raises(ValueError, match="'dogs' occurs only in Art"):
        load_splits(str(folder), test_domain="Art")
    table = miniature("camelyon17") / "metadata.csv"
    table.write_bytes((table.read_text().replace(",004,", ",4,") + ",,,,,,,,\n").encode("utf-8-sig"))
    assert brightness_class(load_splits(str(table.parent)).train)[:2] == [0, 1]


def table(**columns):
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8)).save(buffer, "PNG")
    rows = len(next(iter(columns.values())))
    content = {"image": [{"bytes": buffer.getvalue(), "path": None}] * rows, **columns}
    return datasets.Dataset.from_dict(content).cast_column("image", datasets.Image())


def test_the_hub_copy_of_camelyon17_has_its_validation_split_parted(monkeypatch):
    centres = {"train": [0, 3, 4, 4], "validation": [0, 1, 1, 3], "test": [2] * 4}
    tables = {name: table(label=[0, 1, 0, 1], center=values) for name, values in centres.items()}
    monkeypatch.setattr(datasets, "load_dataset", {BENCHMARKS["camelyon17"].hub: tables}.get)
    splits = load_splits(locate("camelyon17", None))
    assert [part.domains.tolist() for part in splits.parts()[1:]] == [["1", "1"], ["0", "3"], ["2"] * 4]


def test_the_hub_copy_of_camelyon17_may_name_its_hospitals(monkeypatch):
    centres = {"train": [0] * 4, "validation": [0, 1, 1, 1], "test": [2] * 4}
    names = datasets.ClassLabel(names=["train-center1", "validation-center", "test-center"])
    tables = {
        name: table(label=[0, 1, 0, 1], center=values).cast_column("center", names) for name, values in centres.items()
    }
    monkeypatch.setattr(datasets, "load_dataset", {BENCHMARKS["camelyon17"].hub: tables}.get)
    assert load_splits(locate("camelyon17", None)).validation.domains.tolist() == ["validation-center"] * 3


def hub_copy(name, monkeypatch, **tables):
    monkeypatch.setattr(datasets, "load_dataset", {BENCHMARKS[name].hub: tables}.get)
    return locate(name, None)


def test_the_hub_copy_of_cifar100_has_two_label_columns_and_a_misspelt_class(monkeypatch):
    rows = table(coarse_label=[0] * 9, fine_label=[0, 1, 2] * 3).rename_column("image", "img")
    rows = rows.cast_column("fine_label", datasets.ClassLabel(names=["couch", "cra", "crocodile"]))
    source = hub_copy("cifar100", monkeypatch, train=rows, test=rows)
    assert open_data(source, known=["crab", "crocodile", "couch"], outputs=3).images.labels.tolist() == [2, 0, 1] * 3


def test_the_hub_copy_of_office_home_is_one_split_with_a_domain_column(monkeypatch):
    domains = np.repeat(["Art", "Clipart", "Product", "Real World"], 6).tolist()
    rows = table(domain=domains, label=[0, 1] * 12).cast_column("label", datasets.ClassLabel(names=["Bed", "Bike"]))
    splits = load_splits(hub_copy("office_home", monkeypatch, train=rows), test_domain="real_world")
    assert set(splits.unseen["real_world"].domains) == {"Real World"}
    assert [len(part) for part in splits.parts()] == [14, 2, 2, 6]


def test_the_hub_copy_of_tiny_imagenet_meets_the_official_corrupted_set_by_name(tmp_path, monkeypatch):
    goose, cat = ("n01855672", "n07646821"), "n02124075"  # the goose's official id is before the cat's, the Hub's after
    rows = table(label=[0, 1] * 3).cast_column("label", datasets.ClassLabel(names=[cat, goose[1]]))
    classes = load_splits(hub_copy("tiny_imagenet", monkeypatch, train=rows, valid=rows)).classes
    monkeypatch.undo()
    for name in (goose[0], cat):
        (tmp_path / "folders" / "fog" / "1" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / "folders" / "fog" / "1" / name / "0.JPEG")
    copy = table(label=[0, 1], corruption_name=["fog"] * 2, corruption_level=[1, 1])
    copy.cast_column("label", datasets.ClassLabel(names=[goose[0], cat])).to_parquet(
        tmp_path / "table" / "test.parquet"
    )
    for form in ("folders", "table"):
        assert Corrupted(str(tmp_path / form), classes).cell("fog", 1).labels.tolist() == [1, 0]


def test_corrupted_sets(miniature, tmp_path):
    miniature("cifar10")
    arrays = Corrupted(str(tmp_path / "CIFAR-10-C"), "abcd")
    cell = arrays.cell("fog", 3)
    assert isinstance(cell.table, np.memmap)
    assert np.array_equal(cell.open(0), np.load(tmp_path / "CIFAR-10-C" / "fog.npy")[24])
    with pytest.raises(ValueError, match="no spatter at severity 1"):
        arrays.cell("spatter", 1)
    with pytest.raises(ValueError, match="another set's"):
        Corrupted(str(tmp_path / "CIFAR-10-C"), "ab").cell("fog", 1)
    np.save(tmp_path / "CIFAR-10-C" / "fog.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(ValueError, match="no plain array"):
        arrays.cell("fog", 1)

    classes = load_splits(str(miniature("tiny_imagenet"))).classes
    cell = Corrupted(str(tmp_path / "Tiny-ImageNet-C"), classes[::-1]).cell("snow", 2)
    assert cell.labels.tolist() == [2 - label for label in brightness_class(cell)]

    columns = {"label": [0, 1, 2], "corruption_name": ["fog", "fog", "snow"], "corruption_level": [1, 2, 2]}
    table(**columns).to_parquet(tmp_path / "copy" / "test.parquet")
    assert Corrupted(str(tmp_path / "copy"), "abc").cell("fog", 2).labels.tolist() == [1]


def test_pacs_leaves_a_domain_out(shared):
    splits = load_splits(locate("pacs", str(shared)), test_domain="sketch")
    assert len(splits.unseen["sketch"]) == 3929
    assert sum(map(len, splits.parts())) == 9991
