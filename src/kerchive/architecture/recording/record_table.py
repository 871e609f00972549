"""The table of records as it is being written."""

from collections.abc import Callable
from typing import Any, TypeVar

from kerchive.snapshot.records import Made, Record
from kerchive.snapshot.values import Ref

Key = TypeVar("Key")
Item = TypeVar("Item")

_UNFINISHED = Made("unfinished", [])
_ABSENT = object()


class RecordTable:
    """The records so far, found by their objects' keys. A failed attempt can be taken back."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._indices: dict[Any, int] = {}
        # What each record describes. Holding the objects keeps their ids from being used again.
        self.objects: list[Any] = []
        # Each list or dict that was changed, with the key and what it held there before.
        self._undo: list[tuple[Any, Any, Any]] = []

    def find(self, key: Any) -> Ref | None:
        index = self._indices.get(key)
        return None if index is None else Ref(index)

    def reserve(self, key: Any, obj: Any) -> int:
        """Take an index before the record is known, so that what it holds can refer back to it."""
        index = len(self.records)
        self.records.append(_UNFINISHED)
        self.objects.append(obj)
        self.remember(self._indices, key, index)
        return index

    def is_finished(self, index: int) -> bool:
        return self.records[index] is not _UNFINISHED

    def put(self, index: int, record: Record) -> Ref:
        self._undo.append((self.records, index, self.records[index]))
        self.records[index] = record
        return Ref(index)

    def remember(self, mapping: dict[Key, Item], key: Key, value: Item) -> None:
        """Set an entry of any dict, such that a failed attempt takes it back."""
        self._undo.append((mapping, key, mapping.get(key, _ABSENT)))
        mapping[key] = value

    def attempt(self, action: Callable[..., Item], *arguments: Any) -> Item:
        """Call `action`, and take back all that it recorded if it raises."""
        changes, records = len(self._undo), len(self.records)
        try:
            return action(*arguments)
        except Exception:
            while len(self._undo) > changes:
                changed, key, previous = self._undo.pop()
                if previous is _ABSENT:
                    del changed[key]
                else:
                    changed[key] = previous
            del self.records[records:], self.objects[records:]
            raise
