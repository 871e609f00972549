"""`Keep`, the rule for which checkpoints stay. It touches no file."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kerchive.errors import UsageError
from kerchive.reports import Saved
from kerchive.runs import direction
from kerchive.runs.direction import Mode


def require_count(name: str, value: Any) -> None:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is not None and not (is_whole and value >= 1):
        raise UsageError(f"{name}= takes a whole number from 1 up, but got {value!r}.")


def ranked(checkpoints: list[Saved], monitor: str, mode: Mode) -> list[Saved]:
    """The checkpoints that have a number for a metric, best first, and the earlier of equals."""
    rated = [c for c in checkpoints if not math.isnan(c.metrics.get(monitor, math.nan))]
    if not rated:
        return []
    sign = direction.sign(direction.of_saved(monitor, mode, checkpoints))
    return sorted(rated, key=lambda c: (sign * c.metrics[monitor], c.step))


@dataclass(frozen=True)
class Keep:
    """Keep the union of these, and always the latest, which a run resumes from.

    Args:
        last: How many of the newest to keep.
        best: How many of the best to keep, by `monitor`.
        every: The first at or after each multiple of this many steps.
        monitor: The name of a metric.
        mode: Whether that is better when low ("min") or high ("max"). "auto" asks the
            metric, or else goes by its name, and raises where that leaves doubt.

    Examples:
        >>> run = kerchive.Run("run", keep=kerchive.Keep(last=1, best=1, monitor="loss"))
        >>> for step, loss in enumerate([0.9, 0.2, 0.5, 0.4]):
        ...     report = run.save(step, model, metrics={"loss": loss})
        >>> run.steps()
        [1, 3]

    Which way is better:
        Here, and for `Checkpoint(best=)` and `Run.best`, the first of these to answer decides:

        - `mode`, or the mode of another callback that monitors the metric, such as Keras 3's
          `EarlyStopping`.
        - The metric object, in the model or in `state=`. Your class can set `_direction` to `"up"`
          or `"down"`, as Keras's do.
        - The words of that object's name: `Mean(name="loss_box")` is better when low.
        - Without an object, the last word of the name, ignoring endings such as `_macro` and
          `_at_5`: `val_error_head_accuracy` is better when high.

        If doubt is left, as with `neg_loss`, a `UsageError` asks for `mode`. Each checkpoint
        records the answer, so the command line agrees without Keras. NaN is never best. With
        `best`, a callback that saves by steps or seconds also saves after each epoch that has the
        metric.
    """

    last: int | None = None
    best: int | None = None
    every: int | None = None
    monitor: str = "val_loss"
    mode: Mode = "auto"

    def __post_init__(self) -> None:
        require_count("last", self.last or None)
        require_count("best", self.best or None)
        require_count("every", self.every)
        if not (self.last or self.best or self.every):
            raise UsageError("Keep needs last=, best= or every=. To keep all, pass keep=None.")
        direction.check(self.monitor, self.mode)

    def select(self, checkpoints: Iterable[Saved]) -> list[Saved]:
        """The checkpoints that stay, oldest first."""
        ordered = sorted(checkpoints, key=lambda c: (c.step, c.time))
        # A step that was saved again under another name counts once.
        ordered = list({c.step: c for c in ordered}.values())
        steps = {c.step for c in ordered[-(self.last or 1) :]}
        if self.best:
            steps.update(c.step for c in ranked(ordered, self.monitor, self.mode)[: self.best])
        if self.every:
            firsts = {c.step // self.every: c.step for c in reversed(ordered)}
            steps.update(step for multiples, step in firsts.items() if multiples or not step)
        return [c for c in ordered if c.step in steps]
