"""FMoW of WILDS: land use in satellite images, split by year."""

import itertools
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
from fgr_accel.data._images import IN_DOMAIN, Parts


def _read(folder: Path) -> Parts:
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
    return split_files(folder, files, pd.Index(classes).get_indexer(table.category), roles, year, regions), classes


def _write_miniature(folder: Path) -> None:
    kinds = [("seq", 2012), ("train", 2014), ("val", 2010), ("val", 2014), ("test", 2016), ("test", 2011)]
    kinds += [("train", year) for year in (2009, 2010, 2012)]
    rows = []
    for index, ((split, year), label) in enumerate(itertools.product(kinds * 3, range(3))):
        timestamp = f"{year}-06-01T10:00:00.25Z" if index % 2 else f"{year}-06-01T10:00:00Z"
        rows.append([split, ("airport", "barn", "zoo")[label], timestamp, ("USA", "KEN", "ANT", "FRA")[index % 4]])
        if split != "seq":
            write_image(folder / "images" / f"rgb_img_{index}.png", label, index)
    pd.DataFrame(rows, columns=["split", "category", "timestamp", "country_code"]).to_csv(
        folder / "rgb_metadata.csv", index=False
    )
    (folder / "country_code_mapping.csv").write_text("alpha-3,region\nUSA,Americas\nKEN,Africa\nFRA,Europe\n")


FMOW = Benchmark(
    name="fmow",
    folder="fmow_v1.1",
    source=wilds_source("fmow"),
    recognises=has_all("rgb_metadata.csv"),
    read=_read,
    write_miniature=_write_miniature,
)
