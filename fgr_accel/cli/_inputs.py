"""Turns the flags that commands share into a model, images or predictions, and says where a checkpoint went."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fgr_accel._core.limits import MOST_IMAGES
from fgr_accel._core.tasks import mark_multilabel
from fgr_accel._core.text import printable
from fgr_accel.hub import Calibrated, Checkpoint, load_checkpoint
from fgr_accel.hub._save import target_folder, what_serves
from fgr_accel.predictions import Predictions
from fgr_accel.reference._head import Head
from fgr_accel.reference._reference import Reference
from fgr_accel.workflow import open_images
from fgr_accel.workflow._models import as_calibrated, as_checkpoint, choose_device

_MODEL_FLAGS = ("model", "revision", "ema", "image_size", "mean", "std", "crop_pct")
_LOADER_FLAGS = ("batch_size", "workers", "encoding")
_DATA_FLAGS = ("split", "max_images", "class_map", "image_column", "label_column", "domain_column")
_FILE_ONLY_FLAGS = ("scores", "score_columns", "prediction_column", "classes", "true_labels", "sheet")
_FILE_FLAGS = (*_FILE_ONLY_FLAGS, "label_column", "domain_column", "encoding", "task")


def given(arguments: Namespace, *names: str) -> dict[str, Any]:
    """Those of the flags that the command has and that have a value, as keyword arguments."""
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def is_predictions_file(source: str) -> bool:
    """Parquet and safetensors may hold images or weights, so a command's other arguments decide about those."""
    suffixes = {suffix.lower() for suffix in Path(source).suffixes}
    return Path(source).is_file() and bool(
        suffixes & {".csv", ".tsv", ".txt", ".json", ".jsonl", ".xlsx", ".npz", ".npy"}
    )


def open_model(source: str, arguments: Namespace) -> Checkpoint:
    """The checkpoint, on the device that the flags ask for."""
    if is_predictions_file(source) or source.endswith(".parquet"):
        raise ValueError(f"{source} is a file of predictions, and no checkpoint that could run on images.")
    device = choose_device(getattr(arguments, "device", "cpu"), arguments.processes.local_index)
    labels = None
    if arguments.labels is not None:
        from fgr_accel.data._class_files import read_class_names  # it loads pandas

        labels = read_class_names(arguments.labels, arguments.encoding)
    checkpoint = load_checkpoint(source, labels=labels, **given(arguments, *_MODEL_FLAGS))
    if getattr(arguments, "task", None) == "multilabel":
        mark_multilabel(checkpoint.model)
    return as_checkpoint(checkpoint, device)


def open_data(source: Any, model: Any, arguments: Namespace, *, is_main_data: bool = True, **options: Any) -> Any:
    """`open_images` with the flags. Those that describe one data set apply only to the command's main one."""
    for name in given(arguments, *_FILE_ONLY_FLAGS):
        raise ValueError(f"--{name.replace('_', '-')} describes a predictions file. Leave it out with images.")
    flags = given(arguments, *_LOADER_FLAGS, *(_DATA_FLAGS if is_main_data else ()))
    return replace(open_images(source, model, **flags | options), processes=arguments.processes)


def open_traffic(arguments: Namespace, parts: Mapping[str, Any] | None = None) -> tuple[Calibrated, Any, Any, Any]:
    """The model, its reference, the traffic and any labelled images, for `check` and `adapt`.

    With `parts`, the traffic is a loader for each of those sources, by the same names.
    """
    model = as_calibrated(open_model(arguments.checkpoint, arguments))
    Head(model.model)  # it refuses a model without a linear last layer
    options: dict[str, Any] = {"is_main_data": False, "keep_calibrated": True, "max_images": MOST_IMAGES}
    reference, labelled = model.reference, None
    if arguments.reference_data is not None:
        reference = Reference().fit(model, open_data(arguments.reference_data, model, arguments, **options))
    if reference is None:
        raise ValueError(
            f"{arguments.checkpoint} has no reference to compare traffic with. Give --reference-data with labelled "
            "images of the kind that it was made for, or store one with `fgr-accel calibrate --data`."
        )
    if arguments.labelled is not None:
        labelled = open_data(arguments.labelled, model, arguments, no_class=True, **options)
    loaders = {
        name: open_data(source, model, arguments, labelled=False, keep_calibrated=True)
        for name, source in (parts or {"": arguments.traffic}).items()
    }
    return model, reference, loaders if parts else loaders[""], labelled


def open_predictions(path: str, arguments: Namespace, *, quiet: bool = False, **options: Any) -> Predictions:
    """Read a file as the flags say and, unless `quiet`, print the reading that was taken."""
    if Path(path).is_dir() or {".pth", ".pt"} & set(Path(path).suffixes):
        raise ValueError(
            f"{path} is a folder or a checkpoint, which needs images to run on. Give --data. If the file holds logits, "
            "save them with their labels as .npz or .safetensors."
        )
    flags = given(arguments, *_FILE_FLAGS)
    if len(flags.get("classes", ())) == 1:
        flags["classes"] = [name.strip() for name in flags["classes"][0].split(",")]
    predictions = Predictions.load(path, **flags | options)
    if not quiet:
        print(printable(f"{path}: {predictions.reading}"), end="\n\n")
    return predictions


def check_out(out: str | Path, model: Checkpoint | Calibrated) -> None:
    """Refuse now, and not after the work, a folder that the save would refuse."""
    target_folder(Path(out).expanduser(), model.model, model._record)


def save_and_say(model: Calibrated, out: str | Path, arguments: Namespace, fold: bool | None) -> None:
    if arguments.processes.is_first:
        kept = model.save(out, fold=fold)
        print(f"{model.summary()}\n\nWrote {out}. {what_serves(Path(out).expanduser())}")
        if kept is not None:
            print(f"The checkpoint that was there is now in {kept}")
