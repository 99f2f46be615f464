"""Scores the `adapt` of version 0.1.0, which must be the one imported, on the runs that run.py has stored.

    PYTHONPATH=RELEASE python benchmarks/adapt/released.py CACHE

It read only the input of the last layer, so that layer stands in for the network. It gets labels on those runs on which
today's version had them.
"""

import json
import sys
import warnings
from pathlib import Path

import torch
from safetensors import safe_open

import fgr_accel
from fgr_accel.calibrators import TemperatureScaling
from fgr_accel.deployment import Reference, adapt
from fgr_accel.metrics import ece

LABELS = 50


def scores(model, features, labels) -> dict:
    logits = model(features)
    accuracy = float((logits.argmax(1) == labels).float().mean())
    return {"accuracy": round(100 * accuracy, 2), "ece": round(100 * float(ece(logits, labels, from_logits=True)), 2)}


def score_file(path: Path, done: set, log: Path) -> None:
    with safe_open(path, "pt") as file:
        about, tensors = file.metadata(), {name: file.get_tensor(name) for name in list(file.keys())}
    layer, references = torch.nn.Linear(*tensors["weight"].shape[::-1]), {}
    layer.load_state_dict({name: tensors[name] for name in ("weight", "bias")})
    for kind, draw in (name.split(":")[:2] for name in tensors if name.endswith(":scored")):
        source, old, traffic, scored = (
            tuple(tensors[name][tensors[f"{kind}:{draw}:{part}"]] for name in ("features", "labels"))
            for part in ("reference", "old", "adapted", "scored")
        )
        key = about["scene"], about["shift"], kind, int(draw)
        modes = {"0.1.0": {}, "0.1.0, new predictions": {"keep_predictions": False}}
        if (*key, "adapt, labels") in done:
            modes["0.1.0, labels"] = {"keep_predictions": False, "labelled": [tuple(part[:LABELS] for part in traffic)]}
        for method in (method for method in modes if (*key, method) not in done):
            if draw not in references:
                model = fgr_accel.Calibrated(layer, TemperatureScaling().fit(layer(source[0]), source[1]))
                references[draw] = model, Reference().fit(model, [source])
            adapted = adapt(*references[draw], [traffic[0]], **modes[method])
            with log.open("a") as file:
                print(
                    json.dumps([[*key, method], scores(adapted, *scored) | {"old": scores(adapted, *old)}]), file=file
                )


if __name__ == "__main__":
    if fgr_accel.__version__ != "0.1.0":
        sys.exit(f"This is version {fgr_accel.__version__}. Put a checkout of 0.1.0 on PYTHONPATH.")
    warnings.simplefilter("ignore")
    log = Path(sys.argv[1], "adapt-scores.jsonl")
    done = {tuple(json.loads(line)[0]) for line in log.open()}
    with torch.no_grad():
        for path in sorted(log.parent.glob("adapt-release-*.safetensors")):
            score_file(path, done, log)
