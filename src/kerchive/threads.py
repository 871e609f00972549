"""Start a thread, or find out that the caller must do its work itself."""

import sys
from collections.abc import Callable

# How Python refuses, for want of resources and, from 3.12 on, while it exits.
_REFUSALS = ("can't start new thread", "can't create new thread")


def try_start(start: Callable[..., object], *arguments: object) -> bool:
    """Call `Thread.start` or its like. False means that no thread has started."""
    # Python 3.11 would start one that never runs.
    if sys.is_finalizing():
        return False
    try:
        start(*arguments)
    except RuntimeError as error:
        # Any other is from a signal's handler, and the thread may be running.
        if not str(error).startswith(_REFUSALS):
            raise
        return False
    return True
