"""The course of a run's metrics: the history in its newest checkpoint, and those that it keeps."""

import contextlib
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kerchive.display import on_one_line
from kerchive.errors import KerchiveError, UsageError
from kerchive.formats.native import ArchiveFile
from kerchive.reports import Saved, metric_names
from kerchive.runs import direction
from kerchive.runs.direction import Mode
from kerchive.runs.directory import RunDirectory
from kerchive.runs.keep import ranked
from kerchive.snapshot import paths
from kerchive.snapshot.codec import Decoder

_FIT = f"{paths.OWN_STATE}fit"


class Point(NamedTuple):
    """A metric's value, after so many epochs or steps."""

    x: float
    value: float


@dataclass
class History:
    """What Keras's `History` callback had logged when a checkpoint was saved."""

    # Each metric's values, after so many epochs.
    curves: dict[str, list[Point]] = field(default_factory=dict)
    # The epoch at step 0, and the steps in each epoch, if that is one whole number.
    first_epoch: int = 0
    epoch_steps: int | None = None
    # The metrics that callbacks such as EarlyStopping watch, and which way each is better.
    monitors: dict[str, Mode] = field(default_factory=dict)
    # Why a curve is missing.
    notes: list[str] = field(default_factory=list)


def read(directory: RunDirectory, saved: Saved) -> History:
    """The history in a checkpoint. It is empty unless a `fit` saved that after an epoch."""
    try:
        with contextlib.closing(ArchiveFile(directory.file(saved.name))) as file:
            values = file.manifest.state.values
            held = [p for p in values if p.startswith(paths.OWN_STATE) and p.endswith("/@History")]
            if not held or _FIT not in values:
                return History()
            decode = Decoder(lambda path: file.read([path])[0]).decode
            return _history(decode(values[held[-1]]), decode(values[_FIT]))
    except (KerchiveError, LookupError, TypeError, AttributeError, ValueError) as error:
        return History(notes=[f"The history in {saved.name} is unreadable: {on_one_line(error)}"])


def _history(logged: dict[str, Any], fit: dict[str, Any]) -> History:
    watching = sorted(fit["callbacks"], key=lambda each: not each["identity"][2].startswith("val_"))
    found = History(monitors={each["identity"][2]: each.get("mode", "auto") for each in watching})
    phase, validated = fit.get("phase", {}), fit.get("validated", ())
    curves = joined(phase.get("earlier", {}), logged, validated, phase.get("epoch_offset", 0))
    found.curves = {name: [Point(*pair) for pair in pairs] for name, pairs in curves.items()}
    found.notes = [
        f"The history does not say in which epochs {name} was logged."
        for name, values in logged.get("history", {}).items()
        if name not in curves and _are_numbers(values)
    ]
    if epochs := {int(point.x) for points in found.curves.values() for point in points}:
        steps, rest = divmod(fit["position"]["step"] - fit["position"]["batch"], len(epochs))
        found.first_epoch, found.epoch_steps = min(epochs) - 1, None if rest else steps or None
    return found


def joined(
    earlier: Mapping[str, list[list[float]]],
    logged: Mapping[str, Any],
    validated: Sequence[int],
    offset: int,
) -> dict[str, list[list[float]]]:
    """Each metric's pairs of an epoch and a value: those of earlier phases, and then a `fit`'s.

    `logged` has the attributes of that `fit`'s `History`, and `validated` its epochs that ended in
    a validation. `offset` is added to its epochs.
    """
    curves, epochs = dict(earlier), [int(epoch) + 1 for epoch in logged.get("epoch", ())]
    for name, values in logged.get("history", {}).items():
        at = validated if len(values) != len(epochs) and name.startswith("val_") else epochs
        if len(at) == len(values) and _are_numbers(values):
            own = [[offset + epoch, float(value)] for epoch, value in zip(at, values, strict=True)]
            curves[name] = [*curves.get(name, ()), *own]
    return curves


def _are_numbers(values: list[Any]) -> bool:
    return all(isinstance(v, numbers.Real) or getattr(v, "shape", None) == () for v in values)


class Course:
    """A run's curves and its checkpoints, along one axis: epochs if it has a history, or steps."""

    def __init__(
        self, name: str, checkpoints: list[Saved], history: History, *, by_step: bool = False
    ) -> None:
        self.name, self.checkpoints, self.history = name, checkpoints, history
        self.unit = "epoch" if history.curves and not by_step else "step"
        self.curves: dict[str, list[Point]] = {}
        for metric in metric_names(checkpoints):
            rated = (saved for saved in checkpoints if metric in saved.metrics)
            self.curves[metric] = [Point(self.x(saved), saved.metrics[metric]) for saved in rated]
        for metric, points in history.curves.items():
            if self.unit == "epoch":
                self.curves[metric] = points
            elif steps := history.epoch_steps:
                self.curves[metric] = [
                    Point((x - history.first_epoch) * steps, v) for x, v in points
                ]

    def x(self, saved: Saved) -> float:
        """Where a checkpoint lies on the axis. One from the middle of an epoch is at a fraction."""
        if self.unit == "step":
            return saved.step
        if steps := self.history.epoch_steps:
            exact = self.history.first_epoch + saved.step / steps
            if math.ceil(exact) == saved.epoch:
                return exact
        return saved.epoch or 0

    def monitored(self) -> str | None:
        """The metric that the run keeps its best by, or that a callback watches, or the loss."""
        own = (self.checkpoints[-1].best_by or ("",))[0]
        liked = (own, *self.history.monitors, "val_loss", "loss", *self.curves)
        return next((name for name in liked if name in self.curves), None)

    def mode(self, metric: str) -> Mode:
        """Which way a metric is better. "auto" if neither the run nor the name says."""
        if recorded := direction.recorded(metric, self.checkpoints):
            return recorded
        watched = self.history.monitors.get(metric, "auto")
        return watched if watched != "auto" else direction.by_name(metric) or "auto"

    def best(self, metric: str | None, mode: Mode | None = None) -> Saved | None:
        """The best checkpoint. None if none is rated, or if nothing says which way is better."""
        with contextlib.suppress(UsageError):
            if metric and (order := ranked(self.checkpoints, metric, mode or self.mode(metric))):
                return order[0]
        return None


def on_one_axis(courses: list[Course]) -> list[Course]:
    """The courses, all by step unless all are by epoch."""
    if all(course.unit == "epoch" for course in courses):
        return courses
    return [Course(c.name, c.checkpoints, c.history, by_step=True) for c in courses]
