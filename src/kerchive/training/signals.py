"""SIGTERM, Ctrl-C and the user's other signals, held back until a checkpoint is safe."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from kerchive import threads
from kerchive.errors import UsageError

# How long a step may wait for its batch after a signal, before the step before it is saved.
_PATIENCE_SECONDS = 5.0
_POLL_SECONDS = 0.05
_INTERRUPTED = b"\nkerchive: Saving after this step. Press Ctrl-C again to stop at once.\n"


class DataStalled(SystemExit):
    """Ends a wait for a batch that may never come. No loader's `except Exception` catches it."""


def checked(given: Any) -> tuple[int, ...]:
    """The numbers of the signals that `signals=` names."""
    items = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    found = [getattr(signal, item, None) if isinstance(item, str) else item for item in items]
    fixed = {getattr(signal, name, None) for name in ("SIGKILL", "SIGSTOP", "SIGCHLD")}
    if not all(isinstance(n, int) and n in signal.valid_signals() - fixed for n in found):
        raise UsageError(
            "signals= takes signals that a process can handle, such as [signal.SIGUSR1], but got "
            f"{given!r}."
        )
    return tuple(int(number) for number in found)  # type: ignore[arg-type]


def name_of(number: int) -> str:
    with contextlib.suppress(ValueError):
        return "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
    return f"signal {number}"


def most_urgent(numbers: Iterable[int]) -> int:
    """Of signals that have come, the one to act on. 0 stands for none."""
    return max(numbers, key=lambda number: (bool(number), number != signal.SIGINT), default=0)


@dataclass(eq=False)
class Stop:
    """A signal whose checkpoint has been taken, and that waits for one more step."""

    signal: int
    # How long the step before took.
    step_seconds: float
    # Waits for the checkpoint, on any thread.
    wait_for_write: Callable[[], None]
    # Lets the signal take its course, on the training thread.
    obey: Callable[[], None]
    # Says the last words on another thread, if the training thread is stuck.
    give_up: Callable[[], None]
    since: float = field(default_factory=time.monotonic)
    # Whoever takes this sees to the exit.
    claim: threading.Lock = field(default_factory=threading.Lock)

    def is_overdue(self, *, in_step: bool = False) -> bool:
        patience = 3 * (_PATIENCE_SECONDS + self.step_seconds) if in_step else _PATIENCE_SECONDS
        return time.monotonic() - self.since >= patience


class Signals:
    """The handlers of one `fit`. On any thread but the main one, Python allows none."""

    def __init__(
        self,
        others: Iterable[int],
        is_training: Callable[[], bool],
        is_waiting_for_data: Callable[[], bool],
    ) -> None:
        self.pending = 0
        # Whether a second signal has come, which asks for an exit as soon as the work is safe.
        self.is_repeated = False
        self.stop: Stop | None = None
        self._is_reminder = False
        self._is_training, self._is_waiting_for_data = is_training, is_waiting_for_data
        self._process = os.getpid()
        self._earlier: dict[int, Any] = {}
        for number in dict.fromkeys([signal.SIGTERM, signal.SIGINT, *others]):
            earlier: Any = signal.getsignal(number)
            while isinstance(stale := getattr(earlier, "__self__", None), Signals):
                if stale._is_training():
                    break
                earlier = stale._earlier[number]
            if _is_main_thread() and (earlier is not signal.SIG_IGN or number in others):
                self._earlier[number] = earlier
                signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process or not self._is_training():
            # A forked data loader, or a `fit` that has ended in an exception.
            self.release()
            signal.raise_signal(number)
        elif self._is_reminder:
            self._is_reminder = False
            if self.stop is not None:
                self.stop.obey()
            elif self.pending and self._is_waiting_for_data():
                raise DataStalled(128 + self.pending)
        elif number == signal.SIGINT and self.pending:
            if self.pending == signal.SIGINT:
                self.pending = 0
            self._call_earlier(number, frame)
        elif number == signal.SIGINT:
            self.pending = number
            with contextlib.suppress(OSError):
                os.write(2, _INTERRUPTED)
        elif self.pending in (0, signal.SIGINT):
            self.pending = number
            threads.try_start(self._remind, "kerchive-signal")
        else:
            self.is_repeated = True

    def _remind(self) -> None:
        """Send the signal again from time to time, as only its handler can end a wait for data."""
        while True:
            time.sleep(_PATIENCE_SECONDS)
            if not self.pending or signal.getsignal(self.pending) != self._handle:
                return
            if self.stop is None and self._is_waiting_for_data():
                self._call_handler(self.pending)

    def _call_handler(self, number: int) -> None:
        """Have the training thread run the handler, also if it is waiting."""
        if hasattr(signal, "pthread_kill") and signal.getsignal(number) == self._handle:
            self._is_reminder = True
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    def wait_for_step(self, stop: Stop) -> None:
        """Let a signal wait for one more step, unless that stalls or a second signal comes."""
        self.stop = stop
        threads.try_start(lambda: self._watch(stop), "kerchive-signal")

    def _watch(self, stop: Stop) -> None:
        while not (self.is_repeated or stop.is_overdue(in_step=not self._is_waiting_for_data())):
            time.sleep(_POLL_SECONDS)
            if self.stop is not stop or not self._is_training():
                return
        # The handler may interrupt code that holds a lock, and so must not wait for the write.
        stop.wait_for_write()
        if self.stop is stop:
            self._call_handler(stop.signal)
        time.sleep(_PATIENCE_SECONDS)
        # TensorFlow waits for its data where no handler runs. Ctrl-C must not end a notebook.
        if stop.signal != signal.SIGINT and stop.claim.acquire(blocking=False):
            stop.give_up()
            # Only the main thread may call `signal.signal`.
            ctypes.pythonapi.PyOS_setsig(stop.signal, ctypes.c_void_p(int(signal.SIG_DFL)))
            signal.raise_signal(stop.signal)
            os._exit(128 + stop.signal)

    def stop_waiting(self) -> None:
        """Take the exit over from `_watch`. If that has begun it, this waits for the end."""
        stop, self.stop = self.stop, None
        if stop is not None:
            stop.claim.acquire()

    def _call_earlier(self, number: int, frame: FrameType | None) -> None:
        if callable(earlier := self._earlier.get(number)):
            earlier(number, frame)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    def release(self) -> None:
        for number, earlier in self._earlier.items():
            if _is_main_thread() and signal.getsignal(number) == self._handle:
                # None stands for a handler that was not set from Python.
                signal.signal(number, earlier or signal.SIG_DFL)

    def pass_on(self) -> None:
        """Training has ended in another way, so a signal that was held back takes its course."""
        self.stop_waiting()
        self.release()
        number, self.pending = self.pending, 0
        if number and not (number == signal.SIGINT and sys.exception()):
            signal.raise_signal(number)

    def obey(self, number: int, before_exit: Callable[[], None]) -> None:
        """Do what the signal asks. It returns only if the user's handler of Ctrl-C does."""
        if number == signal.SIGINT and self.pending in (0, number):
            self.pending = 0
            self._call_earlier(number, sys._getframe())
            return
        number, self.pending = most_urgent([number, self.pending]), 0
        self.release()
        before_exit()
        if _is_main_thread():
            self._call_earlier(number, sys._getframe())
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        # A container's first process outlives the signal.
        raise SystemExit(128 + number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
