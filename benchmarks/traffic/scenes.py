"""The models and the shifted images on which `check` and `adapt` are measured.

    python benchmarks/traffic/scenes.py DATA CACHE [SCENE ...]

DATA holds `pacs`, `office-31`, `white-blood-cells`, `cifar10`, `cifar100-sample` and `imagenet-sample` as Parquet,
`cifar10-resnets` with Yerlan Idelbayev's published weights, and `frost`. The command fills CACHE with the fine-tuned
weights and the decoded images, and prints each model's accuracy on its source.
"""

import functools
import io
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
import timm
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F

import fgr_accel.networks  # noqa: F401
from fgr_accel.data import CORRUPTIONS, corrupt

DEVELOPMENT, HELD_OUT = ("pacs", "resnet20"), ("resnet56", "cells", "office", "vit")
UNKNOWN = -1  # the label of an object of no class
MOST_SOURCE, MOST_SHIFTED, SIDE, EPOCHS = 1500, 1000, 112, 3
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RESNET, VIT = "resnet18.a1_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
# The data, the source domain, the pretrained model, the number of training images and the learning rate.
FINE_TUNED = {
    "pacs": ("pacs", "photo", RESNET, 470, 1e-3),
    "cells": ("white-blood-cells", "barcelona", RESNET, 600, 1e-3),
    "office": ("office-31", "amazon", RESNET, 930, 1e-3),
    "vit": ("pacs", "photo", VIT, 470, 1e-4),
}
# Fish, birds, reptiles, insects, food and plants, which neither PACS nor Office-31 has.
UNKNOWN_IMAGENET_CLASSES = [*range(151), *range(300, 339), *range(356, 385), *range(389, 398), *range(924, 999)]


class Images(NamedTuple):
    """Pixels as uint8 [N, 3, H, W] and labels [N], in a fixed random order."""

    pixels: Tensor
    labels: Tensor

    def take(self, index) -> "Images":
        return Images(self.pixels[index], self.labels[index])


@dataclass
class Scene:
    """A model, held-out images like its training images, and the sets that differ from them.

    `shifts` makes each set when it is called. Its keys are `domain/NAME`, `unknown/NAME` and `CORRUPTION/SEVERITY`. No
    shifted image is a copy of one in `source`.
    """

    name: str
    model: nn.Module
    mean_and_std: tuple
    source: Images
    shifts: dict[str, Callable[[], Images]]

    def normalise(self, pixels: Tensor) -> Tensor:
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in self.mean_and_std)
        return ((pixels / 255 - mean) / std).contiguous(memory_format=torch.channels_last)

    def batches(self, images: Images, size: int = 50) -> list[tuple[Tensor, Tensor]]:
        return [(self.normalise(x), y) for x, y in zip(*(part.split(size) for part in images), strict=True)]


def open_scene(name: str, data: Path, cache: Path) -> Scene:
    """One of `DEVELOPMENT` or `HELD_OUT`, with its model in eval mode."""
    data, cache = Path(data), Path(cache)
    cache.mkdir(parents=True, exist_ok=True)
    scene = (_fine_tuned if name in FINE_TUNED else _published)(name, data, cache)
    scene.model.eval().to(memory_format=torch.channels_last)
    return scene


def cached(path: Path, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """The tensors in `path`, which `make` gives the first time."""
    if not path.exists():
        unfinished = path.with_suffix(f".{os.getpid()}")
        save_file({name: values.contiguous() for name, values in make().items()}, unfinished)
        unfinished.replace(path)
    return load_file(path)


def _published(name: str, data: Path, cache: Path) -> Scene:
    model = timm.create_model(f"cifar_{name}")
    model.load_state_dict(load_file(data / "cifar10-resnets" / f"{name}.safetensors"))
    test = _read(data, cache, "cifar10", "test", 32, count=MOST_SOURCE + MOST_SHIFTED)
    pixels, labels = test.take(slice(MOST_SOURCE, None))

    def corrupted(kind: str, severity: int) -> Images:
        def make() -> dict[str, Tensor]:
            return {"pixels": corrupt(pixels, kind, severity, frost=data / "frost")}

        return Images(cached(cache / f"cifar10-{kind}-{severity}.safetensors", make)["pixels"], labels)

    shifts = {
        f"{kind}/{level}": functools.partial(corrupted, kind, level) for kind in CORRUPTIONS for level in range(1, 6)
    }
    shifts["unknown/cifar100"] = lambda: _unknown(_read(data, cache, "cifar100-sample", "test", 32))
    return Scene(name, model, IMAGENET, test.take(slice(MOST_SOURCE)), shifts)


def _fine_tuned(name: str, data: Path, cache: Path) -> Scene:
    folder, source, pretrained, trained, rate = FINE_TUNED[name]
    images = _read(data, cache, folder, "train", SIDE, source, trained + MOST_SOURCE)
    weights = cache / f"{name}-weights.safetensors"
    torch.manual_seed(0)
    options = {"num_classes": int(images.labels.max()) + 1} | ({"img_size": SIDE} if pretrained == VIT else {})
    model = timm.create_model(pretrained, pretrained=not weights.exists(), **options)
    domains = sorted(set(pq.read_table(data / folder / "data", columns=["domain"])["domain"].to_pylist()) - {source})
    shifts = {f"domain/{one}": functools.partial(_read, data, cache, folder, "train", SIDE, one) for one in domains}

    def unknown() -> Images:
        sample = _read(data, cache, "imagenet-sample", "train", SIDE)
        return _unknown(sample.take(torch.isin(sample.labels, torch.tensor(UNKNOWN_IMAGENET_CLASSES))))

    if name != "cells":
        shifts["unknown/imagenet"] = unknown
    mean_and_std = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    scene = Scene(name, model, mean_and_std, images.take(slice(trained, None)), shifts)
    model.load_state_dict(cached(weights, lambda: _train(scene, images.take(slice(trained)), rate)))
    return scene


def _train(scene: Scene, images: Images, rate: float) -> dict[str, Tensor]:
    """Fine-tune every layer with AdamW and random flips. The new head has a rate of its own."""
    model = scene.model.train().to(memory_format=torch.channels_last)
    head = set(model.get_classifier().parameters())
    groups = [{"params": [p for p in model.parameters() if (p in head) == is_head]} for is_head in (False, True)]
    optimizer, steps = torch.optim.AdamW(groups, fused=True), len(images.labels) // 24
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [rate, 20 * rate], EPOCHS * steps, cycle_momentum=False)
    for _ in range(EPOCHS):
        for index in torch.randperm(len(images.labels)).tensor_split(steps):
            pixels, labels = images.take(index)
            pixels = torch.where(torch.rand(len(index), 1, 1, 1) < 0.5, pixels.flip(3), pixels)
            optimizer.zero_grad()
            F.cross_entropy(model(scene.normalise(pixels)), labels).backward()
            optimizer.step()
            schedule.step()
    return model.state_dict()


def _read(data: Path, cache: Path, folder: str, split: str, side: int, domain=None, count=MOST_SHIFTED) -> Images:
    def decode() -> dict[str, Tensor]:
        table = pq.read_table(sorted((data / folder / "data").glob(f"{split}-*.parquet")))
        rows = np.flatnonzero(np.array(table["domain"]) == domain) if domain else np.arange(len(table))
        table = table.take(np.random.default_rng(0).permutation(rows)[:count])
        files = table["img" if "img" in table.column_names else "image"].to_pylist()
        pixels = [ImageOps.fit(Image.open(io.BytesIO(file["bytes"])).convert("RGB"), (side, side)) for file in files]
        labels = table["label" if "label" in table.column_names else "fine_label"].to_pylist()
        return {"pixels": torch.tensor(np.stack(pixels)).permute(0, 3, 1, 2), "labels": torch.tensor(labels)}

    return Images(**cached(cache / f"{folder}-{domain or split}-{count}.safetensors", decode))


def _unknown(images: Images) -> Images:
    return Images(images.pixels, torch.full_like(images.labels, UNKNOWN))


if __name__ == "__main__":
    data, cache, *names = sys.argv[1:]
    for name in names or DEVELOPMENT + HELD_OUT:
        scene = open_scene(name, Path(data), Path(cache))
        with torch.no_grad():
            right = torch.cat([scene.model(x).argmax(1) == y for x, y in scene.batches(scene.source.take(slice(200)))])
        print(f"{name}: {len(scene.source.labels)} source images, {right.float().mean():.1%} of 200 right", flush=True)
