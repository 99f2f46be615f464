"""`fgr-accel check`."""

import dataclasses
import json
import shlex
import shutil
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fgr_accel._core.files import atomic, stamp
from fgr_accel.cli._inputs import open_traffic
from fgr_accel.deployment import Verdict, check
from fgr_accel.deployment._page import write_verdict_page

_STATUS = {"unchanged": 0, "class_shares": 3, "images": 4}


def run_check(arguments: Namespace) -> None:
    from fgr_accel._core.text import printable

    if arguments.html is not None and Path(arguments.html).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--html must end in .html, so that no other file is replaced; got {arguments.html}.")
    if arguments.to_label is not None and Path(arguments.to_label).exists():
        raise ValueError(f"{arguments.to_label} exists, and may hold your labels. Give a new folder as --to-label.")
    model, reference, traffic, labelled = open_traffic(arguments)
    verdict = check(model, reference, traffic, labelled=labelled)
    files, advice = traffic.files, _advice(verdict, arguments)
    arguments.status = _STATUS[verdict.kind]
    if arguments.html is not None:
        write_verdict_page(verdict, files, advice, arguments.html)
    if arguments.to_label is not None:
        _copy([files[row] for row in verdict.to_label], Path(arguments.to_label))
    if arguments.json:
        print(json.dumps(_as_json(verdict, files), indent=1))
        return
    lines = [*str(verdict).splitlines(), "", f"Checked {verdict.images:,} of {traffic.total:,} files.", *advice]
    if arguments.html is not None:
        lines.append(f"Wrote {arguments.html}")
    print(*map(printable, lines), sep="\n")


def _advice(verdict: Verdict, arguments: Namespace) -> list[str]:
    advice, labelled = [], arguments.labelled or arguments.to_label
    if arguments.to_label is not None:
        advice.append(
            f"{arguments.to_label} has {len(verdict.to_label)} random images. Sort them into a folder for each class."
        )
    elif verdict.changed and labelled is None:
        advice.append(
            "To measure the accuracy, label 50 random images. --to-label FOLDER copies them, and --labelled FOLDER "
            "reads them once they are sorted."
        )
    if verdict.changed:
        words = ["fgr-accel", "adapt", arguments.checkpoint, *arguments.traffic[:3]]
        for flag, value in (("--labelled", labelled), ("--reference-data", arguments.reference_data)):
            words += [] if value is None else [flag, value]
        advice.append(f"To fit the model to this traffic: {shlex.join([*words, '--out', 'adapted'])}")
    return advice


def _copy(files: Sequence[Path], folder: Path) -> None:
    """A number goes before each name, since files of several folders may share one."""
    with atomic(folder) as scratch:
        scratch.mkdir()
        for number, file in enumerate(files, 1):
            shutil.copyfile(file, scratch / f"{number:02}-{file.name}")


def _as_json(verdict: Verdict, files: Sequence[Path]) -> dict[str, Any]:
    content = {**stamp("verdict"), "changed": verdict.changed, **dataclasses.asdict(verdict)}
    content |= {key: [str(files[row]) for row in content[key]] for key in ("to_label", "unusual")}
    if verdict.measured_accuracy is not None:
        content["measured_accuracy"] = verdict.measured_accuracy._asdict()
    return content
