"""The threads that kerchive starts. Where Python starts none, the caller does their work.

A signal's handler can raise on the main thread after any call. Inside `Thread.start`, `Queue` or an
executor, that leaves a lock held for good. So `try_start` and `Worker` use none of them there.
"""

import _thread
import contextlib
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")

# How Python refuses, for want of resources and, from 3.12 on, while it exits.
_REFUSALS = ("can't start new thread", "can't create new thread")
_SWITCH_SECONDS = 5e-5


def switch_often(until: contextlib.ExitStack) -> None:
    """Have Python change threads often, until the stack closes.

    By default a helper waits 5 ms for a busy interpreter, after each copy, hash and write.
    """
    if (interval := sys.getswitchinterval()) > 2 * _SWITCH_SECONDS:
        until.callback(sys.setswitchinterval, interval)
        sys.setswitchinterval(_SWITCH_SECONDS)


def try_start(work: Callable[[], object], name: str, *, daemon: bool = True) -> bool:
    """Run `work` on a new thread. False means that none has started."""

    def launch() -> None:
        if not _has_started(threading.Thread(target=work, name=name, daemon=daemon).start):
            work()

    # Signals never interrupt this bare thread, so it can call `Thread.start`.
    return _has_started(lambda: _thread.start_new_thread(launch, ()))


def _has_started(start: Callable[[], object]) -> bool:
    # Python 3.11 would start a thread that never runs.
    if sys.is_finalizing():
        return False
    try:
        start()
    except RuntimeError as error:
        # Any other is from a signal's handler, and the thread may be running.
        if not str(error).startswith(_REFUSALS):
            raise
        return False
    return True


class Worker:
    """Runs jobs on `count` threads, which start with the first job and end with `close`.

    One thread runs them in order. Once a job has failed, the rest are skipped.
    """

    def __init__(self, name: str, count: int = 1) -> None:
        self._name, self._count = name, count
        self._threads: int | None = None
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._unfinished = 0
        self._error: BaseException | None = None

    def backlog(self) -> int:
        """How many jobs wait for a thread."""
        return self._jobs.qsize()

    def submit(self, job: Callable[[], object]) -> None:
        """Hand a job over, or run it now if there is no thread."""
        if self._threads is None:
            self._threads = sum(try_start(self._serve, self._name) for _ in range(self._count))
        if self._threads:
            self._unfinished += 1
            self._jobs.put(job)
        else:
            job()

    def wait(self, allowed: int = 0, timeout: float | None = None) -> bool:
        """Wait until only `allowed` jobs are unfinished, and raise a job's failure.

        Returns False if `timeout` seconds pass in which no job ends.
        """
        while self._unfinished > allowed:
            try:
                self._ended.get(timeout=timeout)
            except queue.Empty:
                return False
            self._unfinished -= 1
        if self._error is not None:
            raise self._error
        return True

    def close(self) -> None:
        """Let the threads end after their jobs. It does not wait."""
        self._jobs.put(None)

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                if self._error is None:
                    job()
            except BaseException as error:
                self._error = error
            # It may hold a large buffer.
            del job
            self._ended.put(None)
        self._jobs.put(None)


class Pool(ThreadPoolExecutor):
    """An executor that also works in an exit handler, where Python's refuses every job."""

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        try:
            return super().submit(fn, *args, **kwargs)
        except RuntimeError as error:
            if not str(error).endswith("after interpreter shutdown"):
                raise
        done = Future[Result]()
        done.set_result(fn(*args, **kwargs))
        return done


def run(work: Callable[[], object], name: str, timeout: float | None = None) -> bool:
    """Run `work` on a new thread, and raise its failure. False if it outlasts `timeout` seconds."""
    worker = Worker(name)
    try:
        worker.submit(work)
        return worker.wait(timeout=timeout)
    finally:
        worker.close()
