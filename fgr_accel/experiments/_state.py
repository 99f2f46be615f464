"""A training's folder: its log, the state to resume from, and the weights of its best epoch."""

import pickle
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn

from fgr_accel._core.files import atomic, failed_write, read_json, read_tensors, write_json, write_tensors

Log = list[dict[str, Any]]
_LOG, _BEST = "log.json", "best.safetensors"


def chosen(log: Log, select: str) -> dict[str, Any]:
    """The entry of the epoch whose weights are scored."""
    if select == "last":
        return log[-1]
    return min(log, key=lambda entry: entry["ece"] if select == "ece" else -entry[select])


def resume(accelerator: Any, folder: Path, start: Path | None) -> dict[str, Any] | None:
    """Load what `folder` holds, and return its log file. An empty one takes over `start`, if that exists."""
    if accelerator.is_main_process and start is not None and start.exists() and not (folder / _LOG).exists():
        stored = read_json(start / _LOG, "run")
        name = f"state-{len(stored['epochs'])}"
        shutil.copytree(start / name, folder / name, dirs_exist_ok=True)
        epochs = [entry | {"shared": True} for entry in stored["epochs"]]
        write_json(folder / _LOG, "run", {"epochs": epochs, "rectifier": None})
    accelerator.wait_for_everyone()
    if not (folder / _LOG).exists():
        return None
    stored = read_json(folder / _LOG, "run")
    state = folder / f"state-{len(stored['epochs'])}"
    try:
        accelerator.load_state(str(state))
    except (EOFError, OSError, RuntimeError, SafetensorError, ValueError, pickle.UnpicklingError) as error:
        raise ValueError(
            f"The state in {state} cannot be loaded ({str(error)[:200]}). Copy it again, or remove {folder} to train "
            "from the start."
        ) from None
    return stored


def save(accelerator: Any, model: nn.Module, folder: Path, log: Log, rectifier: Any, select: str) -> None:
    """The log names the state to resume from, so it is replaced only once that state is whole."""
    state = folder / f"state-{len(log)}"
    try:
        accelerator.save_state(str(state))
    except (RuntimeError, SafetensorError) as error:  # torch.save reports a full disk as the former
        raise failed_write(state, error) from None
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        if select != "last" and chosen(log, select) is log[-1]:
            write_tensors(state / _BEST, "run", copy_weights(model), {})
        elif select != "last":
            shutil.copyfile(folder / f"state-{len(log) - 1}" / _BEST, state / _BEST)
        write_json(folder / _LOG, "run", {"epochs": log, "rectifier": rectifier and rectifier.state_dict()})
        for old in set(folder.glob("state-*")) - {state}:
            shutil.rmtree(old)
    accelerator.wait_for_everyone()


def share(accelerator: Any, folder: Path, start: Path) -> None:
    """Keep a copy of the training as it stands, for the methods that are the same up to here."""
    if accelerator.is_main_process and not start.exists():
        try:
            with atomic(start) as scratch:
                shutil.copytree(folder, scratch)
        except OSError:
            if not start.exists():  # or else another job was faster, with the same content
                raise


def copy_weights(model: nn.Module) -> dict[str, Tensor]:
    return {key: value.to("cpu", copy=True) for key, value in model.state_dict().items()}


def best_weights(folder: Path, log: Log) -> dict[str, Tensor]:
    return read_tensors(folder / f"state-{len(log)}" / _BEST)[0]
