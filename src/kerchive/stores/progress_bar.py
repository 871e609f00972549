"""A progress bar for long transfers, on a terminal alone."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from kerchive import threads

_QUIET_SECONDS = 1.0
# Held while a bar is shown. Two would overwrite each other.
_line = threading.Lock()


@contextlib.contextmanager
def bar(label: str, total: int | None, *, quiet: bool = False) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts bytes as done, from any thread."""
    started, lock = time.monotonic(), threading.Lock()
    is_wanted = not quiet and _is_terminal(sys.stderr)
    done, display = 0, None

    def advance(count: int, is_due: bool = False) -> None:
        nonlocal done, display
        with lock:
            done += count
            is_due = is_due or time.monotonic() - started > _QUIET_SECONDS
            if is_wanted and display is None and is_due and _line.acquire(blocking=False):
                display = _start(label, total, done)
            elif is_wanted and display is not None:
                display.update(display.task_ids[0], completed=done)

    # A transfer may be long without counting anything, as when a command makes it.
    alarm = threading.Timer(_QUIET_SECONDS, advance, (0, True))
    try:
        if is_wanted:
            threads.try_start(alarm.run, "kerchive-progress")
        yield advance
    finally:
        alarm.cancel()
        with lock:
            is_wanted = False
            if display is not None:
                _line.release()
                display.stop()


def _is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):
        return False


def _start(label: str, total: int | None, done: int) -> Any:
    from rich import console, progress, table

    narrow = table.Column(max_width=36, no_wrap=True)
    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False, table_column=narrow),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    display.add_task(label, total=total, completed=done)
    display.start()
    return display
