"""SIGTERM, held back until a checkpoint is safe."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn


class Termination:
    """Python takes signals on its main thread alone; on any other, this does nothing."""

    def __init__(self, is_training: Callable[[], bool]) -> None:
        self.is_asked = False
        self._is_training = is_training
        self._process = os.getpid()
        self._earlier: Any = signal.getsignal(signal.SIGTERM)
        while isinstance(stale := getattr(self._earlier, "__self__", None), Termination):
            if stale._is_training():
                break
            self._earlier = stale._earlier
        if _is_main_thread() and self._earlier is not signal.SIG_IGN:
            signal.signal(signal.SIGTERM, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._process and self._is_training():
            self.is_asked = True
            return
        # A forked data loader, or a `fit` that has ended in an exception.
        self.release()
        signal.raise_signal(signal.SIGTERM)

    def release(self) -> None:
        if _is_main_thread() and signal.getsignal(signal.SIGTERM) == self._handle:
            # None stands for a handler that was not set from Python.
            signal.signal(signal.SIGTERM, self._earlier or signal.SIG_DFL)

    def pass_on(self) -> None:
        """Training has ended in another way, so a signal that was held back takes its course."""
        self.release()
        if self.is_asked:
            self.is_asked = False
            signal.raise_signal(signal.SIGTERM)

    def exit(self) -> NoReturn:
        self.release()
        self.is_asked = False
        if _is_main_thread():
            if callable(self._earlier):
                self._earlier(signal.SIGTERM, sys._getframe())
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        # A container's first process outlives the signal.
        raise SystemExit(128 + signal.SIGTERM)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
