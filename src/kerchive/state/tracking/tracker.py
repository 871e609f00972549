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

from kerchive.display import printable
from kerchive.errors import KerchiveError
from kerchive.frameworks import Framework, callbacks, settings
from kerchive.frameworks.kinds import Role
from kerchive.state import live_codec
from kerchive.state.branches import in_place
from kerchive.state.tracking import digests
from kerchive.state.tracking.changes import ObjectState, Path
from kerchive.state.tracking.object_graph import (
    COMPILE,
    SCRIPT,
    Member,
    MemberKind,
    ObjectGraph,
    RootKind,
)

# A data source's samples stay out of the checkpoint. Its epoch hooks are run again in their place.
_MOST_DATA_BYTES = 4 << 20
# About what an item, and an array, add to a manifest and to the time of a save.
_ITEM_BYTES, _ARRAY_BYTES = 64, 8 << 10
_MOST_SEED_WORDS = 8
_MUTABLE = (list, dict, set, collections.deque, np.ndarray)
_EPOCH_HOOKS = ("on_epoch_begin", "on_epoch_end")
_LOADING = (*_EPOCH_HOOKS, "__getitem__", "__iter__", "__next__", "set_epoch")
# The digest of a member that is gone, and of one whose state cannot be known.
_GONE, _UNKNOWN = "gone", "unknown"


class Tracker:
    """Compares the state under one root with what it was when the tracker was made."""

    def __init__(
        self, fw: Framework, root: Any, root_kind: RootKind, outside: Mapping[int, str]
    ) -> None:
        self._fw, self.root, self.root_kind, self._outside = fw, root, root_kind, outside
        self._graph = ObjectGraph(fw, root, root_kind, outside)
        self.name = type(root).__name__
        # For each path, its first digest, and a function that returns its first value if alive.
        self.first_digests: dict[Path, str] = {}
        self._first_values: dict[Path, Callable[[], Any]] = {}
        self._first_copies: dict[Path, Any] = {}
        self._first_paths: dict[int, Path] = {}
        self._changed: set[Path] = set()
        self.first_members = self.add_new_members()

    def add_new_members(self) -> dict[Path, Member]:
        """Take new members as there from the start, as after a build. Returns all members."""
        members = self.members()
        new = {p: member for p, member in members.items() if p not in self.first_digests}
        known = set(self.first_digests)
        for path, member in new.items():
            if path[:-1] in known and self._is_set_from_outside(path, member):
                continue
            if member.kind is MemberKind.OBJECT:
                self._first_paths.setdefault(id(member.value), path)
            self.first_digests[path] = self.digest(path, member)
            self._first_values[path] = _reference(member.value)
            if member.kind is MemberKind.DATA and isinstance(member.value, (*_MUTABLE, tuple)):
                self._remember_content(path, member.value)
        return members

    def _is_set_from_outside(self, path: Path, member: Member) -> bool:
        """Whether a member is data that no method of its owner assigns."""
        facts = self._fw.objects.facts(type(member.owner))
        is_own = path[-1] in facts.user.anywhere or path[-1] in facts.concrete.anywhere
        return member.kind is MemberKind.DATA and not is_own

    def _remember_content(self, path: Path, value: Any) -> None:
        """Note the first containers in a piece of data, and a copy of it if it is small."""
        self._first_values.update((at, _reference(item)) for at, item in _mutables(path, value))
        is_small = not isinstance(value, np.ndarray) and len(value) <= digests.MANY_ITEMS
        if is_small and type(value) is not tuple and not live_codec.arrays_in(self._fw, value):
            self._first_copies[path] = live_codec.detached(self._fw, value)

    def members(self) -> dict[Path, Member]:
        """The members that are tracked, by path."""
        return {
            path: member
            for path, member in self._graph.members().items()
            if self._counts(path, member)
        }

    def _counts(self, path: Path, member: Member) -> bool:
        """Whether a member is the tracker's to keep, and not a walk's."""
        fw = self._fw
        if not member.access.is_walked or member.starts_walk or member.kind is MemberKind.OBJECT:
            return True
        if member.kind is MemberKind.VARIABLE:
            return self._is_hyperparameter(path, member)
        if path[-1] == "training" and hasattr(member.owner, "state_dict"):
            return False  # Keras sets a PyTorch module's mode before each use.
        if member.kind is not MemberKind.DATA or fw.objects.role(member.value) is Role.ATOM:
            return member.kind is not MemberKind.ACCESSOR
        is_stored = not fw.objects.facts(type(member.owner)).is_keras and COMPILE not in path
        return not (is_stored and live_codec.has_arrays(fw, member.value))

    def _is_hyperparameter(self, path: Path, member: Member) -> bool:
        """Whether a script sets the variable's first value, as it does a learning rate's."""
        fw, variable, owner = self._fw, member.value, member.owner
        if fw.objects.role(owner) is Role.OPTIMIZER:
            return settings.is_hyperparameter(owner, path[-1])
        if variable.shape != () or fw.objects.role(owner) is Role.METRIC:
            return False
        is_users = path[-1] not in fw.objects.facts(type(owner)).concrete.anywhere
        # Not from its value, which a variable lacks between JAX's steps.
        is_float = "float" in str(variable.dtype)
        return is_users and is_float and not fw.variables.is_trainable(variable)

    def digest(self, path: Path, member: Member) -> str:
        """A text that differs when the member's content does."""
        if member.starts_walk or member.kind is MemberKind.ITERATOR:
            return type(member.value).__name__
        if member.kind is MemberKind.HANDLE:
            return repr(None)
        if member.kind is MemberKind.OBJECT and path and id(member.value) in self._outside:
            return self._outside[id(member.value)]
        if (
            member.kind is MemberKind.OBJECT
            and self._fw.objects.role(member.value) is Role.CONTAINER
        ):
            return "a container"
        if self._is_always_stored(path, member) and member.kind is MemberKind.ACCESSOR:
            return "its own state"
        value = member.value if member.accessor is None else _content(member)
        return digests.of(self._fw, value, thorough=self.root_kind is not RootKind.DATA)

    def _is_always_stored(self, path: Path, member: Member) -> bool:
        """Whether its first value may differ in the next process, or is known to be state."""
        fw, value = self._fw, member.value
        if not member.access.is_writable:
            return False
        if member.kind is MemberKind.ACCESSOR:
            # A PyTorch module may be large, and seldom changes.
            return not hasattr(value, "state_dict")
        if member.kind is MemberKind.VARIABLE:
            is_whole = "int" in fw.variables.spec(value).dtype
            return is_whole and math.prod(filter(None, value.shape)) <= _MOST_SEED_WORDS
        if member.kind is not MemberKind.DATA or not path:
            return False
        facts = fw.objects.facts(type(member.owner))
        if self.root_kind is RootKind.CALLBACK:
            return path[-1] in callbacks.PROGRESS and path[-1] in facts.concrete.anywhere
        if self.root_kind is not RootKind.DATA or facts.is_keras:
            return False
        if isinstance(value, int | float | np.number):
            return path[-1] in facts.user.assigned_from(_LOADING)
        return path[-1] in facts.user.mentioned_from(_EPOCH_HOOKS) and _is_indices(value)

    def state(self, *, copied: bool = True) -> ObjectState:
        """What has changed. Without `copied`, its arrays and containers are the live ones."""
        state, members = ObjectState(), self.members()
        for path, member in members.items():
            if member.access.is_setting:
                continue
            if member.kind is MemberKind.OBJECT and self._has_moved(path, member):
                state.moved[path] = self._first_paths[id(member.value)]
            if self._is_unknown(member):
                state.digests[path] = _UNKNOWN
            elif self._is_always_stored(path, member) or path in self._changed:
                self._add(state, path, member, copied=copied)
            elif self.digest(path, member) != self.first_digests.get(path, repr(None)):
                self._changed.add(path)
                self._add(state, path, member, copied=copied)
            elif path not in self.first_digests and member.kind is MemberKind.DATA:
                self._add(state, path, member, copied=copied)
        for path in self.first_digests.keys() - members.keys():
            if path[:-1] in members and self.first_digests[path] != repr(None):
                state.digests[path] = _GONE
        return state

    def _has_moved(self, path: Path, member: Member) -> bool:
        """Whether a member now holds an object that was elsewhere at first."""
        home = self._first_paths.get(id(member.value))
        if home is None or member.assign is None or self.first_value(home) is not member.value:
            return False
        return self.first_value(path) is not member.value

    def first_value(self, path: Path) -> Any:
        """The very object that a member held at first, or None."""
        return self._first_values.get(path, lambda: None)()

    def first_content(self, path: Path) -> Any:
        """A member's content as it was at first. A KeyError if that is no longer known."""
        first = live_codec.detached(self._fw, self._first_copies.get(path))
        first = self.first_value(path) if first is None else first
        if digests.of(self._fw, first) != self.first_digests[path]:
            raise KeyError(path)
        return first

    def _is_unknown(self, member: Member) -> bool:
        """Whether a member has state that cannot be read, such as an iterator's position."""
        fw = self._fw
        if member.kind is MemberKind.ITERATOR:
            return member.access.is_writable and not member.access.is_walked
        if member.kind is MemberKind.VARIABLE:
            return not member.access.is_walked and fw.variables.is_sharded(member.value)
        is_layer = member.kind is MemberKind.OBJECT and fw.objects.role(member.value) is Role.LAYER
        is_in_data = is_layer and self.root_kind is RootKind.DATA
        return is_in_data and bool(fw.layers.unsaved_randomness(member.value))

    def _add(self, state: ObjectState, path: Path, member: Member, *, copied: bool) -> None:
        """Put a member's value in `state`, or its digest if the value cannot be stored."""
        if member.kind is MemberKind.HANDLE or member.starts_walk:
            return
        value = self._storable(member)
        if value is _UNSTORABLE:
            text = (
                _UNKNOWN
                if member.kind is MemberKind.ACCESSOR
                else digests.hashed(self.digest(path, member))
            )
            state.digests[path] = text
            return
        state.values[path] = live_codec.detached(self._fw, value) if copied else value
        if path not in self.first_digests:
            state.added.append(path)
        if member.kind is MemberKind.ACCESSOR:
            state.cells.append(path)
        if isinstance(member.value, list) and isinstance(value, np.ndarray):
            state.lists.append(path)
        if member.kind is MemberKind.DATA:
            parts = _mutables(path, member.value)
            state.in_place += (at for at, item in parts if self.first_value(at) is item)

    def _storable(self, member: Member) -> Any:
        """A member's content as plain data, or else `_UNSTORABLE`."""
        fw, value = self._fw, member.value
        if member.kind is MemberKind.OBJECT or not member.access.is_writable:
            return _UNSTORABLE
        if member.kind is MemberKind.VARIABLE:
            return np.asarray(fw.variables.read(value))
        if member.kind is MemberKind.ACCESSOR:
            value = _content(member)
        elif self.root_kind is RootKind.DATA:
            if _is_indices(value):
                return np.asarray(value)
            # A library's texts may be credentials.
            is_private = member.access.libraries and isinstance(value, str | bytes | dict)
            if is_private or _is_large(fw, value):
                return _UNSTORABLE
        try:
            live_codec.LiveEncoder(fw, live_codec.LiveTensors(fw), lambda _: None).encode(value, "")
        except (KerchiveError, RuntimeError):
            return _UNSTORABLE
        return value

    def changed_data(self, members: dict[Path, Member]) -> dict[Path, Any]:
        """Copies of the plain data among `members` that is not what it was at first."""
        return {
            path: live_codec.detached(self._fw, member.value)
            for path, member in members.items()
            if member.kind is MemberKind.DATA
            and self.digest(path, member) != self.first_digests.get(path)
            and self._storable(member) is not _UNSTORABLE
        }

    def walked(self) -> dict[Path, Any]:
        """The layers, optimizers, metrics and variables that a walk should save."""
        return {path: member.value for path, member in self.members().items() if member.starts_walk}

    def put(self, state: ObjectState, *, leaving: Collection[Path] = ()) -> list[Path]:
        """Restore all but the paths in `leaving`. Returns those that are not what they were."""
        members, failed = self.members(), []
        for path, home in state.moved.items():
            if path in members and (target := self.first_value(home)) is not None:
                self._try(self._assign, members, path, target)
        members = self.members() if state.moved else members
        for path, value in state.values.items():
            self._changed.add(path)
            if path not in leaving and not self._try(self._put, state, members, path, value):
                failed.append(path)
        if state.is_complete:
            failed += self._undo_other_changes(state, leaving)
        members = self.members()
        for path, expected in state.digests.items():
            self._changed.add(path)
            found = digests.hashed(self.digest(path, members[path])) if path in members else _GONE
            if found != expected and path not in leaving:
                failed.append(path)
        for path, home in state.moved.items():
            if path not in members or members[path].value is not self.first_value(home):
                failed.append(path)
        return [p for p in dict.fromkeys(failed) if not any(p[:n] in failed for n in range(len(p)))]

    def _undo_other_changes(self, state: ObjectState, leaving: Collection[Path]) -> list[Path]:
        """Reset the members that a replayed hook changed, and that the checkpoint has unchanged."""
        members, failed = self.members(), []
        for path, member in members.items():
            is_stored = path in state.values or path in state.digests or path in leaving
            if is_stored or member.kind is not MemberKind.DATA or member.access.is_setting:
                continue
            is_changed = self.first_digests.get(path) not in (None, self.digest(path, member))
            if is_changed and not self._try(self._reset, members, path):
                failed.append(path)
        return failed

    def _reset(self, members: dict[Path, Member], path: Path) -> None:
        is_same = members[path].value is self.first_value(path)
        state = ObjectState(in_place=[path] if is_same else [])
        self._put(state, members, path, self.first_content(path))

    def _try(self, action: Callable[..., object], *arguments: Any) -> bool:
        """Run an action, and return whether it raised nothing."""
        with contextlib.suppress(Exception):
            action(*arguments)
            return True
        return False

    def _assign(self, members: dict[Path, Member], path: Path, value: Any) -> None:
        """Replace or add a member in its owner. Raises if that is impossible."""
        owner = members[path] if path in members else members[path[:-1]]
        assign = owner.assign if path in members else owner.assign_member
        if assign is None or not owner.access.is_writable:
            raise AttributeError(path)
        assign(path[-1], value)

    def _put(self, state: ObjectState, members: dict[Path, Member], path: Path, value: Any) -> None:
        """Give one member its stored value. Raises if that is impossible."""
        fw, member = self._fw, members.get(path)
        value = value.tolist() if path in state.lists else live_codec.detached(fw, value)
        if member is None:
            is_new = path in state.added or not state.is_complete
            hides_method = isinstance(path[-1], str) and callable(
                getattr(members[path[:-1]].value, path[-1], None)
            )
            if not is_new or hides_method or str(path[-1]).startswith("__"):
                raise AttributeError(path)
            self._assign(members, path, value)
        elif not member.access.is_writable or (path in state.cells) != bool(member.accessor):
            raise AttributeError(path)
        elif member.accessor is not None:
            member.accessor.set(value)
        elif member.kind is MemberKind.VARIABLE:
            array = np.asarray(value).astype(fw.variables.spec(member.value).dtype)
            fw.variables.write(member.value, array.reshape(tuple(member.value.shape)))
        elif (value := _refilled(path, member.value, value, state.in_place)) is not member.value:
            self._assign(members, path, value)

    def set_value(self, path: Path, value: Any) -> bool:
        """Set one member. False if that is impossible."""
        return self._try(self._put, ObjectState(), self.members(), path, value)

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


def _content(member: Member) -> Any:
    assert member.accessor is not None
    try:
        return member.accessor.get()
    except Exception:
        return _UNSTORABLE  # A user's getter may fail.


def _reference(value: Any) -> Callable[[], Any]:
    """A function that returns `value`. It holds an array weakly, as that may be large."""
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
    """Whether a data source's value would add too much to a checkpoint."""
    total = 0
    for leaf, role in live_codec.leaves(fw, value):
        total += _ITEM_BYTES
        if role in (Role.ARRAY, Role.TENSOR):
            total += _ARRAY_BYTES + 4 * math.prod(filter(None, leaf.shape))
        if total > _MOST_DATA_BYTES:
            return True
    return False
