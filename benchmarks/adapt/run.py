"""Scores `adapt` and its peers on every scenario.

    python benchmarks/adapt/run.py DATA CACHE SCENE ... [--rounds N]
    PYTHONPATH=RELEASE python benchmarks/adapt/released.py CACHE
    python benchmarks/adapt/run.py DATA CACHE SCENE ... --rounds 0 --out results/adapt.json

Round 0 scores the methods that leave the network alone, on all runs and from stored outputs. The others must run the
network, so they are spread over further rounds, the most telling runs first; see `planned`. Each score is appended to
CACHE/adapt-scores.jsonl, and is not worked out again.
"""

import argparse
import copy
import functools
import json
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from scenarios import DRAWS, LABELS, Run, Shift, cached, scenes, shift_names, source_rows
from torch import nn

from fgr_accel import Calibrated
from fgr_accel.calibrators import PseudoCal, TemperatureScaling
from fgr_accel.deployment import Reference, adapt
from fgr_accel.deployment._adapt import _Job
from fgr_accel.metrics import ece
from fgr_accel.reference._head import Head
from fgr_accel.reference._temperature import scale_for_labels

PEERS, OLD_IMAGES, ROUNDS = ("batch norm", "tent", "pseudocal"), 100, 7


def scores(logits, labels) -> dict:
    accuracy = float((logits.argmax(1) == labels).float().mean())
    return {"accuracy": round(100 * accuracy, 2), "ece": round(100 * float(ece(logits, labels, from_logits=True)), 2)}


@functools.cache
def calibrated(name: str, data: Path, cache: Path, draw: int) -> Calibrated:
    """The scene's model with the temperature and the reference of this draw."""
    scene = opened(name, data, cache)
    batches = scene.batches(scene.source.take(source_rows(scene, draw)[0]))
    source = cached(cache / f"adapt-{name}-source.safetensors", dict)
    rows = source_rows(scene, draw)[0]
    model = Calibrated(scene.model, TemperatureScaling().fit(source["log_probs"][rows], source["labels"][rows]))
    if not (path := cache / f"adapt-{name}-reference-{draw}.safetensors").exists():
        Reference().fit(model, batches).save(path)
    model.reference = Reference.load(path)
    return model


opened = functools.cache(scenes.open_scene)


def from_stored_outputs(shift: Shift, run: Run, model: Calibrated) -> dict[str, dict]:
    """`adapt` without labels is its job's first step, which needs only the last layer."""
    head = Head(model.model).read()
    layer = nn.Linear(*head.weight.shape[::-1])
    layer.load_state_dict(head._asdict())
    calibrator = copy.deepcopy(model.calibrator)
    calibrator.weights_digest = None
    traffic, scored, old = (
        replace(shift.sample[rows], log_probs=calibrator(shift.sample.log_probs[rows]))
        for rows in (run.adapted, run.scored, source_rows(shift.scene, run.draw)[1][-500:])
    )
    job = _Job(Calibrated(layer, calibrator), model.reference, None, traffic)
    fits = {"adapt": job.fit_without_refit(keep=True), "adapt, new predictions": job.fit_without_refit(keep=False)}
    folded = fits["adapt"].calibrator
    fits["adapt, folded"] = (
        job.for_all_images(folded.for_folding()) if fits["adapt"].part == "calibrator" else fits["adapt"]
    )
    oracle = scale_for_labels(scored.log_probs, scored.labels)
    found = {"found": job.kind, "estimate": [round(100 * value, 1) for value in job.estimate.accuracy]}
    found |= {"images": [len(traffic), len(scored)], "old": scores(old.log_probs, old.labels)}
    found["commonest"] = round(100 * float(traffic.predictions.bincount().max()) / len(traffic))
    results = {"before": scores(scored.log_probs, scored.labels) | found}
    results["oracle"] = scores(oracle * scored.log_probs, scored.labels)
    for name, fit in fits.items():
        results[name] = scores(fit.log_probs(scored, head), scored.labels)
        results[name]["old"] = scores(fit.log_probs(old, head), old.labels)
    return results


def predict(model: nn.Module, shift: Shift, rows) -> dict:
    images = shift.images.take(rows)
    return scores(torch.cat([model(x) for x, _ in shift.scene.batches(images)]), images.labels)


def with_labels(shift: Shift, run: Run, model: Calibrated) -> dict:
    traffic = shift.scene.batches(shift.images.take(run.adapted))
    adapted = adapt(
        model, model.reference, traffic, labelled=shift.scene.batches(shift.images.take(run.adapted[:LABELS]))
    )
    stated = adapted._record.results.get("adaptation", {})
    result = predict(adapted, shift, run.scored) | {"fitted": stated.get("fitted", "")}
    if stated:
        result["stated"] = [round(100 * value, 1) for value in stated["accuracy"][1]]
    if stated and run.kind == "even":
        rows = source_rows(shift.scene, run.draw)[1][-OLD_IMAGES:]
        before = scores(shift.sample.log_probs[rows], shift.sample.labels[rows])["accuracy"]
        result["old_loss"] = round(before - predict(adapted, shift, rows)["accuracy"], 1)
        result["stated_old_loss"] = round(100 * (stated["old_accuracy"][0] - stated["old_accuracy"][1]), 1)
    return result


def peer(name: str, shift: Shift, run: Run, model: Calibrated) -> dict:
    """Batch-norm statistics and Tent make one pass in batches of 50, and keep the source's temperature."""
    batches = [images for images, _ in shift.scene.batches(shift.images.take(run.adapted))]
    if name == "pseudocal":
        try:
            calibrator = PseudoCal().fit(model.model, batches)
        except ValueError:  # all images have the same prediction
            calibrator = model.calibrator
        return scores(calibrator(shift.sample.log_probs[run.scored]), shift.sample.labels[run.scored])
    network = copy.deepcopy(model.model).requires_grad_(False)
    layers = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm)]
    batch_norms = [layer.train() for layer in layers if isinstance(layer, nn.BatchNorm2d)]
    if name == "batch norm" and not batch_norms:
        return scores(model.calibrator(shift.sample.log_probs[run.scored]), shift.sample.labels[run.scored])
    for layer in batch_norms:
        layer.reset_running_stats()
        layer.momentum = None
    optimizer = torch.optim.Adam(nn.ModuleList(layers).requires_grad_(name == "tent").parameters(), 1e-3)
    for images in batches:
        with torch.enable_grad():
            logits = network(images)
            if name == "tent":
                optimizer.zero_grad()
                torch.distributions.Categorical(logits=logits).entropy().mean().backward()
                optimizer.step()
    network.eval()
    return predict(lambda images: model.calibrator(network(images)), shift, run.scored)


def planned(round_: int, index: int, runs: list[Run], is_domain: bool) -> list[tuple[Run, tuple[str, ...]]]:
    """The runs of the shift number `index` in a round, with their methods. The last round has all that is left."""
    own = [run for run in runs if run.draw == index % DRAWS]
    others = [run for run in own if run.kind != "even"]
    one_other = [others[index // DRAWS % len(others)] if not is_domain else others[index % len(others)]]
    labelled = ("adapt, labels",)
    return {
        1: [(own[0], labelled)],
        2: [(run, labelled) for run in one_other],
        3: [(own[0], PEERS)],
        4: [(run, labelled) for run in runs if is_domain and run.kind == "even"],
        5: [(run, PEERS) for run in one_other],
        6: [(run, labelled) for run in own],
        7: [(run, labelled + PEERS) for run in runs],
    }[round_]


def store_for_release(shift: Shift, runs: list[Run], cache: Path) -> None:
    """What released.py needs, which cannot import this version."""
    tensors = {
        "features": shift.sample.features,
        "labels": shift.sample.labels,
        **Head(shift.scene.model).read()._asdict(),
    }
    for run in runs:
        source, old = source_rows(shift.scene, run.draw)
        parts = {"reference": source, "old": old[-500:], "adapted": run.adapted, "scored": run.scored}
        tensors |= {f"{run.kind}:{run.draw}:{part}": rows.clone() for part, rows in parts.items()}
    path = cache / f"adapt-release-{shift.path.name}"
    save_file(
        {name: values.contiguous() for name, values in tensors.items()},
        path,
        {"scene": shift.scene.name, "shift": shift.name},
    )


def main(arguments: argparse.Namespace) -> None:
    data, cache = arguments.data, arguments.cache
    log = cache / "adapt-scores.jsonl"
    done = {tuple(key): value for key, value in map(json.loads, log.open())} if log.exists() else {}

    def note(key: tuple, value: dict) -> None:
        done[key] = value
        with log.open("a") as file:
            print(json.dumps([key, value]), file=file)

    for round_ in range(arguments.rounds + 1):
        for scene in (opened(name, data, cache) for name in arguments.scenes):
            for index, name in enumerate(shift_names(scene)):
                shift = Shift(scene, name, data, cache)
                if not (runs := list(shift.runs())):
                    continue
                work = (
                    planned(round_, index, runs, "domain" in name) if round_ else [(run, ("before",)) for run in runs]
                )
                for run, methods in work:
                    key, model = (scene.name, name, run.kind, run.draw), calibrated(scene.name, data, cache, run.draw)
                    for method in (method for method in methods if (*key, method) not in done):
                        if method == "before":
                            store_for_release(shift, runs, cache) if run is runs[0] else None
                            for one, value in reversed(from_stored_outputs(shift, run, model).items()):
                                note((*key, one), value)
                        else:
                            value = (
                                peer(method, shift, run, model) if method in PEERS else with_labels(shift, run, model)
                            )
                            note((*key, method), value)
            print(f"Round {round_} of {scene.name} is done.", flush=True)
    if arguments.out:
        runs: dict[tuple, dict] = {}
        for (*key, method), value in done.items():
            if key[0] in arguments.scenes:
                runs.setdefault(tuple(key), dict(zip(("scene", "shift", "kind", "draw"), key, strict=True)))[method] = (
                    value
                )
        arguments.out.write_text("[\n" + ",\n".join(json.dumps(runs[key]) for key in sorted(runs)) + "\n]\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("scenes", nargs="+")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--out", type=Path)
    warnings.simplefilter("ignore")
    with torch.no_grad():
        main(parser.parse_args())
