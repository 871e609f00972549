"""Put an `ObjectState` back, member by member, in the order in which it was taken."""

import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from kerchive.frameworks import generators
from kerchive.frameworks.kinds import STATEFUL, Role, StateAccessor
from kerchive.introspection import origins
from kerchive.migrations import digests as older
from kerchive.snapshot import paths
from kerchive.state import children, digests, live_codec
from kerchive.state.branches import in_place, refill
from kerchive.state.children import Children, Script
from kerchive.state.restore import like_live
from kerchive.state.tracking import contents, rows
from kerchive.state.tracking.changes import INSTANCE_OF, ObjectState
from kerchive.state.tracking.members import (
    MISSING,
    Kind,
    Member,
    RootKind,
    Visitor,
    holds_variables,
)
from kerchive.state.tracking.tracker import Tracker


def put(tracker: Tracker, state: ObjectState, *, leaving: Collection[str] = ()) -> list[str]:
    """Restore all but the paths in `leaving`. Returns those that are not what they were."""
    failed = _Restorer(tracker, state, leaving).run()
    tracker.lost = set(failed)
    return failed


def changes_on(tracker: Tracker, action: Callable[[], object]) -> bool:
    """Whether `action` changes anything under a tracker's root. It takes the change back."""
    changed, whole = set(tracker.changed), set(tracker.restored_whole)
    before = tracker.state()
    action()
    after = tracker.state()
    _Restorer(tracker, before, ()).run()
    tracker.changed, tracker.restored_whole = changed, whole
    sides = [[s.values, s.digests, s.removed, s.links] for s in (before, after)]
    return len({digests.deep(tracker.fw, side) for side in sides}) > 1


class _Restorer(Visitor):
    """Restores each member as the search meets it, so that those under it are the stored ones."""

    def __init__(self, tracker: Tracker, state: ObjectState, leaving: Collection[str]) -> None:
        self._tracker, self._state, self._leaving = tracker, state, leaving
        self._fw, self._baseline = tracker.fw, tracker.baseline
        self._stored = state.paths()
        self._removed, self._replaced = set(state.removed), set(state.replaced)
        # The attributes of a container's subclass begin with a dot.
        inner = (path.partition("/.")[0] for path in (*self._stored, *self._removed))
        super().__init__({step for path in inner for step in [*paths.lineage(path)][1:]})
        self._added = collections.defaultdict[str, list[Any]](list)
        for path, key in state.added.items():
            self._added[path.rpartition("/")[0]].append(key)
        self._before = tracker.finder.members() if state.orders else {}
        self._visited: dict[str, Member] = {}
        # The ids of their objects, which later members may share.
        self._restored: set[int] = set()
        self._failed: list[str] = []

    def run(self) -> list[str]:
        tracker, state = self._tracker, self._state
        tracker.finder.members(self)
        tracker.changed |= self._stored
        tracker.restored_whole |= state.values.keys()
        for path, names in state.key_orders.items():
            if path in self._visited and isinstance(value := self._visited[path].value, dict):
                keys = dict(zip(children.names(value), value, strict=True))
                value.update({keys[name]: value.pop(keys[name]) for name in names if name in keys})
        self._failed += (path for path in self._stored if path not in self._visited)
        members = tracker.finder.members(Visitor(self.opened)) if state.digests else {}
        for path, expected in state.digests.items():
            if path not in members or not self._is_proved(members[path], expected):
                self._failed.append(path)
        failed = {p for p in self._failed if p not in self._leaving and not self._is_unused(p)}
        return sorted(p for p in failed if failed.isdisjoint([*paths.lineage(p)][1:]))

    def _is_proved(self, member: Member, expected: str) -> bool:
        tracker = self._tracker
        if expected.startswith((older.OF_FIRST_RELEASE, older.OF_SECOND_RELEASE)):
            current = functools.partial(digests.of, self._fw)
            is_data = tracker.root_kind is RootKind.DATA
            return older.is_proof_of(expected, member.value, current, is_data=is_data)
        return tracker.proof(member, is_moved=member.path in self._state.moved) == expected

    def _is_unused(self, path: str) -> bool:
        """Whether a path leads through a variable of the script that the code no longer names."""
        steps = [*paths.lineage(path)]
        lacking = next((step for step in reversed(steps) if step not in self._visited), "")
        is_shared = paths.SCRIPT in lacking.split("/")[-2:]
        return is_shared and lacking not in self._state.added

    def edit(self, member: Member, group: Children) -> Children:
        """Add the stored children that are missing, and those that a hook has taken away since."""
        if member.path in self._leaving or not (group.assign or group.make):
            return group
        missing = {}
        first = self._baseline.of(member)
        is_alike = first is not None and first.cls is type(member.value)
        if first and is_alike and isinstance(member.value, dict | list) and self._undoes(member):
            for name, key in first.names.items():
                path = paths.join(member.path, name)
                if path not in self._removed and not name.startswith("."):
                    missing[key] = MISSING
        missing |= {key: MISSING for key in self._added[member.path] if _may_add(member, key)}
        new = {key: value for key, value in missing.items() if key not in group.items}
        return group._replace(items={**group.items, **new})

    def _undoes(self, member: Member) -> bool:
        """Whether to take back what hooks that ran again have changed, and the checkpoint has not.

        Another tracker may have restored a variable of the script that this one has seen unchanged.
        """
        is_own = not member.scope.is_script or self._tracker.root_kind is RootKind.DATA
        is_listed = self._state.is_complete and self._state.values.keys().isdisjoint(
            paths.lineage(member.path)
        )
        return is_listed and is_own and not member.scope.is_setting

    def visit(self, member: Member) -> None:
        if member.path not in self._leaving and not member.scope.is_setting:
            try:
                self._restore(member)
            except Exception:
                self._failed.append(member.path)
        if member.value is not MISSING:
            self._visited[member.path] = member
            if self._tracker.classifier.has_identity(member):
                self._restored.add(id(member.value))

    def _restore(self, member: Member) -> None:
        """Give one member its stored object and content. Raises if that is impossible."""
        state, path = self._state, member.path
        if path in self._removed or self._is_extra(member):
            assert member.group.remove is not None and member.scope.is_writable
            member.group.remove(member.key)
            member.value = MISSING
            return
        self._put_object(member)
        if path in state.values:
            self._put_value(member, live_codec.detached(self._fw, state.values[path]))
        elif path in state.tables:
            self._assign(member, rows.from_columns(state.tables[path]))
        elif path in state.orders or path in state.edits:
            is_there = member.value is not MISSING
            if is_there and self._tracker.proof(member, is_moved=False) == state.digests[path]:
                return  # Hooks that ran again have brought it back.
            if path in state.orders:
                self._put_order(member)
            else:
                self._put_edits(member)
        elif path not in self._stored and member.kind is Kind.DATA and self._undoes(member):
            self._reset(member)

    def _is_extra(self, member: Member) -> bool:
        """Whether a hook that ran again has added this item, which the checkpoint lacks."""
        parent, path = member.parent, member.path
        if parent is None or not isinstance(parent.value, dict | list | collections.deque):
            return False
        if path in self._stored or member.kind is Kind.IGNORED or member.name.startswith("."):
            return False
        if not self._undoes(member) or holds_variables(self._fw, parent.value):
            return False
        first = self._baseline.of(parent)
        if first is None or first.kind is not Kind.OBJECT or first.cls is not type(parent.value):
            return parent.path in self._state.made
        return member.name not in first.names

    def _put_object(self, member: Member) -> None:
        """Have a member hold the object that it held at the checkpoint, or one to be filled."""
        state, path, baseline = self._state, member.path, self._baseline
        if member.value is MISSING and member.group.make is not None:
            with contextlib.suppress(LookupError):
                member.value = member.group.make(member.key)
            self._tracker.classifier.classify(member, self)
        if path in state.links:
            self._assign(member, self._visited[state.links[path]].value)
        elif path in state.moved:
            home = baseline.by_path.get(state.moved[path])
            self._move(member, home and home.value())
        elif path in state.made:
            self._make(member, state.made[path])
        elif path in self._replaced and baseline.home_of(member.value) is not None:
            self._assign(member, _copy_of(self._fw.objects.role(member.value), member.value))
        elif member.value is MISSING and path not in state.added:
            first = baseline.at_place_of(member)
            assert first is not None
            self._assign(member, first.value())

    def _move(self, member: Member, value: Any) -> None:
        # The objects may be where they belong already, as when a fit is resumed in its own process.
        is_plain = member.value is not MISSING and self._fw.objects.role(value) not in STATEFUL
        expected = self._state.digests.get(member.path)
        proof = functools.partial(self._tracker.proof, is_moved=True)
        is_there = is_plain and proof(member) == expected != proof(
            dataclasses.replace(member, value=value)
        )
        if value is not None and not is_there:
            self._assign(member, value)

    def _make(self, member: Member, made: Any) -> None:
        if isinstance(made, str):
            if generators.kind_of(member.value) != made:
                self._assign(member, generators.make(made, self._state.values[member.path]))
        elif isinstance(made, dict) and INSTANCE_OF in made:
            cls = self._baseline.by_path[made[INSTANCE_OF]].value()
            assert origins.is_users_class(cls)
            if type(member.value) is not cls or self._baseline.home_of(member.value):
                self._assign(member, object.__new__(cls))
        elif type(member.value) is not type(made) or member.path in self._replaced:
            self._assign(member, copy.deepcopy(made))

    def _assign(self, member: Member, value: Any) -> None:
        """Replace or add a member in its owner. Raises if that is impossible."""
        if value is member.value:
            return
        parent, assign = member.parent, member.group.assign
        if parent is not None and isinstance(parent.value, tuple):
            items = [*parent.value[: member.key], value, *parent.value[member.key + 1 :]]
            self._assign(parent, getattr(type(parent.value), "_make", tuple)(items))
        elif assign is None or not member.scope.is_writable:
            raise AttributeError(member.path)
        else:
            assign(member.key, value)
        member.value = value
        self._tracker.classifier.classify(member, self)

    def _put_value(self, member: Member, value: Any) -> None:
        fw = self._fw
        is_for_accessor = member.path in self._state.accessors
        if not member.scope.is_writable or (is_for_accessor and member.accessor is None):
            raise AttributeError(member.path)
        if is_for_accessor and member.accessor is not None:
            member.accessor.set(
                like_live.completed(fw, member.accessor, value, member.path, self._state.redacted)
            )
        elif member.kind is Kind.VARIABLE:
            array = np.asarray(value).astype(fw.variables.spec(member.value).dtype)
            fw.variables.write(member.value, array.reshape(tuple(member.value.shape)))
        elif member.kind is not Kind.IGNORED:
            if any(paths.is_within(place, member.path) for place in self._state.redacted):
                value = self._with_credentials(member, value)
            self._fill(member, value)

    def _with_credentials(self, member: Member, stored: Any) -> Any:
        """Stored data with the live credentials. It raises if the live data has none."""
        live = StateAccessor(lambda: member.value, lambda _: None)
        value = like_live.completed(self._fw, live, stored, member.path, self._state.redacted)
        if value is stored:
            raise LookupError(member.path)
        return value

    def _fill(self, member: Member, value: Any) -> None:
        """Give a member new data, in the object that it holds where that can be done."""
        old, objects = member.value, self._fw.objects
        is_container = isinstance(old, dict | list | collections.deque | set)
        if is_container and isinstance(old, type(value)):
            refill(old, value)
            self._tracker.classifier.classify(member, self)
        elif objects.role(old) is objects.role(value) is Role.TENSOR:
            self._assign(member, objects.backend_of(old).refilled(old, value))
        else:
            self._assign(member, in_place(old, value))

    def _put_order(self, member: Member) -> None:
        order, tracker = self._state.orders[member.path], self._tracker
        held = getattr(self._before.get(order.source), "value", None)
        pool = contents.first_rows(self._fw, tracker.pools()[order.source], held, tracker.known)
        assert pool is not None
        value = pool.at_ranks(order.ranks)
        expected = self._state.digests[member.path]
        if digests.is_table(value) and digests.hashed(digests.of(self._fw, value)) != expected:
            value = value.reset_index(drop=True)
        self._fill(member, value)

    def _put_edits(self, member: Member) -> None:
        found = rows.of(self._fw, member.value, self._tracker.known)
        first = self._baseline.of(member)
        assert found is not None and first is not None
        for edit in self._state.edits[member.path]:
            column = edit.column
            before = first.numbers.get(column, (None, None))[1]
            if before is not None and (now := found.numbers()[column]).shape == before.shape:
                # A hook that ran again may have made edits of its own.
                others = np.flatnonzero(now != before)
                found.set_numbers(column, others, before.flat[others])
            positions = np.arange(len(found)) if edit.positions is None else edit.positions
            found.set_numbers(column, positions, edit.numbers)

    def _reset(self, member: Member) -> None:
        tracker, first = self._tracker, self._baseline.of(member)
        if first is None or first.kind is not Kind.DATA or not tracker.counts(member):
            return
        is_done = id(member.value) in self._restored
        is_followed = not (is_done or member.scope.ignores_data or member.path in self.opened)
        if is_followed and tracker.digest(member) not in (first.digest, digests.UNREADABLE):
            self._fill(member, tracker.first_content(member))


def _may_add(member: Member, key: Any) -> bool:
    """Whether a checkpoint may add a child. It may not hide a method."""
    if isinstance(member.value, dict | list | collections.deque | Script) or not isinstance(
        key, str
    ):
        return True
    return not key.startswith("__") and not callable(getattr(member.value, key, None))


def _copy_of(role: Role, value: Any) -> Any:
    """An object to stand in for one that others may still hold. Keras's objects are not copied."""
    if role in STATEFUL or role is Role.CALLBACK or children.has_own_rule(value):
        return value
    return copy.deepcopy(value) if generators.is_generator(value) else copy.copy(value)
