"""Tiny stand-ins for the benchmarks, in their official layouts. The images are noise whose brightness is the class."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from torchvision.datasets import CIFAR10, CIFAR100

from fgr_accel._core.files import atomic
from fgr_accel._datasets import _cifar
from fgr_accel._datasets._catalogue import BENCHMARKS
from fgr_accel._datasets._civilcomments_poverty import IDENTITIES
from fgr_accel.data import CORRUPTIONS

_WNIDS = ("n02124075", "n01443537", "n01629819")
_DOMAINS = {
    "office_home": ("Art", "Clipart", "Product", "Real World"),
    "pacs": ("art_painting", "cartoon", "photo", "sketch"),
}


def write_miniature(name: str, root: Path) -> None:
    """Add the benchmark `name` to `root`, with its corrupted set if it has one, unless it is there."""
    if name not in _WRITERS:
        raise ValueError(f"smoke makes miniatures of {', '.join(_WRITERS)} only; give --data")
    known = BENCHMARKS[name]
    for folder, write in ((known.folder, _WRITERS[name]), (known.corrupted, _corrupted)):
        if folder is not None and not (root / folder).exists():
            with atomic(root / folder) as scratch:
                scratch.mkdir()
                write(scratch, name)


def _image(path: Path, label: int, seed: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 100, (24, 24, 3)) + 50 * label
    Image.fromarray(pixels.astype(np.uint8)).convert("RGB" if seed % 7 else "L").save(path)


def _cifar_pickles(folder: Path, name: str) -> None:
    for file, data in _cifar.miniature(CIFAR10 if name == "cifar10" else CIFAR100).items():
        (folder / file).write_bytes(data)


def _tiny_imagenet(folder: Path, _: str) -> None:
    (folder / "wnids.txt").write_text("\n".join(_WNIDS) + "\n")
    notes = []
    for index in range(48):
        label = index % 3
        wnid = sorted(_WNIDS)[label]
        if index < 36:
            _image(folder / "train" / wnid / "images" / f"{wnid}_{index}.JPEG", label, index)
        else:
            _image(folder / "val" / "images" / f"val_{index}.JPEG", label, index)
            notes.append(f"val_{index}.JPEG\t{wnid}\t0\t0\t23\t23\n")
    (folder / "val" / "val_annotations.txt").write_text("".join(notes))


def _corrupted(folder: Path, name: str) -> None:
    if name == "tiny_imagenet":
        for index, (shift, severity, label) in enumerate(itertools.product(CORRUPTIONS, range(1, 6), range(3))):
            _image(folder / shift / str(severity) / sorted(_WNIDS)[label] / f"test_{index}.JPEG", label, index)
        return
    labels = np.arange(60) % 4
    np.save(folder / "labels.npy", labels.astype(np.uint8))
    for seed, shift in enumerate(CORRUPTIONS):
        pixels = np.random.default_rng(seed).integers(0, 100, (60, 32, 32, 3)) + 50 * labels[:, None, None, None]
        np.save(folder / f"{shift}.npy", pixels.astype(np.uint8))


def _camelyon17(folder: Path, _: str) -> None:
    rows = []
    for index in range(60):
        centre, tumor, split = index % 5, index % 2, int(index >= 50)
        patient = f"{20 * centre + 4:03d}"
        rows.append([patient, 4, 96 * index, 32, tumor, centre, centre, split])
        slide = f"patient_{patient}_node_4"
        _image(folder / "patches" / slide / f"patch_{slide}_x_{96 * index}_y_32.png", tumor, index)
    columns = ["patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split"]
    pd.DataFrame(rows, columns=columns).to_csv(folder / "metadata.csv")


def _iwildcam(folder: Path, _: str) -> None:
    splits = ["train"] * 32 + ["val", "test", "id_val", "id_test"] * 8
    rows = [[split, index % 4, index % 3, f"{index:08x}.jpg"] for index, split in enumerate(splits)]
    for index in range(len(rows)):
        _image(folder / "train" / f"{index:08x}.jpg", index % 3, index)
    pd.DataFrame(rows, columns=["split", "location_remapped", "y", "filename"]).to_csv(folder / "metadata.csv")


def _fmow(folder: Path, _: str) -> None:
    kinds = [("seq", 2012), ("train", 2014), ("val", 2010), ("val", 2014), ("test", 2016), ("test", 2011)]
    kinds += [("train", year) for year in (2009, 2010, 2012)]
    rows = []
    for index, ((split, year), label) in enumerate(itertools.product(kinds * 3, range(3))):
        timestamp = f"{year}-06-01T10:00:00{'.25' * (index % 2)}Z"
        rows.append([split, ("airport", "barn", "zoo")[label], timestamp, ("USA", "KEN", "ANT", "FRA")[index % 4]])
        if split != "seq":
            _image(folder / "images" / f"rgb_img_{index}.png", label, index)
    pd.DataFrame(rows, columns=["split", "category", "timestamp", "country_code"]).to_csv(
        folder / "rgb_metadata.csv", index=False
    )
    (folder / "country_code_mapping.csv").write_text("alpha-3,region\nUSA,Americas\nKEN,Africa\nFRA,Europe\n")


def _domain_folders(folder: Path, name: str) -> None:
    for index, (domain, label, _) in enumerate(
        itertools.product(_DOMAINS[name], range(3), range(5 if name == "office_home" else 50))
    ):
        _image(folder / domain / ("chair", "dog", "house")[label] / f"{index:05d}.jpg", label, index)


def _civilcomments(folder: Path, _: str) -> None:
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


def _poverty(folder: Path, _: str) -> None:
    random, countries = np.random.default_rng(0), ["angola", "benin", "ghana", "togo", "kenya"] * 24
    wealth = random.normal(size=len(countries))
    table = {"country": countries, "wealthpooled": wealth, "urban": np.arange(len(countries)) % 2 == 0}
    pd.DataFrame(table).to_csv(folder / "dhs_metadata.csv", index=False)
    (folder / "images").mkdir()
    for row, value in enumerate(wealth):
        np.savez(folder / "images" / f"landsat_poverty_img_{row}.npz", x=random.normal(value, size=(8, 8, 8)))


_WRITERS = {
    "civilcomments": _civilcomments,
    "poverty": _poverty,
    "cifar10": _cifar_pickles,
    "cifar100": _cifar_pickles,
    "tiny_imagenet": _tiny_imagenet,
    "camelyon17": _camelyon17,
    "iwildcam": _iwildcam,
    "fmow": _fmow,
    "office_home": _domain_folders,
    "pacs": _domain_folders,
}
