"""Record what changes under an object as training goes, and put that back in another process.

What is as it was when training began will be so again, and need not be stored.
"""

import collections
import contextlib
import math
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from kerchive.capture.state import live_codec
from kerchive.capture.state.branches import in_place
from kerchive.capture.tracking import digests
from kerchive.capture.tracking.object_graph import (
    COMPILE,
    SCRIPT,
    Kind,
    Member,
    ObjectGraph,
    Subject,
)
from kerchive.display import printable
from kerchive.errors import KerchiveError
from kerchive.frameworks import Framework
from kerchive.frameworks.fit import callbacks, settings
from kerchive.frameworks.fit.schema import ObjectState, Path
from kerchive.frameworks.kinds import Role

# A data source's samples stay out of the checkpoint. Its epoch hooks are run again in their place.
_MOST_DATA_BYTES = 4 << 20
# About what an item, and an array, add to a manifest and to the time of a save.
_ITEM_BYTES, _ARRAY_BYTES = 64, 8 << 10
_MOST_SEED_WORDS = 8
_MUTABLE = (list, dict, set, collections.deque, np.ndarray)
_EPOCH_HOOKS = ("on_epoch_begin", "on_epoch_end")
_LOADING = (*_EPOCH_HOOKS, "__getitem__", "__iter__", "__next__", "set_epoch")
# The digest of a place that is gone, and of one whose state cannot be known.
_GONE, _UNKNOWN = "gone", "unknown"


class Tracker:
    """The state under one root, compared with what it was when this was made."""

    def __init__(
        self, fw: Framework, root: Any, subject: Subject, outside: Mapping[int, str]
    ) -> None:
        self._fw, self.root, self.subject, self._outside = fw, root, subject, outside
        self._graph = ObjectGraph(fw, root, subject, outside)
        self.name = type(root).__name__
        # For each path, its first digest and what gives its first value while that lives.
        self.first_digests: dict[Path, str] = {}
        self._first_values: dict[Path, Callable[[], Any]] = {}
        self._first_copies: dict[Path, Any] = {}
        self._first_paths: dict[int, Path] = {}
        self._changed: set[Path] = set()
        self.first_slots = self.add_new_slots()

    def add_new_slots(self) -> dict[Path, Member]:
        """Take what has appeared since as having been there from the start, as after a build."""
        slots = self.slots()
        new = {p: slot for p, slot in slots.items() if p not in self.first_digests}
        known = set(self.first_digests)
        for path, slot in new.items():
            if path[:-1] in known and self._is_set_from_outside(path, slot):
                continue
            if slot.kind is Kind.OBJECT:
                self._first_paths.setdefault(id(slot.value), path)
            self.first_digests[path] = self.digest(path, slot)
            self._first_values[path] = _reference(slot.value)
            if slot.kind is Kind.DATA and isinstance(slot.value, (*_MUTABLE, tuple)):
                self._remember_content(path, slot.value)
        return slots

    def _is_set_from_outside(self, path: Path, slot: Member) -> bool:
        facts = self._fw.objects.facts(type(slot.owner))
        is_own = path[-1] in facts.user.anywhere or path[-1] in facts.concrete.anywhere
        return slot.kind is Kind.DATA and not is_own

    def _remember_content(self, path: Path, value: Any) -> None:
        self._first_values.update((at, _reference(item)) for at, item in _mutables(path, value))
        is_small = not isinstance(value, np.ndarray) and len(value) <= digests.MANY_ITEMS
        if is_small and type(value) is not tuple and not live_codec.arrays_in(self._fw, value):
            self._first_copies[path] = live_codec.detached(self._fw, value)

    def slots(self) -> dict[Path, Member]:
        return {
            path: slot for path, slot in self._graph.slots().items() if self._counts(path, slot)
        }

    def _counts(self, path: Path, slot: Member) -> bool:
        """Whether a slot is the tracker's to keep, and not a walk's."""
        fw = self._fw
        if not slot.access.is_walked or slot.starts_walk or slot.kind is Kind.OBJECT:
            return True
        if slot.kind is Kind.VARIABLE:
            return self._is_hyperparameter(path, slot)
        if path[-1] == "training" and hasattr(slot.owner, "state_dict"):
            return False  # Keras sets a PyTorch module's mode before each use.
        if slot.kind is not Kind.DATA or fw.objects.role(slot.value) is Role.ATOM:
            return slot.kind is not Kind.CELL
        is_stored = not fw.objects.facts(type(slot.owner)).is_keras and COMPILE not in path
        return not (is_stored and live_codec.arrays_in(fw, slot.value))

    def _is_hyperparameter(self, path: Path, slot: Member) -> bool:
        """Whether a script sets the variable's first value, as it does a learning rate's."""
        fw, variable, owner = self._fw, slot.value, slot.owner
        if fw.objects.role(owner) is Role.OPTIMIZER:
            return settings.is_hyperparameter(owner, path[-1])
        if variable.shape != () or fw.objects.role(owner) is Role.METRIC:
            return False
        is_users = path[-1] not in fw.objects.facts(type(owner)).concrete.anywhere
        # Not from its value, which a variable lacks between JAX's steps.
        is_float = "float" in str(variable.dtype)
        return is_users and is_float and not fw.variables.is_trainable(variable)

    def digest(self, path: Path, slot: Member) -> str:
        if slot.starts_walk or slot.kind is Kind.ITERATOR:
            return type(slot.value).__name__
        if slot.kind is Kind.HANDLE:
            return repr(None)
        if slot.kind is Kind.OBJECT and path and id(slot.value) in self._outside:
            return self._outside[id(slot.value)]
        if slot.kind is Kind.OBJECT and self._fw.objects.role(slot.value) is Role.CONTAINER:
            return "a container"
        if self._is_always_stored(path, slot) and slot.kind is Kind.CELL:
            return "its own state"
        value = slot.value if slot.cell is None else _content(slot)
        return digests.of(self._fw, value, thorough=self.subject is not Subject.DATA)

    def _is_always_stored(self, path: Path, slot: Member) -> bool:
        """Whether its first value may differ in the next process, or is known to be state."""
        fw, value = self._fw, slot.value
        if not slot.access.is_writable:
            return False
        if slot.kind is Kind.CELL:
            # A PyTorch module may be large, and seldom changes.
            return not hasattr(value, "state_dict")
        if slot.kind is Kind.VARIABLE:
            is_whole = "int" in fw.variables.spec(value).dtype
            return is_whole and math.prod(filter(None, value.shape)) <= _MOST_SEED_WORDS
        if slot.kind is not Kind.DATA or not path:
            return False
        facts = fw.objects.facts(type(slot.owner))
        if self.subject is Subject.CALLBACK:
            return path[-1] in callbacks.PROGRESS and path[-1] in facts.concrete.anywhere
        if self.subject is not Subject.DATA or facts.is_keras:
            return False
        if isinstance(value, int | float | np.number):
            return path[-1] in facts.user.assigned_from(_LOADING)
        return path[-1] in facts.user.mentioned_from(_EPOCH_HOOKS) and _is_indices(value)

    def state(self, *, copied: bool = True) -> ObjectState:
        """What has changed. Without `copied`, its arrays and containers are the live ones."""
        state, slots = ObjectState(), self.slots()
        for path, slot in slots.items():
            if slot.access.is_setting:
                continue
            if slot.kind is Kind.OBJECT and self._has_moved(path, slot):
                state.moved[path] = self._first_paths[id(slot.value)]
            if self._is_unknown(slot):
                state.digests[path] = _UNKNOWN
            elif self._is_always_stored(path, slot) or path in self._changed:
                self._add(state, path, slot, copied)
            elif self.digest(path, slot) != self.first_digests.get(path, repr(None)):
                self._changed.add(path)
                self._add(state, path, slot, copied)
            elif path not in self.first_digests and slot.kind is Kind.DATA:
                self._add(state, path, slot, copied)
        for path in self.first_digests.keys() - slots.keys():
            if path[:-1] in slots and self.first_digests[path] != repr(None):
                state.digests[path] = _GONE
        return state

    def _has_moved(self, path: Path, slot: Member) -> bool:
        """Whether a place now holds an object that was elsewhere at first."""
        home = self._first_paths.get(id(slot.value))
        if home is None or slot.assign is None or self.first_value(home) is not slot.value:
            return False
        return self.first_value(path) is not slot.value

    def first_value(self, path: Path) -> Any:
        return self._first_values.get(path, lambda: None)()

    def first_content(self, path: Path) -> Any:
        """What a place held at first. A KeyError if that is no longer known."""
        first = live_codec.detached(self._fw, self._first_copies.get(path))
        first = self.first_value(path) if first is None else first
        if digests.of(self._fw, first) != self.first_digests[path]:
            raise KeyError(path)
        return first

    def _is_unknown(self, slot: Member) -> bool:
        fw = self._fw
        if slot.kind is Kind.ITERATOR:
            return slot.access.is_writable and not slot.access.is_walked
        if slot.kind is Kind.VARIABLE:
            return not slot.access.is_walked and fw.variables.is_sharded(slot.value)
        is_layer = slot.kind is Kind.OBJECT and fw.objects.role(slot.value) is Role.LAYER
        is_in_data = is_layer and self.subject is Subject.DATA
        return is_in_data and bool(fw.layers.unsaved_randomness(slot.value))

    def _add(self, state: ObjectState, path: Path, slot: Member, copied: bool) -> None:
        if slot.kind is Kind.HANDLE or slot.starts_walk:
            return
        value = self._storable(slot)
        if value is _UNSTORABLE:
            text = _UNKNOWN if slot.kind is Kind.CELL else digests.hashed(self.digest(path, slot))
            state.digests[path] = text
            return
        state.values[path] = live_codec.detached(self._fw, value) if copied else value
        if path not in self.first_digests:
            state.added.append(path)
        if slot.kind is Kind.CELL:
            state.cells.append(path)
        if isinstance(slot.value, list) and isinstance(value, np.ndarray):
            state.lists.append(path)
        if slot.kind is Kind.DATA:
            parts = _mutables(path, slot.value)
            state.in_place += (at for at, item in parts if self.first_value(at) is item)

    def _storable(self, slot: Member) -> Any:
        """A slot's content as plain data, or else `_UNSTORABLE`."""
        fw, value = self._fw, slot.value
        if slot.kind is Kind.OBJECT or not slot.access.is_writable:
            return _UNSTORABLE
        if slot.kind is Kind.VARIABLE:
            return np.asarray(fw.variables.read(value))
        if slot.kind is Kind.CELL:
            value = _content(slot)
        elif self.subject is Subject.DATA:
            if _is_indices(value):
                return np.asarray(value)
            # A library's texts may be credentials.
            is_private = slot.access.libraries and isinstance(value, str | bytes | dict)
            if is_private or _is_large(fw, value):
                return _UNSTORABLE
        try:
            live_codec.LiveEncoder(fw, live_codec.LiveTensors(fw), lambda _: None).encode(value, "")
        except (KerchiveError, RuntimeError):
            return _UNSTORABLE
        return value

    def changed_data(self, slots: dict[Path, Member]) -> dict[Path, Any]:
        """Copies of the plain data among `slots` that is not what it was at first."""
        return {
            path: live_codec.detached(self._fw, slot.value)
            for path, slot in slots.items()
            if slot.kind is Kind.DATA
            and self.digest(path, slot) != self.first_digests.get(path)
            and self._storable(slot) is not _UNSTORABLE
        }

    def walked(self) -> dict[Path, Any]:
        """The layers, optimizers, metrics and variables that a walk should save."""
        return {path: slot.value for path, slot in self.slots().items() if slot.starts_walk}

    def put(self, state: ObjectState, *, leaving: Collection[Path] = ()) -> list[Path]:
        """Restore all but the paths in `leaving`. Returns those that are not what they were."""
        slots, failed = self.slots(), []
        for path, home in state.moved.items():
            if path in slots and (target := self.first_value(home)) is not None:
                self._try(self._assign, slots, path, target)
        slots = self.slots() if state.moved else slots
        for path, value in state.values.items():
            self._changed.add(path)
            if path not in leaving and not self._try(self._put, state, slots, path, value):
                failed.append(path)
        if state.is_complete:
            failed += self._undo_other_changes(state, leaving)
        slots = self.slots()
        for path, expected in state.digests.items():
            self._changed.add(path)
            found = digests.hashed(self.digest(path, slots[path])) if path in slots else _GONE
            if found != expected and path not in leaving:
                failed.append(path)
        for path, home in state.moved.items():
            if path not in slots or slots[path].value is not self.first_value(home):
                failed.append(path)
        return [p for p in dict.fromkeys(failed) if not any(p[:n] in failed for n in range(len(p)))]

    def _undo_other_changes(self, state: ObjectState, leaving: Collection[Path]) -> list[Path]:
        """Take back what a hook that ran again did to places that the checkpoint has unchanged."""
        slots, failed = self.slots(), []
        for path, slot in slots.items():
            is_stored = path in state.values or path in state.digests or path in leaving
            if is_stored or slot.kind is not Kind.DATA or slot.access.is_setting:
                continue
            is_changed = self.first_digests.get(path) not in (None, self.digest(path, slot))
            if is_changed and not self._try(self._reset, slots, path):
                failed.append(path)
        return failed

    def _reset(self, slots: dict[Path, Member], path: Path) -> None:
        is_same = slots[path].value is self.first_value(path)
        state = ObjectState(in_place=[path] if is_same else [])
        self._put(state, slots, path, self.first_content(path))

    def _try(self, action: Callable[..., object], *arguments: Any) -> bool:
        with contextlib.suppress(Exception):
            action(*arguments)
            return True
        return False

    def _assign(self, slots: dict[Path, Member], path: Path, value: Any) -> None:
        owner = slots[path] if path in slots else slots[path[:-1]]
        assign = owner.assign if path in slots else owner.assign_member
        if assign is None or not owner.access.is_writable:
            raise AttributeError(path)
        assign(path[-1], value)

    def _put(self, state: ObjectState, slots: dict[Path, Member], path: Path, value: Any) -> None:
        fw, slot = self._fw, slots.get(path)
        value = value.tolist() if path in state.lists else live_codec.detached(fw, value)
        if slot is None:
            is_new = path in state.added or not state.is_complete
            hides_method = isinstance(path[-1], str) and callable(
                getattr(slots[path[:-1]].value, path[-1], None)
            )
            if not is_new or hides_method or str(path[-1]).startswith("__"):
                raise AttributeError(path)
            self._assign(slots, path, value)
        elif not slot.access.is_writable or (path in state.cells) != (slot.cell is not None):
            raise AttributeError(path)
        elif slot.cell is not None:
            slot.cell.set(value)
        elif slot.kind is Kind.VARIABLE:
            array = np.asarray(value).astype(fw.variables.spec(slot.value).dtype)
            fw.variables.write(slot.value, array.reshape(tuple(slot.value.shape)))
        elif (value := _refilled(path, slot.value, value, state.in_place)) is not slot.value:
            self._assign(slots, path, value)

    def set_value(self, path: Path, value: Any) -> bool:
        """Set one place. False if that is impossible."""
        return self._try(self._put, ObjectState(), self.slots(), path, value)

    def changes_on(self, action: Callable[[], object]) -> bool:
        """Whether `action` changes anything here. It takes the change back."""
        before, changed = self.state(), set(self._changed)
        action()
        after = self.state()
        self.put(before)
        self._changed = changed
        sides = [[*map(list, (s.values.items(), s.digests.items()))] for s in (before, after)]
        return len({digests.of(self._fw, side, thorough=True) for side in sides}) > 1

    def label(self, path: Path) -> str:
        """A path as a message shows it."""
        parts = [str(part) for part in path if part not in (SCRIPT, "__self__")]
        return printable(".".join([self.name, *parts]))


_UNSTORABLE: Any = object()


def _content(slot: Member) -> Any:
    assert slot.cell is not None
    try:
        return slot.cell.get()
    except Exception:
        return _UNSTORABLE  # A user's getter may fail.


def _reference(value: Any) -> Callable[[], Any]:
    """An array that has been replaced may be large, so it is not kept alive."""
    return weakref.ref(value) if isinstance(value, np.ndarray) else lambda: value


def _mutables(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    """The containers and arrays in a piece of plain data, itself included, with their paths."""
    if isinstance(value, _MUTABLE):
        yield path, value
    if isinstance(value, dict | list | tuple) and len(value) <= digests.MANY_ITEMS:
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if isinstance(item, (*_MUTABLE, tuple)) and len(path) < digests.DEEPEST:
                yield from _mutables((*path, key), item)


def _refilled(path: Path, old: Any, new: Any, shared: Collection[Path]) -> Any:
    """`new`, with the parts of `old` that are at `shared` paths refilled in place of its own."""
    if isinstance(old, dict) and isinstance(new, dict) and len(old) <= digests.MANY_ITEMS:
        for key in old.keys() & new.keys():
            new[key] = _refilled((*path, key), old[key], new[key], shared)
    elif type(old) is type(new) and type(old) in (list, tuple) and len(old) <= digests.MANY_ITEMS:
        pairs = enumerate(zip(old, new, strict=False))
        start = [_refilled((*path, index), *pair, shared) for index, pair in pairs]
        new = type(new)([*start, *new[len(start) :]])
    return in_place(old, new) if path in shared else new


def _is_indices(value: Any) -> bool:
    """Whether it may be an order of samples, which is stored whatever its size."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iu"
    is_list = type(value) is list and len(value) > 1
    return is_list and all(type(item) is int and abs(item) < 2**63 for item in value)


def _is_large(fw: Framework, value: Any) -> bool:
    total = 0
    for leaf, role in live_codec.leaves(fw, value):
        total += _ITEM_BYTES
        if role in (Role.ARRAY, Role.TENSOR):
            total += _ARRAY_BYTES + 4 * math.prod(filter(None, leaf.shape))
        if total > _MOST_DATA_BYTES:
            return True
    return False
