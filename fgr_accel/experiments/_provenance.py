"""The software and hardware that a result was made with."""

import importlib.metadata
import platform
import re
from pathlib import Path
from typing import Any

import torch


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
