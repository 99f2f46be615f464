"""`fgr-accel predict`."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from fgr_accel._core.image_files import image_files
from fgr_accel.hub import load_calibrated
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
    files = []
    for path in map(Path, arguments.images):
        found = image_files(path) if path.is_dir() else [path] * path.is_file()
        if not found:
            raise FileNotFoundError(f"There is no image at {path}.")
        files += found
    model = load_calibrated(arguments.checkpoint, revision=arguments.revision).to(best_device())
    labels, unreadable, watching = model.labels, [], model.calibrator.gives_unfamiliarity
    for start in range(0, len(files), _BATCH):
        batch = {}
        for index, file in enumerate(files[start : start + _BATCH]):
            try:
                with Image.open(file) as image:
                    batch[index, file] = model.transform(image)
            except (OSError, Image.DecompressionBombError):
                unreadable.append(str(file))
        if not batch:
            continue
        with torch.no_grad():
            images = to_model(torch.stack(list(batch.values())), model)
            output, scores = model.with_unfamiliarity(images) if watching else (model(images), torch.zeros(len(images)))
        best = output.exp().topk(min(arguments.top, len(labels)))
        for (_, file), probs, classes, score in zip(
            batch, best.values.tolist(), best.indices.tolist(), scores.tolist(), strict=True
        ):
            top = [{"label": labels[k], "index": k, "confidence": p} for k, p in zip(classes, probs, strict=True)]
            cells = [str(file), *(cell for entry in top for cell in (entry["label"], f"{entry['confidence']:.1%}"))]
            row = {"image": str(file), "top": top} | ({"unfamiliarity": score} if watching else {})
            print(json.dumps(row) if arguments.json else "\t".join(map(printable, cells)))
    if unreadable:
        raise ValueError(f"{len(unreadable)} file(s) are not readable images and were skipped: {unreadable[:10]}")
