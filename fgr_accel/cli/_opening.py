"""Opens the checkpoint that a command names, and checks the folder that it will write to."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from fgr_accel._core.tasks import mark_multilabel
from fgr_accel.calibrators._storage import FILE_NAME
from fgr_accel.cli._images import preprocessing_for
from fgr_accel.cli._runner import Runner
from fgr_accel.data._class_files import read_class_names
from fgr_accel.hub import Checkpoint, load_checkpoint
from fgr_accel.hub._calibrated import served_model
from fgr_accel.hub._folders import restore_if_interrupted
from fgr_accel.hub._layout import CONFIG, WEIGHTS
from fgr_accel.hub._model_libraries import library_of


def open_checkpoint(source: str, arguments: Namespace) -> Checkpoint:
    """The checkpoint on the CPU. Its preprocessing is known."""
    if Path(source).suffix.lower() in (".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".parquet", ".npz", ".npy"):
        raise ValueError(f"{source} is a file of predictions, and no checkpoint that could run on images.")
    labels = read_class_names(arguments.labels) if arguments.labels else None
    checkpoint = load_checkpoint(
        source, model=arguments.model, labels=labels, ema=not arguments.no_ema, revision=arguments.revision
    )
    preprocessing_for(checkpoint, source)
    if getattr(arguments, "task", None) == "multilabel":
        mark_multilabel(checkpoint.model)
    return checkpoint


def open_served(source: str, arguments: Namespace, runner: Runner) -> tuple[Checkpoint, Any]:
    """The checkpoint, and its `Calibrated` on the runner's device. A plain checkpoint's has no calibrator."""
    checkpoint = open_checkpoint(source, arguments)
    return checkpoint, served_model(checkpoint).to(runner.device)


def check_out(out: Path, checkpoint: Checkpoint) -> None:
    """Refuse a folder that holds a model which is neither this one nor a calibrated checkpoint."""
    if out.is_file() or out.suffix == ".safetensors":
        raise ValueError(f"For a checkpoint, --out is a folder; got {out}.")
    restore_if_interrupted(out)
    taken = any((out / name).exists() for name in (CONFIG, WEIGHTS))
    if taken and not is_in_place(out, checkpoint) and not (out / FILE_NAME).exists():
        raise ValueError(f"{out} holds another model or config, which would be replaced. Give another --out.")


def is_in_place(out: Path, checkpoint: Checkpoint) -> bool:
    return checkpoint.folder is not None and out.resolve() == checkpoint.folder.resolve()


def base_model_of(source: str) -> dict[str, str]:
    """The card's metadata for a checkpoint that is made from `source`."""
    return {} if Path(source).expanduser().exists() else {"base_model": source}


def say_written(out: Path, kept: Path | None, model: Any, *, folded: bool) -> None:
    """Say what became of the folder's old checkpoint, and who will apply the calibrator."""
    print(f"\nWrote {out}")
    if kept is not None:
        print(f"It held other weights. That checkpoint is now in {kept}")
    if not folded:
        print(
            f"Plain {library_of(model)} and transformers.pipeline serve it without its calibrator. Load it "
            "with fgr_accel.load_calibrated, or give --fold."
        )
