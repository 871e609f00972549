"""What may stand in `state=`, and how each kind is read and put back."""

import argparse
import collections
import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kerchive.capture.state import accessors, callbacks, live_codec
from kerchive.capture.state.branches import Branch, in_place
from kerchive.errors import UsageError
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import STATEFUL, Role, StateAccessor
from kerchive.snapshot import paths
from kerchive.snapshot.codec import CannotRecord, describe

Put = Callable[[Any], None]


def tree(fw: Framework, state: Mapping[str, Any]) -> Branch:
    """The entries of `state=`, as a branch for a walk."""
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise UsageError('state= takes a dict with text keys, such as state={"rng": rng}.')
    return _members(fw, state, functools.partial(_set_item, state), paths.STATE, frozenset())


def _set_item(container: Any, key: Any, value: Any) -> None:
    container[key] = value


def _members(
    fw: Framework,
    members: Mapping[Any, Any],
    put: Callable[[Any, Any], None],
    where: str,
    ancestors: frozenset[int],
) -> Branch:
    """A branch of named values. `put` replaces one, and `ancestors` finds cycles."""
    children: dict[str, Any] = {}
    taken: set[str] = set()
    for key, value in members.items():
        name = paths.unique(paths.escape(str(key)), taken)
        path = paths.join(where, name)
        if id(value) in ancestors:
            raise CannotRecord(path, "contains itself")
        children[name] = _entry(fw, value, functools.partial(put, key), path, ancestors)
    return Branch(children)


def _entry(fw: Framework, value: Any, put: Put, where: str, ancestors: frozenset[int]) -> Any:
    """What a walk is given for one value: an accessor, a branch or a Keras object."""
    role = fw.objects.role(value)
    if isinstance(value, Branch | StateAccessor):
        return value
    if live_codec.is_data(fw, value):
        return _data_accessor(value, put)
    if role in STATEFUL:
        return value
    if own := accessors.protocol(value):
        return Branch(own)
    inside = ancestors | {id(value)}
    if isinstance(value, tuple):
        items = list(value)

        def put_item(index: int, item: Any) -> None:
            items[index] = item
            put(getattr(type(value), "_make", tuple)(items))

        return _members(fw, dict(enumerate(items)), put_item, where, inside)
    if isinstance(value, dict | list | collections.deque):
        members = value if isinstance(value, dict) else dict(enumerate(value))
        return _members(fw, members, functools.partial(_set_item, value), where, inside)
    if role is Role.CALLBACK:
        return callbacks.branch(fw, value, where)
    if isinstance(value, types.SimpleNamespace | argparse.Namespace) or (
        dataclasses.is_dataclass(value) and not isinstance(value, type)
    ):
        fields = fw.objects.every_attribute(value)
        return _members(fw, fields, functools.partial(object.__setattr__, value), where, inside)
    raise CannotRecord(where, f"is {describe(value)}, which has no get_state() and set_state()")


def _data_accessor(value: Any, put: Put) -> StateAccessor:
    """The accessor of plain data, which refills it in place where it can."""

    def check(stored: Any) -> str | None:
        both_arrays = isinstance(value, np.ndarray) and isinstance(stored, np.ndarray)
        if both_arrays and value.size and value.shape != stored.shape:
            return f"stored {stored.shape}, given {value.shape}; give None to take any shape"
        return None

    return StateAccessor(lambda: value, lambda stored: put(in_place(value, stored)), check)
