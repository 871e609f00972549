"""End a `fit` on a signal, once its checkpoint is safe and the step after it is noted."""

import sys
import time
from collections.abc import Callable

from kerchive import background
from kerchive.distributed import WorkerGroup
from kerchive.training import signals
from kerchive.training.journal import Journal
from kerchive.training.loops import Loop
from kerchive.training.saver import Saver
from kerchive.training.signals import Signals, Stop


class Stopper:
    """Lets a signal take its course. A resume compares its first step with the one taken here."""

    def __init__(
        self,
        loop: Loop,
        workers: WorkerGroup,
        others: tuple[int, ...],
        saver: Saver,
        journal: Journal | None,
        say: Callable[[str], None],
    ) -> None:
        """`others` are the signals to treat like SIGTERM."""
        self._loop, self._workers = loop, workers
        self._saver, self._journal, self._say = saver, journal, say
        self.signals = Signals(others, loop.is_running, loop.is_waiting_for_data)
        loop.when_gone(self.signals.release)
        self._last_step, self._step_seconds = time.monotonic(), 0.0

    def after_next_step(self, signal: int) -> None:
        """Obey a signal whose checkpoint has just been taken, if possible after one more step."""
        if self.signals.stop is not None:
            return
        loop = self._loop
        has_data = loop.sees_steps and not (loop.workers and loop.workers.death)
        if not self._workers.exchange(has_data and not self.signals.is_repeated, all):
            self.obey(signal)
            return

        def give_up() -> None:
            self._saver.tell_no_one()
            self._report(signal)
            self._before_exit()

        def wait() -> None:
            self._saver.last_failure()

        stop = Stop(signal, self._step_seconds, wait, lambda: self.obey(signal), give_up)
        self.signals.wait_for_step(stop)

    def step_computed(self) -> None:
        now = time.monotonic()
        self._last_step, self._step_seconds = now, now - self._last_step
        self.obey_if_waiting()

    def validation_step_ended(self) -> None:
        # Several workers can only stop together.
        if self._workers.size == 1 and self.signals.stop and self.signals.stop.is_overdue():
            self.obey_if_waiting()

    def obey_if_waiting(self) -> None:
        if self.signals.stop is not None:
            self.obey(self.signals.stop.signal)

    def obey(self, signal: int) -> None:
        """Wait for the checkpoint, and then let a signal take its course."""
        self.signals.stop_waiting()
        self._report(signal)
        self.signals.obey(signal, self._before_exit)

    def _report(self, signal: int) -> None:
        self._saver.wait()
        what = f"step {self._saver.step} on {signals.name_of(signal)}"
        if self._saver.error is None:
            self._say(f"Saved {what}.")
        else:
            failure = f"kerchive: Could not save {what}: {self._saver.error}"
            print(failure, file=sys.stderr, flush=True)

    def _before_exit(self) -> None:
        # Other runs of this process may be writing.
        background.finish_all()
        if self._journal is not None:
            self._journal.close(wait=True)
        if self._loop.workers is not None:
            self._loop.workers.kill()
        self._workers.before_exit()
