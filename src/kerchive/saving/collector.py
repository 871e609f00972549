"""Hold Python's cycle collector off during a save or a load.

They make many small objects, and each full collection that those set off visits every object of
Keras and its back end.
"""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Hold the collector off for the time of the block."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def pausing(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A decorator like `paused`, whose end no interruption can skip, as it can an `__exit__`."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            if was_enabled:
                gc.enable()

    return wrapper
