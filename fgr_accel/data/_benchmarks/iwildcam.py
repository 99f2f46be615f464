"""iWildCam of WILDS: animals from camera traps."""

from pathlib import Path

import pandas as pd

from fgr_accel.data._benchmarks._common import (
    WILDS_ROLES,
    Benchmark,
    read_table,
    split_files,
    wilds_source,
    write_image,
)
from fgr_accel.data._images import Parts


def _recognises(folder: Path) -> bool:
    if not (folder / "metadata.csv").is_file():
        return False
    with (folder / "metadata.csv").open("rb") as file:
        return b"location_remapped" in file.readline()


def _read(folder: Path) -> Parts:
    table = read_table(folder / "metadata.csv", ["split", "filename", "y", "location_remapped"])
    labels = table.y.astype(int)
    parts = split_files(
        folder, "train/" + table.filename, labels, table.split.map(WILDS_ROLES), table.location_remapped
    )
    return parts, [str(label) for label in range(labels.max() + 1)]


def _write_miniature(folder: Path) -> None:
    splits = ["train"] * 32 + ["val", "test", "id_val", "id_test"] * 8
    rows = [[split, index % 4, index % 3, f"{index:08x}.jpg"] for index, split in enumerate(splits)]
    for index in range(len(rows)):
        write_image(folder / "train" / f"{index:08x}.jpg", index % 3, index)
    pd.DataFrame(rows, columns=["split", "location_remapped", "y", "filename"]).to_csv(folder / "metadata.csv")


IWILDCAM = Benchmark(
    name="iwildcam",
    folder="iwildcam_v2.0",
    source=wilds_source("iwildcam"),
    recognises=_recognises,
    read=_read,
    scored_by_macro_f1=True,
    write_miniature=_write_miniature,
)
