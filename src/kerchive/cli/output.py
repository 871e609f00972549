"""Print for people or for scripts. Whatever a file or a user wrote stays plain text."""

import enum
import functools
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from kerchive.display import printable

if TYPE_CHECKING:
    from rich.console import Console

# Text, or text and its style.
Cell = str | tuple[str, str]

_LONGEST = 4000
# A script should get each row on one line.
_PIPE_WIDTH = 10_000
_FLAGS = {
    r"(?<=pass: )trusted=\[(.*?)\]": lambda found: "--trust " + found[1].replace(", ", " --trust "),
    r", run_code=True": " --run-code",
    r"run_code=True": "--run-code",
    r"overwrite=True": "--overwrite",
    r"compile=False": "--deploy",
    r'into="(\w+)"': r"--into \1",
    r'mode="(min|max)"': r"--mode \1",
    r"custom_objects=(\{.*\}|)": "--trust with the module that defines it",
    r"\bstorage_options\b": "--storage-option",
    r"\b(last|best|every|format|into|mode)=(?=[ ,.])": r"--\1",
}


class Exit(enum.IntEnum):
    """The exit codes."""

    DONE = 0
    CHECK_FAILED = 1
    USAGE = 2
    FAILED = 3
    INTERRUPTED = 130
    CLOSED_PIPE = 141


class ReaderGone(Exception):
    """The pipe was closed. Unlike BrokenPipeError, this gets past click's exit with 1."""


@functools.cache
def _console() -> "Console":
    from rich.console import Console

    is_piped = not sys.stdout.isatty() and "COLUMNS" not in os.environ
    return Console(
        width=_PIPE_WIDTH if is_piped else None,
        color_system=None if os.environ.get("NO_COLOR") else "auto",
        markup=False,
        emoji=False,
        highlight=False,
    )


def _write(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        raise ReaderGone from None


def width() -> int:
    """The number of columns that a line may take."""
    return _console().width


def _span(cell: Cell) -> tuple[str, str]:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return printable(text, _LONGEST), style


def line(text: Cell = "") -> None:
    table(("",), [[text]])


def verbatim(lines: Iterable[str]) -> None:
    """Print lines whole and unwrapped, with each control character spelled out."""
    _write("".join(f"{printable(text, sys.maxsize)}\n" for text in lines))


def table(header: Sequence[str], rows: Iterable[Sequence[Cell]], aligned: str = "") -> None:
    """Print a table. In `aligned`, ">" marks a column of numbers, and "|" one not to narrow."""
    from rich.segment import Segment, Segments

    from kerchive.cli import layout

    titles: list[Sequence[Cell]] = [[(title, "bold") for title in header]] if any(header) else []
    cells = [list(map(_span, row)) for row in (*titles, *rows)]
    console = _console()
    segments = (
        Segment(text, console.get_style(style) if style else None)
        for spans in layout.table(cells, aligned.ljust(len(header)), console.width)
        for text, style in (*spans, ("\n", ""))
    )
    with console.capture() as captured:
        console.print(Segments(segments), crop=False)
    _write(captured.get())


def _plain(value: Any) -> Any:
    """A value as JSON can hold it: with no NaN, and only text for keys."""
    if getattr(value, "size", None) == 0 and hasattr(value, "tolist"):
        return []  # It may still have millions of rows.
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    names = getattr(value, "__dataclass_fields__", getattr(value, "__struct_fields__", None))
    return {name: _plain(getattr(value, name)) for name in names} if names else str(value)


def as_json(value: Any) -> None:
    _write(json.dumps(_plain(value), indent=2) + "\n")


def complain(kind: str, message: object) -> None:
    """Print an error or a warning, with the API's arguments spelled as flags."""
    text = str(message)
    for argument, flag in _FLAGS.items():
        text = re.sub(argument, flag, text)  # type: ignore[call-overload]
    lines = "\n".join(printable(part, _LONGEST) for part in text.split("\n"))
    print(f"kerchive: {kind}: {lines}", file=sys.stderr)
