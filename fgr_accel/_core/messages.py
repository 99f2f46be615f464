"""Turns a command's errors and warnings into one line each."""

import functools
import io
import sys
import warnings
from collections.abc import Callable

_SPELLED_OUT = str.maketrans({"−": "-", "±": "+-", "×": "x", "→": "->", "γ": "gamma", "λ": "lambda", "Δ": "change in"})


def run_command(command: Callable[[], object]) -> int:
    """Run `command` and return the exit status: 0, or 1 after bad input, which is a ValueError or an OSError.

    Errors and warnings go to standard error. Any other exception is a bug, and keeps its traceback.
    """
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a character of a table or a file name
    print_once = functools.cache(functools.partial(_print_line, "warning"))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_once(str(message))
            command()
    except (ValueError, OSError) as error:
        _print_line("error", error)
        return 1
    return 0


def encodable(text: str) -> str:
    """`text` as standard output can print it. A redirected one on Windows, for example, has no Greek letters."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    spelled = (letter if letter.encode(encoding, "ignore") else letter.translate(_SPELLED_OUT) for letter in text)
    return "".join(spelled).encode(encoding, "backslashreplace").decode(encoding)


def _print_line(kind: str, message: object) -> None:
    print(f"{kind}: {' '.join(str(message).split())}", file=sys.stderr)
