"""Writing on another thread. Each run has a writer of its own, and `save_async` has one more.

A signal's handler can raise on the calling thread after any call. That leaves a lock held if it
happens inside `Thread.start`, a `Condition` or anything built on one, so later saves rely on none.
"""

import _thread
import atexit

# Imported first, so that its threads are shut down after our last write and not before.
import concurrent.futures.thread  # noqa: F401
import contextlib
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from kerchive import threads
from kerchive.display import printable
from kerchive.locations import Folder, PathOrFile, StorageOptions
from kerchive.reports import Saved
from kerchive.stores import resolve

Result = TypeVar("Result")

# How soon a waiting thread sees the outcome if an interruption has left a lock held.
_POLL_SECONDS = 0.1
_STUCK_SECONDS = 3.0

_log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """How a write ended."""

    result: Any
    error: BaseException | None


class Write(Future[Result]):
    """A future that knows whether anyone has been told of its failure."""

    def __init__(self) -> None:
        super().__init__()
        self.is_reported = False
        # The result and the failure again, where no lock is needed to read them.
        self._outcome: Outcome | None = None
        self._busy = busy = threading.Lock()
        busy.acquire()
        self.add_done_callback(lambda _: busy.release())
        self.set_running_or_notify_cancel()

    def end(self, outcome: Outcome) -> None:
        """Record the outcome, and run the future's callbacks."""

        def notify() -> None:
            if outcome.error is None:
                self.set_result(outcome.result)
            else:
                self.set_exception(outcome.error)

        self._outcome = outcome
        # An interrupted `concurrent.futures.wait` may hold the future's lock for good. A daemon
        # thread that is stuck on it does not keep the interpreter from exiting.
        notifier = threading.Thread(target=notify, name="kerchive-notify", daemon=True)
        if not threads.try_start(notifier.start):
            notify()
            return
        if self._busy.acquire(timeout=_STUCK_SECONDS):
            self._busy.release()
            notifier.join()

    def done(self) -> bool:
        return self._outcome is not None

    def wait(self, timeout: float | None = None) -> Outcome:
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
        result: Result = self.wait().result
        return result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = self.wait(timeout).error
        self.is_reported = True
        return error

    def raise_unreported(self) -> None:
        """Wait for the write, and raise its failure if that is news."""
        is_news = not self.is_reported
        if (error := self.exception()) is not None and is_news:
            raise error


class _Owner(NamedTuple):
    """A run, as far as it takes to tell whether two `Run` objects stand for the same."""

    folder: str
    filename: str
    # One URL may name two stores, as with two endpoints.
    options: str


_NO_RUN = _Owner("", "", "")


class BackgroundWriter:
    """Runs one write at a time on another thread, and keeps its failure until someone is told."""

    def __init__(self, owner: _Owner) -> None:
        self.owner = owner
        # Held from before the state is copied until the write has started.
        self.turn = threading.RLock()
        self._write: Write[Any] | None = None
        self._thread: threading.Thread | None = None

    def latest(self) -> Write[Any] | None:
        """The latest write, unless that is the caller, which must not wait for itself."""
        return None if threading.current_thread() is self._thread else self._write

    def settle(self) -> None:
        """Wait for `save_async`'s write, and for any that may go to this run's files."""
        own = self.owner
        _wait(
            lambda other: (
                other == _NO_RUN or (other.folder, other.filename) == (own.folder, own.filename)
            )
        )

    def finish(self) -> None:
        """Settle, and raise an unreported failure of `save_async`'s or of this writer's."""
        self.settle()
        for writer in (default_writer(), self):
            if (write := writer.latest()) is not None:
                write.raise_unreported()

    def start(
        self, work: Callable[[], Result], on_failure: Callable[[BaseException], None] | None = None
    ) -> Write[Result]:
        """Run `work` on a thread. A failure goes to `on_failure`, or else to the next `finish`."""
        write: Write[Result] = Write()
        write.is_reported = on_failure is not None

        def run() -> None:
            try:
                result = work()
            except BaseException as error:
                error.add_note("This was a save in the background.")
                _log.info("A save in the background failed: %s", printable(error, 600))
                if on_failure is not None:
                    with contextlib.suppress(Exception):
                        on_failure(error)
                write.end(Outcome(None, error))
            else:
                write.end(Outcome(result, None))

        thread = threading.Thread(target=run, name="kerchive-write")
        handing_over = threading.Lock()

        def launch() -> None:
            """Start the thread if the write was recorded. No signal interrupts this function."""
            with handing_over:
                if self._write is not write:
                    return
            if not threads.try_start(thread.start):
                self._thread = threading.current_thread()
                run()

        with handing_over:
            if threads.try_start(_thread.start_new_thread, launch, ()):
                self._write, self._thread = write, thread
                return write
        self._write, self._thread = write, threading.current_thread()
        try:
            run()
        finally:
            self._thread = None
        return write


# Kept here, since a write, and its failure, may outlive the `Run` object that began it.
_writers = {_NO_RUN: BackgroundWriter(_NO_RUN)}


def default_writer() -> BackgroundWriter:
    """The writer of `save` and `save_async`."""
    return _writers[_NO_RUN]


def writer_of_run(folder: Folder, filename: str) -> BackgroundWriter:
    """A run's own writer."""
    owner = _Owner(folder.canonical_name(), filename, repr(folder.options or {}))
    return _writers.setdefault(owner, BackgroundWriter(owner))


def settle_before_using(place: PathOrFile, options: StorageOptions) -> None:
    """Wait for the writes that may change a file or a folder."""
    if isinstance(place, Saved):
        options, place = options or place.storage_options, place.url
    is_named = resolve.has_path(place) or isinstance(place, bytes)
    names = resolve.canonical_names(place, options) if is_named else []
    _wait(lambda owner: owner == _NO_RUN or owner.folder in names)


def _wait(is_wanted: Callable[[_Owner], bool] = lambda owner: True) -> None:
    for writer in _writers.copy().values():
        if is_wanted(writer.owner) and (write := writer.latest()) is not None:
            write.wait()


def finished(result: Result) -> Write[Result]:
    """A write that was done on the calling thread."""
    write: Write[Result] = Write()
    write._outcome = Outcome(result, None)
    write.set_result(result)
    return write


def finish_all() -> bool:
    """Wait for every write before the process ends. Print unreported failures; say if any."""
    has_failed = False
    for writer in _writers.copy().values():
        try:
            writer.finish()
        except BaseException as error:
            message = f"kerchive: a save in the background failed: {error}"
            print(message, file=sys.stderr, flush=True)
            has_failed = True
    return has_failed


def _fail_if_lost() -> None:
    if finish_all():
        sys.stdout.flush()
        # An exit handler has no other way to change the exit status.
        os._exit(1)


def _forget() -> None:
    """Start a forked child with no writes, as it has none of their threads."""
    _writers.clear()
    _writers[_NO_RUN] = BackgroundWriter(_NO_RUN)


# Drivers need thread pools, which are gone by the time that `atexit` runs.
with contextlib.suppress(RuntimeError):  # The first save may itself come at exit.
    getattr(threading, "_register_atexit", atexit.register)(_wait)
atexit.register(_fail_if_lost)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
