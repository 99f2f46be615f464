import contextlib
import json
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.distributed.launcher import LaunchConfig, elastic_launch

from fgr_accel import save_calibrated
from fgr_accel.cli import main
from fgr_accel.data._images import Images
from fgr_accel.hub import _calibrated
from tests.hub.models import NAMES, fitted, make


def checkpoint_and_photos(folder, count):
    """Writes model/, whose predictions vary, and photos/ with `count` different images in class folders."""
    rng = np.random.default_rng(0)
    for index in range(count):
        (parent := folder / "photos" / NAMES[index % 3]).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(2, 2, 3), dtype=np.uint8)).resize((20, 20))
        image.save(parent / f"{index}.png")
    model, preprocessing = make("timm")
    with torch.no_grad():
        logits = model(torch.nn.functional.interpolate(torch.randn(64, 3, 2, 2), 16))
        model.fc.bias.sub_(logits.mean(0)).div_(logits.std(0))
        model.fc.weight.div_(logits.std(0)[:, None])
    save_calibrated(model, fitted(), folder / "model", labels=NAMES, preprocessing=preprocessing)


def json_lines(printed):
    return [json.loads(line) for line in printed.splitlines() if line.startswith("{")]


def launch(command):
    """Run a command in two processes under torchrun's agent, as `accelerate launch` does, and return what they print.

    They are forks, so nothing is imported again. Each notes in files the images that it opens, and whether it writes.
    """
    method = "spawn" if torch.accelerator.is_available() else "fork"  # autograd's threads for a GPU rule out a fork
    agent = multiprocessing.get_context(method).Process(target=_agent, args=(command, method))
    agent.start()  # it sets signal handlers, so it gets a process of its own
    agent.join()
    assert agent.exitcode == 0
    return "".join(Path(f"printed-{rank}.txt").read_text() for rank in (0, 1))


def _agent(command, method):
    loopback = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    config = LaunchConfig(1, 1, nproc_per_node=2, start_method=method, max_restarts=0, **loopback)
    elastic_launch(config, _observed)(command)


def _observed(command):
    def noting(kind, function, text=lambda *_: ""):
        def noted(*args, **kwargs):
            with open(f"{kind}-{os.environ['RANK']}.txt", "a") as file:
                print(text(*args), file=file)
            return function(*args, **kwargs)

        return noted

    _calibrated.write_checkpoint = noting("wrote", _calibrated.write_checkpoint)
    Images.open = noting("opened", Images.open, lambda images, row, *_: images.file(row))
    sys.argv = ["fgr-accel", *command.split()]
    with open(f"printed-{os.environ['RANK']}.txt", "w") as printed, contextlib.redirect_stdout(printed):
        assert main() == 0
