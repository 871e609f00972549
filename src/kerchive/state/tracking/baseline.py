"""What each member under a root held when training began."""

import collections
import copy
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import paths
from kerchive.state import digests
from kerchive.state.tracking import rows
from kerchive.state.tracking.members import Kind, Member

# The memory for copies of first values under one root. Without one, an edit is seen but not placed.
_MOST_COPIED_BYTES = 48 << 20
# A shorter collection is stored whole, unless it has samples.
_FEWEST_ROWS = 17


@dataclasses.dataclass(slots=True, eq=False)
class First:
    """One member as it was at first."""

    path: str
    kind: Kind
    cls: type
    digest: str
    # Returns the very object. It gives None for an array that has been freed since.
    value: Callable[[], Any]
    # The keys of its children, by their names.
    names: dict[str, Any]
    # For a list, a dict or an array, a shallow copy if there was room for one.
    copy: Any = None
    # For a collection: its number of rows, and a digest that a shuffle leaves as it is.
    length: int = 0
    unordered: str = ""
    # For each of its arrays of numbers, a digest, and a copy if there was room for one.
    numbers: dict[str, tuple[str, Any]] = dataclasses.field(default_factory=dict)
    # A digest of the rest, if it has such arrays.
    rest: str = ""

    def content(self) -> Any:
        """The copy, or else the object itself, which may have changed or be gone."""
        return self.value() if self.copy is None else self.copy


class Baseline:
    """The first state of all members, by their paths and by the objects that they held."""

    def __init__(self, fw: Framework) -> None:
        self._fw = fw
        self.by_path: dict[str, First] = {}
        self._by_id: dict[int, First] = {}
        self._room = _MOST_COPIED_BYTES

    def add(
        self, member: Member, digest: str, known: tuple[int, ...], *, has_identity: bool
    ) -> None:
        value = member.value
        first = First(
            member.path, member.kind, type(value), digest, _reference(value), member.names
        )
        self.by_path[member.path] = first
        if has_identity and self.home_of(value) is None:
            self._by_id[id(value)] = first
        if member.kind is Kind.DATA and digest != digests.UNREADABLE:
            first.copy = self._copy_of(value)
            found = rows.of(self._fw, value, known)
            if found is not None and (member.scope.has_samples or len(found) >= _FEWEST_ROWS):
                self._add_rows(first, found)

    def _add_rows(self, first: First, found: rows.Rows) -> None:
        first.length, first.unordered = len(found), found.unordered()
        for name, numbers in found.numbers().items():
            if numbers is found.value:
                first.numbers[name] = first.digest, first.copy
            else:
                first.numbers[name] = digests.of(self._fw, numbers), self._copy_of(numbers)
        first.rest = found.rest() if first.numbers else ""

    def _copy_of(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            size = value.nbytes
        elif isinstance(value, list | dict | set | collections.deque | bytearray):
            size = len(value) * (64 if isinstance(value, dict | set) else 8)
        else:
            return None
        if size > self._room:
            return None
        self._room -= size
        is_container = self._fw.objects.role(value) is Role.CONTAINER
        return copy.copy(self._fw.objects.plain(value) if is_container else value)

    def home_of(self, value: Any) -> First | None:
        """The member that held this very object at first."""
        first = self._by_id.get(id(value))
        return first if first is not None and first.value() is value else None

    def at_place_of(self, member: Member) -> First | None:
        """What a member's owner had under the same name at first, wherever that owner was."""
        if member.parent is None:
            return self.by_path.get("")
        above = self.of(member.parent)
        if above is None or above.cls is not type(member.owner):
            return None
        return self.by_path.get(paths.join(above.path, member.name))

    def of(self, member: Member) -> First | None:
        """The first state to compare a member with: that of its object, or else of its place."""
        return self.home_of(member.value) or self.at_place_of(member)


def _reference(value: Any) -> Callable[[], Any]:
    """A function that returns `value`. An array or a table may be large, and is held weakly."""
    is_large = isinstance(value, np.ndarray) or digests.is_table(value)
    return weakref.ref(value) if is_large else lambda: value
