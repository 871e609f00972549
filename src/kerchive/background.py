"""Writing on another thread. Each run has a writer of its own, and `save_async` has one more.

An interruption can leave a future's lock held, as `threads.py` explains, so no save relies on one.
"""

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
        with contextlib.closing(threads.Worker("kerchive-notify")) as notifier:
            notifier.submit(notify)
            if self._busy.acquire(timeout=_STUCK_SECONDS):
                self._busy.release()
                notifier.wait()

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
        # The thread that is running the write, if one is.
        self._thread: int | None = None

    def latest(self) -> Write[Any] | None:
        """The latest write, unless that is the caller, which must not wait for itself."""
        return None if threading.get_ident() == self._thread else self._write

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

        handing_over = threading.Lock()

        def run() -> None:
            with handing_over:
                # An interruption may have kept the write from being recorded.
                if self._write is not write:
                    return
            self._thread = threading.get_ident()
            outcome = _outcome_of(work, on_failure)
            self._thread = None
            write.end(outcome)

        with handing_over:
            has_thread = threads.try_start(run, "kerchive-write", daemon=False)
            self._write = write
        if not has_thread:
            run()
        return write


def _outcome_of(
    work: Callable[[], object], on_failure: Callable[[BaseException], None] | None
) -> Outcome:
    try:
        return Outcome(work(), None)
    except BaseException as error:
        error.add_note("This was a save in the background.")
        _log.info("A save in the background failed: %s", printable(error, 600))
        if on_failure is not None:
            with contextlib.suppress(Exception):
                on_failure(error)
        return Outcome(None, error)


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


class _FailingExit:
    """Ends the process with status 1 when it is freed."""

    def __init__(self) -> None:
        # Modules have lost their names by then.
        self._exit, self._stdout = os._exit, sys.stdout

    def __del__(self) -> None:
        try:
            self._stdout.flush()
        finally:
            self._exit(1)


def _fail_if_lost() -> None:
    if finish_all():
        # Only `os._exit` can still change the exit status. Python clears `sys` last, once it has
        # run all other exit handlers and closed the files that modules hold.
        vars(sys)["_kerchive_failing_exit"] = _FailingExit()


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
