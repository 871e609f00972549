"""What may stand in `state=`, and how each kind is read and put back."""

import argparse
import collections
import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kerchive.capture import cells, codec
from kerchive.errors import UsageError
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import STATEFUL, Cell, Role
from kerchive.snapshot import paths
from kerchive.snapshot.data import CannotRecord, describe

Put = Callable[[Any], None]
# What Keras hands to every callback when training starts.
_GIVEN_TO_CALLBACKS = frozenset({"model", "_model", "params", "validation_data"})


@dataclasses.dataclass(frozen=True, eq=False)
class Branch:
    """A place in the walk that has named children, and nothing of its own."""

    children: dict[str, Any]


def tree(fw: Framework, state: Mapping[str, Any]) -> Branch:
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
    children: dict[str, Any] = {}
    taken: set[str] = set()
    for key, value in members.items():
        name = paths.unique(paths.escape(str(key)), taken)
        place = paths.join(where, name)
        if id(value) in ancestors:
            raise CannotRecord(place, "contains itself")
        children[name] = _entry(fw, value, functools.partial(put, key), place, ancestors)
    return Branch(children)


def _entry(fw: Framework, value: Any, put: Put, where: str, ancestors: frozenset[int]) -> Any:
    role = fw.objects.role(value)
    if codec.is_data(fw, value):
        return _data_cell(value, put)
    if role in STATEFUL:
        return value
    if own := cells.protocol(value):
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
        return _callback(fw, value, where)
    if isinstance(value, types.SimpleNamespace | argparse.Namespace) or (
        dataclasses.is_dataclass(value) and not isinstance(value, type)
    ):
        fields = fw.objects.every_attribute(value)
        return _members(fw, fields, functools.partial(object.__setattr__, value), where, inside)
    raise CannotRecord(where, f"is {describe(value)}, which has no get_state() and set_state()")


def _data_cell(value: Any, put: Put) -> Cell:
    def check(stored: Any) -> str | None:
        both_arrays = isinstance(value, np.ndarray) and isinstance(stored, np.ndarray)
        if both_arrays and value.size and value.shape != stored.shape:
            return f"stored {stored.shape}, given {value.shape}; give None to take any shape"
        return None

    return Cell(lambda: value, lambda stored: put(_in_place(value, stored)), check)


def _in_place(old: Any, new: Any) -> Any:
    """Refill `old` where it can hold `new`, as the caller may have other names for it."""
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


def _callback(fw: Framework, callback: Any, where: str) -> Branch:
    """A callback's progress: what its methods change, as opposed to what it was made with."""
    facts = fw.objects.facts(type(callback))
    changing = facts.user.running | facts.concrete.running
    made_with = facts.user.constructed | facts.concrete.constructed
    children: dict[str, Any] = {}
    progress = {}
    for name, value in fw.objects.attributes(callback).items():
        is_users = name not in facts.concrete.anywhere
        if name in _GIVEN_TO_CALLBACKS:
            continue
        if codec.is_data(fw, value):
            is_mutable = isinstance(value, list | dict | set | collections.deque | np.ndarray)
            is_own_record = is_mutable and (is_users or name == "history")
            if name in changing or name not in made_with or is_own_record:
                progress[name] = value
        elif not is_users or fw.objects.is_model(value):
            continue
        elif cells.is_generator(value):
            children[paths.escape(name)] = Branch(cells.protocol(value))
        elif any(role in STATEFUL for _, role in codec.leaves(fw, value)):
            children[paths.escape(name)] = value
        elif name in changing and not callable(value):
            raise CannotRecord(f"{where}/{name}", f"is {describe(value)}, which is not plain data")

    def put(stored: dict[str, Any]) -> None:
        for name, value in stored.items():
            if not callable(getattr(callback, name, None)) and not name.startswith("__"):
                vars(callback)[name] = _in_place(vars(callback).get(name), value)

    name = paths.escape(type(callback).__name__)
    return Branch({f"@{name}": Cell(lambda: progress, put), **children})
