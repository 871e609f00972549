"""Which containers and arrays in `state=` are one object under several names.

A file holds their values alone. A script that keeps `losses = history["loss"]`, or the last
episode both in a list and by itself, needs the objects to be the same again after a resume.
"""

import collections
import copy
import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kerchive.snapshot import structs
from kerchive.state.branches import in_place
from kerchive.state.tracking.changes import Path
from kerchive.training.progress import Shared

# A replay buffer has millions of items, and a script holds on to few.
_MOST_OBJECTS = 2000
_ITEMS_AT_EACH_END = 50


class Sharing:
    """Knows the objects that `state=` had when training began."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        # A restore itself fills the entries in place.
        inner = {path: value for path, _, value in _mutables(state) if len(path) > 1}
        arrays = {path: value for path, value in inner.items() if isinstance(value, np.ndarray)}
        # An array that the script has let go of may be large.
        self._first = collections.ChainMap[Path, Any](
            weakref.WeakValueDictionary(arrays), {p: inner[p] for p in inner.keys() - arrays.keys()}
        )

    def take(self) -> list[Shared]:
        """The objects that have several names, or that the script may have held from the start."""
        names = collections.defaultdict[int, list[Path]](list)
        first: dict[int, Path] = {}
        for path, _, value in _mutables(self._state):
            names[id(value)].append(path)
            if self._first.get(path) is value:
                first.setdefault(id(value), path)
        return [
            Shared(found, first.get(n)) for n, found in names.items() if found[1:] or n in first
        ]

    def put(self, shared: list[Shared]) -> None:
        """Make the restored values share as they did, and no more than that."""
        groups = {path: group for group in shared for path in group.paths}
        objects: dict[Path, Any] = {}
        taken: dict[int, Any] = {}
        for path, owner, value in _mutables(self._state):
            group = groups.get(path) or Shared([path], None)
            if group.paths[0] not in objects:
                chosen = copy.copy(value) if id(value) in taken else value
                first = self._first.get(group.first or (), chosen)
                if first is not chosen and id(first) not in taken:
                    chosen = in_place(first, chosen)
                objects[group.paths[0]] = taken[id(chosen)] = chosen
            if (chosen := objects[group.paths[0]]) is not value:
                if _is_struct(owner):
                    object.__setattr__(owner, path[-1], chosen)
                else:
                    owner[path[-1]] = chosen


def _is_struct(value: Any) -> bool:
    return structs.kind_of(type(value)) in structs.MUTABLE


def _members(owner: Any) -> dict[Any, Any]:
    """The items at both ends of a container, or a struct's fields."""
    if isinstance(owner, list | collections.deque):
        count = len(owner)
        ends = range(min(count, _ITEMS_AT_EACH_END)), range(count)[-_ITEMS_AT_EACH_END:]
        return {index: owner[index] for index in itertools.chain(*ends)}
    if isinstance(owner, Mapping):
        items = itertools.islice(owner.items(), 2 * _ITEMS_AT_EACH_END)
        return {key: value for key, value in items if type(key) in (int, str)}
    return structs.fields_of(owner) if _is_struct(owner) else {}


def _mutables(state: Mapping[str, Any]) -> Iterator[tuple[Path, Any, Any]]:
    """The path, the owner and the value of each mutable thing. The caller may replace the value."""
    pending, entered = collections.deque[tuple[Path, Any]]([((), state)]), dict[int, Any]()
    while pending and len(entered) < _MOST_OBJECTS:
        path, owner = pending.popleft()
        for key, value in _members(owner).items():
            is_data = isinstance(value, list | dict | set | collections.deque | np.ndarray)
            if is_data or _is_struct(value):
                yield (*path, key), owner, value
                now = getattr(owner, key) if _is_struct(owner) else owner[key]
                if id(now) not in entered:
                    entered[id(now)] = now
                    pending.append(((*path, key), now))
