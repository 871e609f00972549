"""A group of named children for a walk, and refilling a container in place."""

import collections
import dataclasses
from typing import Any

import numpy as np

from kerchive.snapshot import structs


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
        return old
    if structs.kind_of(type(old)) in structs.MUTABLE:
        for name, value in structs.fields_of(new).items():
            object.__setattr__(old, name, value)
        return old
    return refill(old, new) if isinstance(old, dict | list | collections.deque | set) else new


def refill(container: Any, content: Any) -> Any:
    """Replace the content of a dict, a list, a deque or a set, and return it."""
    # Not further in: the same placeholder may stand under several keys.
    container.clear()
    if isinstance(container, dict | set):
        container.update(content)
    else:
        container.extend(content)
    return container
