"""Keras 3's `fit`."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from kerchive.frameworks import randomness
from kerchive.training.loops.hooked_loop import HookedLoop
from kerchive.training.loops.keras3_sources import batches_per_item, has_accelerator, source_for
from kerchive.training.loops.loop import pipeline_of
from kerchive.training.loops.own_state import OwnState
from kerchive.training.loops.private_names import unheeded
from kerchive.training.loops.schema import DataPosition, Position


class Keras3Loop(HookedLoop):
    """Keras 3's `fit`, which is moved to a position through its `EpochIterator`."""

    feed_name = "epoch_iterator"
    feed_attributes = (
        *("data_adapter", "steps_per_epoch", "steps_per_execution", "num_batches"),
        *("_enumerate_iterator", "_get_iterator", "_current_iterator", "_steps_seen"),
        "_num_batches",
    )
    validation_feed_name = "_eval_epoch_iterator"
    fit_names = ("_initial_epoch",)

    @property
    def steps_in_epoch(self) -> int | None:
        return self._feed.num_batches  # type: ignore[no-any-return]

    def install(self, states: Mapping[str, OwnState]) -> None:
        super().install(states)
        self._source = source_for(self._fw, self._feed, states.get("x"), self.reasons)
        self._stride: int = self._feed.steps_per_execution
        # The iterator that a resumed epoch is given in place of a new one.
        self._prepared: list[Any] = []
        self._private.patch(self._feed, "_get_iterator", self._next_pass)
        if hasattr(self._feed, "_prefetch_numpy_iterator") and not has_accelerator():
            # Keras 3.12 loads ahead on a CPU too, which gains nothing and hides the position.
            self._private.patch(self._feed, "_prefetch_numpy_iterator", iter)

    def detach(self) -> None:
        super().detach()
        self._forget_start()

    def _next_pass(self) -> Any:
        """Stand in for the feed's `_get_iterator`: the prepared iterator, or else a new pass."""
        return _IteratorHolder(self._prepared.pop()) if self._prepared else self._source.open()

    def _epoch_began(self, epoch: int, logs: Any = None) -> None:
        self._forget_start()
        if self._after_epoch_begin is None:
            self._source.epoch_began()
        super()._epoch_began(epoch)

    def _step_ended(self, last_batch: int, logs: Any = None) -> None:
        if not self._source.passes:
            self._source.passes.append(0)
            self.reasons.append(unheeded("EpochIterator._get_iterator"))
        self._source.took(self._stride)
        self._listener.step_ended(last_batch + 1, logs)

    def _steps_per_execution(self) -> int:
        return self._stride

    def _element_spec(self) -> Any:
        return self._feed._distributed_dataset.element_spec

    def _shape(self) -> str:
        adapter = self._feed.data_adapter
        size = getattr(adapter, "_batch_size", None)
        return (
            f"{adapter.num_batches or 'some'} batches{f' of {size}' if size else ''} "
            f"({type(adapter).__name__}, steps_per_epoch={self._feed.steps_per_epoch}, "
            f"steps_per_execution={self._feed.steps_per_execution}) on {self._fw.backend}"
        )

    def data_position(self) -> DataPosition:
        position = super().data_position()
        position.source, position.length = self._source.state(), self._feed._num_batches
        position.is_open = self._feed._current_iterator is not None
        return position

    def _forget_start(self) -> None:
        """Clear the model's first epoch, or its next `fit` would start there too."""
        vars(self.model)["_initial_epoch"] = None

    def _start_at(self, epoch: int) -> None:
        vars(self.model)["_initial_epoch"] = epoch
        self._listener.positioned()

    def _seek(self, position: Position) -> None:
        feed, stored = self._feed, position.data.source
        assert stored is not None
        self._private.write(feed, "_num_batches", position.data.length)
        if position.batch:
            vars(self.model)["_initial_epoch"] = position.epoch
            self._after_epoch_begin = lambda: self._enter_epoch(position)
            return
        goes_on = bool(feed.steps_per_epoch and position.data.is_open)
        iterator = self._source.rewind(stored, is_over=not goes_on, in_epoch=False)
        if goes_on:
            self._continue_pass(iterator, self._source.passes[-1])
        elif "x" in self._pipelines:
            self._pipelines["x"].set_layer_seeds(position.data.layer_seeds.get("x", []))
        self._source.settle(stored)
        self._start_at(position.epoch)

    def _replay_training(self, stored: DataPosition) -> None:
        assert stored.source is not None
        self._source.rewind(stored.source, is_over=True, in_epoch=False)

    def _continue_pass(self, iterator: Any, batches_seen: int) -> None:
        """Have the feed go on with a pass that spans epochs, as with `steps_per_epoch`."""
        self._private.write(self._feed, "_current_iterator", iterator)
        self._private.write(self._feed, "_steps_seen", batches_seen)

    def _enter_epoch(self, position: Position) -> None:
        """Have the epoch that has just begun go on from the stored batch, after one idle step."""
        feed, stored, stride = self._feed, position.data.source, self._stride
        assert stored is not None
        iterator = self._source.rewind(stored, is_over=False, in_epoch=True)
        if feed.steps_per_epoch:
            self._continue_pass(iterator, self._source.passes[-1] - position.batch)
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

        self._private.patch(feed, "_enumerate_iterator", rest)
        self._listener.positioned()

    def _new_validation_feed(self) -> Any:
        options = {"steps_per_execution": self._stride}
        if self._fw.backend == "tensorflow":
            options["distribute_strategy"] = self.model.distribute_strategy
        steps = self.options["validation_steps"]
        return type(self._feed)(x=self.data["val_x"], steps_per_epoch=steps, **options)

    def _replay_validation(self, feed: Any, count: int) -> None:
        pipeline = pipeline_of(self.data["val_x"])
        if not pipeline.reshuffles:
            return
        reads_all = pipeline.batches_to_replay(2) > 1
        items = self._stride // batches_per_item(self._fw, feed)
        ambient = randomness.of_data()
        for _ in range(count):
            for step, _, iterator in feed._enumerate_iterator():
                is_read = reads_all or step == 0
                if is_read and not list(itertools.islice(iterator, items)):
                    break
                if not reads_all and feed.num_batches is None:
                    break
            feed.reset()
        randomness.put_for_data(ambient)


class _IteratorHolder:
    """An iterable that returns a given iterator without calling `iter`, which may restart it."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __iter__(self) -> Any:
        return self._iterator
