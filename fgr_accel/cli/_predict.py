"""`fgr-accel predict`."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from fgr_accel._core.image_files import image_files
from fgr_accel._core.rgb import IMAGE_ERRORS
from fgr_accel.cli._imports import add_import_flag
from fgr_accel.cli._runner import add_runner_flags, running
from fgr_accel.hub import Calibrated, Preprocessing, load_calibrated
from fgr_accel.predictions import to_model


def register(commands: Any) -> None:
    parser = commands.add_parser("predict", help="print each image's label with its calibrated confidence")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a calibrated folder, or a Hub id")
    parser.add_argument("images", metavar="IMAGES", nargs="+", help="image files, or folders of them")
    parser.add_argument("--revision", help="of the Hub repository")
    parser.add_argument("--top", type=int, default=1, metavar="K", help="classes to show for each image (default: 1)")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each image")
    add_runner_flags(parser, batch_size=32)
    add_import_flag(parser)
    parser.set_defaults(run=run, shares_work=lambda _: True)


class _Loaded(NamedTuple):
    """A file with the model's input [C, H, W], or else with the reason why it cannot be read."""

    file: Path
    image: Tensor | None
    problem: str = ""


def run(arguments: Namespace) -> None:
    if arguments.top < 1:
        raise ValueError("--top must be at least 1.")
    unreadable = []
    with running(arguments) as runner:
        files = [file for name in arguments.images for file in _files_at(Path(name))]
        model = load_calibrated(arguments.checkpoint, revision=arguments.revision).to(runner.device)
        transform = model.transform
        results = runner.map(
            lambda batch: (_predict(model, batch, arguments.top), [item.problem for item in batch if item.problem]),
            lambda row: _load(files[row], transform),
            range(len(files)),
        )
        for rows, problems in results:
            if runner.processes.is_first:
                unreadable += problems
                for row in rows:
                    print(json.dumps(row) if arguments.json else _as_line(row))
    if unreadable:
        raise ValueError(
            f"{len(unreadable)} file(s) are not readable images and were skipped: {'; '.join(unreadable[:10])}"
        )


def _files_at(path: Path) -> list[Path]:
    found = [path] if path.is_file() else image_files(path)
    if not found:
        raise FileNotFoundError(f"There is no image at {path}.")
    return found


def _load(file: Path, transform: Preprocessing) -> _Loaded:
    try:
        with Image.open(file) as image:
            return _Loaded(file, transform(image))
    except IMAGE_ERRORS as error:
        return _Loaded(file, None, f"{file} ({error})")


def _as_line(row: dict[str, Any]) -> str:
    from fgr_accel.report import printable

    cells = [cell for entry in row["top"] for cell in (entry["label"], f"{entry['confidence']:.1%}")]
    return "\t".join(map(printable, [row["image"], *cells]))


@torch.no_grad()
def _predict(model: Calibrated, batch: list[_Loaded], top: int) -> list[dict[str, Any]]:
    """What is printed for each readable image of the batch."""
    readable = [(item.file, item.image) for item in batch if item.image is not None]
    if not readable:
        return []
    files, inputs = zip(*readable, strict=True)
    images, labels = to_model(torch.stack(inputs), model), model.labels
    extras: dict[str, Tensor] = {}
    if model.calibrator.gives_unfamiliarity:
        output, extras["unfamiliarity"] = model.with_unfamiliarity(images)
    else:
        output = model(images)
    output, extras = output.cpu(), {name: values.cpu() for name, values in extras.items()}
    if (broken := output.isnan().any(1)).any():
        file = files[int(broken.int().argmax())]
        raise ValueError(f"The model gives NaN for {file}. Its weights are damaged, or its training diverged.")
    best = output.exp().topk(min(top, len(labels)))
    rows = []
    for row, (file, probs, classes) in enumerate(zip(files, best.values.tolist(), best.indices.tolist(), strict=True)):
        entries = [{"label": labels[k], "index": k, "confidence": p} for k, p in zip(classes, probs, strict=True)]
        rows.append({"image": str(file), "top": entries} | {name: float(value[row]) for name, value in extras.items()})
    return rows
