"""Keras 3's `fit`."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

from kerchive.frameworks.training import randomness
from kerchive.frameworks.training.keras3_sources import (
    batches_per_item,
    has_accelerator,
    source_for,
)
from kerchive.frameworks.training.loop import Loop, Position, is_tf_dataset


class Keras3Loop(Loop):
    feed_name = "epoch_iterator"
    feed_attributes = (
        *("data_adapter", "steps_per_epoch", "steps_per_execution", "num_batches"),
        *("_enumerate_iterator", "_get_iterator", "_current_iterator", "_steps_seen"),
        "_num_batches",
    )

    @property
    def steps_in_epoch(self) -> int | None:
        return self._feed.num_batches  # type: ignore[no-any-return]

    def _install(self) -> None:
        super()._install()
        self._source = source_for(self._fw, self._feed)
        self._source.reasons = self.reasons
        self._stride: int = self._feed.steps_per_execution
        # The iterator that a resumed epoch is given in place of a new one.
        self._prepared: list[Any] = []
        self.patch(self._feed, "_get_iterator", self._next_pass)
        if hasattr(self._feed, "_prefetch_numpy_iterator") and not has_accelerator():
            # Keras 3.12 loads ahead on a CPU too, which gains nothing and hides the position.
            self.patch(self._feed, "_prefetch_numpy_iterator", iter)

    def detach(self) -> None:
        super().detach()
        self._forget_start()

    def _next_pass(self) -> Any:
        return _AsItIs(self._prepared.pop()) if self._prepared else self._source.open()

    def _epoch_began(self, epoch: int, logs: Any = None) -> None:
        self._forget_start()
        if self._after_epoch_begin is None:
            self._source.epoch_began()
        super()._epoch_began(epoch)

    def _step_ended(self, last_batch: int, logs: Any = None) -> None:
        self._source.passes[-1] += self._stride
        self._listener.step_ended(last_batch + 1, logs)

    def _element_spec(self) -> Any:
        return self._feed._distributed_dataset.element_spec

    def _shape(self) -> str:
        adapter = self._feed.data_adapter
        size = getattr(adapter, "_batch_size", None)
        return (
            f"{adapter.num_batches or 'some'} batches{f' of {size}' if size else ''} "
            f"({type(adapter).__name__}, steps_per_epoch={self._feed.steps_per_epoch}, "
            f"steps_per_execution={self._stride}) on {self._fw.backend}"
        )

    def data_state(self) -> dict[str, Any]:
        return super().data_state() | {
            "source": self._source.state(),
            "length": self._feed._num_batches,
            "is open": self._feed._current_iterator is not None,
        }

    def _forget_start(self) -> None:
        """Or the model's next `fit` would start there too."""
        vars(self.model)["_initial_epoch"] = None

    def _start_at(self, epoch: int) -> None:
        vars(self.model)["_initial_epoch"] = epoch
        self._listener.positioned()

    def _seek(self, position: Position) -> None:
        feed, stored = self._feed, position.data
        feed._num_batches = stored["length"]
        if position.batch:
            vars(self.model)["_initial_epoch"] = position.epoch
            self._after_epoch_begin = lambda: self._enter_epoch(position)
            return
        goes_on = bool(feed.steps_per_epoch and stored["is open"])
        iterator = self._source.rewind(stored["source"], is_over=not goes_on, in_epoch=False)
        if goes_on:
            feed._current_iterator, feed._steps_seen = iterator, self._source.passes[-1]
        self._source.settle(stored["source"])
        self._start_at(position.epoch)

    def _enter_epoch(self, position: Position) -> None:
        feed, stored, stride = self._feed, position.data["source"], self._stride
        iterator = self._source.rewind(stored, is_over=False, in_epoch=True)
        if feed.steps_per_epoch:
            feed._current_iterator = iterator
            feed._steps_seen = self._source.passes[-1] - position.batch
        else:
            self._prepared.append(iterator)
        steps = feed._enumerate_iterator()
        collections.deque(itertools.islice(steps, position.batch // stride), 0)
        self._source.settle(stored)

        def rest() -> Iterator[Any]:
            del vars(feed)["_enumerate_iterator"]
            is_jax = self._fw.backend == "jax"
            self._sit_out_one_step(lambda *a: (position.logs, a[0]) if is_jax else position.logs)
            yield position.batch - stride, position.batch - 1, iter([None] * stride)
            yield from steps

        self.patch(feed, "_enumerate_iterator", rest)
        self._listener.positioned()

    def _replay_validation(self, count: int) -> None:
        if not is_tf_dataset(self._validation):
            return
        from kerchive.frameworks.training.tf_graphs import Pipeline

        pipeline, feed = Pipeline(self._validation), self.model._eval_epoch_iterator
        reads_all = pipeline.batches_to_replay(2) > 1
        items = self._stride // batches_per_item(self._fw, feed)
        ambient = randomness.of_data()
        for _ in range(count if pipeline.reshuffles else 0):
            for step, _, iterator in feed._enumerate_iterator():
                is_read = reads_all or step == 0
                if is_read and not list(itertools.islice(iterator, items)):
                    break
                if not reads_all and feed.num_batches is None:
                    break
            feed.reset()
        randomness.put_for_data(ambient)


class _AsItIs:
    """Hands an iterator on without asking it for one."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __iter__(self) -> Any:
        return self._iterator
