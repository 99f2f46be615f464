"""CIFAR-10 and CIFAR-100. Their official pickles are opened only once their checksums are known to be safe."""

import functools
import hashlib
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from torchvision.datasets import CIFAR10, CIFAR100

from fgr_accel.data._benchmarks._common import Benchmark, has_all
from fgr_accel.data._corruptions import CORRUPTIONS
from fgr_accel.data._images import Images, Parts

_SOURCE = "https://www.cs.toronto.edu/~kriz/cifar.html"


def _read(folder: Path) -> Parts:
    official = CIFAR10 if (folder / CIFAR10.meta["filename"]).exists() else CIFAR100
    sums = {
        name: hashlib.md5(data, usedforsecurity=False).hexdigest() for name, data in _miniature_files(official).items()
    }
    ours = {
        "train_list": [[name, sums[name]] for name, _ in official.train_list],
        "test_list": [[name, sums[name]] for name, _ in official.test_list],
        "meta": official.meta | {"md5": sums[official.meta["filename"]]},
    }
    for checksums in ({}, ours):
        reader = type("Reader", (official,), {"base_folder": "", **checksums})
        try:
            sets = {"train": reader(folder), "test": reader(folder, train=False)}
        except RuntimeError:
            continue
        parts = {role: Images(s.data, np.arange(len(s)), np.array(s.targets)) for role, s in sets.items()}
        return parts, sets["train"].classes
    raise ValueError(f"its pickles fail the checksums of {official.url}, so they are not opened")


def _miniature_files(official: Any) -> dict[str, bytes]:
    """The files of a tiny stand-in for smoke runs. Its bytes are the only others that `_read` accepts."""
    random, classes = np.random.default_rng(0), 4
    content: dict[str, Any] = {official.meta["filename"]: {official.meta["key"]: list("abcd")}}
    for files, rows in ((official.train_list, 280 // len(official.train_list)), (official.test_list, 12)):
        for name, _ in files:
            labels = np.arange(rows) % classes
            pixels = (random.integers(0, 100, (rows, 3072)) + 50 * labels[:, None]).astype(np.uint8)
            content[name] = {"data": pixels, "labels" if official is CIFAR10 else "fine_labels": labels.tolist()}
    return {name: pickle.dumps(value, protocol=4) for name, value in content.items()}


def _write_miniature(official: Any, folder: Path) -> None:
    for file, data in _miniature_files(official).items():
        (folder / file).write_bytes(data)


def _write_corrupted_miniature(folder: Path) -> None:
    labels = np.arange(60) % 4
    np.save(folder / "labels.npy", labels.astype(np.uint8))
    for seed, shift in enumerate(CORRUPTIONS):
        pixels = np.random.default_rng(seed).integers(0, 100, (60, 32, 32, 3)) + 50 * labels[:, None, None, None]
        np.save(folder / f"{shift}.npy", pixels.astype(np.uint8))


CIFAR_10 = Benchmark(
    name="cifar10",
    folder="cifar-10-batches-py",
    source=_SOURCE,
    hub="uoft-cs/cifar10",
    corrupted="CIFAR-10-C",
    recognises=has_all("batches.meta"),
    read=_read,
    write_miniature=functools.partial(_write_miniature, CIFAR10),
    write_corrupted_miniature=_write_corrupted_miniature,
)
CIFAR_100 = Benchmark(
    name="cifar100",
    folder="cifar-100-python",
    source=_SOURCE,
    hub="uoft-cs/cifar100",
    hub_class_names={"cra": "crab"},
    corrupted="CIFAR-100-C",
    recognises=lambda folder: (folder / "meta").is_file() and (folder / "train").is_file(),
    read=_read,
    write_miniature=functools.partial(_write_miniature, CIFAR100),
    write_corrupted_miniature=_write_corrupted_miniature,
)
