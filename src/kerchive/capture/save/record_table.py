"""The table of records as it is being written."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from kerchive.snapshot.records import Made, Record
from kerchive.snapshot.values import Ref

Key = TypeVar("Key")
Item = TypeVar("Item")

_UNFINISHED = Made("unfinished", [])


class RecordTable:
    """The records so far, found by their objects' keys. A failed attempt can be taken back."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._indices: dict[Any, int] = {}
        # What each record describes. Holding the objects keeps their ids from being used again.
        self.objects: list[Any] = []
        self._undo: list[Callable[[], object]] = []

    def find(self, key: Any) -> Ref | None:
        index = self._indices.get(key)
        return None if index is None else Ref(index)

    def reserve(self, key: Any, obj: Any) -> int:
        """Take an index before the record is known, so that what it holds can refer back to it."""
        self.records.append(_UNFINISHED)
        self.objects.append(obj)
        self._undo += (self.records.pop, self.objects.pop)
        self.remember(self._indices, key, len(self.records) - 1)
        return len(self.records) - 1

    def is_finished(self, index: int) -> bool:
        return self.records[index] is not _UNFINISHED

    def put(self, index: int, record: Record) -> Ref:
        previous, self.records[index] = self.records[index], record
        self._undo.append(lambda: self.records.__setitem__(index, previous))
        return Ref(index)

    def remember(self, mapping: dict[Key, Item], key: Key, value: Item) -> None:
        """Set an entry of any dict, such that a failed attempt takes it back."""
        if key in mapping:
            previous = mapping[key]
            self._undo.append(lambda: mapping.__setitem__(key, previous))
        else:
            self._undo.append(lambda: mapping.pop(key))
        mapping[key] = value

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Take back all that the block recorded, if it raises."""
        mark = len(self._undo)
        try:
            yield
        except Exception:
            while len(self._undo) > mark:
                self._undo.pop()()
            raise
