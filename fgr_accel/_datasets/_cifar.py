"""CIFAR's official pickles, which are opened only once their checksums are known to be safe."""

import hashlib
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from torchvision.datasets import CIFAR10, CIFAR100

from fgr_accel._datasets._images import Images, Parts


def read_cifar(folder: Path) -> Parts:
    official = CIFAR10 if (folder / CIFAR10.meta["filename"]).exists() else CIFAR100
    sums = {name: hashlib.md5(data, usedforsecurity=False).hexdigest() for name, data in miniature(official).items()}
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


def miniature(official: Any) -> dict[str, bytes]:
    """The files of a tiny stand-in for smoke runs. Its bytes are the only others that `read_cifar` accepts."""
    random, classes = np.random.default_rng(0), 4
    content: dict[str, Any] = {official.meta["filename"]: {official.meta["key"]: list("abcd")}}
    for files, rows in ((official.train_list, 280 // len(official.train_list)), (official.test_list, 12)):
        for name, _ in files:
            labels = np.arange(rows) % classes
            pixels = (random.integers(0, 100, (rows, 3072)) + 50 * labels[:, None]).astype(np.uint8)
            content[name] = {"data": pixels, "labels" if official is CIFAR10 else "fine_labels": labels.tolist()}
    return {name: pickle.dumps(value, protocol=4) for name, value in content.items()}
