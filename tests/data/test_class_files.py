"""Label files and class maps, as users save them."""

import numpy as np
import pytest
from PIL import Image
from timm.data import ImageNetInfo

from fgr_accel.data._class_files import read_class_map, read_class_names
from fgr_accel.data._labelled import open_data

IMAGENET = ImageNetInfo().label_descriptions()


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("txt", "\ufeffowl\r\n\r\nsea lion \r\ncat"),
        ("txt", "owl, sea lion, cat\n"),
        ("txt", "# pets\n2 cat\n0 owl\n1 sea lion\n"),
        ("txt", "owl\t0\nsea lion\t1\ncat\t2"),
        ("csv", "Class Name\nowl\nsea lion\ncat\n"),
        ("csv", "owl\nsea lion\ncat\n"),
        ("csv", "owl,sea lion,cat\n"),
        ("csv", "Pets\nid;name\n3;cat\n1;owl\n;\n2;sea lion\n"),
        ("json", '["owl", "sea lion", "cat"]'),
        ("json", '{"cat": 2, "owl": 0, "sea lion": 1}'),
        ("json", '{"id2label": {"2": "cat", "0": "owl", "1": "sea lion"}}'),
        ("json", '{"0": ["n1", "owl"], "1": ["n2", "sea lion"], "2": ["n3", "cat"]}'),
    ],
)
def test_label_files(suffix, text, tmp_path):
    (path := tmp_path / f"labels.{suffix}").write_text(text, "utf-8")
    assert read_class_names(path) == ["owl", "sea lion", "cat"]


@pytest.mark.parametrize("names", [IMAGENET, ["1 star", "2 stars"], ["2", "0", "1"], ["label", "cap"]])
def test_a_line_is_a_name(names, tmp_path):
    (path := tmp_path / "labels.txt").write_text("\n".join(names))
    assert read_class_names(path) == names


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("csv", "fish,tench\nfish,goldfish\nbin,trash can\n"),
        ("csv", "bin,412\nFish,n01440764,n01443537\n"),
        ("csv", 'My map\n\nFolder;Outputs\nfish;"tench, Tinca tinca|goldfish"\n;\nbin;ashcan\n'),
        ("csv", "output,folder\n0,fish\n1,fish\n412,bin\n"),
        ("csv", ",folder,output\n0,fish,0-1\n1,bin,412\n"),
        ("csv", "folder,count,outputs,notes\nfish,7,0-1,hen\nbin,9,4.12e+02,\n"),
        ("tsv", "fish\t0 1\nbin\tn02747177_ashcan\n"),
        ("txt", "fish: tench, goldfish\nbin: trash can\n"),
        ("json", '{"fish": ["tench", 1], "bin": "n02747177"}'),
        ("json", '[{"folder": "fish", "output": [0, 1]}, {"folder": "bin", "output": [412]}]'),
    ],
)
def test_class_maps(suffix, text, tmp_path):
    (path := tmp_path / f"map.{suffix}").write_text(text)
    assert read_class_map(path, ["bin", "fish"], IMAGENET, 1000) == {"fish": [0, 1], "bin": [412]}


@pytest.mark.parametrize(
    ("class_map", "message"),
    [
        ({"fish": "tensh"}, "'tensh' is not"),
        ({"fish": "crane"}, "'crane' is not"),
        ({"fish": 1000}, "0 to 999"),
        ({"fish": []}, "'fish'"),
        ({"eel": 0}, "none of the data's classes"),
    ],
)
def test_a_doubtful_map_is_refused(class_map, message):
    with pytest.raises(ValueError, match=message):
        read_class_map(class_map, ["fish"], IMAGENET, 1000)


def test_a_map_gives_each_class_its_outputs(tmp_path):
    for name in ("dog", "hen", "puppy", "sky"):
        (tmp_path / name).mkdir()
        Image.new("L", (4, 4)).save(tmp_path / name / "0.png")
    class_map = {"dog": range(151, 154), "puppy": "151-153", "fish": "tench", "sky": "_none"}
    with pytest.warns(UserWarning, match="the data lacks.*fish"):
        images, match, *_ = open_data(tmp_path, known=IMAGENET, outputs=1000, class_map=class_map, no_class=True)
    del class_map["fish"]
    assert match.groups == {"fish": [0], "hen": [8], "dog": [151, 152, 153]}
    assert np.array_equal(match.restrict(images.labels), [2, 1, 2, -1])
    with pytest.raises(ValueError, match="both stand for output 152"):
        open_data(tmp_path, known=IMAGENET, outputs=1000, class_map=class_map | {"puppy": 152})
