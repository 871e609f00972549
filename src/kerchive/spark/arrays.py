"""Arrow columns as NumPy arrays, with one row for each of theirs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.errors import UsageError


@dataclass(frozen=True)
class Sparse:
    """Vectors, of which only what is stored is listed, row after row."""

    size: int
    counts: NDArray[np.int64]
    indices: NDArray[np.int32]
    values: NDArray[np.float64]

    def dense(self, start: int = 0, stop: int | None = None) -> NDArray[np.float64]:
        counts, first = self.counts[start:stop], int(self.counts[:start].sum())
        part = slice(first, first + int(counts.sum()))
        rows = np.zeros((len(counts), self.size))
        rows[np.repeat(np.arange(len(counts)), counts), self.indices[part]] = self.values[part]
        return rows

    @classmethod
    def of(cls, rows: NDArray[Any]) -> "Sparse":
        found = rows.nonzero()
        return cls(rows.shape[1], np.count_nonzero(rows, 1), found[1].astype(np.int32), rows[found])


def ragged_error(name: str, first: object, second: object) -> UsageError:
    return UsageError(
        f"The column {printable(name)!r} has rows of different sizes, {first} and {second}. "
        "Pad them to one size."
    )


def nulls_error(name: str) -> UsageError:
    return UsageError(f"The column {printable(name)!r} has nulls. Drop or fill them first.")


def _one(sizes: NDArray[Any], name: str) -> int:
    if sizes.min() != sizes.max():
        raise ragged_error(name, sizes.min(), sizes.max())
    return int(sizes[0])


def _lengths(lists: Any) -> NDArray[np.int64]:
    return np.asarray(lists.value_lengths().fill_null(0), np.int64)


def decode(column: Any, name: str) -> NDArray[Any] | Sparse:
    """A column of at least one row, as an array or as sparse vectors."""
    shape = [len(column)]
    while True:
        if column.null_count:
            raise nulls_error(name)
        if pa.types.is_struct(column.type):
            return _vectors(column, name)
        if not (pa.types.is_list(column.type) or pa.types.is_large_list(column.type)):
            return np.asarray(column.to_numpy(zero_copy_only=False)).reshape(shape)
        shape.append(_one(_lengths(column), name) if len(column) else 0)
        column = column.flatten()


def _vectors(column: Any, name: str) -> NDArray[Any] | Sparse:
    kind, size, indices, values = column.flatten()
    is_dense, counts = np.asarray(kind) == 1, _lengths(values)
    width = _one(np.where(is_dense, counts, np.asarray(size.fill_null(0))), name)
    numbers = np.asarray(values.flatten())
    if is_dense.all():
        return numbers.reshape(len(counts), width)
    positions, in_dense_row = np.empty(len(numbers), np.int32), np.repeat(is_dense, counts)
    positions[in_dense_row] = np.tile(np.arange(width), is_dense.sum()) if is_dense.any() else 0
    positions[~in_dense_row] = np.asarray(indices.flatten())
    return Sparse(width, counts, positions, numbers)


def rows(column: NDArray[Any] | Sparse, start: int, stop: int) -> NDArray[Any]:
    return column.dense(start, stop) if isinstance(column, Sparse) else column[start:stop]


def row_size(column: NDArray[Any] | Sparse) -> int:
    return column.size if isinstance(column, Sparse) else int(column[:1].size)
