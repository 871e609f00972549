"""How a checkpoint stores data that has changed: as an order, as edits, or whole.

A data source's samples are never stored. What it keeps *about* them is, such as their order, a
weight for each, or a counter.
"""

import collections
import functools
from typing import Any

import numpy as np

from kerchive.errors import KerchiveError
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import codec
from kerchive.state import children, digests, live_codec
from kerchive.state.redaction import Redactor
from kerchive.state.tracking import rows
from kerchive.state.tracking.baseline import Baseline, First
from kerchive.state.tracking.changes import Edit, ObjectState, Order
from kerchive.state.tracking.members import Member, is_progress

EPOCH_HOOKS = ("on_epoch_begin", "on_epoch_end")
UNSTORABLE: Any = object()

# So few numbers are a statistic or a position.
_FEW_NUMBERS = 64
_MOST_VECTOR_BYTES = 4 << 20


class Contents:
    """Puts the changed data under one root into an `ObjectState`."""

    def __init__(
        self,
        fw: Framework,
        baseline: Baseline,
        members: dict[str, Member],
        known: tuple[int, ...],
        pools: dict[str, First],
    ) -> None:
        """`known` is as for `digests.of`, and `pools` is what `Tracker.pools` gives."""
        self._fw, self._baseline, self._members = fw, baseline, members
        self._known, self._pools = known, pools

    def add(self, state: ObjectState, member: Member, *, prefers_whole: bool) -> bool:
        """Add a member's data in the first form that fits. Returns whether that was whole."""
        first, path, value = self._baseline.of(member), member.path, member.value
        found = None if is_progress(self._fw, member) else rows.of(self._fw, value, self._known)
        if found is not None and len(found) and not (prefers_whole and self.may_store(member)):
            if (order := self._order(member, found, first)) is not None:
                state.orders[path] = order
                return False
            # Unlike edits, a whole value does not depend on the first one.
            is_large = isinstance(value, np.ndarray) and value.size > digests.MANY_ITEMS
            if (member.scope.has_samples or is_large) and (
                edits := self._edits(member, found, first)
            ):
                state.edits[path] = edits
                return False
        if self.may_store(member) and add_whole(self._fw, state, path, value):
            return True
        if found is not None and (edits := self._edits(member, found, first)):
            state.edits[path] = edits
        elif digests.is_table(value) and not member.scope.has_samples:
            columns = storable(self._fw, rows.as_columns(value))
            if columns is not UNSTORABLE:
                state.tables[path] = columns
        return False

    def whole(self, member: Member) -> Any:
        """A member's data as a file takes it. `UNSTORABLE` if it may not or cannot be stored."""
        return storable(self._fw, member.value) if self.may_store(member) else UNSTORABLE

    def may_store(self, member: Member) -> bool:
        """Whether a member's data holds neither samples nor another library's texts."""
        value = member.value
        if not member.scope.has_samples:
            return True
        if isinstance(value, str | bytes):
            # A library's text may be a credential under any name.
            is_plain = children.is_label(value) or not self._is_loaded(member)
            return is_plain and not member.scope.libraries
        role = self._fw.objects.role(value)
        if role is Role.CONTAINER and not value:
            return True
        if role not in (Role.ARRAY, Role.TENSOR, Role.CONTAINER):
            return not isinstance(value, bytearray) and not hasattr(value, "__fspath__")
        numbers = _as_numbers(self._fw, value)
        return numbers is not None and self._is_about_samples(member, numbers)

    def _is_about_samples(self, member: Member, numbers: Any) -> bool:
        """Whether numbers under a data source say something about its samples, and are not any."""
        if numbers.size <= _FEW_NUMBERS:
            # An array that has been added to a container is a cached sample.
            is_new = isinstance(member.owner, dict | list) and self._baseline.of(member) is None
            return not is_new or self._fw.objects.role(member.value) is Role.CONTAINER
        if numbers.ndim != 1:
            return False
        if are_distinct_positions(numbers):
            return True
        if numbers.nbytes > _MOST_VECTOR_BYTES:
            return False
        if not self._is_loaded(member):
            return True
        others = [pair for path, pair in self._collections.items() if path != member.path]
        # Numbers that came with other samples are their labels.
        if (len(numbers), False) in others and not self._are_alone(member, len(numbers)):
            return False
        lengths = {length for length, has_first_rows in others if has_first_rows}
        are_positions = numbers.dtype.kind in "iu" and numbers.max() < max(lengths, default=0)
        return len(numbers) in lengths or bool(are_positions)

    def _is_loaded(self, member: Member) -> bool:
        """Whether the source's own code may have put it there, as it does samples that it loads."""
        code = self._fw.objects.facts(type(member.owner)).user
        if not code.anywhere or member.scope.is_script:
            return True
        return member.key in code.running or member.key in code.mentioned_from(EPOCH_HOOKS)

    @functools.cached_property
    def _collections(self) -> dict[str, tuple[int, bool]]:
        """The length of each collection, and whether it has its first rows, in any order."""
        found = {}
        for path, member in self._members.items():
            first = self._baseline.of(member)
            now = first and first.length and rows.of(self._fw, member.value, self._known)
            if first and isinstance(now, rows.Rows) and member.link is None:
                found[path] = len(now), now.unordered() == first.unordered
        return found

    def _are_alone(self, member: Member, length: int) -> bool:
        """Whether all other collections of this length that have changed are numbers too."""
        changed = (
            self._members[p] for p, found in self._collections.items() if found == (length, False)
        )
        return all(_is_vector(other.value) for other in changed)

    def _order(self, member: Member, found: rows.Rows, first: First | None) -> Order | None:
        """The rows as an order of those that a collection had at first, if they are one."""
        if (
            first is not None
            and first.length == len(found)
            and found.unordered() == first.unordered
        ):
            return Order(first.path, found.ranks_in(found))
        if _is_vector(member.value) and not member.scope.has_samples:
            return None
        for path, source in self._pools.items():
            held = getattr(self._members.get(path), "value", None)
            pool = first_rows(self._fw, source, held, self._known, like=member.value)
            if pool is not None and (ranks := found.ranks_in(pool)) is not None:
                return Order(path, ranks)
        return None

    def _edits(self, member: Member, found: rows.Rows, first: First | None) -> list[Edit]:
        """The numbers that have changed, as far as they may be stored."""
        if (
            first is None
            or first.length != len(found)
            or (first.numbers and found.rest() != first.rest)
        ):
            return []
        edits = []
        for column, numbers in found.numbers().items():
            digest, before = first.numbers.get(column, (None, None))
            if digests.of(self._fw, numbers) == digest:
                continue
            if (positions := _few_changes(before, numbers)) is not None:
                edits.append(Edit(column, positions, numbers.flat[positions]))
            elif before is not None and np.array_equal(
                np.sort(before, None), np.sort(numbers, None)
            ):
                continue  # The samples' own numbers, in another order.
            elif numbers is not member.value and numbers.nbytes <= 16 * _MOST_VECTOR_BYTES:
                edits.append(Edit(column, None, np.array(numbers)))
        # Where samples were replaced, most columns have changed.
        are_most = len(edits) > max(1, (len(first.numbers) + bool(first.rest)) // 2)
        is_vector = any(edit.positions is None and not edit.column for edit in edits)
        is_private = are_most or (is_vector and not self.may_store(member))
        return [] if is_private and member.scope.has_samples else edits


def first_rows(
    fw: Framework, first: First, held: Any, known: tuple[int, ...], like: Any = None
) -> rows.Rows | None:
    """A collection's first rows, in any order, if they are still to be had and are `like` some.

    `held` is what its member holds now.
    """
    for value in first.content(), held:
        if like is not None and _form(value) != _form(like):
            continue
        found = rows.of(fw, value, known)
        if (
            found is not None
            and len(found) == first.length
            and found.unordered() == first.unordered
        ):
            return found
    return None


def _is_vector(value: Any) -> bool:
    """Whether each row of a collection is one number, to judge by the first."""
    if hasattr(value, "shape"):
        return len(value.shape) == 1 and getattr(value.dtype, "kind", "f") in "biuf"
    return isinstance(next(iter(value), None), int | float | np.number)


def _form(value: Any) -> Any:
    shape = tuple(getattr(value, "shape", ()))
    return type(value), shape[1:], str(getattr(value, "dtype", ""))


def _few_changes(before: Any, numbers: Any) -> Any:
    """The positions at which an array differs from its copy. None unless they are few."""
    if before is None or (before.shape, before.dtype) != (numbers.shape, numbers.dtype):
        return None
    is_changed = (before != numbers) & ((before == before) | (numbers == numbers))
    by_row = is_changed.reshape(len(numbers), -1)
    # A row that has changed for the most part is a new sample.
    has_new_row = by_row.shape[1] > 1 and 2 * by_row.sum(axis=1).max() > by_row.shape[1]
    is_few = 2 * np.count_nonzero(is_changed) <= numbers.size and not has_new_row
    return np.flatnonzero(is_changed) if is_few else None


def _as_numbers(fw: Framework, value: Any) -> Any:
    """An array, a tensor or a container of numbers as an array. None for anything else."""
    if fw.objects.role(value) is not Role.CONTAINER:
        numbers = live_codec.content_of(fw, value)
        return (
            numbers if isinstance(numbers, np.ndarray) and numbers.dtype.kind in "biufcV" else None
        )
    if isinstance(value, dict) and not all(isinstance(key, int | np.integer) for key in value):
        return None
    items = list(value.values() if isinstance(value, dict) else value)
    is_numeric = all(issubclass(cls, int | float | np.number) for cls in set(map(type, items)))
    return np.array(items) if is_numeric else None


def are_distinct_positions(value: Any) -> bool:
    """Whether a list or an array may be an order of samples: whole numbers, each of them once."""
    if isinstance(value, list) and set(map(type, value)) == {int}:
        value = np.array(value)
    if not (isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"):
        return False
    has_room = len(value) > 1 and int(value.max()) - int(value.min()) >= len(value) - 1
    return has_room and len(np.unique(value)) == len(value)


def add_whole(fw: Framework, state: ObjectState, path: str, value: Any) -> bool:
    """Put data into `state`, with None for each credential. False if a file cannot hold it."""
    redactor = Redactor(fw.objects.plain)
    content = storable(fw, redactor.redacted(value, path, in_structs=True))
    if content is not UNSTORABLE:
        state.values[path] = content
        state.redacted += redactor.withheld
    return content is not UNSTORABLE


def storable(fw: Framework, value: Any) -> Any:
    """Data without the class of its container, if a file can hold that. Else `UNSTORABLE`."""
    if fw.objects.role(value) is Role.CONTAINER:
        value = without_class(fw.objects.plain(value))
    if Redactor(fw.objects.plain).redacted(value, "", in_structs=True) is not value:
        return UNSTORABLE
    try:
        live_codec.LiveEncoder(fw, live_codec.LiveTensors(fw), lambda _: None).encode(value, "")
    except (KerchiveError, RuntimeError):
        return UNSTORABLE
    return value


def without_class(value: Any) -> Any:
    """A dict, a list or a deque as a plain one, if its class or its factory cannot be stored."""
    if type(value) in codec.CONTAINERS and codec.has_storable_factory(value):
        return value
    if isinstance(value, collections.deque):
        return collections.deque(value, value.maxlen)
    return next((kind(value) for kind in (dict, list, set) if isinstance(value, kind)), value)
