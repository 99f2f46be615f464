"""What stored work was made from: its settings, by which it is reused, and its software and hardware."""

import hashlib
import importlib.metadata
import json
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fgr_accel._core.plugins import source_digest
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.experiments._config import Config, keys_where
from fgr_accel.experiments._methods import FGR_KEYS, method_info


def run_settings(config: Config, processes: int) -> dict[str, Any]:
    """The settings that bear on a run's results, as its run.json holds them."""
    return config.model_dump(exclude=keys_where(affects="neither")) | {"processes": processes}


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """The old value of each of the `new` settings that differs. One that `old` lacks was at its default."""
    defaults = {key: field.default for key, field in Config.model_fields.items()}
    before = {key: old.get(key, defaults.get(key)) for key in new}
    return {key: value for key, value in before.items() if value != new[key]}


def describe_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    """The data config as JSON holds it, and what it does not say: the order of the channels."""
    impulses = preprocessing.normalise(255 * torch.eye(preprocessing.channels)[:, :, None, None])
    return json.loads(json.dumps(preprocessing.data_config)) | {"channels": impulses.argmax(0).flatten().tolist()}


def digest(*content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def run_name(method: str, seed: int) -> str:
    """The name of one method and seed. For a user's own loss it changes with the source."""
    if plugin := method_info(method).plugin:
        method = f"{method.replace(':', '.')}-{source_digest(plugin)[:8]}"
    return f"{method}-seed{seed}"


def training_digest(settings: Mapping[str, Any], digests: Mapping[str, str], method: str, gamma: float | None) -> str:
    """A hash that changes with all that bears on one training. A key at its default does not count."""
    info, method_args = method_info(method), settings["method_args"]
    unused = keys_where(affects="scoring") | {"gamma", "method_args"} | (FGR_KEYS - info.config_keys)
    used = {key: settings[key] for key in changed_settings({}, settings) if key not in unused}
    arguments = [method_args.get(name) for name in (info.settings_name, info.base, info.penalty, settings["penalty"])]
    return digest(used, arguments, digests, gamma)[:12]


def versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in ("fgr-accel", "torch", "timm", "accelerate")}
    return found | {"python": platform.python_version()}


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def hardware(accelerator: Any) -> str:
    if accelerator.device.type == "cuda":
        return f"{accelerator.num_processes} × {device_name(accelerator.device)}"
    if accelerator.device.type != "cpu":
        return accelerator.device.type
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    threads = torch.get_num_threads() * accelerator.num_processes
    return f"{threads} {'thread' if threads == 1 else 'threads'} of {name[1] if name else platform.machine()}"
