"""SIGTERM, Ctrl-C and the user's other signals, held back until a checkpoint is safe."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from kerchive.errors import UsageError

# How long a step may wait for its batch after a signal, before the step before it is saved.
_PATIENCE_SECONDS = 5.0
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


class Signals:
    """The handlers of one `fit`. On any thread but the main one, Python allows none."""

    def __init__(
        self,
        others: Iterable[int],
        is_training: Callable[[], bool],
        is_waiting_for_data: Callable[[], bool],
    ) -> None:
        self.pending = 0
        self._is_training, self._is_waiting_for_data = is_training, is_waiting_for_data
        self._process = os.getpid()
        self._since: float | None = None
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
        elif number == signal.SIGINT and self.pending:
            if self.pending == signal.SIGINT:
                self.pending = 0
            self._call_earlier(number, frame)
        elif number == signal.SIGINT:
            self.pending = number
            with contextlib.suppress(OSError):
                os.write(2, _INTERRUPTED)
        elif self._since is None:
            self.pending, self._since = number, time.monotonic()
            if hasattr(signal, "pthread_kill"):
                threading.Thread(target=self._remind, name="kerchive-signal", daemon=True).start()
        elif time.monotonic() - self._since >= _PATIENCE_SECONDS and self._is_waiting_for_data():
            raise DataStalled(128 + self.pending)

    def _remind(self) -> None:
        """Send the signal again from time to time, as only its handler can end a wait for data."""
        while True:
            time.sleep(_PATIENCE_SECONDS)
            number = self.pending
            if not number or signal.getsignal(number) != self._handle:
                return
            if self._is_waiting_for_data():
                signal.pthread_kill(threading.main_thread().ident or 0, number)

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
