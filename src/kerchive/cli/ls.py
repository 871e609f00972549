"""`kerchive ls`."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime

import click

from kerchive.cli import options, output, runs
from kerchive.display import printable, size
from kerchive.errors import UsageError
from kerchive.reports import Saved, metric_names
from kerchive.runs.keep import Mode, ranked

_PLOT_COLUMNS, _PLOT_ROWS = 60, 6
_MOST_METRICS = 3
_AGES = (("d", 86_400), ("h", 3600), ("min", 60))


def _age(saved: Saved) -> str:
    seconds = max(0, (datetime.now(UTC) - saved.time).total_seconds())
    unit, length = next((pair for pair in _AGES if seconds >= 2 * pair[1]), ("s", 1))
    return f"{seconds // length:.0f} {unit}"


def _plot(points: list[tuple[int, float]]) -> Iterator[str]:
    """The lines of a text plot of a metric against the step."""
    steps, values = zip(*points, strict=True)
    first, last, low, high = steps[0], steps[-1], min(values), max(values)
    grid = [[" "] * _PLOT_COLUMNS for _ in range(_PLOT_ROWS)]
    for step, value in points:
        # Halved, as the span of two large numbers can overflow.
        row = round((high / 2 - value / 2) / (high / 2 - low / 2 or 1) * (_PLOT_ROWS - 1))
        grid[row][round((step - first) / (last - first or 1) * (_PLOT_COLUMNS - 1))] = "*"
    labels = {0: f"{high:.4g}", _PLOT_ROWS - 1: f"{low:.4g}"}
    width = max(map(len, labels.values()))
    yield from (f"{labels.get(n, ''):>{width}} |{''.join(row)}" for n, row in enumerate(grid))
    yield f"{'':{width}} +{'-' * _PLOT_COLUMNS}"
    start = f"step {first:,}"
    yield f"{'':{width}}  {start}{last:>{_PLOT_COLUMNS - len(start)},}"


@click.command()
@runs.arguments
def ls(
    url: str,
    monitor: str | None,
    mode: Mode | None,
    filename: str | None,
    as_json: bool,
    storage: options.Storage,
) -> None:
    """List a run's checkpoints, and plot its metric.

    It reads their headers alone; verify reads all.

    \b
    Examples:
      kerchive ls runs/a
      kerchive ls s3://bucket/run --monitor val_accuracy
    """
    run, checkpoints = runs.find(url, filename, storage)
    metric, direction = runs.criterion(checkpoints, monitor, mode)
    marks = {"latest": checkpoints[-1]}
    try:
        if metric and (best := ranked(checkpoints, metric, direction)):
            marks["best"] = best[0]
    except UsageError:
        # A metric that nobody asked for need not say which way is better.
        if monitor:
            raise
    if as_json:
        listed = [
            runs.as_data(s) | {m: marks.get(m) is s for m in ("latest", "best")}
            for s in checkpoints
        ]
        output.as_json({"run": run.folder.name, "monitor": metric, "checkpoints": listed})
        return
    names = metric_names(checkpoints)
    shown = sorted(names, key=lambda name: name != metric)[:_MOST_METRICS]
    rows = (
        [f"{saved.step:,}", _age(saved), size(saved.nbytes)]
        + [f"{saved.metrics[name]:.4g}" if name in saved.metrics else "" for name in shown]
        + [(", ".join(mark for mark, found in marks.items() if found is saved), "green")]
        for saved in checkpoints
    )
    header = ["Step", "Age", "Size", *(printable(name, 40) for name in shown), ""]
    output.table(header, rows, ">" * (len(header) - 1))
    if others := [name for name in names if name not in shown]:
        output.line(f"Also in --json: {', '.join(others)}")
    points = [(saved.step, saved.metrics.get(metric or "", math.nan)) for saved in checkpoints]
    if len(points := [point for point in points if math.isfinite(point[1])]) > 1:
        output.line()
        output.line((metric or "", "bold"))
        for text in _plot(points):
            output.line(text)
