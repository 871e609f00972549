"""`kerchive ls`."""

import collections
import contextlib
import math
import string
from datetime import UTC, datetime
from typing import Any

import click

from kerchive import stores
from kerchive.cli import options, output, runs, text_plot
from kerchive.cli.output import Cell
from kerchive.display import printable, size
from kerchive.errors import NotFoundError, UsageError
from kerchive.reports import Saved, metric_names
from kerchive.runs import comparison, direction, history, picture
from kerchive.runs.direction import Mode
from kerchive.runs.directory import RunDirectory
from kerchive.runs.history import Course

_MOST_METRICS = 3
# The width of the step, the age, the size and the marks.
_OTHER_COLUMNS = 38
_AGES = (("d", 86_400), ("h", 3600), ("min", 60))


@click.command()
@click.option("--plot", metavar="FILE", help="Draw the curves into a .png, .svg, .pdf or .jpg.")
@runs.arguments
def ls(
    url: str,
    plot: str | None,
    monitor: str | None,
    mode: Mode | None,
    filename: str | None,
    as_json: bool,
    storage: options.Storage,
) -> None:
    """List a run's checkpoints and plot its metric, or compare the runs in a folder.

    It reads their headers, and the history in the newest; verify reads all.

    \b
    Examples:
      kerchive ls runs/a
      kerchive ls runs --plot runs.png
      kerchive ls s3://bucket/run --monitor val_accuracy
    """
    format = (plot or "").rpartition(".")[2].lower()
    if plot is not None and format not in picture.FORMATS:
        raise UsageError(f"--plot takes a file that ends in .{', .'.join(picture.FORMATS)}.")
    found = runs.find_all(url, filename, storage)
    courses = history.on_one_axis(
        [
            Course(name or run.folder.name, saved, history.read(run.directory, saved[-1]))
            for name, (run, saved) in found.items()
        ]
    )
    metric = _metric(courses, monitor)
    # One run's best is the one that `prune --best` keeps.
    is_one = list(found) == [""]
    by = runs.criterion(courses[0].checkpoints, None) if is_one and not monitor else metric
    if mode and by:
        # The plot shows what --mode is about.
        metric = by
    mode = mode or comparison.common_mode(courses, by)
    if monitor:
        direction.of_saved(monitor, mode, ())
    best = {c.name: saved for c in courses if (saved := c.best(by, mode))}
    if plot is not None:
        if metric is None:
            raise UsageError("No checkpoint has a metric to plot. Give metrics= to Run.save.")
        _write(picture.draw(courses, metric, picture.Best(by, best), format), plot)
    if as_json:
        listed = [
            _as_data(run.folder.name, c.checkpoints, by, best.get(c.name))
            for (run, _), c in zip(found.values(), courses, strict=True)
        ]
        output.as_json(listed[0] if is_one else {"monitor": metric, "runs": listed})
    elif is_one:
        _show_run(courses[0], metric, by, best.get(courses[0].name))
        _show_bases(found[""][0].directory, courses[0].checkpoints)
    else:
        _show_runs(courses, metric, mode)
    for note in dict.fromkeys(note for course in courses for note in course.history.notes):
        output.complain("warning", note)


def _metric(courses: list[Course], monitor: str | None) -> str | None:
    """The metric to plot: the one that was asked for, or the one that most runs monitor."""
    names = list(dict.fromkeys(name for course in courses for name in course.curves))
    runs.require_metric(monitor, names)
    return monitor or comparison.common_metric(courses)


def _write(content: bytes, url: str) -> None:
    with stores.address(url, None).publish(len(content), overwrite=True, durable=False) as sink:
        sink.write(memoryview(content))


def _as_data(name: str, checkpoints: list[Saved], metric: str | None, best: Saved | None) -> Any:
    listed = [
        runs.as_data(saved) | {"latest": saved is checkpoints[-1], "best": saved is best}
        for saved in checkpoints
    ]
    return {"run": name, "monitor": metric, "checkpoints": listed}


def _age(saved: Saved) -> str:
    seconds = max(0, (datetime.now(UTC) - saved.time).total_seconds())
    unit, length = next((pair for pair in _AGES if seconds >= 2 * pair[1]), ("s", 1))
    return f"{seconds // length:.0f} {unit}"


def _show_run(course: Course, metric: str | None, best_by: str | None, best: Saved | None) -> None:
    checkpoints = course.checkpoints
    marks = {"latest": checkpoints[-1], "best": best}
    names = metric_names(checkpoints)
    shown = sorted(names, key=lambda name: (name != metric, name != best_by))[:_MOST_METRICS]
    while shown[1:] and _OTHER_COLUMNS + sum(max(len(n), 9) + 2 for n in shown) > output.width():
        shown.pop()
    rows = (
        [f"{saved.step:,}", _age(saved), size(saved.nbytes)]
        + [f"{saved.metrics[name]:.4g}" if name in saved.metrics else "" for name in shown]
        + [(", ".join(mark for mark, found in marks.items() if found is saved), "green")]
        for saved in checkpoints
    )
    header = ["Step", "Age", "Size", *(printable(name, 40) for name in shown), ""]
    output.table(header, rows, ">" * (len(header) - 1) + "|")
    if others := [name for name in names if name not in shown]:
        output.line(f"Also in --json: {', '.join(others)}")
    on_axis = [(course.x(saved), "^") for saved in checkpoints]
    key = "^ a kept checkpoint"
    if best is not None:
        on_axis.append((course.x(best), "B"))
        key += f", B the best of them by {best_by}"
    _show_plot(metric, {"*": course}, on_axis, key)


def _show_bases(directory: RunDirectory, checkpoints: list[Saved]) -> None:
    """A line for each file that the checkpoints of an incremental run share."""
    counts = collections.Counter(name for saved in checkpoints for name in saved.bases)
    for name, count in sorted(counts.items()):
        needed = f"{count} of {len(checkpoints)} checkpoints need the base {printable(name)}"
        try:
            with contextlib.closing(directory.file(name).open()) as reader:
                output.line(f"{needed} ({size(reader.size)}).")
        except NotFoundError:
            output.line((f"{needed}, which is missing.", "red"))


def _show_runs(courses: list[Course], metric: str | None, mode: Mode) -> None:
    """A row for each run, the best first, and one plot of them all."""
    is_ranked, ranking = mode != "auto", comparison.ranking(courses, metric, mode)
    symbols = dict(zip((run.course for run in ranking), string.ascii_lowercase, strict=False))
    rows: list[list[Cell]] = []
    for run in ranking:
        course, latest = run.course, run.course.checkpoints[-1]
        row: list[Cell] = [symbols.get(course, ""), course.name, f"{latest.step:,}", _age(latest)]
        row += str(len(course.checkpoints)), f"{run.latest.value:.4g}" if run.latest else ""
        if run.peak:
            row += f"{run.peak.value:.4g}", text_plot.position(run.peak.x)
            row.append("" if run.is_peak_kept else "not kept")
        rows.append(row)
    header = ["", "Run", "Step", "Age", "Kept", printable(metric or "", 40)]
    header += ("Best", courses[0].unit.title(), "") if is_ranked else ()
    output.table(header, rows, "| >>>>>>|"[: len(header)])
    if metric and not is_ranked:
        output.line(f"To rank them by {metric}, give --mode min or --mode max.")
    if is_ranked and not all(course.history.curves for course in courses):
        output.line("Of a run with no history, only the kept checkpoints count.")
    plotted = {symbol: course for course, symbol in symbols.items()}
    _show_plot(metric, plotted, [], "Each letter is a run, and # is where they meet.")


def _show_plot(
    metric: str | None, courses: dict[str, Course], marks: list[tuple[float, str]], key: str
) -> None:
    curves = {symbol: course.curves.get(metric or "", []) for symbol, course in courses.items()}
    unit = next(iter(courses.values())).unit
    if lines := list(text_plot.lines(curves, marks, unit, output.width())):
        output.line()
        output.line((metric or "", "bold"))
        for text in *lines, key:
            output.line(text)
    for symbol, points in curves.items():
        if faulty := [x for x, value in points if not math.isfinite(value)]:
            where = f" in {courses[symbol].name}" if len(courses) > 1 else ""
            first = text_plot.position(faulty[0])
            output.line((f"{metric}{where} is not finite, first at {unit} {first}.", "red"))
