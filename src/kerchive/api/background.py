"""Writing on another thread, from a copy of the state. One write is in flight at a time."""

import atexit

# Imported first, so that its threads are shut down after our last write and not before.
import concurrent.futures.thread
import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


class Write(Future[Result]):
    """A future that knows whether anyone has been told of its failure."""

    is_reported = False

    def result(self, timeout: float | None = None) -> Result:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_reported = True
        return error

    def peek(self) -> Result | None:
        """The result of a write that is done. A failure gives None, and stays unreported."""
        return None if super().exception() else super().result()

    def raise_unreported(self) -> None:
        """Wait for the write, and raise its failure if that is news."""
        is_news = not self.is_reported
        if (error := self.exception()) is not None and is_news:
            raise error


@dataclasses.dataclass
class _Flight:
    # Held from before the state is copied until the write has started.
    turn: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    write: Write[object] | None = None
    thread: threading.Thread | None = None


_flight = _Flight()


def turn() -> threading.RLock:
    return _flight.turn


def settle() -> None:
    """Wait for the write in flight, so that a read or a listing sees it."""
    write = _flight.write
    if write is not None and threading.current_thread() is not _flight.thread:
        concurrent.futures.wait([write])


def finish() -> None:
    """Wait for the write in flight, and raise its failure unless that has been reported."""
    if (write := _flight.write) is not None and threading.current_thread() is not _flight.thread:
        write.raise_unreported()


def start(
    work: Callable[[], Result], on_failure: Callable[[BaseException], None] | None = None
) -> Write[Result]:
    """Run `work` on a thread. A failure goes to `on_failure`, or else to the next call."""
    write: Write[Result] = Write()
    write.is_reported = on_failure is not None
    write.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result = work()
        except BaseException as error:
            error.add_note("This was a save in the background.")
            if on_failure is not None:
                with contextlib.suppress(Exception):
                    on_failure(error)
            write.set_exception(error)
        else:
            write.set_result(result)

    thread = threading.Thread(target=run, name="kerchive-write")
    _flight.write, _flight.thread = write, thread  # type: ignore[assignment]
    try:
        thread.start()
    except RuntimeError:  # The interpreter is exiting.
        run()
    return write


def finished(result: Result) -> Write[Result]:
    write: Write[Result] = Write()
    write.set_result(result)
    return write


def _fail_if_lost() -> None:
    try:
        finish()
    except BaseException as error:
        print(f"kerchive: a save in the background failed: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        # An exit handler has no other way to change the exit status.
        os._exit(1)


def _forget() -> None:
    global _flight
    _flight = _Flight()


# Drivers need thread pools, which are gone by the time that `atexit` runs.
with contextlib.suppress(RuntimeError):  # The first save may itself come at exit.
    getattr(threading, "_register_atexit", atexit.register)(settle)
atexit.register(_fail_if_lost)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
