"""The record that describes a benchmark, and the helpers that their readers and miniatures share."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from fgr_accel.data._images import IN_DOMAIN, Images, Parts


@dataclass(frozen=True)
class Benchmark:
    """A data set that `--data` knows by name.

    Attributes:
        name: What users call it.
        folder: The folder that its official download unpacks to.
        source: Where to get that download.
        hub: The id of a copy on the Hub.
        corrupted: The folder of its official corrupted test set.
        recognises: Whether a folder is its official download. Image folders and Parquet need neither this nor `read`.
        read: Reads such a folder.
        hub_domain_column: The column of the Hub copy that holds each image's domain.
        correct_hub_splits: Turns the Hub copy's splits into the official ones.
        hub_class_names: The Hub copy's class names that differ from the official ones, each with the official one.
        scored_by_macro_f1: Whether that is its official metric.
        write_miniature: Fills an empty folder with a tiny stand-in in the official layout, for tests and smoke runs.
        write_corrupted_miniature: The same for the corrupted test set.
    """

    name: str
    folder: str
    source: str
    hub: str | None = None
    corrupted: str | None = None
    recognises: Callable[[Path], bool] | None = None
    read: Callable[[Path], Parts] | None = None
    hub_domain_column: str | None = None
    correct_hub_splits: Callable[[dict[str, Images]], dict[str, Images]] | None = None
    hub_class_names: Mapping[str, str] = field(default_factory=dict)
    scored_by_macro_f1: bool = False
    write_miniature: Callable[[Path], None] | None = None
    write_corrupted_miniature: Callable[[Path], None] | None = None


def has_all(*patterns: str) -> Callable[[Path], bool]:
    """A test of whether a folder has an entry for each of the glob `patterns`."""
    return lambda folder: all(any(folder.glob(pattern)) for pattern in patterns)


def read_table(path: Path, columns: Sequence[Any], **options: Any) -> Any:
    """These columns, as text. Empty rows are left out."""
    table = pd.read_csv(path, usecols=columns, dtype=str, keep_default_na=False, **options)
    return table[(table != "").any(axis=1)].reset_index(drop=True)


def split_files(
    folder: Path, files: Any, labels: Any, roles: Any, domains: Any = None, groups: Any = None
) -> dict[str, Images]:
    """The splits, from one value for each file in every other argument. Files with no known role are left out."""
    base, roles = str(folder.absolute()), np.asarray(roles, str)
    whole = Images.of_files([os.path.join(base, file) for file in files], labels)
    whole.domains, whole.groups = None if domains is None else np.asarray(domains).astype(str), groups
    parts = {role: whole.subset(roles == role) for role in ("train", "validation", "test", IN_DOMAIN)}
    for part in parts.values():
        if (part.labels < 0).any():
            raise ValueError(f"{part.name(int(part.labels.argmin()))} has no known class")
    return {role: part for role, part in parts.items() if len(part)}


def write_image(path: Path, label: int, seed: int) -> None:
    """An image for a miniature: noise whose brightness is the class."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 100, (24, 24, 3)) + 50 * label
    Image.fromarray(pixels.astype(np.uint8)).convert("RGB" if seed % 7 else "L").save(path)


def write_domain_folders(folder: Path, domains: Sequence[str], each: int) -> None:
    for index, (domain, label, _) in enumerate(itertools.product(domains, range(3), range(each))):
        write_image(folder / domain / ("chair", "dog", "house")[label] / f"{index:05d}.jpg", label, index)
