"""`fgr-accel check`."""

import json
import shlex
from argparse import Namespace
from pathlib import Path

from fgr_accel._core.files import stamp
from fgr_accel._core.text import printable
from fgr_accel.cli._inputs import open_traffic
from fgr_accel.data._to_label import write_to_label
from fgr_accel.deployment import Verdict, check
from fgr_accel.deployment._check import is_empty_folder, named_parts
from fgr_accel.deployment._page import write_verdict_page

_LISTED = 5


def run_check(arguments: Namespace) -> None:
    if arguments.html is not None and Path(arguments.html).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--html must end in .html, so that no other file is replaced; got {arguments.html}.")
    if arguments.to_label is not None and Path(arguments.to_label).exists():
        raise ValueError(f"{arguments.to_label} exists, and may hold your labels. Give a new folder as --to-label.")
    parts = named_parts(arguments.traffic)
    with_images = {name: source for name, source in parts.items() if not is_empty_folder(source)}
    model, reference, traffic, labelled = open_traffic(arguments, with_images or parts)
    verdict = check(model, reference, {**parts, **traffic}, labelled=labelled, min_accuracy=arguments.min_accuracy)
    arguments.status, advice = verdict.status, _advice(verdict, arguments)
    if arguments.to_label is not None:
        if verdict.files is None:
            raise ValueError("--to-label copies files, but these images are in a table. Give folders of images.")
        files = [verdict.files[place] for place in verdict.to_label]
        write_to_label(files, verdict.guesses, verdict.classes, verdict.accuracy, arguments.to_label)
    if arguments.html is not None:
        write_verdict_page(verdict, arguments.html, advice)
    if arguments.json:
        print(json.dumps(stamp("verdict") | verdict.to_dict(), indent=1))
        return
    lines = [*str(verdict).split("\n"), ""]
    if verdict.readable_kind == "images" and verdict.files and verdict.unfamiliar:
        lines += ["The strangest images (--json lists all):", *(f"  {file}" for file in verdict.unfamiliar[:_LISTED])]
    lines += verdict.unreadable[:_LISTED] if verdict.parts else []
    lines += [
        f"Checked {verdict.images:,} of {sum(len(loader.order) for loader in traffic.values()):,} files.",
        *advice,
    ]
    if arguments.html is not None:
        lines.append(f"Wrote {arguments.html}")
    print(*map(printable, lines), sep="\n")


def _advice(verdict: Verdict, arguments: Namespace) -> list[str]:
    advice, labelled = [], arguments.labelled or arguments.to_label
    changed = [name for name, part in verdict.parts.items() if part and part.readable_kind != "unchanged"]
    changed = changed or (arguments.traffic if verdict.readable_kind != "unchanged" else [])
    if arguments.to_label is not None:
        advice.append(
            f"{arguments.to_label} has {len(verdict.to_label)} random images, sorted by the model's guesses. Move its "
            f"mistakes into their true folders, and then give --labelled {shlex.quote(arguments.to_label)}."
        )
    elif changed and labelled is None:
        advice.append("To measure the accuracy, give --to-label FOLDER, and correct the model's guesses on 50 images.")
    if changed and not verdict.reference_is_estimated:
        words = ["fgr-accel", "adapt", arguments.checkpoint, *changed[-3:]]
        for flag, value in (("--labelled", labelled), ("--reference-data", arguments.reference_data)):
            words += [] if value is None else [flag, value]
        advice.append(f"To fit the model to this traffic: {shlex.join([*words, '--out', 'adapted'])}")
    return advice
