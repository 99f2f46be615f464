"""A run folder: where it is, whose it is, and where its trainings are kept."""

import json
import re
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import filelock
import yaml

from fgr_accel._core.files import read_json, stamp, write_json, write_text
from fgr_accel.data._tables import data_name
from fgr_accel.experiments._checks import calibrators_of
from fgr_accel.experiments._first_release import is_from_first_release
from fgr_accel.experiments._identity import (
    changed_settings,
    digest,
    find_stored,
    run_name,
    run_settings,
    training_name,
)
from fgr_accel.experiments._locks import is_in_use, using
from fgr_accel.experiments._method_info import Method
from fgr_accel.experiments._methods import METHODS, method_info
from fgr_accel.experiments._provenance import versions
from fgr_accel.experiments._task import Task

_RECORD = "run.json"


class RunFolder:
    """The folder of one config's runs. In a sweep, all such folders keep their trainings in one store.

    Args:
        task: The loaded task.
        sweep: The sweep's folder, if this is part of one.
    """

    def __init__(self, task: Task, sweep: Path | None = None) -> None:
        self.task, config = task, task.config
        self.settings = run_settings(config, task.accelerator.num_processes)
        sources = {f"source of {info.name}": info.source_digest for info in calibrators_of(config)}
        self.digests = task.digests | {key: value for key, value in sources.items() if value is not None}
        self._store = None if sweep is None else sweep / "trained"
        self._run_names: dict[tuple[str, int], str] = {}
        for method in config.method:  # now, because the source of a user's loss may be edited while this runs
            self._run_names |= {(method, seed): run_name(method, seed) for seed in config.seed}

        self._prefix = re.sub(r"\W+", "_", data_name(config.data))
        self._named_by_user = sweep is None and config.output is not None
        if self._named_by_user:
            self.path = Path(str(config.output)).expanduser()
        else:
            parent = Path("runs") if sweep is None else sweep / "scored"
            self.path = find_stored(
                lambda own: parent / f"{self._prefix}-{digest(own, self.digests)[:8]}", self.settings
            )

    @property
    def shared(self) -> Path:
        """The folder for what several runs can use."""
        return self._store or self.path / "shared"

    def run(self, method: str, seed: int) -> Path:
        return self.path / self._run_name(method, seed)

    def results(self, method: str, seed: int) -> dict[str, Any] | None:
        """A run's results.json, or None if the run is not finished."""
        path = self.run(method, seed) / "results.json"
        return read_json(path, "results") if path.exists() else None

    def training_label(self, method: str, gamma: float | None, seed: int) -> str:
        name = self._run_name(method, seed)
        return name if gamma is None else f"{name}-gamma{gamma:g}"

    def training(self, method: str, gamma: float | None, seed: int) -> Path:
        if self._store is None:
            return self.run(method, seed) / self.training_label(method, gamma, seed)
        return self._shared_training(method, gamma, seed)

    def common_start(self, method: Method, gamma: float | None, seed: int) -> Path | None:
        """Where the epochs before `fgr_start` are kept, if another method may want them."""
        config = self.task.config
        candidates = METHODS.values() if self._store is not None else map(method_info, set(config.method))
        relatives = [other for other in candidates if other.family == method.family]
        if len(relatives) < 2 or not config.fgr_start:
            return None
        return self._shared_training(method.family, gamma, seed, suffix=f"-epoch{config.fgr_start}")

    def _run_name(self, method: str, seed: int) -> str:
        return self._run_names.get((method, seed)) or run_name(method, seed)

    def _shared_training(self, method: str, gamma: float | None, seed: int, suffix: str = "") -> Path:
        def path_for(settings: dict[str, Any]) -> Path:
            name = training_name(settings, self.digests, method, gamma, seed, self._run_name(method, seed))
            return self.shared / (name + suffix)

        return find_stored(path_for, self.settings)

    def claim(self, held: ExitStack) -> None:
        """Record the settings in the folder, and mark it as in use until `held` closes.

        A folder is refused if it has runs with other settings, or if a command with others is at work in it.
        """
        self._refuse_wrong_runs_of_first_release()
        self._refuse_if_taken()  # before the lock too, so that a refusal leaves no file behind
        self.path.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.path / ".claim.lock"):
            self._refuse_if_taken()
            held.enter_context(using(self.path))
            record = {"settings": self.settings, "digests": self.digests, "preprocessing": self._preprocessing()}
            write_json(self.path / _RECORD, "run", record | {"versions": versions()})
            write_text(self.path / "config.yaml", yaml.safe_dump(stamp("run") | self._config(), sort_keys=False))

    def _preprocessing(self) -> Any:
        """The task's data config, as it reads back from JSON."""
        preprocessing = self.task.preprocessing
        return None if preprocessing is None else json.loads(json.dumps(preprocessing.data_config))

    def _config(self) -> dict[str, Any]:
        """Settings that give this run again."""
        config, preprocessing = self.task.config.model_dump(), self.task.preprocessing
        if preprocessing is not None and len(set(preprocessing.input_size[1:])) > 1:
            config["image_size"] = None  # any size would ask for a square
        return config

    def _refuse_if_taken(self) -> None:
        path = self.path
        if path.is_file():
            raise ValueError(f"{path} is a file. Give a folder as --output.")
        has_files = any((path / name).exists() for name in ("config.yaml", "results.json"))
        if not (path / _RECORD).exists():
            if has_files:
                raise ValueError(
                    f"{path} holds files that are not from a run and would be replaced. Give another --output."
                )
            return
        changes = "; ".join(self._changes(read_json(path / _RECORD, "run")))
        if changes and self._has_work(path):
            raise ValueError(f"{path} holds another run ({changes}). Give another --output.")
        if changes and is_in_use(path):
            raise ValueError(f"Another run is at work in {path} ({changes}). Give another --output.")

    def _has_work(self, path: Path) -> bool:
        return any(path.glob("*/*/log.json")) or any(path.glob("*/results.json"))

    def _changes(self, stored: Mapping[str, Any]) -> list[str]:
        changes = [f"{key} was {value!r}" for key, value in changed_settings(stored["settings"], self.settings).items()]
        for key in self.digests | stored["digests"]:
            if self.digests.get(key) != stored["digests"].get(key):
                changes.append(f"the {key} changed")
        if not changes and not is_from_first_release(stored) and stored["preprocessing"] != self._preprocessing():
            changes.append("the preprocessing changed")
        return changes

    def _refuse_wrong_runs_of_first_release(self) -> None:
        """Such a run may lie beside this folder, since a folder that is named after the settings has a new name now."""
        folders = [self.path] if self._named_by_user else sorted(self.path.parent.glob(f"{self._prefix}-*"))
        faults = self.task.faults
        for folder in folders:
            if not (folder / _RECORD).is_file() or not self._has_work(folder):
                continue
            stored = read_json(folder / _RECORD, "run")
            if not is_from_first_release(stored) or stored["digests"].get("weights") != self.digests.get("weights"):
                continue
            if not faults.is_same_command(stored["settings"], self.settings):
                continue
            if reasons := faults.of_run(stored, self.digests):
                raise ValueError(
                    f"The results in {folder} are wrong, because fgr-accel 0.1.0 {' and '.join(reasons)}. Move that "
                    "folder away, or give another --output, to train again."
                )
            if folder != self.path and stored["digests"]["data"] != self.digests["data"]:
                warnings.warn(
                    f"{folder} has these settings but other data, so it is not reused. If the files are the same, "
                    "fgr-accel 0.1.0 listed them wrongly, and its results are wrong too.",
                    stacklevel=2,
                )
