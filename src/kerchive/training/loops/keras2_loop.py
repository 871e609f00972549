"""Keras 2's `fit`."""

import random
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np
from tensorflow.python.eager import context as tf_context

from kerchive.frameworks import generators
from kerchive.frameworks.framework import Framework
from kerchive.training.loops.hooked_loop import HookedLoop
from kerchive.training.loops.loop import GENERATOR, new_draws, pipeline_of
from kerchive.training.loops.own_state import OwnState
from kerchive.training.loops.schema import DataPosition, Position
from kerchive.training.loops.sequences import WatchedSequence
from kerchive.training.loops.tf_graphs import Pipeline

_HANDLER_OPTIONS = ("class_weight", "max_queue_size", "workers", "use_multiprocessing")


def _drop(iterator: Any, count: int) -> None:
    for _ in range(count):
        if not iterator.get_next_as_optional().has_value():
            return


class Keras2Loop(HookedLoop):
    """Keras 2's `fit`, which is moved to a position through its `DataHandler`."""

    feed_name = "data_handler"
    feed_attributes = (
        *("enumerate_epochs", "steps", "_adapter", "_dataset", "_initial_epoch"),
        *("_initial_step", "_inferred_steps", "_steps_per_epoch"),
    )
    validation_feed_name = "_eval_data_handler"
    fit_names = ("enumerate_epochs", "steps")

    def __init__(self, fw: Framework, frame: FrameType) -> None:
        super().__init__(fw, frame)
        found, adapter = frame.f_locals, self._feed._adapter
        self._options = {name: found[name] for name in _HANDLER_OPTIONS if name in found}
        self._kind = type(adapter).__name__
        self._pipeline: Pipeline | None = pipeline_of(found["x"])
        self._watched: WatchedSequence | None = None
        self._first_epoch = self.initial_epoch
        self._length_at_first = self._feed._inferred_steps
        # The batches taken in each epoch, and Python's generator as the last one began.
        self._taken: list[int] = []
        self._begun = b""
        self._opened: list[Any] = []
        self._is_replayed = False
        self._start: Position | int | None = None

    @property
    def steps_in_epoch(self) -> int | None:
        return self._feed._inferred_steps  # type: ignore[no-any-return]

    def install(self, states: Mapping[str, OwnState]) -> None:
        super().install(states)
        if self._kind == "KerasSequenceAdapter":
            self._watched = WatchedSequence(self.data["x"], states["x"])
            self._private.write(self._feed._adapter, "_keras_sequence", self._watched)
        self._private.patch(self._feed, "enumerate_epochs", self._epochs)

    def _epoch_began(self, epoch: int, logs: Any = None) -> None:
        if self._after_epoch_begin is None:
            self._taken.append(0)
            if self._watched is not None:
                self._note_generator_at_first_step()
        super()._epoch_began(epoch)

    def _note_generator_at_first_step(self) -> None:
        """Note Python's generator at the epoch's first step, when Keras shuffles a Sequence."""
        hooks = vars(self._list)

        def begin(*args: Any) -> None:
            del hooks["on_train_batch_begin"]
            self._guarded(self._list.on_train_batch_begin, *args)
            self._begun = generators.pack(random)

        self._private.patch(self._list, "on_train_batch_begin", begin)

    def _step_ended(self, last_batch: int, logs: Any = None) -> None:
        self._taken[-1] = last_batch + 1
        self._listener.step_ended(last_batch + 1, logs)

    def _steps_per_execution(self) -> int:
        return int(self._feed.step_increment) + 1

    def _element_spec(self) -> Any:
        return self._feed._dataset.element_spec

    def _shape(self) -> str:
        adapter = self._feed._adapter
        size = adapter.batch_size()
        return (
            f"{adapter.get_size() or self._length_at_first or 'some'} batches"
            f"{f' of {size}' if size else ''} ({self._kind}, "
            f"steps_per_epoch={self._feed._steps_per_epoch}) on Keras 2"
        )

    def data_position(self) -> DataPosition:
        position = super().data_position()
        position.first_epoch, position.taken = self._first_epoch, np.array(self._taken, np.int64)
        position.begun, position.length = self._begun, self._feed._inferred_steps
        position.counter = int(self._fw.variables.read(self.model._train_counter))
        position.seeds = self._pipeline.seeds if self._pipeline else []
        position.opened = self._opened
        position.sequence = self._watched.state() if self._watched is not None else None
        return position

    def _start_at(self, epoch: int) -> None:
        self._start = self._first_epoch = epoch
        self._listener.positioned()

    def _seek(self, position: Position) -> None:
        self._start = position

    def _epochs(self) -> Iterator[tuple[int, Any]]:
        """Stand in for the feed's `enumerate_epochs`, and begin where `go_to` said."""
        feed, start = self._feed, self._start
        if self._is_replayed:
            return  # Keras would make one more iterator, which moves a shuffle on.
        if isinstance(start, int):
            feed._initial_epoch = start
        epochs = type(feed).enumerate_epochs(feed)
        first = []
        if isinstance(start, Position):
            self._guarded(lambda: first.append(self._resumed(epochs, start)))
        yield from first
        for epoch in epochs:
            is_new_pass = feed._adapter.should_recreate_iterator() or not self._taken
            if self._pipeline is not None and is_new_pass:
                self._opened = self._pipeline.layer_seeds()
            yield epoch

    def _resumed(self, epochs: Iterator[tuple[int, Any]], position: Position) -> tuple[int, Any]:
        """The first epoch's number and its iterator, which stands at `position`."""
        feed, stored = self._feed, position.data
        self._first_epoch, self._taken = stored.first_epoch, stored.taken.tolist()
        self._begun = stored.begun
        self._private.write(feed, "_inferred_steps", stored.length)
        self.model._train_counter.assign(stored.counter)
        feed._initial_epoch = position.epoch
        if self._pipeline is not None:
            iterator = self._into_dataset(epochs, self._pipeline, position)
        elif self._watched is not None:
            iterator = self._into_sequence(epochs, self._watched, position)
        else:
            iterator = self._into_other(epochs, position)
        if position.batch:
            self._after_epoch_begin = lambda: self._enter_epoch(position)
        elif self._watched is None:
            self._listener.positioned()
        return position.epoch, iterator

    def _into_other(self, epochs: Iterator[Any], position: Position) -> Any:
        """An iterator past the batches that are done, in arrays or a generator."""
        feed, done = self._feed, sum(self._taken)
        if (size := feed._adapter.get_size()) is None:
            self.reasons.append(GENERATOR)
            _drop(iterator := next(epochs)[1], 0 if feed._steps_per_epoch else position.batch)
            return iterator
        is_shuffled = getattr(feed._adapter, "_shuffle", True)
        if not is_shuffled or tf_context.global_seed() is None:
            if is_shuffled:
                advice = "call keras.utils.set_random_seed first"
                self.reasons.append(new_draws("the shuffle of the arrays", advice))
            done %= size
        # One iterator serves all epochs, and with a seed it draws the same orders again.
        if hasattr(feed._dataset, "skip"):
            feed._dataset, done = feed._dataset.skip(done), 0
        _drop(iterator := next(epochs)[1], done)
        return iterator

    def _replay_training(self, stored: DataPosition) -> None:
        pipeline, taken = self._pipelines["x"], stored.taken.tolist()
        # Keras makes one iterator before the first epoch, and may make another for each.
        iterator, self._is_replayed = iter(self._feed._dataset), True
        if not self._feed._adapter.should_recreate_iterator():
            _drop(iterator, pipeline.batches_to_replay(sum(taken)))
            return
        for count in taken:
            _drop(iter(self._feed._dataset), pipeline.batches_to_replay(count))

    def _into_dataset(self, epochs: Iterator[Any], pipeline: Pipeline, position: Position) -> Any:
        """An iterator at `position` in a tf.data pipeline, after replaying the earlier epochs."""
        self.reasons += pipeline.hazards(position.data.seeds)
        earlier = self._taken[:-1] if position.batch else self._taken
        self._feed._initial_epoch -= len(earlier)
        is_restarted = self._feed._adapter.should_recreate_iterator()
        is_open = position.batch or not is_restarted
        self._opened = position.data.opened if is_open else position.data.layer_seeds.get("x", [])
        pipeline.set_layer_seeds(self._opened)
        for taken in earlier:
            _drop(next(epochs)[1], pipeline.batches_to_replay(taken) if is_restarted else taken)
        iterator = next(epochs)[1]
        if is_restarted:
            pipeline.set_layer_seeds(self._opened)
        _drop(iterator, position.batch)
        return iterator

    def _into_sequence(
        self, epochs: Iterator[Any], watched: WatchedSequence, position: Position
    ) -> Any:
        """An iterator over the batches of a Sequence that the epoch has still to train on."""
        assert position.data.sequence is not None
        self.reasons += watched.rewind(position.data.sequence)
        is_shuffled = self._feed._adapter._shuffle_sequence
        has_workers = self._options["workers"] > 1 or self._options["use_multiprocessing"]
        if has_workers and (is_shuffled or watched.has_hooks()):
            self.reasons.append(
                "tf_keras's workers shuffle and end epochs on a thread of their own; pass workers=1"
            )
        if not position.batch:
            if has_workers:
                self.reasons += watched.read_ahead_hazards([0])
            self._listener.positioned()
            # Keras calls this after the callbacks, and so after the checkpoint was taken.
            watched.on_epoch_end()
            return next(epochs)[1]
        order = list(range(len(watched)))
        if is_shuffled:
            generator = random.Random()
            generators.unpack(generator, self._begun)
            generator.shuffle(order)
        iterator = next(epochs)[1]
        if not (rest := order[position.batch :]):
            return iterator
        self.reasons += watched.read_ahead_hazards(rest)
        return iter(self._handler_of(watched, rest)._dataset)

    def _handler_of(self, watched: WatchedSequence, indices: list[int]) -> Any:
        """A `DataHandler` that gives these batches of the Sequence, in this order."""

        class Rest(self._fw.objects.keras.utils.Sequence):  # type: ignore[misc,name-defined]
            def __len__(self) -> int:
                return len(indices)

            def __getitem__(self, index: int) -> Any:
                return watched[indices[index]]

        options = self._options | {"workers": 1, "use_multiprocessing": False}
        return type(self._feed)(Rest(), model=self.model, **options)

    def _enter_epoch(self, position: Position) -> None:
        """Have the epoch that has just begun go on from the stored batch, after one idle step."""
        feed = self._feed
        if self._watched is not None and position.data.sequence is not None:
            self._watched.own.put(position.data.sequence.own)

        def rest() -> Iterator[int]:
            del vars(feed)["steps"]
            self._sit_out_one_step(lambda _: position.logs)
            yield position.batch - 1
            feed._initial_step = position.batch
            yield from feed.steps()

        self._private.patch(feed, "steps", rest)
        self._listener.positioned()

    def _new_validation_feed(self) -> Any:
        steps = self.options["validation_steps"]
        return type(self._feed)(self.data["val_x"], steps_per_epoch=steps, model=self.model)

    def _replay_validation(self, feed: Any, count: int) -> None:
        pipeline = Pipeline(self.data["val_x"])
        if not pipeline.reshuffles:
            return
        for _ in range(count):
            for _, iterator in feed.enumerate_epochs():
                _drop(iterator, pipeline.batches_to_replay(feed._inferred_steps or 2**62))
