"""Hold Python's cycle collector off during a save, a load, or the imports that they need.

They make many small objects, and each full collection that those set off visits every object of
Keras and its back end.
"""

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def pausing(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a function without the collector. It is no `with` block, whose end Ctrl-C can skip."""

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
