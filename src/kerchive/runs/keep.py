"""`Keep`, the rule for which checkpoints stay. It touches no file."""

import math
import numbers
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from kerchive.errors import UsageError
from kerchive.reports import Saved

Mode = Literal["auto", "min", "max"]

_LOWER = re.compile(r"loss|err|crossentropy|hinge|perplexity|divergence|(?:^|_)r?m[as][pl]?e$")
_HIGHER = re.compile(r"acc|auc|precision|recall|f1|f_?beta|iou|io_u|dice|r2|score|reward")


def require_count(name: str, value: Any) -> None:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is not None and not (is_whole and value >= 1):
        raise UsageError(f"{name}= takes a whole number from 1 up, but got {value!r}.")


def sign_of(monitor: str, mode: str) -> int:
    """1 if the metric is better when low, and -1 if when high."""
    if mode not in ("auto", "min", "max"):
        raise UsageError(f'mode= takes "min", "max" or "auto", but got {mode!r}.')
    if not isinstance(monitor, str):
        raise UsageError(f"monitor= takes the name of a metric, but got {monitor!r}.")
    if mode == "min" or (mode == "auto" and _LOWER.search(monitor.lower())):
        return 1
    if mode == "max" or _HIGHER.search(monitor.lower()):
        return -1
    raise UsageError(f'Is {monitor!r} better when low or when high? Pass mode="min" or mode="max".')


def ranked(checkpoints: Iterable[Saved], monitor: str, mode: Mode) -> list[Saved]:
    """The checkpoints that have a number for a metric, best first, and the earlier of equals."""
    sign = sign_of(monitor, mode)
    rated = [c for c in checkpoints if not math.isnan(c.metrics.get(monitor, math.nan))]
    return sorted(rated, key=lambda c: (sign * c.metrics[monitor], c.step))


@dataclass(frozen=True)
class Keep:
    """Keep the union of these, and always the latest, which a run resumes from.

    Args:
        last: The newest so many.
        best: The best so many by `monitor`.
        every: The first at or after each multiple of this many steps.
        monitor: The name of a metric.
        mode: Whether that is better when low ("min") or high ("max"). "auto" goes by its name.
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
        sign_of(self.monitor, self.mode if self.best or self.mode != "auto" else "min")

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
