"""How well `auto` chooses on real scores, and how long `fgr-accel calibrate` takes with it.

python benchmarks/calibrator_auto.py choice FOLDER --rows 50 200 --draws 100
python benchmarks/calibrator_auto.py choice FOLDER --rows 5000 --draws 3
python benchmarks/calibrator_auto.py speed
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from common import over_confident

from fgr_accel.calibrators import create_calibrator
from fgr_accel.calibrators._auto import compare_calibrators
from fgr_accel.calibrators._validation import apply_to, fit_on
from fgr_accel.metrics import nll
from fgr_accel.predictions import Predictions

FILES = ["cifar10_resnet50_brier", "cifar10_wrn16_4_probs", "cifar100_resnet50_brier", "cifar100_densenet_bc100_probs"]


def load(path):
    arrays = np.load(path)
    form = "logits" if "logits" in arrays else "probs"
    return Predictions(**{form: arrays[form]}, labels=arrays["labels"])


def one_draw(predictions, rows, seed):
    """The choice of `auto`, and the NLL on all other rows of: none, temperature, the lowest held-out NLL, `auto`."""
    order = np.random.default_rng(seed).permutation(len(predictions))
    fitting, test = predictions[order[:rows]], predictions[order[rows:]]
    comparison = compare_calibrators(fitting)
    lowest = min(comparison.trials[1:], key=lambda trial: round(trial.nll, 4))
    names = ["none", "temperature", lowest.info.name, comparison.chosen.info.name]
    losses = {}
    for name in set(names):
        after = apply_to(fit_on(create_calibrator(name), fitting), test)
        losses[name] = nll(after.logits, after.labels, from_logits=True)
    return names[-1], [losses[name] for name in names]


def choice(folder, sizes, seeds):
    print("| Scores | Samples | None | Temperature | Lowest held-out NLL | `auto` | Its choices |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | --- |")
    for name in FILES:
        predictions = load(folder / f"{name}.npz")
        for rows in sizes:
            choices, losses = zip(*(one_draw(predictions, rows, seed) for seed in seeds), strict=True)
            means = " | ".join(f"{mean:.4f}" for mean in np.mean(losses, axis=0))
            counts = ", ".join(f"{method} {count}" for method, count in Counter(choices).most_common())
            print(f"| {name} | {rows:,} | {means} | {counts} |", flush=True)


def speed(sizes):
    command = [sys.executable, "-c", "from fgr_accel.cli import main; raise SystemExit(main())", "calibrate"]
    for rows in sorted(sizes):
        logits, labels = over_confident(rows)
        with tempfile.TemporaryDirectory() as folder:
            np.savez(f"{folder}/p.npz", logits=logits.numpy(), labels=labels.numpy())
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            subprocess.run([*command, f"{folder}/p.npz", "--out", f"{folder}/c.safetensors"], check=True)
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        print(f"{rows:,} × 1,000: {seconds:.1f} CPU seconds, {after.ru_maxrss / 1024:,.0f} MiB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["choice", "speed"])
    parser.add_argument("folder", nargs="?", type=Path, help="the folder of the CIFAR scores")
    parser.add_argument("--rows", type=int, nargs="+")
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if arguments.what == "speed":
        speed(arguments.rows or [5000, 50_000])
    else:
        first = arguments.first_seed
        choice(arguments.folder, arguments.rows or [50, 200], range(first, first + arguments.draws))
