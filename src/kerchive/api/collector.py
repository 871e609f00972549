"""Hold Python's cycle collector off during a save or a load.

They make many small objects, and each full collection that those set off visits every object of
Keras and its back end.
"""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
