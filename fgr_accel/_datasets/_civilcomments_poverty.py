"""The two WILDS sets that are not RGB images with classes: CivilComments and PovertyMap."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgr_accel._datasets._images import IN_DOMAIN, Images, Parts
from fgr_accel._datasets._metadata import read_table

IDENTITIES = ("male", "female", "LGBTQ", "christian", "muslim", "other_religions", "black", "white")
_COUNTRIES = (
    ("angola", "cote_d_ivoire", "ethiopia", "mali", "rwanda"),
    ("benin", "burkina_faso", "guinea", "sierra_leone", "tanzania"),
    ("cameroon", "ghana", "malawi", "zimbabwe"),
    ("democratic_republic_of_congo", "mozambique", "nigeria", "togo", "uganda"),
    ("kenya", "lesotho", "senegal", "zambia"),
)
FOLDS = "ABCDE"  # each tests on its group of countries, and keeps the next group for validation


def read_civilcomments(folder: Path) -> Parts:
    """The 16 groups, identity × label, overlap. A row's domain is the rarest identity that it mentions, if any."""
    table = read_table(folder / "all_data_with_identities.csv", ["comment_text", "split", "toxicity", *IDENTITIES])
    toxic, mentions = (
        table[key].replace("", "0").astype(float).to_numpy() >= 0.5 for key in ("toxicity", list(IDENTITIES))
    )
    rarest = np.where(mentions, mentions[table.split == "train"].sum(0), np.inf).argmin(1)
    domains = np.where(mentions.any(1), np.array(IDENTITIES)[rarest], "none")
    groups = np.hstack([mentions & toxic[:, None], mentions & ~toxic[:, None]])
    whole = Images(table.comment_text.tolist(), np.arange(len(table)), toxic.astype(np.int64), domains, groups)
    roles = {"train": "train", "val": "validation", "test": "test"}
    return {role: whole.subset((table.split == name).to_numpy()) for name, role in roles.items()}, [
        "non-toxic",
        "toxic",
    ]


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


class Inputs(torch.utils.data.Dataset[tuple[Tensor, Any]]):
    """Stands in for `Pixels`: token ids if there is a tokenizer, and else the bands of a satellite image."""

    in_memory = False

    def __init__(self, images: Images, tokenizer: Any = None) -> None:
        self.images, self.tokenizer = images, tokenizer

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        item, label = self.images.table[self.images.rows[index]], self.images.labels[index]
        if self.tokenizer is not None:
            return torch.tensor(self.tokenizer(item, truncation=True, padding="max_length")["input_ids"]), label
        try:
            with np.load(item) as stored:
                return torch.from_numpy(stored["x"]).float(), label
        except (EOFError, KeyError, OSError, ValueError) as error:
            raise ValueError(f"The image {item} cannot be read ({error}). Unpack the data set again.") from None
