"""Official downloads whose labels and splits are in a table beside the images: Tiny-ImageNet and WILDS."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fgr_accel._core.image_files import image_files
from fgr_accel._datasets._folders import file_table
from fgr_accel._datasets._images import IN_DOMAIN, Images, Parts

_WILDS_ROLES = {"train": "train", "val": "validation", "test": "test", "id_test": IN_DOMAIN}


def read_tiny_imagenet(folder: Path) -> Parts:
    classes = sorted((folder / "wnids.txt").read_text().split())
    notes = read_table(folder / "val" / "val_annotations.txt", [0, 1], sep="\t", header=None)
    rows = [(str(file.absolute()), name, "train") for name in classes for file in image_files(folder / "train" / name)]
    rows += [(f"val/images/{file}", name, "test") for file, name in notes.to_numpy()]
    files, names, roles = zip(*rows, strict=True)
    return _parts(folder, files, pd.Index(classes).get_indexer(names), roles), classes


def read_camelyon17(folder: Path) -> Parts:
    columns = ["patient", "node", "x_coord", "y_coord", "tumor", "center", "split"]
    table = read_table(folder / "metadata.csv", columns)
    slide = "patient_" + table.patient.str.zfill(3) + "_node_" + table.node
    files = "patches/" + slide + "/patch_" + slide + "_x_" + table.x_coord + "_y_" + table.y_coord + ".png"
    centre = table.center.astype(int)  # two hospitals are held out, whatever the table's own split says
    roles = np.select([centre == 1, centre == 2, table.split == "0"], ["validation", "test", "train"], IN_DOMAIN)
    hospitals = pd.get_dummies(table.center).to_numpy()
    return _parts(folder, files, table.tumor.astype(int), roles, table.center, hospitals), ["normal", "tumor"]


def read_iwildcam(folder: Path) -> Parts:
    table = read_table(folder / "metadata.csv", ["split", "filename", "y", "location_remapped"])
    labels = table.y.astype(int)
    parts = _parts(folder, "train/" + table.filename, labels, table.split.map(_WILDS_ROLES), table.location_remapped)
    return parts, [str(label) for label in range(labels.max() + 1)]


def read_fmow(folder: Path) -> Parts:
    table = read_table(folder / "rgb_metadata.csv", ["split", "category", "timestamp", "country_code"])
    year = pd.to_datetime(table.timestamp, utc=True, format="ISO8601").dt.year
    train, val, test = (table.split == name for name in ("train", "val", "test"))
    cuts = [train & (year < 2013), val & year.between(2013, 2015), test & (year >= 2016), test & (year < 2013)]
    roles = np.select(cuts, ["train", "validation", "test", IN_DOMAIN], "")
    classes = sorted(set(table.category[train | val | test]))
    files = [f"images/rgb_img_{row}.png" for row in range(len(table))]
    countries = read_table(folder / "country_code_mapping.csv", ["alpha-3", "region"])
    region = table.country_code.map(dict(zip(countries["alpha-3"], countries.region, strict=True)))
    regions = pd.get_dummies(region.where(region != "")).to_numpy()  # the official worst region leaves out "Other"
    return _parts(folder, files, pd.Index(classes).get_indexer(table.category), roles, year, regions), classes


def read_table(path: Path, columns: Sequence[Any], **options: Any) -> Any:
    """These columns, as text. Empty rows are left out."""
    table = pd.read_csv(path, usecols=columns, dtype=str, keep_default_na=False, **options)
    return table[(table != "").any(axis=1)].reset_index(drop=True)


def _parts(
    folder: Path, files: Any, labels: Any, roles: Any, domains: Any = None, groups: Any = None
) -> dict[str, Images]:
    files, labels, roles = list(files), np.asarray(labels, np.int64), np.asarray(roles, str)
    whole = Images(file_table(files, folder), np.arange(len(files)), labels, groups=groups)
    whole.domains = None if domains is None else np.asarray(domains).astype(str)
    parts: Mapping[str, Images] = {role: whole.subset(roles == role) for role in _WILDS_ROLES.values()}
    for part in parts.values():
        if (part.labels < 0).any():
            raise ValueError(f"{folder / files[part.rows[part.labels.argmin()]]} has no known class")
    return {role: part for role, part in parts.items() if len(part)}
