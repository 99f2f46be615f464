"""Which settings a stored piece of work depends on, so that it is reused exactly when they are the same."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fgr_accel._core.plugins import source_digest
from fgr_accel.experiments._config import Config, keys_where
from fgr_accel.experiments._methods import FGR_KEYS, method_info

# Version 0.1.0 put these keys into every name, so the list never changes. Any other key counts only where it is not at
# its default, so that a new key leaves stored runs valid.
_ALWAYS_IN_NAMES = {
    *("rho", "quality", "scope", "fgr_start"),
    *("data", "image_column", "label_column", "holdout", "max_images", "image_size", "augment", "model", "model_args"),
    *("pretrained", "checkpoint", "freeze_backbone", "gamma", "epochs", "batch_size", "accumulation", "optimizer"),
    *("lr", "weight_decay", "warmup_epochs", "milestones", "clip_norm", "mixed_precision", "shifts", "frost"),
    *("severities", "workers"),
}
_MOST_WORKERS = 256

# Keys of a task's digests that it has only where they apply. They bear on the training, as its data and weights do.
PREPROCESSING, DEEP_IMAGES, LEFT_OUT = "preprocessing", "reading of deep images", "images that the checkpoint has seen"


def run_settings(config: Config, processes: int) -> dict[str, Any]:
    """The settings that name a run folder, as its run.json holds them."""
    settings = config.model_dump(exclude=keys_where(affects="neither") - _ALWAYS_IN_NAMES)
    kept = {key: value for key, value in settings.items() if key in _ALWAYS_IN_NAMES or value != _default(key)}
    return kept | {"processes": processes}


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """The old value of each setting that differs and that affects the results."""
    free = keys_where(affects="neither")
    keys = [key for key in {**old, **new} if key not in free]
    before = {key: old.get(key, _default(key)) for key in keys}
    return {key: value for key, value in before.items() if value != new.get(key, _default(key))}


def _default(key: str) -> Any:
    return Config.model_fields[key].default if key in Config.model_fields else None


def digest(*content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def run_name(method: str, seed: int) -> str:
    """The name of one method and seed. For a user's own loss it changes with the source."""
    if method_info(method).is_plugin:
        method = f"{method.replace(':', '.')}-{source_digest(method)[:8]}"
    return f"{method}-seed{seed}"


def training_name(
    settings: Mapping[str, Any],
    digests: Mapping[str, str],
    method: str,
    gamma: float | None,
    seed: int,
    run: str | None = None,
) -> str:
    """A name for one training, which changes with all that bears on it. `run` is an earlier result of `run_name`."""
    info, method_args = method_info(method), settings.get("method_args", {})
    unused = keys_where(affects="scoring") | {"gamma", "method_args"} | (FGR_KEYS - info.config_keys)
    used = {key: value for key, value in settings.items() if key not in unused}
    inputs: list[Any] = [digests.get("data"), digests.get("weights")]
    inputs += [method_args[name] for name in (info.base, info.penalty, settings.get("penalty")) if name in method_args]
    inputs += [digests[key] for key in (PREPROCESSING, DEEP_IMAGES, LEFT_OUT) if key in digests]
    return f"{run or run_name(method, seed)}-{digest(used, method_args.get(method), inputs, gamma)[:12]}"


def find_stored(path_for: Callable[[dict[str, Any]], Path], settings: dict[str, Any]) -> Path:
    """The path that `path_for` gives these settings, unless the same work is stored under another `workers`.

    That key affects nothing, but version 0.1.0 made it part of the names.
    """
    path = path_for(settings)
    if path.exists() or not path.parent.is_dir():
        return path
    others = (path_for(settings | {"workers": workers}) for workers in range(_MOST_WORKERS + 1))
    return next((other for other in others if other.exists()), path)
