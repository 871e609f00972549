"""A flag on the work that a signal's handler cannot save or load in the middle of.

That is a save, a load, a round between workers, and whatever holds h5py's lock or a driver's.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from types import FrameType

# The frame of each flagged block. One that an interruption leaves here is on no stack again.
_flagged: dict[object, FrameType] = {}


@contextlib.contextmanager
def flag() -> Iterator[None]:
    """Flag the caller for the time of the block. In a context manager, flag that one's caller."""
    frame, key = sys._getframe(), object()
    while frame.f_back is not None and _is_context_manager(frame):
        frame = frame.f_back
    try:
        _flagged[key] = frame
        yield
    finally:
        _flagged.pop(key, None)


def _is_context_manager(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_globals is vars(contextlib)


def is_flagged(frame: FrameType) -> bool:
    """Whether a frame is inside a block of `flag`."""
    return frame in _flagged.copy().values()
