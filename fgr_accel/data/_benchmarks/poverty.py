"""PovertyMap of WILDS. It is regression on eight bands, so only its own experiment reads it."""

from pathlib import Path

import numpy as np
import pandas as pd

from fgr_accel.data._benchmarks._common import Benchmark, read_table, wilds_source
from fgr_accel.data._images import IN_DOMAIN, Images, Parts

_COUNTRIES = (
    ("angola", "cote_d_ivoire", "ethiopia", "mali", "rwanda"),
    ("benin", "burkina_faso", "guinea", "sierra_leone", "tanzania"),
    ("cameroon", "ghana", "malawi", "zimbabwe"),
    ("democratic_republic_of_congo", "mozambique", "nigeria", "togo", "uganda"),
    ("kenya", "lesotho", "senegal", "zambia"),
)
FOLDS = "ABCDE"  # each tests on its group of countries, and keeps the next group for validation


def read_poverty(folder: Path, fold: str) -> Parts:
    """Domains are countries, and the two groups are urban and rural."""
    table = read_table(folder / "dhs_metadata.csv", ["wealthpooled", "country", "urban"])
    urban = table.urban.str.lower().isin(["true", "1", "1.0"]).to_numpy()
    files = [str(folder / "images" / f"landsat_poverty_img_{row}.npz") for row in range(len(table))]
    wealth, countries = table.wealthpooled.to_numpy(np.float32), table.country.to_numpy(str)
    whole = Images(files, np.arange(len(table)), wealth, countries, np.stack([urban, ~urban], 1))
    test, validation = (np.isin(countries, _COUNTRIES[(FOLDS.index(fold) + step) % 5]) for step in (0, 1))
    inside = np.flatnonzero(~test & ~validation)
    np.random.default_rng(ord(fold) + 541433).shuffle(inside)  # the draw that WILDS makes
    held = min(2000, len(inside) // 2)
    parts = {
        "train": inside[held:],
        "validation": inside[: held // 2],
        IN_DOMAIN: inside[held // 2 : held],
        "test": test,
    }
    return {role: whole.subset(rows) for role, rows in parts.items()}, ["wealth"]


def _write_miniature(folder: Path) -> None:
    random, countries = np.random.default_rng(0), ["angola", "benin", "ghana", "togo", "kenya"] * 24
    wealth = random.normal(size=len(countries))
    table = {"country": countries, "wealthpooled": wealth, "urban": np.arange(len(countries)) % 2 == 0}
    pd.DataFrame(table).to_csv(folder / "dhs_metadata.csv", index=False)
    (folder / "images").mkdir()
    for row, value in enumerate(wealth):
        np.savez(folder / "images" / f"landsat_poverty_img_{row}.npz", x=random.normal(value, size=(8, 8, 8)))


POVERTY = Benchmark(
    name="poverty", folder="poverty_v1.1", source=wilds_source("poverty"), write_miniature=_write_miniature
)
