"""Arrays, tables and long containers as rows, whose order can be stored without their content."""

import collections
import contextlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.state import children, digests

Digests = NDArray[np.uint64]
Positions = NDArray[np.signedinteger[Any]]

_NUMBERS = (bool, int, float, np.number, np.bool_)
# From this width on, hashing each row by itself is quicker than arithmetic on its words.
_WIDE_BYTES = 256
_MOST_FIELDS = 32


class Rows(ABC):
    """A value's rows: their digests, and the columns of numbers among their content."""

    def __init__(self, fw: Framework, value: Any, known: Iterable[int]) -> None:
        self._fw, self.value, self._known = fw, value, (*known, id(value))

    def __len__(self) -> int:
        return len(self.value)

    @abstractmethod
    def _blocks_of_digests(self) -> Iterator[Digests]:
        """A digest of each row, a few at a time."""

    @abstractmethod
    def take(self, positions: Positions) -> Any:
        """A new value of the same kind, with the rows at these positions."""

    @abstractmethod
    def numbers(self) -> dict[str, Any]:
        """The arrays of numbers in it, by a column's or a field's name, or by "" if it is one."""

    @abstractmethod
    def set_numbers(self, column: str, positions: Positions, numbers: NDArray[Any]) -> None:
        """Write into one of those arrays, at positions that count all of its elements."""

    def rest(self) -> str:
        """A digest of all that is not in `numbers`. Empty if there is nothing else."""
        return ""

    def hashes(self) -> Digests:
        return np.concatenate([np.empty(0, np.uint64), *self._blocks_of_digests()])

    def unordered(self) -> str:
        """A digest of all rows that a shuffle leaves as it is."""
        total = sum(int(block.sum()) for block in self._blocks_of_digests())
        return f"{len(self):,} rows #{total % 2**64:016x}"

    def ranks_in(self, pool: "Rows") -> Positions | None:
        """Where each row stands among those of `pool`, sorted by their digests. None if one is new.

        Unlike positions, these do not depend on the order that another process finds `pool` in.
        """
        theirs, ours = np.sort(pool.hashes()), self.hashes()
        ranks = np.searchsorted(theirs, ours).clip(max=len(theirs) - 1)
        if not np.array_equal(theirs[ranks], ours):
            return None
        # Equal rows would have equal ranks, which would give away a list of labels.
        by_rank = np.argsort(ranks, kind="stable")
        ordered = ranks[by_rank]
        repeats = np.arange(len(ranks)) - np.searchsorted(ordered, ordered)
        counts = np.searchsorted(theirs, theirs[ordered], "right") - ordered
        ranks[by_rank] += repeats % counts
        return ranks.astype(np.int32 if len(theirs) < 2**31 else np.int64)

    def at_ranks(self, ranks: Positions) -> Any:
        """The value for which `ranks_in` gave these ranks."""
        return self.take(np.argsort(self.hashes(), kind="stable")[ranks])

    def _digests_of_items(self, items: list[Any], reducer: digests.Reducer) -> Digests:
        hashes = map(xxhash.xxh3_64_intdigest, map(digests.encoded, reducer.each(items)))
        return np.fromiter(hashes, np.uint64, len(items))

    def _digests_of_array(self, array: Any) -> Iterator[Digests]:
        reducer = digests.Reducer(self._fw, self._known)
        for block in digests.blocks(self._fw, array):
            if block.dtype.hasobject:
                yield self._digests_of_items(block.tolist(), reducer)
            else:
                yield _digests_of_block(block)


def _mixed(words: Digests) -> Digests:
    """Each word with its bits spread over the whole word."""
    for factor in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
        words = (words ^ (words >> np.uint64(31))) * np.uint64(factor)
    return words ^ (words >> np.uint64(31))


def _digests_of_block(block: NDArray[Any]) -> Digests:
    rows: Any = np.ascontiguousarray(block).reshape(len(block), -1).view(np.uint8)
    if rows.shape[1] >= _WIDE_BYTES:
        return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(rows))
    words = rows.view(np.uint32) if rows.shape[1] % 4 == 0 else rows
    factors = _mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    return _mixed(words.astype(np.uint64) @ factors + np.uint64(1))


class _Array(Rows):
    """A NumPy array or a back end's tensor."""

    def __len__(self) -> int:
        return int(self.value.shape[0])

    def _blocks_of_digests(self) -> Iterator[Digests]:
        return self._digests_of_array(self.value)

    def take(self, positions: Positions) -> Any:
        if isinstance(self.value, np.ndarray):
            return self.value[positions]
        found = self._fw.variables.from_tensor(self.value)
        assert found is not None
        return self._fw.variables.to_tensor(found.array[positions], found.kind)

    def numbers(self) -> dict[str, Any]:
        is_numeric = isinstance(self.value, np.ndarray) and _is_numeric(self.value)
        return {"": self.value} if is_numeric else {}

    def set_numbers(self, column: str, positions: Positions, numbers: NDArray[Any]) -> None:
        self.value.flat[positions] = numbers


class _Table(Rows):
    """A DataFrame or a Series. Its index is no part of a row, as a shuffle often resets that."""

    def _blocks_of_digests(self) -> Iterator[Digests]:
        for start in range(0, len(self), step := 16 * digests.BLOCK_ITEMS):
            rows = self.value.iloc[start : start + step]
            total = np.zeros(len(rows), np.uint64)
            for _, column in digests.columns_of(rows):
                total = _mixed(total) + np.concatenate(list(self._digests_of_array(column)))
            yield _mixed(total)

    def take(self, positions: Positions) -> Any:
        return self.value.take(positions)

    def numbers(self) -> dict[str, Any]:
        return {
            str(name): column.to_numpy()
            for name, column in digests.columns_of(self.value)
            if _is_numeric(column)
        }

    def rest(self) -> str:
        others = (column for _, column in digests.columns_of(self.value) if not _is_numeric(column))
        return " ".join(digests.of(self._fw, column) for column in others)

    def set_numbers(self, column: str, positions: Positions, numbers: NDArray[Any]) -> None:
        table = self.value
        if table.ndim == 1:
            table.iloc[positions] = numbers
            return
        name = next((name for name in table.columns if str(name) == column), column)
        is_new = name not in table
        content = np.zeros(len(table), numbers.dtype) if is_new else table[name].to_numpy()
        content = content.astype(numbers.dtype)
        content[positions] = numbers
        table[name] = content


class _Items(Rows):
    """A list, a tuple, a deque, or a dict, whose rows are its pairs."""

    def _blocks_of_digests(self) -> Iterator[Digests]:
        items, reducer = digests.items_of(self.value), digests.Reducer(self._fw, self._known)
        for start in range(0, len(items), digests.BLOCK_ITEMS):
            yield self._digests_of_items(items[start : start + digests.BLOCK_ITEMS], reducer)

    def take(self, positions: Positions) -> Any:
        items = digests.items_of(self.value)
        taken = [items[position] for position in positions.tolist()]
        if isinstance(self.value, collections.deque):
            return collections.deque(taken, self.value.maxlen)
        kind = next(kind for kind in (dict, tuple, list) if isinstance(self.value, kind))
        return kind(taken)

    def _values(self) -> list[Any]:
        return list(self.value.values() if isinstance(self.value, dict) else self.value)

    def _columns(self, *, of_numbers: bool) -> Iterator[tuple[str, list[Any]]]:
        """The fields of all rows, by name: those that are numbers in the first, or the others."""
        rows = self._values()
        if not rows or isinstance(rows[0], _NUMBERS):
            yield from [("", rows)] * of_numbers
            return
        fields = {} if isinstance(rows[0], tuple) else children.of(rows[0]).items
        getter = operator.itemgetter if isinstance(rows[0], dict | list) else operator.attrgetter
        for key, field in fields.items() if len(fields) <= _MOST_FIELDS else ():
            # The rows need not be alike.
            with contextlib.suppress(LookupError, AttributeError, TypeError):
                if isinstance(field, _NUMBERS) == of_numbers:
                    yield str(key), list(map(getter(key), rows))

    def numbers(self) -> dict[str, Any]:
        return _numeric(dict(self._columns(of_numbers=True)))

    def rest(self) -> str:
        others = [column for _, column in self._columns(of_numbers=False)]
        others += [list(self.value)] if isinstance(self.value, dict) else []
        return " ".join(digests.of(self._fw, column, self._known) for column in others)

    def set_numbers(self, column: str, positions: Positions, numbers: NDArray[Any]) -> None:
        keys = list(self.value) if isinstance(self.value, dict) else range(len(self))
        for position, number in zip(positions.tolist(), numbers.tolist(), strict=True):
            row = self.value[keys[position]]
            if not column:
                self.value[keys[position]] = number
                continue
            fields = children.of(row)
            assert fields.assign is not None
            fields.assign(next(key for key in fields.items if str(key) == column), number)


def _is_numeric(array: Any) -> bool:
    return isinstance(array.dtype, np.dtype) and array.dtype.kind in "biuf"


def _numeric(columns: dict[str, list[Any]]) -> dict[str, Any]:
    """Those of some lists that have numbers alone, as arrays."""
    arrays = {
        name: np.array(items)
        for name, items in columns.items()
        if all(issubclass(cls, _NUMBERS) for cls in set(map(type, items)))
    }
    return {name: array for name, array in arrays.items() if _is_numeric(array)}


def of(fw: Framework, value: Any, known: Iterable[int] = ()) -> Rows | None:
    """The rows of a value. None if it has none. `known` is as for `digests.of`."""
    role = fw.objects.role(value)
    if role is Role.CONTAINER:
        return None if isinstance(value, set | frozenset) else _Items(fw, value, known)
    if digests.is_table(value):
        return _Table(fw, value, known)
    is_dense = role is Role.ARRAY or (role is Role.TENSOR and not fw.variables.parts(value))
    has_rows = is_dense and len(value.shape) > 0 and 0 not in tuple(value.shape)
    return _Array(fw, value, known) if has_rows and not digests.is_on_disk(value) else None


def joint_sum(columns: list[Rows]) -> int:
    """The sum of the digests of rows that span several collections of one length.

    Shuffling all of them alike leaves it as it is.
    """
    joint = np.zeros(len(columns[0]), np.uint32)
    for column in columns:
        start = 0
        for block in column._blocks_of_digests():
            part = joint[start : start + len(block)]
            part[:] = _mixed(_mixed(part.astype(np.uint64)) + block) >> np.uint64(32)
            start += len(block)
    return int(joint.sum(dtype=np.uint64))


def as_columns(table: Any) -> dict[str, Any]:
    """A DataFrame or a Series as plain data."""
    columns = [
        (name, str(column.dtype), column.to_numpy()) for name, column in digests.columns_of(table)
    ]
    index = table.index.to_numpy(), str(table.index.dtype)
    return {"columns": columns, "index": index, "is_series": table.ndim == 1}


def from_columns(stored: dict[str, Any]) -> Any:
    """The table that `as_columns` was given."""
    import pandas

    index = pandas.Index(*stored["index"])
    columns = {name: pandas.Series(data, index, dtype) for name, dtype, data in stored["columns"]}
    return columns[""] if stored["is_series"] else pandas.DataFrame(columns, index)
