"""The WILDS benchmarks, with their official splits.

Camelyon17 has tissue from five hospitals, iWildCam camera traps, and FMoW satellite images that are split by year.
CivilComments is text and PovertyMap is regression on eight bands, so only their own experiments read them.
"""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd

from fgr_accel.data._benchmarks._common import Benchmark, has_all, read_table, split_files, write_image
from fgr_accel.data._images import IN_DOMAIN, Images, Parts

_ROLES = {"train": "train", "val": "validation", "test": "test", "id_test": IN_DOMAIN}


def _source(name: str) -> str:
    return (
        f'someone who has it, or from https://wilds.stanford.edu or wilds.get_dataset("{name}", download=True) if '
        "their server is back (it was down for months in 2026: github.com/p-lambda/wilds/issues/174)"
    )


def _read_camelyon17(folder: Path) -> Parts:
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


def _write_camelyon17(folder: Path) -> None:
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
    source=_source("camelyon17"),
    hub="wltjr1007/Camelyon17-WILDS",
    recognises=has_all("metadata.csv", "patches/patient_*"),
    read=_read_camelyon17,
    hub_domain_column="center",
    correct_hub_splits=_correct_hub_splits,
    write_miniature=_write_camelyon17,
)


def _is_iwildcam(folder: Path) -> bool:
    if not (folder / "metadata.csv").is_file():
        return False
    with (folder / "metadata.csv").open("rb") as file:
        return b"location_remapped" in file.readline()


def _read_iwildcam(folder: Path) -> Parts:
    table = read_table(folder / "metadata.csv", ["split", "filename", "y", "location_remapped"])
    labels = table.y.astype(int)
    parts = split_files(folder, "train/" + table.filename, labels, table.split.map(_ROLES), table.location_remapped)
    return parts, [str(label) for label in range(labels.max() + 1)]


def _write_iwildcam(folder: Path) -> None:
    splits = ["train"] * 32 + ["val", "test", "id_val", "id_test"] * 8
    rows = [[split, index % 4, index % 3, f"{index:08x}.jpg"] for index, split in enumerate(splits)]
    for index in range(len(rows)):
        write_image(folder / "train" / f"{index:08x}.jpg", index % 3, index)
    pd.DataFrame(rows, columns=["split", "location_remapped", "y", "filename"]).to_csv(folder / "metadata.csv")


IWILDCAM = Benchmark(
    name="iwildcam",
    folder="iwildcam_v2.0",
    source=_source("iwildcam"),
    recognises=_is_iwildcam,
    read=_read_iwildcam,
    scored_by_macro_f1=True,
    write_miniature=_write_iwildcam,
)


def _read_fmow(folder: Path) -> Parts:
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


def _write_fmow(folder: Path) -> None:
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
    source=_source("fmow"),
    recognises=has_all("rgb_metadata.csv"),
    read=_read_fmow,
    write_miniature=_write_fmow,
)


IDENTITIES = ("male", "female", "LGBTQ", "christian", "muslim", "other_religions", "black", "white")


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
    parts = {role: whole.subset((table.split == name).to_numpy()) for name, role in roles.items()}
    return parts, ["non-toxic", "toxic"]


def _write_civilcomments(folder: Path) -> None:
    from transformers import BertTokenizer, DistilBertConfig, DistilBertForSequenceClassification

    rows = []
    for index, split in enumerate(["train", "train", "val", "test"] * 24):
        toxic, mentioned = index // 4 % 2, (index // 8 % 3, index // 8 % 2)
        text = f'a "{("kind", "rude")[toxic]}",\ncomment'
        rows.append([text, split, 0.1 + 0.4 * toxic, *(0.5 * (place in mentioned) for place in range(8))])
    pd.DataFrame(rows, columns=["comment_text", "split", "toxicity", *IDENTITIES]).to_csv(
        folder / "all_data_with_identities.csv"
    )
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "kind", "rude", "comment"]
    BertTokenizer({word: index for index, word in enumerate(words)}, model_max_length=12).save_pretrained(
        folder / "model"
    )
    shape = DistilBertConfig(vocab_size=len(words), dim=8, hidden_dim=8, n_layers=1, n_heads=1)
    DistilBertForSequenceClassification(shape).save_pretrained(folder / "model")


CIVILCOMMENTS = Benchmark(
    name="civilcomments",
    folder="civilcomments_v1.0",
    source=_source("civilcomments"),
    write_miniature=_write_civilcomments,
)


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


def _write_poverty(folder: Path) -> None:
    random, countries = np.random.default_rng(0), ["angola", "benin", "ghana", "togo", "kenya"] * 24
    wealth = random.normal(size=len(countries))
    table = {"country": countries, "wealthpooled": wealth, "urban": np.arange(len(countries)) % 2 == 0}
    pd.DataFrame(table).to_csv(folder / "dhs_metadata.csv", index=False)
    (folder / "images").mkdir()
    for row, value in enumerate(wealth):
        np.savez(folder / "images" / f"landsat_poverty_img_{row}.npz", x=random.normal(value, size=(8, 8, 8)))


POVERTY = Benchmark(name="poverty", folder="poverty_v1.1", source=_source("poverty"), write_miniature=_write_poverty)
