"""`fgr-accel predict`."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from fgr_accel._core.image_files import image_files
from fgr_accel._core.rgb import IMAGE_ERRORS
from fgr_accel.hub import Calibrated, load_calibrated
from fgr_accel.predictions import to_model

_BATCH = 32


def register(commands: Any) -> None:
    parser = commands.add_parser("predict", help="print each image's label with its calibrated confidence")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a calibrated folder, or a Hub id")
    parser.add_argument("images", metavar="IMAGES", nargs="+", help="image files, or folders of them")
    parser.add_argument("--revision", help="of the Hub repository")
    parser.add_argument("--top", type=int, default=1, metavar="K", help="classes to show for each image (default: 1)")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each image")
    parser.set_defaults(run=run)


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def run(arguments: Namespace) -> None:
    from fgr_accel.report import printable

    if arguments.top < 1:
        raise ValueError("--top must be at least 1.")
    files = [file for name in arguments.images for file in _files_at(Path(name))]
    model = load_calibrated(arguments.checkpoint, revision=arguments.revision).to(best_device())
    transform, unreadable = model.transform, []
    for start in range(0, len(files), _BATCH):
        batch = []
        for file in files[start : start + _BATCH]:
            try:
                with Image.open(file) as image:
                    batch.append((file, transform(image)))
            except IMAGE_ERRORS as error:
                unreadable.append(f"{file} ({error})")
        for row in _predict(model, batch, arguments.top) if batch else []:
            if arguments.json:
                print(json.dumps(row))
            else:
                cells = [cell for entry in row["top"] for cell in (entry["label"], f"{entry['confidence']:.1%}")]
                print("\t".join(map(printable, [row["image"], *cells])))
    if unreadable:
        raise ValueError(
            f"{len(unreadable)} file(s) are not readable images and were skipped: {'; '.join(unreadable[:10])}"
        )


def _files_at(path: Path) -> list[Path]:
    found = [path] if path.is_file() else image_files(path)
    if not found:
        raise FileNotFoundError(f"There is no image at {path}.")
    return found


@torch.no_grad()
def _predict(model: Calibrated, batch: list[tuple[Path, Tensor]], top: int) -> list[dict[str, Any]]:
    """What is printed for each image of the batch."""
    files, inputs = zip(*batch, strict=True)
    images, labels = to_model(torch.stack(inputs), model), model.labels
    extras: dict[str, Tensor] = {}
    if model.calibrator.gives_unfamiliarity:
        output, extras["unfamiliarity"] = model.with_unfamiliarity(images)
    else:
        output = model(images)
    if (broken := output.isnan().any(1)).any():
        file = files[int(broken.int().argmax())]
        raise ValueError(f"The model gives NaN for {file}. Its weights are damaged, or its training diverged.")
    best = output.exp().topk(min(top, len(labels)))
    rows = []
    for row, (file, probs, classes) in enumerate(zip(files, best.values.tolist(), best.indices.tolist(), strict=True)):
        entries = [{"label": labels[k], "index": k, "confidence": p} for k, p in zip(classes, probs, strict=True)]
        rows.append({"image": str(file), "top": entries} | {name: float(value[row]) for name, value in extras.items()})
    return rows
