"""Batches of arrays, in an order that a seed and the epoch decide."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kerchive.errors import UsageError
from kerchive.runs.keep import require_count
from kerchive.training.keras_base import LazyKerasBase


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) or bool(getattr(item, "shape", ()))


def _each(function: Callable[[Any], Any], nest: Any) -> Any:
    """Apply `function` to each array in a nest of lists, tuples and dicts."""
    if isinstance(nest, dict):
        return {key: _each(function, part) for key, part in nest.items()}
    # A list of plain numbers, or of lists of them, is an array.
    if isinstance(nest, tuple) or (isinstance(nest, list) and any(map(_is_part, nest[:1]))):
        return tuple(_each(function, part) for part in nest)
    return function(nest)


class Batches(LazyKerasBase):
    """A Sequence, or PyDataset, for `fit`. Unlike tf_keras's shuffle of arrays, it resumes exactly.

    Args:
        x: The inputs: an array, or a list or a dict of arrays, as `fit` takes.
        y: The targets, likewise.
        sample_weight: The samples' weights, likewise.
        batch_size: The last batch may be smaller.
        seed: With the epoch's number, it decides the order.
        shuffle: False keeps the arrays' order.

    Examples:
        >>> batches = kerchive.Batches(x, y, batch_size=3, seed=0)
        >>> len(batches)
        3
        >>> history = model.fit(batches, verbose=0, callbacks=[kerchive.Checkpoint("run")])
    """

    keras_base = "utils.Sequence"

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        batch_size: int = 32,
        seed: int = 0,
        shuffle: bool = True,
    ) -> None:
        super().__init__()
        require_count("batch_size", batch_size or 0)
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise UsageError(f"seed= takes a whole number from 0 up, but got {seed!r}.")
        if y is None and sample_weight is not None:
            raise UsageError("sample_weight= needs y.")
        parts = (part for part in (x, y, sample_weight) if part is not None)
        self._arrays = tuple(_each(np.asarray, part) for part in parts)
        lengths: set[int] = set()
        _each(lambda array: lengths.add(len(array) if array.ndim else 0), self._arrays)
        if len(lengths) != 1 or 0 in lengths:
            raise UsageError(
                f"The arrays must all have one length, from 1 up, but have {sorted(lengths)}."
            )
        self._samples = lengths.pop()
        self.batch_size, self.seed, self.shuffle = batch_size, seed, shuffle
        self.set_state({"epoch": 0})

    def __len__(self) -> int:
        return -(-self._samples // self.batch_size)

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        rows = self._order[index * self.batch_size : (index + 1) * self.batch_size]
        return _each(lambda array: array[rows], self._arrays)

    def on_epoch_end(self) -> None:
        self.set_state({"epoch": self.epoch + 1})

    def get_state(self) -> dict[str, int]:
        return {"epoch": self.epoch}

    def set_state(self, state: dict[str, int]) -> None:
        self.epoch = state["epoch"]
        self._order = np.arange(self._samples)
        if self.shuffle:
            np.random.default_rng([self.seed, self.epoch]).shuffle(self._order)
