"""How many requests a store is sent at a time: many, and fewer while it says that it is busy."""

import contextlib
import threading
import time
from collections.abc import Iterator

# A bucket is slow for each connection, and fast over many.
WIDEST = 32
# The answers that come within this time were on their way before the window last narrowed.
_SAME_WAVE_SECONDS = 0.2


class Busy(ConnectionError):
    """The store has refused a request because it gets too many."""


class Window:
    """Halves when the store is busy, and widens by one after as many successes as it is wide."""

    def __init__(self, widest: int) -> None:
        self._widest, self._width, self._in_flight = widest, float(widest), 0
        self._narrowed_at = -_SAME_WAVE_SECONDS
        self._changed = threading.Condition()

    @property
    def width(self) -> int:
        return int(self._width)

    @contextlib.contextmanager
    def place(self) -> Iterator[int]:
        """Wait for room for one request, and yield the width at which it was let in."""
        with self._changed:
            self._changed.wait_for(lambda: self._in_flight < self.width)
            self._in_flight += 1
        try:
            yield self.width
            self.widen()
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify(2)

    def widen(self) -> None:
        """Note that a request has worked."""
        with self._changed:
            self._width = min(self._widest, self._width + 1 / self._width)

    def narrow(self) -> None:
        """Note that the store is busy."""
        with self._changed:
            if time.monotonic() - self._narrowed_at > _SAME_WAVE_SECONDS:
                self._width, self._narrowed_at = max(1, self._width / 2), time.monotonic()
