"""Camelyon17 of WILDS: patches of tissue from five hospitals."""

from pathlib import Path

import numpy as np
import pandas as pd

from fgr_accel.data._benchmarks._common import (
    Benchmark,
    has_all,
    read_table,
    split_files,
    wilds_source,
    write_image,
)
from fgr_accel.data._images import IN_DOMAIN, Images, Parts


def _read(folder: Path) -> Parts:
    columns = ["patient", "node", "x_coord", "y_coord", "tumor", "center", "split"]
    table = read_table(folder / "metadata.csv", columns)
    slide = "patient_" + table.patient.str.zfill(3) + "_node_" + table.node
    files = "patches/" + slide + "/patch_" + slide + "_x_" + table.x_coord + "_y_" + table.y_coord + ".png"
    centre = table.center.astype(int)  # two hospitals are held out, whatever the table's own split says
    roles = np.select([centre == 1, centre == 2, table.split == "0"], ["validation", "test", "train"], IN_DOMAIN)
    hospitals = pd.get_dummies(table.center).to_numpy()
    return split_files(folder, files, table.tumor.astype(int), roles, table.center, hospitals), ["normal", "tumor"]


def _correct_hub_splits(parts: dict[str, Images]) -> dict[str, Images]:
    """The Hub copy's validation split mixes the held-out hospital with the training ones."""
    mixed = parts["validation"]
    held_out = np.isin(np.asarray(mixed.domains), ["1", "validation-center"])
    if held_out.all() or not held_out.any():
        raise ValueError("The Hub copy of Camelyon17 has other hospitals than expected. Use the official download.")
    return parts | {"validation": mixed.subset(held_out), IN_DOMAIN: mixed.subset(~held_out)}


def _write_miniature(folder: Path) -> None:
    rows = []
    for index in range(60):
        centre, tumor, split = index % 5, index % 2, int(index >= 50)
        patient = f"{20 * centre + 4:03d}"
        rows.append([patient, 4, 96 * index, 32, tumor, centre, centre, split])
        slide = f"patient_{patient}_node_4"
        write_image(folder / "patches" / slide / f"patch_{slide}_x_{96 * index}_y_32.png", tumor, index)
    columns = ["patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split"]
    pd.DataFrame(rows, columns=columns).to_csv(folder / "metadata.csv")


CAMELYON17 = Benchmark(
    name="camelyon17",
    folder="camelyon17_v1.0",
    source=wilds_source("camelyon17"),
    hub="wltjr1007/Camelyon17-WILDS",
    recognises=has_all("metadata.csv", "patches/patient_*"),
    read=_read,
    hub_domain_column="center",
    correct_hub_splits=_correct_hub_splits,
    write_miniature=_write_miniature,
)
