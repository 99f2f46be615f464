"""Tiny-ImageNet. Its `val` split is the test set."""

import itertools
from pathlib import Path

import pandas as pd

from fgr_accel.data._benchmarks._common import Benchmark, has_all, read_table, split_files, write_image
from fgr_accel.data._corruptions import CORRUPTIONS
from fgr_accel.data._image_files import image_files
from fgr_accel.data._images import Parts

_WNIDS = ("n02124075", "n01443537", "n01629819")  # of the miniature
# For these classes, the Hub copy has the WordNet id of another sense of the same word. That changes their order too.
_HUB_IDS = {
    "n02666347": "n02666196",
    "n03373237": "n02190166",
    "n04465666": "n04465501",
    "n04598010": "n04597913",
    "n07056680": "n04067472",
    "n07646821": "n01855672",
    "n07647870": "n03250847",
    "n07657664": "n07579787",
    "n07975909": "n02206856",
    "n08496334": "n02730930",
    "n08620881": "n03976657",
    "n08742578": "n02085620",
    "n12520864": "n02906734",
    "n13001041": "n07734744",
    "n13652335": "n03804744",
    "n13652994": "n02999410",
    "n13719102": "n01945685",
    "n14991210": "n07747607",
}


def _read(folder: Path) -> Parts:
    classes = sorted((folder / "wnids.txt").read_text().split())
    notes = read_table(folder / "val" / "val_annotations.txt", [0, 1], sep="\t", header=None)
    rows = [(str(file.absolute()), name, "train") for name in classes for file in image_files(folder / "train" / name)]
    rows += [(f"val/images/{file}", name, "test") for file, name in notes.to_numpy()]
    files, names, roles = zip(*rows, strict=True)
    return split_files(folder, files, pd.Index(classes).get_indexer(names), roles), classes


def _write_miniature(folder: Path) -> None:
    (folder / "wnids.txt").write_text("\n".join(_WNIDS) + "\n")
    notes = []
    for index in range(48):
        label = index % 3
        wnid = sorted(_WNIDS)[label]
        if index < 36:
            write_image(folder / "train" / wnid / "images" / f"{wnid}_{index}.JPEG", label, index)
        else:
            write_image(folder / "val" / "images" / f"val_{index}.JPEG", label, index)
            notes.append(f"val_{index}.JPEG\t{wnid}\t0\t0\t23\t23\n")
    (folder / "val" / "val_annotations.txt").write_text("".join(notes))


def _write_corrupted_miniature(folder: Path) -> None:
    for index, (shift, severity, label) in enumerate(itertools.product(CORRUPTIONS, range(1, 6), range(3))):
        write_image(folder / shift / str(severity) / sorted(_WNIDS)[label] / f"test_{index}.JPEG", label, index)


TINY_IMAGENET = Benchmark(
    name="tiny_imagenet",
    folder="tiny-imagenet-200",
    source="http://cs231n.stanford.edu/tiny-imagenet-200.zip",
    hub="zh-plus/tiny-imagenet",
    hub_class_names=_HUB_IDS,
    corrupted="Tiny-ImageNet-C",
    recognises=has_all("wnids.txt", "val/val_annotations.txt", "val/images/*.JPEG"),
    read=_read,
    write_miniature=_write_miniature,
    write_corrupted_miniature=_write_corrupted_miniature,
)
