"""Find the runs below a folder, and rank them, for `ls` and for a `Run` on that folder."""

import collections
import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kerchive import locations
from kerchive.display import natural
from kerchive.errors import KerchiveError
from kerchive.runs import direction, directory, history
from kerchive.runs.direction import Mode
from kerchive.runs.directory import RunDirectory, without_abandoned
from kerchive.runs.history import Course, Point
from kerchive.runs.naming import FilenameTemplate

# The folder that `on_change="new"` gives to another experiment, below the first one's.
EXPERIMENT = re.compile(r"run-(\d+)-[0-9a-f]+")
# How deep runs are looked for, as in `runs/a/checkpoints`.
_LEVELS = 2


def find(
    folder: locations.Folder,
    filename: str | None,
    on_error: Callable[[str, KerchiveError], None],
    levels: int = _LEVELS,
) -> dict[str, RunDirectory]:
    """The run in a folder, under the name "", and those below it, by their relative paths.

    Below a run, it looks only at its other experiments. `on_error` hears of what is left out.
    """
    own = RunDirectory(folder, FilenameTemplate(filename)) if filename else None
    own = own or directory.discover(folder)
    found = {"": own} if own is not None and own.names() else {}
    for name in sorted(folder.at.folders() if levels else (), key=natural):
        if name.startswith(".") or ("" in found and not EXPERIMENT.fullmatch(name)):
            continue
        try:
            below = find(folder.below(name), filename, on_error, levels - 1)
        except KerchiveError as error:
            on_error(name, error)
            continue
        found |= {f"{name}/{inner}".rstrip("/"): run for inner, run in below.items()}
    return found


def course_of(name: str, run: RunDirectory) -> Course | None:
    """A run's curves and checkpoints. None if none of its files can be read."""
    saved = run.described(without_abandoned(run.entries()))
    return Course(name, saved, history.read(run, saved[-1])) if saved else None


def common_metric(courses: Iterable[Course]) -> str | None:
    """The metric that most of the runs monitor."""
    votes = collections.Counter(filter(None, (course.monitored() for course in courses)))
    return max(votes, key=votes.__getitem__, default=None)


def common_mode(courses: Iterable[Course], metric: str | None) -> Mode:
    """Which way a metric is better, by the first run that says."""
    return next((mode for c in courses if (mode := c.mode(metric or "")) != "auto"), "auto")


class Standing(NamedTuple):
    """How one run has done."""

    course: Course
    latest: Point | None
    # None if the metric is never a number, or if it is not known which way is better.
    peak: Point | None

    @property
    def is_peak_kept(self) -> bool:
        kept = map(self.course.x, self.course.checkpoints)
        return self.peak is None or self.peak.x in kept


def ranking(courses: Iterable[Course], metric: str | None, mode: Mode) -> list[Standing]:
    """The runs by their best value of a metric, the best first."""
    sign, found = 0 if mode == "auto" else direction.sign(mode), []
    for course in courses:
        points = course.curves.get(metric or "", [])
        numbers = (point for point in points if sign and not math.isnan(point.value))
        peak = min(numbers, key=lambda point: sign * point.value, default=None)
        found.append(Standing(course, points[-1] if points else None, peak))
    return sorted(found, key=lambda run: sign * run.peak.value if run.peak else math.inf)
