"""Calls to a store that end: by a deadline, on Ctrl-C, with their file, or after a few tries."""

import contextlib
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextvars import ContextVar
from typing import Any, TypeVar

from kerchive import threads

Result = TypeVar("Result")

DEADLINE_OPTION = "request_deadline"
DEADLINE_SECONDS = 300.0
ATTEMPTS = 4
FIRST_PAUSE_SECONDS = 0.25
_CHECK_SECONDS = 0.1

_log = logging.getLogger(__name__)
_check: ContextVar[Callable[[], None]] = ContextVar("check", default=lambda: None)


class NoAnswer(Exception):
    """A call has passed its deadline."""

    def __init__(self, seconds: float) -> None:
        super().__init__(
            f"no answer in {seconds:g} s (if it is only slow, raise {DEADLINE_OPTION} in "
            "storage_options)"
        )


@contextlib.contextmanager
def checking(check: Callable[[], None]) -> Iterator[None]:
    """Run `check` now and then while this thread awaits a coroutine, and cancel that if it raises.

    A blocking call cannot be cancelled, and would go on using its driver's only connection.
    """
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


class TimedCalls:
    """Runs a driver's calls on other threads, so that a peer that has stopped cannot hang us."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline

    def run(self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        results: list[Result] = []

        def work() -> None:
            results.append(function(*args, **kwargs))

        # Not an executor, whose threads the interpreter would wait for at exit.
        if not threads.run(work, "kerchive-store", self.deadline):
            raise NoAnswer(self.deadline)
        return results[0]

    def run_on(self, loop: Any, coroutine: Coroutine[Any, Any, Result]) -> Result:
        import asyncio

        return self.result(asyncio.run_coroutine_threadsafe(coroutine, loop))

    def result(self, future: Future[Result]) -> Result:
        end = time.monotonic() + self.deadline
        try:
            while not wait([future], min(_CHECK_SECONDS, self.deadline)).done:
                _check.get()()
                if time.monotonic() >= end:
                    raise NoAnswer(self.deadline)
            return future.result()
        finally:
            future.cancel()

    def tidy(self, action: Callable[[], object]) -> None:
        """Clear up after a failure. The store may be gone, so this neither fails nor waits long."""
        with contextlib.suppress(Exception):
            TimedCalls(min(self.deadline, 10)).run(action)


def retried(
    action: Callable[[], Result],
    is_transient: Callable[[BaseException], bool],
    attempts: int = ATTEMPTS,
) -> Result:
    """Run `action` until it works, with growing pauses. For what a driver does not retry itself."""
    import tenacity

    def log(state: tenacity.RetryCallState) -> None:
        # The type alone, as a driver's message may quote credentials.
        error = state.outcome.exception() if state.outcome else None
        kind = type(error).__name__
        _log.info("Try %d of %d failed with %s. Retrying.", state.attempt_number, attempts, kind)

    # No jitter, which would draw from the user's random state.
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        stop=tenacity.stop_after_attempt(attempts),
        wait=tenacity.wait_exponential(FIRST_PAUSE_SECONDS),
        before_sleep=log,
        reraise=True,
    )(action)
