"""`kerchive ls` and `kerchive prune`."""

import contextlib
import math
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

import click

from kerchive import locations
from kerchive.cli import options, output
from kerchive.display import printable, size
from kerchive.errors import NotFoundError, UsageError
from kerchive.reports import Saved, metric_names
from kerchive.runs import directory
from kerchive.runs.catalogue import Catalogue
from kerchive.runs.retention import Keep, Mode, ranked

_PLOT_COLUMNS, _PLOT_ROWS = 60, 6
_MOST_METRICS = 3
_AGES = (("d", 86_400), ("h", 3600), ("min", 60))


def _of_a_run(command: Callable[..., None]) -> Callable[..., None]:
    for add in (
        options.common,
        click.option(
            "--filename", help="The template of its names, if the folder has several runs."
        ),
        click.option("--mode", type=click.Choice(["min", "max"]), help="Which way is better."),
        click.option("--monitor", metavar="METRIC", help="What says which is best."),
        click.argument("url", metavar="RUN"),
    ):
        command = add(command)
    return command


def _run(
    url: str, filename: str | None, storage: options.Storage, *, abandoned: bool = False
) -> tuple[Catalogue, list[Saved]]:
    folder = locations.Folder(url, storage)
    if filename is None and (found := directory.discover(folder)) is not None:
        filename = found.template.text
    if filename is not None:
        run = Catalogue(url, keep=None, filename=filename, storage_options=folder.options)
        if checkpoints := run.list(abandoned=abandoned):
            return run, checkpoints
    raise NotFoundError(f"There is no checkpoint in {folder.name}. Give the folder of a run.")


def _criterion(
    checkpoints: list[Saved], monitor: str | None, mode: Mode | None
) -> tuple[str | None, Mode]:
    names = metric_names(checkpoints)
    own, own_mode = checkpoints[-1].best_by or (None, "auto")
    if monitor is not None and monitor not in names:
        has = printable(", ".join(names), 400) or "none"
        raise UsageError(f"No checkpoint has the metric {printable(monitor)}. They have: {has}.")
    monitor = monitor or next((n for n in (own, "val_loss", "loss", *names) if n in names), None)
    return monitor, mode or (own_mode if monitor == own else "auto")


def _age(saved: Saved) -> str:
    seconds = max(0, (datetime.now(UTC) - saved.time).total_seconds())
    unit, length = next((pair for pair in _AGES if seconds >= 2 * pair[1]), ("s", 1))
    return f"{seconds // length:.0f} {unit}"


def _as_data(saved: Saved) -> dict[str, Any]:
    facts = {key: getattr(saved, key) for key in ("name", "step", "epoch", "nbytes", "metrics")}
    return facts | {"time": saved.time.isoformat()}


def _plot(points: list[tuple[int, float]]) -> Iterator[str]:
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
@_of_a_run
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
    run, checkpoints = _run(url, filename, storage)
    metric, direction = _criterion(checkpoints, monitor, mode)
    marks, best = {"latest": checkpoints[-1]}, []
    # A metric that nobody asked for need not say which way is better.
    with contextlib.suppress(*() if monitor else (UsageError,)):
        best = ranked(checkpoints, metric, direction) if metric else []
    marks |= {"best": best[0]} if best else {}
    if as_json:
        listed = [
            _as_data(s) | {m: marks.get(m) is s for m in ("latest", "best")} for s in checkpoints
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


@click.command()
@click.option("--last", type=click.IntRange(1), metavar="N", help="Keep the newest N.")
@click.option("--best", type=click.IntRange(1), metavar="N", help="Keep the best N.")
@click.option("--every", type=click.IntRange(1), metavar="N", help="Keep one for each N steps.")
@click.option("--dry-run", "-n", is_flag=True, help="Say what would go, and remove nothing.")
@_of_a_run
def prune(
    url: str,
    last: int | None,
    best: int | None,
    every: int | None,
    dry_run: bool,
    monitor: str | None,
    mode: Mode | None,
    filename: str | None,
    as_json: bool,
    storage: options.Storage,
) -> None:
    """Remove the checkpoints that a rule does not keep.

    It keeps the union of the rules, and the latest. It first checks that those are whole, and never
    touches a damaged file or one that is not the run's.

    \b
    Examples:
      kerchive prune runs/a --last 3 --dry-run
      kerchive prune s3://bucket/run --best 1 --every 10000
    """
    if not (last or best or every):
        raise UsageError("Say what to keep: --last, --best or --every.")
    run, checkpoints = _run(url, filename, storage, abandoned=True)
    metric, direction = _criterion(checkpoints, monitor, mode)
    removed = run.prune(Keep(last, best, every, metric or "val_loss", direction), dry_run=dry_run)
    kept = [saved for saved in checkpoints if saved not in removed]
    if as_json:
        listed = {"removed": list(map(_as_data, removed)), "kept": list(map(_as_data, kept))}
        output.as_json({"run": run.folder.name, "dry_run": dry_run, **listed})
        return
    verb = "Would remove" if dry_run else "Removed"
    for saved in removed:
        output.line(f"{verb} {saved.name}")
    freed = size(sum(saved.nbytes for saved in removed))
    output.line(f"{verb} {len(removed)} of {len(checkpoints)} checkpoints ({freed}).")
