"""The recipe's defaults against five other ways to fine-tune, from one domain to the others.

    python benchmarks/natural_shifts.py DATA RUNS

DATA holds `pacs`, `office-31` and `white-blood-cells`. Each run is kept in RUNS, so the command resumes, and several
copies of it share the work. RUNS/natural_shifts.json gathers the finished runs.
"""

import itertools
import sys
from contextlib import suppress
from pathlib import Path

import filelock

from fgr_accel._core.files import read_json, write_json
from fgr_accel._core.limits import CORRUPTING_KINDS
from fgr_accel.experiments import Config, Experiment

SCALE = {"image_size": 96, "max_images": 400, "epochs": 4, "batch_size": 32, "workers": 0, "save_checkpoint": False}
SOURCES = {"art_painting": "pacs", "sketch": "pacs", "amazon": "office31", "barcelona": "blood_cells"}
# Each model's name, and its learning rate without `head_first`.
MODELS = {
    "ResNet-18": ("resnet18.a1_in1k", 3e-4),
    "ViT-Tiny": ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 1e-4),
}
TRAININGS = {
    "default": {"method": "fgr_wide"},
    "no_style": {"method": "fgr_wide", "head_first": False, "kinds": list(CORRUPTING_KINDS), "lr": 3e-4},
    "ce": {"method": "ce", "head_first": False},
    "two_lines": {"method": "fgr_wide", "head_first": False},
    "randaugment": {"method": "randaugment", "head_first": False},
    "head_first": {"method": "ce"},
}
RESNET_SEEDS = {"randaugment": 2, "head_first": 1}  # the others have three, and the ViT has one


def jobs() -> list[tuple[int, str, str, str]]:
    """One seed after another, so that an unfinished benchmark has whole comparisons."""
    return [
        (seed, model, training, source)
        for seed, model, training, source in itertools.product(range(3), MODELS, TRAININGS, SOURCES)
        if seed < (RESNET_SEEDS.get(training, 3) if model == "ResNet-18" else 1)
    ]


def run(seed: int, model: str, training: str, source: str, data: str, output: Path) -> dict:
    name, plain_rate = MODELS[model]
    settings = SCALE | ({} if TRAININGS[training].get("head_first", True) else {"lr": plain_rate}) | TRAININGS[training]
    where = {"data": SOURCES[source], "data_root": data, "train_domain": source, "output": str(output)}
    with Experiment(Config(model=name, seed=seed, **settings, **where)) as experiment:
        trained = experiment.train(settings["method"], seed)
        metrics = experiment.score(
            trained,
            experiment.calibrate(trained),
        ).metrics
    scores = {
        test_set.rpartition(" ")[2]: {
            "accuracy": round(values["accuracy"], 4),
            "ece": round(values["ece"], 4),
            "ece_after_temperature": round(metrics["test_after_temperature"][test_set]["ece"], 4),
        }
        for test_set, values in metrics["test"].items()
    }
    job = {"model": model, "training": training, "source": source, "seed": seed}
    kept = trained.record["validation"][0].get("fine_tuning_kept")
    return job | {"lr": experiment.config.lr, "fine_tuning_kept": kept, "test": scores}


if __name__ == "__main__":
    data, runs = sys.argv[1], Path(sys.argv[2])
    folders = {runs / "-".join(map(str, job)): job for job in jobs()}
    for folder, job in folders.items():
        with suppress(filelock.Timeout), filelock.FileLock(f"{folder}.lock", blocking=False):
            if not (folder / "scores.json").exists():
                write_json(folder / "scores.json", "results", run(*job, data, folder))
                paths = [path for other in folders if (path := other / "scores.json").exists()]
                finished = [read_json(path, "results") for path in paths]
                write_json(runs / "natural_shifts.json", "results", {"settings": SCALE, "runs": finished}, indent=None)
