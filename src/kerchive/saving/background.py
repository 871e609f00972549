"""Writing on another thread, from a copy of the state. One write is in flight at a time.

A signal's handler can raise on the calling thread after any call. That leaves a lock held if it
happens inside `Thread.start`, a `Condition` or anything built on one, so later saves rely on none.
"""

import _thread
import atexit

# Imported first, so that its threads are shut down after our last write and not before.
import concurrent.futures.thread  # noqa: F401
import contextlib
import dataclasses
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar, cast

Result = TypeVar("Result")

# How soon a waiting thread sees the outcome if an interruption has left a lock held.
_POLL_SECONDS = 0.1
_STUCK_SECONDS = 3.0


class Write(Future[Result]):
    """A future that knows whether anyone has been told of its failure."""

    def __init__(self) -> None:
        super().__init__()
        self.is_reported = False
        # The result and the failure again, where no lock is needed to read them.
        self._outcome: tuple[Result | None, BaseException | None] | None = None
        self._busy = busy = threading.Lock()
        busy.acquire()
        self.add_done_callback(lambda _: busy.release())
        self.set_running_or_notify_cancel()

    def end(self, result: Result | None, error: BaseException | None) -> None:
        """Record the outcome, and run the future's callbacks."""

        def notify() -> None:
            if error is None:
                self.set_result(cast(Result, result))
            else:
                self.set_exception(error)

        self._outcome = result, error
        # An interrupted `concurrent.futures.wait` may hold the future's lock for good. A daemon
        # thread that is stuck on it does not keep the interpreter from exiting.
        notifier = threading.Thread(target=notify, name="kerchive-notify", daemon=True)
        try:
            notifier.start()
        except RuntimeError:  # The interpreter is exiting.
            notify()
            return
        if self._busy.acquire(timeout=_STUCK_SECONDS):
            self._busy.release()
            notifier.join()

    def done(self) -> bool:
        return self._outcome is not None

    def wait(self, timeout: float | None = None) -> tuple[Result | None, BaseException | None]:
        """The result and the failure, once there is one. The failure stays unreported."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while (outcome := self._outcome) is None:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            if self._busy.acquire(timeout=min(left, _POLL_SECONDS)):
                self._busy.release()
        return outcome

    def result(self, timeout: float | None = None) -> Result:
        if (error := self.exception(timeout)) is not None:
            raise error
        return cast(Result, self.peek())

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = self.wait(timeout)[1]
        self.is_reported = True
        return error

    def peek(self) -> Result | None:
        """The result of a write that is done. A failure gives None, and stays unreported."""
        return self.wait()[0]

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
        write.wait()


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

    def run() -> None:
        try:
            result = work()
        except BaseException as error:
            error.add_note("This was a save in the background.")
            if on_failure is not None:
                with contextlib.suppress(Exception):
                    on_failure(error)
            write.end(None, error)
        else:
            write.end(result, None)

    thread = threading.Thread(target=run, name="kerchive-write")
    flight, handing_over = _flight, threading.Lock()

    def launch() -> None:
        """Runs where no signal arrives. A write starts if and only if it is the one in flight."""
        with handing_over:
            if flight.write is not write:
                return
        try:
            thread.start()
        except RuntimeError:  # The interpreter is exiting.
            flight.thread = threading.current_thread()
            run()

    try:
        with handing_over:
            _thread.start_new_thread(launch, ())
            flight.write, flight.thread = write, thread  # type: ignore[assignment]
    except RuntimeError:  # Likewise.
        flight.write, flight.thread = write, threading.current_thread()  # type: ignore[assignment]
        try:
            run()
        finally:
            flight.thread = None
    return write


def finished(result: Result) -> Write[Result]:
    write: Write[Result] = Write()
    write._outcome = result, None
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
