"""An experiment's file, as the jobs that it asks for at one scale, and their split over several workers."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pydantic
from accelerate import PartialState
from tqdm.auto import tqdm

from fgr_accel._core.files import read_json, write_json
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._experiment import SweepExperiment
from fgr_accel.experiments._identity import digest, hardware
from fgr_accel.experiments._methods import FGR_KEYS, method_info
from fgr_accel.experiments._post_hoc_methods import post_hoc_method
from fgr_accel.experiments._sweeps import _colored_mnist, _cord
from fgr_accel.experiments._tasks import task_class

Scale = Literal["paper", "small", "smoke"]
Job = tuple[int, str, int]  # variant, method, seed
_Metric = Literal["accuracy", "ece", "ece_after_temperature", "classwise_ece", "ace", "mean_ece", "irm"]

NOT_IN_SWEEPS = {"output", "push_to_hub", "public"}
# Experiments that are not a grid of training methods. In each module, `Settings` checks the file's keys, `jobs` lists
# the work, `run` does one job, `describe` and `figure` draw the record, and `write_miniature` makes a smoke run's data.
STUDIES: dict[str, Any] = {"colored_mnist": _colored_mnist, "cord": _cord}
_SMOKE = {
    "model": "cifar_wide_resnet26_10",
    "model_args": {"layers": [1], "channels": [8], "stem_width": 8},
    "pretrained": False,
    "image_size": 32,
    "batch_size": 16,
    "max_images": 32,
    "epochs": 2,
    "seed": [0],
    "severities": [5],
    "workers": 0,
    "save_checkpoint": False,
}


class Reproduce(pydantic.BaseModel):
    """The `reproduce` section of a config file. The keys beside that section are the paper's scale."""

    model_config = pydantic.ConfigDict(extra="forbid")

    title: str
    vary: dict[str, list[Any]] = pydantic.Field({}, max_length=1)  # domains are averaged; any other is a scan
    study: Literal["colored_mnist", "cord"] | None = None  # one with settings of its own, in place of a recipe's
    small: dict[str, Any] = {}
    smoke: dict[str, Any] = {}
    published: dict[str, dict[_Metric, float]] = {}  # by method, the shifted metrics in percent
    published_for: str = ""


@dataclass
class Plan:
    """A grid of training methods and seeds, for each value of a setting that varies."""

    section: Reproduce
    key: str | None  # the setting that varies
    variants: list[Config]

    @classmethod
    def of(cls, stored: Mapping[str, Any], scale: Scale, flags: Mapping[str, Any]) -> "Plan":
        settings = dict(stored)
        section = Reproduce.model_validate(settings.pop("reproduce"))
        if scale == "small":
            settings |= section.small
        elif scale == "smoke":
            settings = _at_smoke_scale(settings, flags) | section.smoke
            section.vary = {key: values[:2] for key, values in section.vary.items()}
        if "epochs" in flags:  # a shorter or longer run keeps the schedule's shape
            ratio = Config(epochs=flags["epochs"]).epochs / Config(epochs=settings.get("epochs", 10)).epochs
            settings["milestones"] = [max(int(epoch * ratio), 1) for epoch in settings.get("milestones", [])]
            if settings.get("fgr_start"):
                settings["fgr_start"] = int(settings["fgr_start"] * ratio)
        if "model" in flags:
            settings.pop("model_args", None)
        if {"data", "test_domain", "train_domain"} & set(flags):
            section.published = {}  # they are for other images
        settings |= flags
        key = next(iter(section.vary), None)
        if key is None:
            return cls(section, None, [Config.model_validate(settings)])
        values = flags.get(key, section.vary[key])
        values = values if isinstance(values, list) else [values]
        return cls(section, key, [Config.model_validate(settings | {key: value}) for value in values])

    def jobs(self) -> list[Job]:
        """A scan runs the methods that its setting has no bearing on only once."""
        return [
            (index, method, seed)
            for index, config in enumerate(self.variants)
            for seed in dict.fromkeys(config.seed)
            for method in dict.fromkeys(config.method)
            if not index or self.depends(method)
        ]

    def depends(self, method: str) -> bool:
        """Whether the setting that varies bears on this method."""
        if self.key == "gamma":
            return method_info(method).searches_gamma
        return self.key is not None and (self.key not in FGR_KEYS or self.key in method_info(method).config_keys)

    def groups(self) -> list[list[Job]]:
        """Jobs that have epochs in common go together. The largest groups come first."""
        groups: dict[Job, list[Job]] = {}
        for index, method, seed in self.jobs():
            family = method_info(method).family if self.variants[index].fgr_start != 0 else method
            groups.setdefault((0 if self.key in FGR_KEYS else index, family, seed), []).append((index, method, seed))
        return sorted(groups.values(), key=len, reverse=True)

    def share(self, index: int, count: int) -> list[Job]:
        """The jobs of worker `index` of `count`. It depends on the plan alone, and not on what is finished."""
        workers: list[list[Job]] = [[] for _ in range(min(count, len(self.jobs())))]
        for group in self.groups():
            min(workers, key=len).extend(group)
        return [job for job in self.jobs() if index < len(workers) and job in workers[index]]

    def work(self, shard: tuple[int, int] | None, output: Path) -> dict[str, Any]:
        """Do the unfinished jobs of `shard`. Returns what is particular to the record of a grid."""
        mine = [] if shard is None else self.share(*shard)
        experiments = [SweepExperiment(config, output) for config in self.variants]  # all are checked before any trains
        for variant, experiment in enumerate(experiments):
            experiment.complete((method, seed) for index, method, seed in mine if index == variant)
        values = [getattr(config, self.key) for config in self.variants] if self.key else []
        runs = []
        for index, method, seed in self.jobs():
            if (results := experiments[index].results(method, seed)) is not None:
                runs.append({"variant": values[index] if self.depends(method) else None, **results})
        config = experiments[0].config.model_dump(exclude=NOT_IN_SWEEPS)
        return {"config": config, "varies": self.key, "variants": values, "planned": len(self.jobs()), "runs": runs}


def _at_smoke_scale(settings: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    smoke = {**settings, **_SMOKE, "fgr_start": min(settings.get("fgr_start") or 0, 1)}
    smoke["gamma"] = Config(gamma=settings.get("gamma", 1)).gamma[:1]
    if settings.get("shifts"):
        smoke["shifts"] = ["gaussian_noise", "jpeg_compression"]
    compare = Config(compare=flags.get("compare", settings.get("compare", []))).compare
    calibrators = [post_hoc_method(name).calibrator for name in compare]
    if any(info is not None and info.needs_images and info.needs_labels for info in calibrators):
        smoke |= {"holdout": 0.4, "max_images": 100}  # to reach the fewest images that they take
    if model := task_class(settings.get("data", "")).miniature_model:
        smoke |= {"model": f"{flags.get('data_root', settings.get('data_root'))}/{model}", "model_args": {}}
    return smoke


def slurm_shard() -> tuple[int, int]:
    """This task's place in its Slurm array; the only one outside an array."""
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return 0, 1
    own, first, last, count = (int(os.environ[f"SLURM_ARRAY_TASK_{key}"]) for key in ("ID", "MIN", "MAX", "COUNT"))
    if last - first + 1 != count:
        raise ValueError("The Slurm array has gaps. Use a plain range such as --array=0-7, or give --shard I N.")
    return own - first, count


class Study:
    """The jobs of one of `STUDIES`. Each result is a file named after all that it depends on."""

    def __init__(self, stored: Mapping[str, Any], scale: Scale, flags: Mapping[str, Any]) -> None:
        settings = dict(stored)
        self.section = Reproduce.model_validate(settings.pop("reproduce"))
        self.module = STUDIES[str(self.section.study)]
        if unused := set(flags) - set(self.module.Settings.model_fields):
            raise ValueError(f"this experiment has no setting {min(unused)}; copy its file to change others")
        scaled = {"paper": {}, "small": self.section.small, "smoke": self.section.smoke}[scale]
        self.settings = self.module.Settings.model_validate(settings | scaled | dict(flags))

    def work(self, shard: tuple[int, int] | None, output: Path) -> dict[str, Any]:
        """Do the unfinished jobs of `shard`. Returns what is particular to the record of a study."""
        jobs = {
            output / "jobs" / f"{self.section.study}-{digest(job)[:16]}.json": job
            for job in self.module.jobs(self.settings)
        }
        mine = [] if shard is None else list(jobs)[shard[0] :: shard[1]]
        for path in tqdm([path for path in mine if not path.exists()], "Jobs", leave=False, disable=None):
            began = time.perf_counter()
            result = self.module.run(self.settings, jobs[path])
            write_json(
                path, "results", result | {"seconds": time.perf_counter() - began, "hardware": hardware(PartialState())}
            )
        runs = [read_json(path, "results") for path in jobs if path.exists()]
        return {"study": self.section.study, "config": self.settings.model_dump(), "planned": len(jobs), "runs": runs}
