"""Tiny data and models for the recipe's tests."""

import json
import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

from fgr_accel.experiments import Config, _state, run_experiment
from tests.helpers import ROOT

TINY = {"model": "cifar_wide_resnet26_10", "model_args": {"layers": [1], "channels": [8], "stem_width": 8}}
TINY |= {"epochs": 1, "batch_size": 16, "gamma": 1, "shifts": "fog", "severities": 1, "method": "ce", "workers": 0}
NAMES = ["class0", "class1", "class2", "class10"]  # in timm's order, which is not the order of the text
OWN = {"input_size": (3, 16, 16), "mean": (0.2,) * 3, "std": (0.1,) * 3, "crop_pct": 1.0}


def picture(label, seed):
    """Noise on the colour that stands for the class."""
    colour = 40 + 150 * np.array([label % 2, label // 2, 0])
    return Image.fromarray((colour + np.random.default_rng([label, seed]).integers(20, size=(16, 16, 3))).astype("u1"))


def write_photos(folder, each=20, first=0):
    for label, name in enumerate(NAMES):
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for seed in range(first, first + each):
            picture(label, seed).save(Path(folder, name, f"{seed}.png"))
    return str(folder)


def write_noisy_photos(folder, each, first=0):
    """One image in five shows the next class, so that a model makes errors to be calibrated on."""
    for label, name in enumerate(NAMES):
        Path(folder, name).mkdir(parents=True)
        for index in range(each):
            shown = (label + (index % 5 == 4)) % 4
            picture(shown, 10_000 * (label + 1) + first + index).save(Path(folder, name, f"{index}.png"))
    return str(folder)


@torch.no_grad()
def perfect_model():
    """Output k answers to `picture(k)` under the preprocessing `OWN`."""
    model, transform = timm.create_model("test_resnet", num_classes=4).eval(), timm.data.create_transform(**OWN)
    labels = torch.arange(32) % 4
    images = torch.stack([transform(picture(int(label), 1000 + row)) for row, label in enumerate(labels)])
    features = model.forward_head(model.forward_features(images), pre_logits=True).double()
    model.fc.weight.copy_(5 * (torch.linalg.pinv(features, rtol=1e-4) @ torch.eye(4).double()[labels]).T)
    model.fc.bias.zero_()
    return model


def train(output, **settings):
    """Run the recipe, and return the runs of its results.json."""
    folder = run_experiment(Config(**TINY | settings, output=output and str(output)))
    return json.loads((folder / "results.json").read_text())["runs"]


def run_and_kill(script, arguments, saves):
    """Run a recipe in a fork of this process, and kill that once it has stored so many epochs."""

    def child():
        save, count = _state.save, iter(range(saves - 1, -1, -1))

        def save_and_die(*args):
            save(*args)
            if not next(count):
                os.kill(os.getpid(), signal.SIGKILL)

        _state.save, sys.argv = save_and_die, [script, *map(str, arguments)]
        runpy.run_path(str(ROOT / "recipes" / script), run_name="__main__")

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def trained_weights(folder, run="*"):
    (path,) = Path(folder).glob(f"{run}-seed0/*/state-*/model.safetensors")
    return torch.cat([value.flatten().float() for value in load_file(path).values()])
