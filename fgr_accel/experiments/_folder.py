"""A run folder: where it is, whose it is, and where its trainings are kept."""

import importlib.metadata
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fgr_accel._core.files import read_json, stamp, write_json, write_text
from fgr_accel._datasets import data_name
from fgr_accel.experiments._identity import default, digest, run_settings, training_name
from fgr_accel.experiments._methods import METHODS, root
from fgr_accel.experiments._setup import Setup


@dataclass
class RunFolder:
    path: Path
    setup: Setup
    settings: dict[str, Any]
    store: Path | None  # where a sweep keeps the trainings of all its run folders

    @classmethod
    def of(cls, setup: Setup, processes: int, sweep: Path | None = None) -> "RunFolder":
        settings = run_settings(setup.config, processes)
        name = re.sub(r"\W+", "_", data_name(setup.config.data)) + f"-{digest(settings, setup.digests)[:8]}"
        if sweep is not None:
            return cls(sweep / "scored" / name, setup, settings, sweep / "trained")
        return cls(Path(setup.config.output or f"runs/{name}").expanduser(), setup, settings, None)

    @property
    def shared(self) -> Path:
        return self.store or self.path / "shared"

    def run(self, method: str, seed: int) -> Path:
        return self.path / f"{method}-seed{seed}"

    def results(self, method: str, seed: int) -> dict[str, Any] | None:
        path = self.run(method, seed) / "results.json"
        return read_json(path, "results") if path.exists() else None

    def training(self, method: str, gamma: float | None, seed: int) -> Path:
        if self.store is not None:
            return self.store / training_name(self.settings, self.setup.digests, method, gamma, seed)
        return self.run(method, seed) / label(method, gamma, seed)

    def common_start(self, method: str, gamma: float | None, seed: int) -> Path | None:
        """Where the epochs before FGR are kept, if another method may want them."""
        config = self.setup.config
        if METHODS[method].perturbs:  # its start is its own
            return None
        alone = self.store is None and sum(root(other) == root(method) for other in config.method) == 1
        if alone or not config.fgr_start or all(other.base != root(method) for other in METHODS.values()):
            return None
        name = training_name(self.settings, self.setup.digests, root(method), gamma, seed)
        return self.shared / f"{name}-epoch{config.fgr_start}"

    def claim(self, accelerator: Any) -> None:
        """Record the settings in the folder. One whose runs were made with others is refused."""
        path, digests = self.path, self.setup.digests
        if path.is_file():
            raise ValueError(f"{path} is a file. Give a folder as --output.")
        if (path / "run.json").exists():
            stored = read_json(path / "run.json", "run")
            old, new = (
                {key: default(key) for key in self.settings | stored["settings"]} | s
                for s in (stored["settings"], self.settings)
            )
            changed = [f"{key} was {value!r}" for key, value in old.items() if new[key] != value]
            changed += [
                f"the {key} changed"
                for key in digests | stored["digests"]
                if digests.get(key) != stored["digests"].get(key)
            ]
            if changed and any(path.glob("*/*/log.json")):
                raise ValueError(f"{path} holds another run ({'; '.join(changed)}). Give another --output.")
        elif any((path / name).exists() for name in ("config.yaml", "results.json")):
            raise ValueError(
                f"{path} holds files that are not from a run and would be replaced. Give another --output."
            )
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            write_json(
                path / "run.json", "run", {"settings": self.settings, "digests": digests, "versions": versions()}
            )
            write_text(
                path / "config.yaml", yaml.safe_dump(stamp("run") | self.setup.config.model_dump(), sort_keys=False)
            )


def label(method: str, gamma: float | None, seed: int) -> str:
    return f"{method}-seed{seed}" + ("" if gamma is None else f"-gamma{gamma:g}")


def versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in ("fgr-accel", "torch", "timm", "accelerate")}
    return found | {"python": platform.python_version()}
