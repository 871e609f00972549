"""What may stand in `state=`, and how each kind is read and put back."""

import argparse
import collections
import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from kerchive.errors import UsageError
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import STATEFUL, Role, StateAccessor, state_dict_accessor
from kerchive.snapshot import codec, paths, structs
from kerchive.snapshot.codec import CannotRecord, describe
from kerchive.snapshot.manifest import State
from kerchive.snapshot.values import Compound, Fields, Items, Pairs, Value
from kerchive.state import accessors, callbacks, live_codec
from kerchive.state.branches import Branch, in_place, refill

Put = Callable[[Any], object]


def tree(fw: Framework, state: Mapping[str, Any], stored: State | None = None) -> Branch:
    """The entries of `state=`, as a branch for a walk.

    For a restore, `stored` is the file's state. Its values are split where the live objects are
    filled part by part.
    """
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise UsageError('state= takes a dict with text keys, such as state={"rng": rng}.')
    put = functools.partial(_set_item, state)
    return _Entries(fw, stored).members(state, put, paths.STATE, frozenset())


def _set_item(container: Any, key: Any, value: Any) -> None:
    container[key] = value


def _setter_of(container: Any) -> Callable[[str, Any], object]:
    """The function that sets a container's "items", or an attribute whose name follows a dot."""
    return lambda key, value: (
        refill(container, value) if key == "items" else vars(container).update({key[1:]: value})
    )


def _names(keys: Iterable[Any]) -> list[str]:
    """The part of a path for each key."""
    taken: set[str] = set()
    return [paths.unique(paths.escape(str(key)), taken) for key in keys]


class _Entries:
    """Turns the values of `state=` into accessors, branches and Keras objects."""

    def __init__(self, fw: Framework, stored: State | None) -> None:
        self._fw = fw
        self._stored = stored
        self._may_lack_attributes = stored is not None and "container_attributes" in stored.gaps
        # The objects that a restore fills in place. If two entries share one, one is replaced.
        self._filled: set[int] = set()

    def members(
        self,
        members: Mapping[Any, Any],
        put: Callable[[Any, Any], object],
        where: str,
        ancestors: frozenset[int],
    ) -> Branch:
        """A branch of named values. `put` replaces one, and `ancestors` finds cycles."""
        children: dict[str, Any] = {}
        for name, (key, value) in zip(_names(members), members.items(), strict=True):
            path = paths.join(where, name)
            if id(value) in ancestors:
                raise CannotRecord(path, "contains itself")
            children[name] = self._entry(value, functools.partial(put, key), path, ancestors)
        return Branch(children)

    def _entry(self, value: Any, put: Put, where: str, ancestors: frozenset[int]) -> Any:
        """What a walk is given for one value."""
        fw, role = self._fw, self._fw.objects.role(value)
        if isinstance(value, Branch | StateAccessor) or role in STATEFUL:
            return value
        if role is not Role.ATOM and (own := accessors.protocol(value)):
            return Branch(own)
        content, stored = _without_class(value), self._stored.values if self._stored else {}
        is_items_alone = where in stored and self._may_lack_attributes
        if (
            content is not value
            and not is_items_alone
            and (own := self._attributes(value, content))
        ):
            return self.members({"items": content} | own, _setter_of(value), where, ancestors)
        if where in stored and id(value) in self._filled and _can_be_filled(fw, value):
            return StateAccessor(
                lambda: content, lambda new: None if live_codec.same(fw, value, new) else put(new)
            )
        self._filled.add(id(value))
        # A namespace may have gained attributes by the time of the save.
        gained = _stored_fields(value, stored.get(where)) if _has_fields(value) else []
        if live_codec.is_data(fw, content, structs.KINDS) and self._is_one_value(value, where):
            return _data_accessor(fw, value, content, put)
        inside = ancestors | {id(value)}
        if isinstance(value, tuple):
            items = list(value)

            def put_item(index: int, item: Any) -> None:
                items[index] = item
                put(getattr(type(value), "_make", tuple)(items))

            return self.members(dict(enumerate(items)), put_item, where, inside)
        if isinstance(value, dict | list | collections.deque):
            members = value if isinstance(value, dict) else dict(enumerate(value))
            return self.members(members, functools.partial(_set_item, value), where, inside)
        if role is Role.CALLBACK:
            return callbacks.branch(fw, value, where)
        if _has_fields(value):
            fields = dict.fromkeys(gained) | fw.objects.every_attribute(value)
            return self.members(fields, functools.partial(object.__setattr__, value), where, inside)
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            return Branch(state_dict_accessor(value))
        raise CannotRecord(where, f"is {describe(value)}, which has no get_state() and set_state()")

    def _attributes(self, container: Any, content: Any) -> dict[str, Any]:
        """The data that a subclass of a container keeps beside its items, such as a position."""
        fw, attributes = self._fw, getattr(container, "__dict__", {})
        if attributes is container or not live_codec.is_data(fw, content, structs.KINDS):
            return {}
        return {
            f".{n}": v for n, v in attributes.items() if live_codec.is_data(fw, v, structs.KINDS)
        }

    def _is_one_value(self, value: Any, where: str) -> bool:
        """Whether data is read and put back whole, and not part by part.

        A save stores it whole, with its classes, so that it can fill an empty container. A restore
        fills the dataclasses and namespaces that it is given in place, as others may share them.
        """
        stored = self._stored
        if stored is None or isinstance(value, enum.Enum):
            return True
        if type(value) in codec.CONTAINERS and live_codec.is_data(self._fw, value):
            return True
        if not isinstance(value, dict | list | tuple | collections.deque) and not _has_fields(
            value
        ):
            return True
        if where not in stored.values:
            return False
        parts = _stored_parts(stored.values[where])
        if parts is None or not self._is_filled_in_place(value, parts):
            return True
        del stored.values[where]
        stored.values.update({paths.join(where, name): part for name, part in parts.items()})
        return False

    def _is_filled_in_place(self, value: Any, parts: dict[str, Value]) -> bool:
        """Whether a value has fields, or else holds such objects where the stored `parts` are."""
        if _has_fields(value):
            return True
        if isinstance(value, tuple):
            return len(value) == len(parts)
        keys = value if isinstance(value, dict) else range(len(value))
        is_fixed = isinstance(value, dict | list) and set(_names(keys)) == set(parts)
        return is_fixed and not live_codec.is_data(
            self._fw, _without_class(value), structs.IMMUTABLE
        )


def _has_fields(value: Any) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or isinstance(value, types.SimpleNamespace | argparse.Namespace)


def _can_be_filled(fw: Framework, value: Any) -> bool:
    """Whether a value is data that a restore changes, and does not replace."""
    is_mutable = isinstance(value, dict | list | set | collections.deque) or _has_fields(value)
    is_array = fw.objects.role(value) in (Role.ARRAY, Role.TENSOR)
    return is_array or (is_mutable and live_codec.is_data(fw, value, structs.KINDS))


def _stored_fields(live: Any, stored: Value | None) -> list[str]:
    """The names of a stored dataclass's or namespace's attributes, if it has the live class."""
    match stored:
        case Compound(parts=[_, name, Fields(items=fields)]) if name == type(live).__qualname__:
            return [field for field in fields if not field.startswith("__")]
    return []


def _stored_parts(value: Value) -> dict[str, Value] | None:
    """The parts of a stored container or struct, by the names that a branch gives them."""
    items: Any = None
    if isinstance(value, Compound) and value.kind in structs.KINDS and value.parts:
        items = getattr(value.parts[-1], "items", None)
        if value.kind == "namedtuple" and isinstance(items, dict):
            items = list(items.values())
    elif isinstance(value, Fields | Items):
        items = value.items
    elif isinstance(value, Pairs) and all(isinstance(key, int | str) for key, _ in value.items):
        items = dict(value.items)
    if isinstance(items, list):
        items = dict(enumerate(items))
    return None if items is None else dict(zip(_names(items), items.values(), strict=True))


def _without_class(value: Any) -> Any:
    """A dict, a list or a deque as a plain one, if its class or its factory cannot be stored."""
    if type(value) in codec.CONTAINERS and codec.has_storable_factory(value):
        return value
    if isinstance(value, collections.deque):
        return collections.deque(value, value.maxlen)
    if isinstance(value, dict | list):
        return dict(value) if isinstance(value, dict) else list(value)
    return value


def _data_accessor(fw: Framework, value: Any, content: Any, put: Put) -> StateAccessor:
    """The accessor of data, which refills it in place where it can. `content` is what is stored."""

    def check(stored: Any) -> str | None:
        both_arrays = isinstance(value, np.ndarray) and isinstance(stored, np.ndarray)
        if both_arrays and value.size and value.shape != stored.shape:
            return f"stored {stored.shape}, given {value.shape}; give None to take any shape"
        return None

    def put_back(stored: Any) -> None:
        if fw.objects.role(value) is Role.TENSOR:
            put(fw.objects.backend_of(value).refilled(value, stored))
        elif content is value or type(content) is not type(stored):
            put(in_place(value, stored))
        else:
            put(refill(value, stored))

    return StateAccessor(lambda: content, put_back, check)
