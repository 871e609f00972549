"""A worker's rows on its local disk, from where any of them can be read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.spark.arrays import Sparse, ragged_error


class _DiskArray:
    """An array in a file."""

    def __init__(self, path: Path, like: NDArray[Any]) -> None:
        self._path, self._dtype, self.shape = path, like.dtype, like.shape[1:]
        self._mapped: NDArray[Any] | None = None
        self.rows = 0

    def append(self, part: NDArray[Any]) -> None:
        with self._path.open("ab") as file:
            file.write(np.ascontiguousarray(part, self._dtype).reshape(-1).view(np.uint8).data)
        self.rows += len(part)

    def __getitem__(self, index: Any) -> NDArray[Any]:
        if self._mapped is None:
            shape = (self.rows, *self.shape)
            is_empty = 0 in shape
            self._mapped = (
                np.empty(shape, self._dtype)
                if is_empty
                else np.asarray(np.memmap(self._path, self._dtype, "r", shape=shape))
            )
        found: NDArray[Any] = self._mapped[index]
        return found


class _RaggedArrays:
    """Rows of different lengths, in parallel arrays."""

    def __init__(self, path: Path, *likes: NDArray[Any]) -> None:
        self._parts = [_DiskArray(path.with_suffix(f".{n}"), like) for n, like in enumerate(likes)]
        self._starts = _DiskArray(path, zero := np.zeros(1, np.int64))
        self._starts.append(zero)

    def append(self, counts: NDArray[Any], *parts: NDArray[Any]) -> None:
        self._starts.append(self._parts[0].rows + np.cumsum(counts))
        for stored, part in zip(self._parts, parts, strict=True):
            stored.append(part)

    def take(self, rows: NDArray[Any]) -> list[NDArray[Any]]:
        starts = self._starts[rows]
        counts = self._starts[rows + 1] - starts
        where = np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        return [counts, *(part[where] for part in self._parts)]


class _Column:
    """One column's rows on disk: dense, sparse or text."""

    def __init__(self, path: Path, name: str, first: NDArray[Any] | Sparse) -> None:
        self._name = name
        self._shape = _shape_of(first)
        self._is_text = self._is_sparse = False
        self._stored: Any
        if isinstance(first, Sparse):
            self._is_sparse, self._stored = True, _RaggedArrays(path, first.indices, first.values)
        elif first.dtype == object:
            self._is_text, self._stored = True, _RaggedArrays(path, np.empty(0, np.uint8))
            self._decodes = isinstance(first[0], str)
        else:
            self._stored = _DiskArray(path, first)

    def append(self, part: Any) -> None:
        if _shape_of(part) != self._shape:
            raise ragged_error(self._name, self._shape, _shape_of(part))
        if self._is_sparse:
            part = part if isinstance(part, Sparse) else Sparse.of(part)
            self._stored.append(part.counts, part.indices, part.values)
        elif self._is_text:
            items = [item.encode() if self._decodes else item for item in part]
            self._stored.append(list(map(len, items)), np.frombuffer(b"".join(items), np.uint8))
        else:
            self._stored.append(part.dense() if isinstance(part, Sparse) else part)

    def take(self, rows: NDArray[Any]) -> NDArray[Any]:
        if self._is_sparse:
            return Sparse(self._shape[0], *self._stored.take(rows)).dense()
        if not self._is_text:
            return np.asarray(self._stored[rows])
        counts, content = self._stored.take(rows)
        items = [piece.tobytes() for piece in np.split(content, np.cumsum(counts)[:-1])]
        return np.array([item.decode() for item in items] if self._decodes else items, object)


def _shape_of(part: NDArray[Any] | Sparse) -> tuple[int, ...]:
    return (part.size,) if isinstance(part, Sparse) else part.shape[1:]


class Spill:
    """A worker's training rows, or its validation rows, on disk."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._columns: dict[str, _Column] = {}
        self.rows = 0

    def append(self, count: int, columns: Mapping[str, NDArray[Any] | Sparse]) -> None:
        for number, (name, part) in enumerate(columns.items()):
            if name not in self._columns:
                self._columns[name] = _Column(self._folder / str(number), name, part)
            self._columns[name].append(part)
        self.rows += count

    def take(self, rows: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return {name: column.take(rows) for name, column in self._columns.items()}
