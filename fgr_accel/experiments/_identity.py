"""Which settings a stored piece of work depends on, so that it is reused exactly when they are the same."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from fgr_accel.experiments._config import Config
from fgr_accel.experiments._methods import METHODS

# These may change between two launches into one folder: they add runs, or do not bear on the results.
_FREE = {"method", "seed", "output", "trackers", "push_to_hub", "public", "data_root"}
FGR_KEYS = {"rho", "quality", "scope", "fgr_start", "refresh"}
_SCORING = {"shifts", "severities", "frost", "corrupted", "shift_images", "save_checkpoint", "save_shifted"}
_SCORING |= {"calibrator", "compare"}
# Every other key counts only where it is not at its default, so that a new key leaves stored runs valid.
_ALWAYS = {
    *("rho", "quality", "scope", "fgr_start"),
    *("data", "image_column", "label_column", "holdout", "max_images", "image_size", "augment", "model", "model_args"),
    *("pretrained", "checkpoint", "freeze_backbone", "gamma", "epochs", "batch_size", "accumulation", "optimizer"),
    *("lr", "weight_decay", "warmup_epochs", "milestones", "clip_norm", "mixed_precision", "shifts", "frost"),
    *("severities", "workers"),
}


def run_settings(config: Config, processes: int) -> dict[str, Any]:
    settings = config.model_dump(exclude=_FREE)
    kept = {key: value for key, value in settings.items() if key in _ALWAYS or value != default(key)}
    return kept | {"processes": processes}


def default(key: str) -> Any:
    return Config.model_fields[key].default if key in Config.model_fields else None


def digest(*content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def training_name(
    settings: Mapping[str, Any], digests: Mapping[str, str], method: str, gamma: float | None, seed: int
) -> str:
    """A name for one training, which changes with all that bears on it and with nothing else."""
    unused = _SCORING | {"gamma", "method_args"} | (set() if METHODS[method].base else FGR_KEYS)
    unused |= set() if METHODS[method].filtered else {"rho", "quality"}
    if METHODS[method].perturbs:
        unused |= {"rho", "quality", "fgr_start"}
    own = {key: value for key, value in settings.items() if key not in unused}
    inputs: list[Any] = [digests.get(key) for key in ("data", "weights")]
    given, entry = settings.get("method_args", {}), METHODS[method]
    inputs += [given[name] for name in (entry.base, entry.penalty, settings.get("penalty")) if name in given]
    return f"{method}-seed{seed}-{digest(own, given.get(method), inputs, gamma)[:12]}"
