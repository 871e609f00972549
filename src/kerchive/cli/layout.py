"""Lay text out in columns, without ever breaking a word."""

import re
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

# A line is a list of texts, each with its style.
Span = tuple[str, str]

_GAP = 2
_NARROWEST = 12


def wrapped(text: str, width: int, hang: str = "") -> list[str]:
    """Lines that keep the text's indent, and add `hang` to it after the first.

    A name that is wider than a line is cut after a separator.
    """
    if cell_len(text) <= width:
        return [text]
    indent = text[: len(text) - len(text.lstrip(" "))]
    lines, indent = [indent], indent + hang
    for word in re.findall(r"\S+ *", text):
        pieces = [word]
        # Each pattern cuts only what the one before has left too wide.
        for cut in r"(?<=/)", r"(?<=[.,])", r"(?<=[_-])":
            pieces = [
                part
                for piece in pieces
                for part in (re.split(cut, piece) if _is_wider(indent + piece, width) else [piece])
            ]
        for piece in pieces:
            if lines[-1].strip() and _is_wider(lines[-1] + piece, width):
                lines.append(indent)
            lines[-1] += piece
    return [line.rstrip() for line in lines]


def _is_wider(text: str, width: int) -> bool:
    return cell_len(text.rstrip()) > width


def _widths(rows: Sequence[Sequence[Span]], aligned: str, width: int) -> list[int]:
    """Each column's width: that of its widest cell, less what the widest columns must give up."""
    widths = [
        max((cell_len(row[n][0]) for row in rows if n < len(row)), default=0)
        for n in range(len(aligned))
    ]
    flexible = [n for n, how in enumerate(aligned) if how == " "]
    for _ in range(sum(widths) + _GAP * (len(widths) - 1) - width if flexible else 0):
        widest = max(flexible, key=widths.__getitem__)
        widths[widest] -= widths[widest] > _NARROWEST
    return widths


def table(rows: Sequence[Sequence[Span]], aligned: str, width: int) -> Iterator[list[Span]]:
    """The lines of a table. A cell that is too wide shifts the others, or takes more lines."""
    widths = _widths(rows, aligned, width)
    # Where the columns cannot fit at all, a long line is clearer than numbers out of place.
    width = max(width, sum(widths) + _GAP * (len(widths) - 1))
    for row in rows:
        line: list[Span] = []
        used = 0
        for n, (text, style) in enumerate(row):
            if not text:
                continue
            start = sum(widths[:n]) + _GAP * n
            start += widths[n] - cell_len(text) if aligned[n] == ">" else 0
            earliest = used + _GAP if line else 0
            rest = [cell_len(cell) for cell, _ in row[n:] if cell]
            latest = width - sum(rest) - _GAP * (len(rest) - 1)
            if earliest <= latest and (rest[1:] or start < earliest):
                start = max(earliest, min(start, latest))
            elif start < earliest:
                yield line
                line, used = [], 0
            hang = "  " if rest[1:] else ""
            for number, part in enumerate(wrapped(text, max(width - start, _NARROWEST), hang)):
                if number:
                    yield line
                    line, used = [], 0
                line += (" " * (start - used), ""), (part, style)
                used = start + cell_len(part)
        yield line
