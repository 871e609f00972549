"""A group of named children for a walk, and refilling a container in place."""

import collections
import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Branch:
    """A group of named children in a walk, with no state of its own."""

    children: dict[str, Any]


def in_place(old: Any, new: Any) -> Any:
    """`old` refilled with `new`'s content if it can be, as others may share it. Else `new`."""
    if type(old) is not type(new):
        return new
    if isinstance(old, np.ndarray):
        if old.shape != new.shape or old.dtype != new.dtype or not old.flags.writeable:
            return new
        old[...] = new
    elif isinstance(old, dict):
        # Not further in: the same placeholder may stand under several keys.
        old.clear()
        old.update(new)
    elif isinstance(old, list | collections.deque):
        old.clear()
        old.extend(new)
    elif isinstance(old, set):
        old.clear()
        old.update(new)
    else:
        return new
    return old
