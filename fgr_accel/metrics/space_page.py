"""The Gradio page that the three Spaces in spaces/ share. Only `launch` needs Gradio."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from fgr_accel.metrics._full_scores import ace
from fgr_accel.metrics._top_label import ece
from fgr_accel.metrics._tpcr import tpcr

_MOST_CHARACTERS = 2_000_000


class Field(NamedTuple):
    """A text box, with the rows that it starts with."""

    name: str
    hint: str
    example: str


class Page(NamedTuple):
    metric: Callable[..., float]
    fields: tuple[Field, Field]
    has_bins: bool = True


_SCORES_HINT = "One row a line, with a score for each class"
_SCORES_AND_LABELS = (
    Field("Predictions", _SCORES_HINT, "0.9, 0.1\n0.2, 0.8\n0.6, 0.4\n0.45, 0.55"),
    Field("References", "The true class of each row, counted from 0, one a line", "0\n1\n1\n1"),
)
_BEFORE_AND_AFTER = (
    Field("Before", _SCORES_HINT, "0.6, 0.4\n0.3, 0.7"),
    Field("After", "The same rows after calibration", "0.45, 0.55\n0.4, 0.6"),
)
PAGES = {
    "ece": Page(ece, _SCORES_AND_LABELS),
    "ace": Page(ace, _SCORES_AND_LABELS),
    "tpcr": Page(tpcr, _BEFORE_AND_AFTER, has_bins=False),
}
EXAMPLE_BINS = 2  # as in the cards, whose examples have four rows


def compute(name: str, first: str, second: str, from_logits: bool, bins: int | None = None) -> str:
    """What the page shows for the text of its two boxes: the metric, or what is wrong with the input."""
    page = PAGES[name]
    options = {"bins": bins} if page.has_bins else {}
    try:
        rows = [_numbers(text, field.name) for text, field in zip((first, second), page.fields, strict=True)]
        return f"{name.upper()} = {page.metric(*rows, from_logits=from_logits, **options):.6g}"
    except ValueError as error:
        return f"Error: {error}"


def _numbers(text: str, name: str) -> list[list[float]]:
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"{name} has over {_MOST_CHARACTERS:,} characters. For that many rows, use the Python code.")
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            row = [float(cell) for cell in re.findall(r"[^\s,;\[\]]+", line)]
        except ValueError:
            raise ValueError(f"Line {number} of {name} holds something other than numbers.") from None
        if row:
            rows.append(row)
    return rows


def launch(name: str, card: Path) -> None:
    """Serve the page of the metric `name`, with the text of its `card` below the form."""
    import gradio
    from huggingface_hub import SpaceCard

    page = PAGES[name]
    introduction, heading, rest = SpaceCard.load(card).text.partition("\n## ")
    with gradio.Blocks(title=name.upper(), analytics_enabled=False) as blocks:
        gradio.Markdown(introduction)
        with gradio.Row():
            inputs: list[Any] = [
                gradio.Textbox(field.example, label=field.name, info=field.hint, lines=5) for field in page.fields
            ]
        with gradio.Row():
            inputs.append(gradio.Checkbox(label="The scores are logits"))
            if page.has_bins:
                inputs.append(gradio.Number(EXAMPLE_BINS, label="Bins", info="15 is usual for real data", precision=0))
        button = gradio.Button("Compute", variant="primary")
        result = gradio.Textbox(label="Result", interactive=False)  # a text box never renders a visitor's input
        button.click(lambda *values: compute(name, *values), inputs, result, api_name="compute")
        gradio.Markdown(heading + rest)
    blocks.launch()
