"""When to save. On several workers, the chief's clock counts, and anyone's signal."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from kerchive.distributed import WorkerGroup
from kerchive.errors import UsageError
from kerchive.runs.keep import require_count
from kerchive.runs.naming import FilenameTemplate
from kerchive.training.signals import Signals, most_urgent

_LONGEST_UNSAVED_SECONDS = 600
# Asking after every step would slow short steps down.
_POLL_SECONDS = 0.25
_MOST_STEPS_BETWEEN_POLLS = 50


@dataclass(frozen=True)
class Schedule:
    """The arguments `every_steps`, `every_epochs` and `every_seconds`."""

    steps: int | None
    epochs: int | None
    seconds: float | None

    def __post_init__(self) -> None:
        require_count("every_steps", self.steps)
        require_count("every_epochs", self.epochs)
        is_number = isinstance(self.seconds, int | float) and not isinstance(self.seconds, bool)
        if self.seconds is not None and not (is_number and 0 < self.seconds < math.inf):
            raise UsageError(f"every_seconds= takes a positive number, but got {self.seconds!r}.")

    def longest_gap(self, template: FilenameTemplate) -> float | None:
        """The seconds after which to save. With no schedule, a long epoch is saved in between."""
        is_default = not (self.steps or self.epochs or self.seconds)
        return _LONGEST_UNSAVED_SECONDS if is_default and template.suits_any_step else self.seconds

    def is_due_between(self, earlier: int, step: int) -> bool:
        return self.steps is not None and step // self.steps > earlier // self.steps

    def is_due_after(self, epochs: int) -> bool:
        every = self.epochs or (None if self.steps or self.seconds else 1)
        return every is not None and epochs % every == 0


class Due(NamedTuple):
    """What a `Clock` says, the same on all workers."""

    is_time: bool
    # The signal that has come, or 0.
    signal: int


class _Poll(msgspec.Struct):
    """The chief's answer to a poll."""

    due: Due
    steps_until_next: int


class Clock:
    """Says when `every_seconds` have passed or a signal has come. Workers poll for it."""

    def __init__(self, seconds: float | None, workers: WorkerGroup, signals: Signals) -> None:
        self._seconds = seconds or math.inf
        self._workers = workers
        self._signals = signals
        self._polled = time.monotonic()
        self._gap = self._until_poll = 1
        self.restart()

    def restart(self) -> None:
        self._due = time.monotonic() + self._seconds

    def look(self, *, is_writing: bool, now: bool = False) -> Due:
        """Whether it is time to save, and the signal that has come; the same on all workers."""
        if self._workers.size == 1:
            return Due(not is_writing and time.monotonic() >= self._due, self._signals.pending)
        self._until_poll -= 1
        if self._until_poll > 0 and not now:
            return Due(is_time=False, signal=0)

        def decide(pending: list[int]) -> _Poll:
            moment = time.monotonic()
            per_step = (moment - self._polled) / (self._gap - self._until_poll)
            fitting = int(min(_POLL_SECONDS, self._seconds) / max(per_step, 1e-6))
            self._polled = moment
            gap = max(1, min(fitting, 2 * self._gap, _MOST_STEPS_BETWEEN_POLLS))
            return _Poll(Due(not is_writing and moment >= self._due, most_urgent(pending)), gap)

        poll: _Poll = self._workers.poll("train", self._signals.pending, decide, returns=_Poll)
        self._until_poll = self._gap = poll.steps_until_next
        return poll.due
