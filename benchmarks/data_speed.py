"""Augmented CIFAR images a second, corruptions beside torch-uncertainty's, and the memory of scoring a corrupted set.

python benchmarks/data_speed.py CIFAR10 [loader corruptions memory]      CIFAR10 is a folder or a Hub id
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
from common import clock
from torch.utils.data import DataLoader

import fgr_accel.networks  # noqa: F401
from fgr_accel.data import CORRUPTIONS, corrupt
from fgr_accel.data._pipeline import Pixels, Unshifted, normalise
from fgr_accel.data._splits import load_splits
from fgr_accel.experiments import evaluate_checkpoint

CIFAR = {"input_size": (3, 32, 32), "crop_pct": 1.0, "mean": (0.49, 0.48, 0.45), "std": (0.2, 0.2, 0.2)}


def loader(splits):
    from PIL import Image
    from torchvision import transforms as T

    pixels = Pixels(splits.test, CIFAR, "crop_flip")
    arrays = pixels.cache.permute(0, 2, 3, 1).contiguous().numpy()
    steps = T.Compose([T.RandomCrop(32, 4), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(CIFAR["mean"], 0.2)])
    usual = DataLoader(
        range(len(arrays)),
        128,
        True,
        collate_fn=lambda rows: torch.stack([steps(Image.fromarray(arrays[row])) for row in rows]),
    )

    def augment(images):
        draws = torch.tensor([pixels.shift.draw(row, 0) for row in range(len(images))])
        return normalise(pixels.shift(images, draws), pixels.preprocessing)

    ours, _ = clock(lambda: sum(len(augment(images)) for images, _ in DataLoader(Unshifted(pixels), 128, True)))
    theirs, _ = clock(lambda: sum(map(len, usual)))
    print(f"crop, flip, normalise: {len(pixels) / ours:,.0f} images a second, {theirs / ours:.1f}× torchvision's")


def corruptions(splits):
    from torch_uncertainty.transforms import corruption

    peers = {kind.__name__.lower(): kind for kind in corruption.corruption_transforms}
    peers["elastictransform"] = corruption.Elastic
    for side, rows in ((32, 128), (224, 4)):
        images = Pixels(splits.test.sample(rows), CIFAR | {"input_size": (3, side, side)}).cache / 255
        times = {}
        for name in CORRUPTIONS:
            theirs = [peers[name.replace("_", "")](severity) for severity in range(1, 6)]
            sides = {
                "ours": lambda x, name=name: [corrupt(x, name, severity) for severity in range(1, 6)],
                "theirs": lambda x, theirs=theirs: [[step(image.clone()) for image in x] for step in theirs],
            }
            for who, function in sides.items():
                function(images[:1])
                began = time.process_time()
                function(images)
                times[name, who] = (time.process_time() - began) / rows / 5
        ours, theirs = (np.mean([times[name, who] for name in CORRUPTIONS]) for who in ("ours", "theirs"))
        ratios = {name: times[name, "theirs"] / times[name, "ours"] for name in CORRUPTIONS}
        print(f"{side} px: {1 / ours:,.0f} images a second, {theirs / ours:.1f}× torch-uncertainty's")
        print("  " + ", ".join(f"{name} {ratio:.1f}" for name, ratio in ratios.items()))


def memory(splits):
    """A corrupted set of the official size, 2.3 GB. Its images are the clean ones, which costs the same."""
    with tempfile.TemporaryDirectory() as name:
        folder, images = Path(name), Pixels(splits.test, CIFAR).cache.permute(0, 2, 3, 1).numpy()
        np.save(folder / "labels.npy", np.tile(splits.test.labels, 5))
        for shift in CORRUPTIONS:
            np.save(folder / f"{shift}.npy", np.tile(images, (5, 1, 1, 1)))
        model = timm.create_model("cifar_wide_resnet26_10", layers=[], channels=[], stem_width=2)
        timm.models.save_for_hf(model, folder / "model", safe_serialization=True)
        flags = [str(folder / "model"), "--data", sys.argv[1], "--corrupted", name, "--batch-size", "500"]
        peaks = []
        for shifts in ("fog", "all"):
            evaluate_checkpoint([*flags, "--shifts", shifts])
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    print(f"peak memory: {peaks[0]:,.0f} MiB for 50,000 images and {peaks[1]:,.0f} MiB for 750,000")


if __name__ == "__main__":
    torch.set_num_threads(1)
    data = load_splits(sys.argv[1])
    for part in sys.argv[2:] or ["memory", "loader", "corruptions"]:
        globals()[part](data)
