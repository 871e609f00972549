"""Plot a metric of runs in characters."""

import itertools
import math
from collections.abc import Iterator, Mapping

from kerchive.runs.history import Point

_COLUMNS, _ROWS = 60, 8
_OVERLAP = "#"


def lines(
    curves: Mapping[str, list[Point]], marks: list[tuple[float, str]], unit: str, width: int
) -> Iterator[str]:
    """A plot of each curve in its own character, with `marks` on the axis. Empty if too short."""
    finite = {s: [p for p in points if math.isfinite(p.value)] for s, points in curves.items()}
    values = [point.value for points in finite.values() for point in points]
    if len(values) < 2:
        return
    xs = [x for x, _ in itertools.chain(marks, *curves.values())]
    first, last, low, high = min(xs), max(xs), min(values), max(values)
    labels = {0: f"{high:.4g}", _ROWS - 1: f"{low:.4g}"}
    margin = max(map(len, labels.values()))
    columns = max(20, min(_COLUMNS, width - margin - 2))

    def column(x: float) -> int:
        return round((x - first) / (last - first or 1) * (columns - 1))

    grid = [[" "] * columns for _ in range(_ROWS)]
    for symbol, points in finite.items():
        for x, value in points:
            # Halved, as the span of two large numbers can overflow.
            row = grid[round((high / 2 - value / 2) / (high / 2 - low / 2 or 1) * (_ROWS - 1))]
            row[column(x)] = symbol if row[column(x)] in (" ", symbol) else _OVERLAP
    axis = ["-"] * columns
    for x, symbol in marks:
        axis[column(x)] = symbol
    for number, row in enumerate(grid):
        yield f"{labels.get(number, ''):>{margin}} |{''.join(row)}".rstrip()
    yield f"{'':{margin}} +{''.join(axis)}"
    start = f"{unit} {position(first)}"
    yield f"{'':{margin}}  {start} {position(last):>{max(0, columns - len(start) - 1)}}"


def position(x: float) -> str:
    """A step or an epoch in words."""
    return f"{x:,.1f}".removesuffix(".0")
