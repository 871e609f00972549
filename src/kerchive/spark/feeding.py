"""Batches from a worker's spilled rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.errors import UsageError
from kerchive.spark.column_mapping import ColumnMapping
from kerchive.spark.spill import Spill
from kerchive.training.keras_base import LazyKerasBase


class Feed(LazyKerasBase):
    """One worker's batches. All workers take the same number of rows in an epoch.

    Its rows come round in passes, and an epoch goes on where the last one stopped, so none is left
    out for good.
    """

    keras_base = "utils.Sequence"

    def __init__(
        self,
        spill: Spill,
        mapping: ColumnMapping,
        *,
        rows: int,
        batch_size: int,
        seed: list[int] | None,
        goes_on: bool,
        weight: str | None,
        transform: Callable[[Any], Any] | None,
    ) -> None:
        super().__init__()
        self._spill, self._mapping = spill, mapping
        self._rows, self._batch_size = rows, batch_size
        self._seed, self._goes_on = seed, goes_on
        self._weight, self._transform = weight, transform
        self._epoch = 0
        self._order: tuple[int, NDArray[Any]] | None = None

    def __len__(self) -> int:
        return -(-self._rows // self._batch_size)

    def on_epoch_end(self) -> None:
        if self._goes_on:
            self._epoch += 1

    def get_state(self) -> int:
        return self._epoch

    def set_state(self, epoch: int) -> None:
        self._epoch = epoch

    def _shuffled(self, number: int, seed: list[int]) -> NDArray[Any]:
        order = self._order
        if order is None or order[0] != number:
            generator = np.random.default_rng([*seed, number])
            order = self._order = number, generator.permutation(self._spill.rows)
        return order[1]

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        start = index * self._batch_size
        places = np.arange(start, min(start + self._batch_size, self._rows))
        passes, rows = np.divmod(self._epoch * self._rows + places, self._spill.rows)
        if self._seed is not None:
            for number in np.unique(passes).tolist():
                rows[passes == number] = self._shuffled(number, self._seed)[rows[passes == number]]
        columns = self._spill.take(rows)
        if self._transform is not None:
            columns = _transformed(self._transform, columns, len(rows))
        batch = [self._mapping.x(columns)]
        if self._mapping.labels:
            batch.append(self._mapping.y(columns))
        if self._weight is not None:
            batch.append(columns[self._weight].astype("float32"))
        return tuple(batch)


def _transformed(
    transform: Callable[[Any], Any], columns: dict[str, NDArray[Any]], count: int
) -> dict[str, NDArray[Any]]:
    import pandas

    given = {name: rows if rows.ndim == 1 else list(rows) for name, rows in columns.items()}
    frame = transform(pandas.DataFrame(given))
    if not isinstance(frame, pandas.DataFrame) or len(frame) != count or {*columns} - {*frame}:
        raise UsageError(
            "transformation_fn must return a pandas DataFrame with the columns and as many rows as "
            "it was given. Filter rows in Spark, before fit."
        )
    cells = {name: frame[name].to_numpy() for name in columns}
    return {
        name: rows if rows.dtype != object or isinstance(rows[0], str | bytes) else np.stack(rows)
        for name, rows in cells.items()
    }
