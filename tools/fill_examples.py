"""Runs the Python examples of the manual, and writes what each prints into the block below it."""

import builtins
import contextlib
import functools
import io
import re
import tempfile
from pathlib import Path

import torch

from fgr_accel._core.files import write_text

DOCS = Path(__file__).parent.parent / "docs"
EXAMPLE = re.compile(r"(```python\n(.*?)```\n)(?:\n```text\n(.*?)```\n)?", re.DOTALL)


def outputs(page: str) -> list[str]:
    """What each example prints itself. A page's examples run in order, from the seed 0, in an empty folder."""
    printed, names = [], {"__name__": "example"}
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for _, code, _ in EXAMPLE.findall(page):
            stream = io.StringIO()
            names["print"] = functools.partial(builtins.print, file=stream)
            exec(code, names)
            printed.append(shortened(stream.getvalue()))
    return printed


def shortened(text: str) -> str:
    return re.sub(r"-?\d+\.\d{5,}(?:e-?\d+)?", lambda number: f"{float(number[0]):.4g}", text)


def filled(page: str) -> str:
    printed = iter(outputs(page))

    def block(match: re.Match) -> str:
        text = next(printed)
        return f"{match[1]}\n```text\n{text}```\n" if text else match[1]

    return EXAMPLE.sub(block, page)


if __name__ == "__main__":
    for path in DOCS.glob("**/*.md"):
        write_text(path, filled(path.read_text(encoding="utf-8")))
