"""Atomic writes, and the format stamp that every stored file carries."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

StrPath = str | os.PathLike[str]

# The newest version of each kind of file. A reader opens every version up to this one.
FORMAT_VERSIONS = {
    "calibration": 1,
    "calibrator": 1,
    "decision": 2,
    "features": 1,
    "head": 1,
    "image_digests": 1,
    "metrics": 1,
    "module": 1,
    "onnx": 1,
    "predictions": 1,
    "reference": 2,
    "results": 1,
    "run": 2,
    "sweep": 1,
    "verdict": 2,
}


def could_be_hub_id(source: str) -> bool:
    """Whether it has the form owner/name, and is not plainly a path."""
    return source.count("/") == 1 and not source.startswith((".", "/", "~")) and not source.endswith("/")


@contextmanager
def atomic(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` (a file, or a new folder) only if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield scratch
        os.replace(scratch, path)
    except SafetensorError as error:
        raise failed_write(path, error) from None
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


def failed_write(path: StrPath, error: Exception) -> OSError:
    """safetensors reports a failed write without its path, and not as an OSError."""
    return OSError(f"{path} could not be written ({error}). Check the free space; nothing was replaced.")


def write_text(path: StrPath, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def stamp(kind: str) -> dict[str, Any]:
    return {"format": f"fgr-accel/{kind}", "format_version": FORMAT_VERSIONS[kind]}


def check_stamp(header: Mapping[str, Any], kind: str, path: StrPath) -> None:
    version = str(header.get("format_version"))
    if header.get("format") != stamp(kind)["format"] or not version.isdecimal():
        raise ValueError(f"{path} is not an fgr-accel {kind} file (its format is {header.get('format')!r}).")
    if int(version) > FORMAT_VERSIONS[kind]:
        raise ValueError(
            f"{path} has {kind} format version {version}, but this release reads up to version "
            f"{FORMAT_VERSIONS[kind]}. Upgrade fgr-accel."
        )


def write_json(path: StrPath, kind: str, content: Mapping[str, Any], indent: int | None = 1) -> None:
    write_text(path, json.dumps({**stamp(kind), **content}, indent=indent) + "\n")


def read_json_object(path: StrPath) -> dict[str, Any]:
    """Any JSON file that holds one object, with or without a stamp."""
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is cut off or not JSON ({error}). Copy it again, or remove it.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def read_json(path: StrPath, kind: str) -> dict[str, Any]:
    content = read_json_object(path)
    check_stamp(content, kind, path)
    return {key: value for key, value in content.items() if key not in stamp(kind)}


def write_tensors(path: StrPath, kind: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    header = {key: str(value) for key, value in stamp(kind).items()} | dict(metadata)
    with atomic(path) as scratch:
        scratch.touch()
        usual = scratch.stat().st_mode  # safetensors makes files that only their owner can read
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, scratch, header)
        scratch.chmod(usual)


def read_stamped(path: StrPath, kind: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    """What `write_tensors` wrote. A file of another kind, or of a newer version, is refused."""
    tensors, header = read_tensors(path)
    check_stamp(header, kind, path)
    return tensors, header


def read_tensors(path: StrPath) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the header's metadata of a safetensors file."""
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off or not a safetensors file ({error}). Copy or save it again.") from None
