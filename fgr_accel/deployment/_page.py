"""A verdict as one self-contained HTML page, with the most unusual images."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from fgr_accel._core.files import StrPath, write_text
from fgr_accel.data._rgb import to_rgb
from fgr_accel.deployment._check import Verdict

_THUMBNAIL, _MOST_CLASSES = 160, 12


def write_verdict_page(verdict: Verdict, files: Sequence[Path], advice: Sequence[str], path: StrPath) -> None:
    """`files` are the loader's images in order. The page loads nothing and runs no script."""
    import jinja2

    shares = zip(verdict.classes, verdict.reference_shares, verdict.class_shares, strict=True)
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        Path(__file__).with_name("verdict.html.jinja").read_text(encoding="utf-8")
    )
    page = template.render(
        verdict=verdict,
        sentences=str(verdict).splitlines(),
        advice=advice,
        shares=sorted(shares, key=lambda row: -abs(row[2] - row[1]))[:_MOST_CLASSES],
        unusual=[(files[row].name, _thumbnail(files[row])) for row in verdict.unusual],
        to_label=[str(files[row]) for row in verdict.to_label],
    )
    write_text(path, page.encode("utf-8", "backslashreplace").decode("utf-8"))


def _thumbnail(file: Path) -> str:
    with Image.open(file) as image:
        small = to_rgb(image).copy()
    small.thumbnail((_THUMBNAIL, _THUMBNAIL))
    small.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
