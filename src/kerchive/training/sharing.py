"""Which containers and arrays in `state=` are one object under several names.

A file holds their values alone. A script that keeps `losses = history["loss"]`, or the last
episode both in a list and by itself, needs the objects to be the same again after a resume.
"""

import collections
import copy
import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from kerchive.snapshot import paths, structs
from kerchive.state import children
from kerchive.state.branches import in_place
from kerchive.training.progress import Shared

# A replay buffer has millions of items, and a script holds on to few.
_MOST_OBJECTS = 2000
_ITEMS_AT_EACH_END = 50


class Sharing:
    """Knows the objects that `state=` had when training began."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        # A restore itself fills the entries in place.
        inner = {path: value for path, value, _ in _mutables(state) if "/" in path}
        arrays = {path: value for path, value in inner.items() if isinstance(value, np.ndarray)}
        # An array that the script has let go of may be large.
        self._first = collections.ChainMap[str, Any](
            weakref.WeakValueDictionary(arrays), {p: inner[p] for p in inner.keys() - arrays.keys()}
        )

    def take(self) -> list[Shared]:
        """The objects that have several names, or that the script may have held from the start."""
        names = collections.defaultdict[int, list[str]](list)
        first: dict[int, str] = {}
        for path, value, _ in _mutables(self._state):
            names[id(value)].append(path)
            if self._first.get(path) is value:
                first.setdefault(id(value), path)
        return [
            Shared(found, first.get(n)) for n, found in names.items() if found[1:] or n in first
        ]

    def put(self, shared: list[Shared]) -> None:
        """Make the restored values share as they did, and no more than that."""
        groups = {path: group for group in shared for path in group.paths}
        objects: dict[str, Any] = {}
        taken: dict[int, Any] = {}
        for path, value, replace in _mutables(self._state):
            group = groups.get(path) or Shared([path], None)
            if group.paths[0] not in objects:
                chosen = copy.copy(value) if id(value) in taken else value
                first = self._first.get(group.first or "", chosen)
                if first is not chosen and id(first) not in taken:
                    chosen = in_place(first, chosen)
                objects[group.paths[0]] = taken[id(chosen)] = chosen
            if objects[group.paths[0]] is not value:
                replace(objects[group.paths[0]])


def _mutables(state: Mapping[str, Any]) -> Iterator[tuple[str, Any, Callable[[Any], None]]]:
    """The path and the value of each mutable thing, and a function that replaces it."""
    top = children.Children(dict(state), functools.partial(operator.setitem, state))
    pending, entered = collections.deque([("", top)]), dict[int, Any]()
    while pending and len(entered) < _MOST_OBJECTS:
        path, group = pending.popleft()
        keys = list(group.items)
        ends = dict.fromkeys(keys[:_ITEMS_AT_EACH_END] + keys[-_ITEMS_AT_EACH_END:])
        now = {key: group.items[key] for key in ends if children.is_plain_key(key)}
        for name, key in zip(children.names(now), now, strict=True):
            is_parent = isinstance(now[key], list | dict | collections.deque)
            is_parent |= structs.kind_of(type(now[key])) in structs.MUTABLE
            if is_parent or isinstance(now[key], set | np.ndarray):
                yield paths.join(path, name), now[key], functools.partial(_replace, group, now, key)
            if is_parent and id(now[key]) not in entered:
                entered[id(now[key])] = now[key]
                pending.append((paths.join(path, name), children.of(now[key])))


def _replace(group: children.Children, now: dict[Any, Any], key: Any, value: Any) -> None:
    assert group.assign is not None
    group.assign(key, value)
    now[key] = value
