"""Runs the jobs of a study. Each result is a file named after all that it depends on."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate import PartialState
from tqdm.auto import tqdm

from fgr_accel._core.files import read_json, write_json
from fgr_accel._papers._plan import Reproduce, Scale
from fgr_accel._papers._studies import STUDIES
from fgr_accel.experiments import digest, hardware


class Study:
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
