"""Hold Python's cycle collector off during a save, a load, or the imports that they need.

They make many small objects, and each full collection that those set off visits every object of
Keras and its back end.
"""

import functools
import gc
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# One item for each call that has turned the collector off, and has not ended.
_pauses: set[object] = set()


def pausing(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a function without the collector. It is no `with` block, whose end Ctrl-C can skip."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not gc.isenabled():
            return function(*args, **kwargs)
        pause = object()
        try:
            _pauses.add(pause)
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()
            _pauses.discard(pause)

    return wrapper


def _end_pauses() -> None:
    """Turn the collector on in a forked child, which lacks the threads that would have done so."""
    if _pauses:
        gc.enable()
        _pauses.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_pauses)
