"""Grain's datasets: their first batch, and their iterator's state after each batch that trained."""

import contextlib
import functools
import itertools
import json
import sys
from typing import Any

from kerchive.frameworks import randomness

UNREPEATABLE = (
    "the Grain dataset does not repeat itself, so it draws on something that its iterator's state "
    "lacks; use random_map, with a seed"
)
# Where `random_map` keeps the generators that it seeds anew for each element.
RESEEDED = "_rng_pool"


def is_dataset(source: Any) -> bool:
    grain = sys.modules.get("grain")
    return bool(
        grain and isinstance(source, grain.MapDataset | grain.IterDataset | grain.DataLoader)
    )


def stages(dataset: Any) -> list[Any]:
    """A dataset, and all those that it reads from."""
    found = [dataset]
    for stage in found:
        found += (parent for parent in getattr(stage, "parents", ()) if parent not in found)
    return found


def first_batch(dataset: Any) -> tuple[list[Any], bool]:
    """The first batch of a new pass, in a list, and whether that drew from a global generator."""
    before = randomness.of_data()
    try:
        if isinstance(dataset, sys.modules["grain"].MapDataset) and len(dataset):
            # An iterator would start threads, which read hundreds of batches ahead.
            batches = [dataset[0]]
        else:
            batches = list(itertools.islice(iterator := iter(dataset), 1))
            _close(iterator)
        return batches, randomness.of_data() != before
    finally:
        randomness.put_for_data(before)


def _close(iterator: Any) -> None:
    getattr(iterator, "close", lambda: None)()


def _state_of(iterator: Any) -> str | None:
    """An iterator's state as JSON, which is how Grain stores it. None if it has no such state."""
    try:
        state = iterator.get_state()
        return json.dumps(state.decode() if isinstance(state, bytes) else state)
    except (NotImplementedError, TypeError, ValueError):
        return None


class Pass:
    """One pass over a dataset. It keeps the latest states, since Keras may have read ahead."""

    def __init__(self, dataset: Any) -> None:
        self.iterator = iter(dataset)
        self._first_state = _state_of(self.iterator)
        self._read = 0
        # By the number of batches read.
        self._states: dict[int, str | None] = {}

    def read(self) -> Any:
        batch = next(self.iterator)
        self._states[self._read + 1] = _state_of(self.iterator)
        self._read += 1
        return batch

    def state_after(self, batches: int) -> str | None:
        """The state once so many batches have trained. None if it does not tell the position."""
        state = self._states.get(min(batches, self._read))
        return None if state == self._first_state else state

    def forget_before(self, batches: int) -> None:
        for count in list(self._states):
            if count < min(batches, self._read):
                del self._states[count]

    @classmethod
    def resumed(cls, dataset: Any, batches: int, state: str | None) -> "Pass":
        """A pass that has left so many batches behind. It reads them only if `state` is no use."""
        if state is not None:
            found, value = cls(dataset), json.loads(state)
            # Grain refuses the state of another pipeline, or of a source with another `repr`.
            with contextlib.suppress(AssertionError, LookupError, TypeError, ValueError):
                found.iterator.set_state(value.encode() if isinstance(value, str) else value)
                found._read, found._states = batches, {batches: state}
                return found
            _close(found.iterator)
        found = cls(dataset)
        with contextlib.suppress(StopIteration):
            for count in range(batches):
                found.read()
                found.forget_before(count)
        return found


class Passes:
    """Makes the passes over a dataset that Keras asks `followed` for."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.current: Pass | None = None
        # The pass that Keras gets next, in place of a new one.
        self.prepared: Pass | None = None
        self.followed = _followed_class()(self)

    def open(self) -> Pass:
        self.current, self.prepared = self.prepared or Pass(self.dataset), None
        return self.current


@functools.cache
def _followed_class() -> type:
    """An `IterDataset` that reads from `Passes`. Made late, as Grain may not be installed."""
    import grain

    class FollowedIterator(grain.DatasetIterator):  # type: ignore[misc]
        def __init__(self, source: Pass) -> None:
            super().__init__()
            self._source = source

        def __next__(self) -> Any:
            return self._source.read()

        def get_state(self) -> Any:
            return self._source.iterator.get_state()

        def set_state(self, state: Any) -> None:
            self._source.iterator.set_state(state)

    class Followed(grain.IterDataset):  # type: ignore[misc]
        def __init__(self, passes: Passes) -> None:
            super().__init__()
            self._passes = passes

        def __iter__(self) -> FollowedIterator:
            return FollowedIterator(self._passes.open())

    return Followed
