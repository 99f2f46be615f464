"""A run folder: where it is, whose it is, and where its trainings are kept.

Locks let several commands work in one folder. The system frees them when a process dies.
"""

import functools
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import filelock
import yaml
from accelerate.utils import broadcast_object_list

from fgr_accel._core.files import read_json, read_json_object, stamp, write_json, write_text
from fgr_accel._core.messages import encodable
from fgr_accel.data._tables import data_name
from fgr_accel.experiments import _identity
from fgr_accel.experiments._checks import calibrators_of
from fgr_accel.experiments._methods import METHODS, Method, method_info
from fgr_accel.experiments._task import Task

T = TypeVar("T")
_RECORD, _IN_USE = "run.json", ".in-use-"


class RunFolder:
    """The folder of one config's runs. In a sweep, all such folders keep their trainings in one store.

    Args:
        task: The loaded task.
        sweep: The sweep's folder, if this is part of one.
    """

    def __init__(self, task: Task, sweep: Path | None = None) -> None:
        self.task, config = task, task.config
        sources = {f"source of {info.name}": info.source_digest for info in calibrators_of(config)}
        self._record: dict[str, Any] = {
            "settings": _identity.run_settings(config, task.accelerator.num_processes),
            "digests": task.digests | task.test_digests | {key: value for key, value in sources.items() if value},
            "preprocessing": task.preprocessing and _identity.describe_preprocessing(task.preprocessing),
        }
        self._store = None if sweep is None else sweep / "trained"
        self._run_name = functools.cache(_identity.run_name)
        # Named now, because the source of a user's loss may be edited while this runs.
        self._runs = [self._run_name(method, seed) for method in config.method for seed in config.seed]
        if sweep is None and config.output is not None:
            self.path = Path(config.output).expanduser()
        else:
            self.path = self._find(Path("runs") if sweep is None else sweep / "scored")

    def _find(self, parent: Path) -> Path:
        """The folder in `parent` whose run.json has these settings and data, or else a new one named after them."""
        prefix = re.sub(r"\W+", "_", data_name(self.task.config.data))
        named = parent / f"{prefix}-{_identity.digest(self._record)[:8]}"
        for record in [] if named.exists() else sorted(parent.glob(f"{prefix}-*/{_RECORD}")):
            with suppress(ValueError):  # another run's damaged record is no reason to stop this one
                if not self._changes(read_json(record, "run")):
                    return record.parent
        return named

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

    def _shared_training(self, method: str, gamma: float | None, seed: int, suffix: str = "") -> Path:
        inputs = self.task.digests | {"preprocessing": self._record["preprocessing"]}
        digest = _identity.training_digest(self._record["settings"], inputs, method, gamma)
        return self.shared / f"{self._run_name(method, seed)}-{digest}{suffix}"

    def claim(self, held: ExitStack) -> None:
        """Record the settings in the folder, and mark it as in use until `held` closes.

        A folder is refused if it has runs with other settings, or if a command with others is at work in it.
        """
        if self._check_owner():  # before the lock too, so that a refusal leaves no file behind
            return
        self.path.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.path / ".claim.lock"):
            self._check_owner()
            held.enter_context(_using(self.path))
            write_json(self.path / _RECORD, "run", self._record | {"versions": _identity.versions()})
            config, preprocessing = self.task.config.model_dump(), self.task.preprocessing
            if preprocessing is not None and len(set(preprocessing.input_size[1:])) > 1:
                config["image_size"] = None  # any size would ask for a square
            write_text(self.path / "config.yaml", yaml.safe_dump(stamp("run") | config, sort_keys=False))

    def _check_owner(self) -> bool:
        """Refuse a folder that is taken. Returns whether it holds the finished runs of an earlier format."""
        path = self.path
        if path.is_file():
            raise ValueError(f"{path} is a file. Give a folder as --output.")
        if not (path / _RECORD).exists():
            if any((path / name).exists() for name in ("config.yaml", "results.json")):
                raise ValueError(f"{path} holds files that are not from a run. Give another --output.")
            return False
        changes = "; ".join(self._changes(read_json(path / _RECORD, "run")))
        has_work = any(path.glob("*/*/log.json")) or any(path.glob("*/results.json"))
        is_old = has_work and read_json_object(path / _RECORD)["format_version"] == 1
        if is_old and (changes or not all((path / run / "results.json").exists() for run in self._runs)):
            raise ValueError(
                f"{path} was begun by fgr-accel 0.1.0, whose runs cannot be resumed. Its finished results and "
                "checkpoints still open. Finish it with that version, or give another --output to train again."
            )
        if changes and has_work:
            raise ValueError(
                f"{path} holds another run ({changes}). Give another --output, or go on with that run by "
                f"--config {path / 'config.yaml'}."
            )
        if changes and _is_in_use(path):
            raise ValueError(f"Another run is at work in {path} ({changes}). Give another --output.")
        return is_old

    def _changes(self, stored: Mapping[str, Any]) -> list[str]:
        settings, digests, preprocessing = self._record.values()
        changed = _identity.changed_settings(stored["settings"], settings)
        changes = [f"{key} was {value!r}" for key, value in changed.items()]
        keys = [key for key in digests | stored["digests"] if digests.get(key) != stored["digests"].get(key)]
        changes += [f"the {key} changed" for key in keys]
        before = stored.get("preprocessing")
        if not changes and preprocessing and not (before and before.items() <= preprocessing.items()):
            changes.append("the preprocessing changed")
        return changes


@contextmanager
def exclusive(path: Path, accelerator: Any) -> Iterator[None]:
    """Work on `path` alone. A second command that wants the same work waits, and then finds it done."""
    with ExitStack() as held:
        if accelerator.is_main_process:
            lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
            try:
                held.enter_context(lock.acquire(blocking=False))
            except filelock.Timeout:
                print(encodable(f"Waiting for the other process that is working on {path}"))
                held.enter_context(lock)
        yield


@contextmanager
def _using(folder: Path) -> Iterator[None]:
    """Mark `folder` as in use for the block. Any number of commands can do so at once."""
    mark = folder / f"{_IN_USE}{uuid.uuid4().hex[:8]}"
    try:
        with filelock.FileLock(mark):
            yield
    finally:
        mark.unlink(missing_ok=True)


def _is_in_use(folder: Path) -> bool:
    for mark in folder.glob(f"{_IN_USE}*"):
        try:
            with filelock.FileLock(mark, blocking=False):
                pass  # a command that was killed left this mark
        except filelock.Timeout:
            return True
    return False


def decided_by_main(accelerator: Any, decide: Callable[[], T]) -> T:
    """Call `decide` on the main process. Every process gets its result, or raises its refusal."""
    outcome: list[Any] = [None, None]
    if accelerator.is_main_process:
        try:
            outcome[0] = decide()
        except (OSError, ValueError) as error:
            outcome[1] = str(error)
    result, refusal = broadcast_object_list(outcome)
    if refusal is not None:
        raise ValueError(refusal)
    return result
