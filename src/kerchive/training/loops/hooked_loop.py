"""The hooks by which the `fit` loops of both Keras generations are followed."""

import contextlib
import sys
import threading
import traceback
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, ClassVar, Self

from kerchive.errors import UsageError
from kerchive.frameworks.framework import Framework
from kerchive.training.loops import data_workers, own_state
from kerchive.training.loops.loop import (
    GENERATOR,
    Listener,
    Loop,
    is_tf_dataset,
    new_draws,
    pipeline_of,
)
from kerchive.training.loops.own_state import OwnState
from kerchive.training.loops.private_names import PrivateNames, unheeded
from kerchive.training.loops.schema import DataPosition, Position, SequenceState
from kerchive.training.loops.sequences import WatchedSequence

# The local variables of `fit` that hold its data, and the other arguments that decide its result.
_DATA = ("x", "y", "sample_weight", "val_x", "val_y", "val_sample_weight")
_OPTIONS = (
    *("batch_size", "shuffle", "class_weight", "steps_per_epoch", "validation_split"),
    *("validation_steps", "validation_batch_size", "validation_freq"),
)
_DRAWS_IN_STEP = {
    "keras2": new_draws(
        "the training step",
        "for Keras's layers, such as Dropout, call keras.backend.experimental."
        "enable_tf_random_generator() first, and in your own code use a tf.random.Generator",
    ),
    "keras3": new_draws(
        "the training step's tf.random operations",
        "use keras.random with a SeedGenerator that is an attribute of the layer",
    ),
}


class _FrameToken:
    """A mark among `fit`'s locals. Its being freed is the only sign that some exceptions give."""


class HookedLoop(Loop):
    """Keras's own `fit`, followed by wrapping its callback list and its data feed.

    Both are local variables of `fit`, found through its frame, so the wrappers end with the call.
    They run before and after all callbacks, wherever `Checkpoint` stands in the list.

    A resume in mid-epoch has three stages. `go_to` has Keras begin the stored epoch. Once the
    callbacks have seen that, `_after_epoch_begin` skips the batches that are done, and the listener
    restores again to take back Keras's resets. One idle step then hands Keras the last step's logs.
    """

    # The local variable of `fit` that feeds it, and the attributes of that which we use.
    feed_name: ClassVar[str]
    feed_attributes: ClassVar[tuple[str, ...]]
    # The model's attribute that feeds a validation, and the names that the code of `fit` must use.
    validation_feed_name: ClassVar[str]
    fit_names: ClassVar[tuple[str, ...]]
    sees_steps = True

    @classmethod
    def probe(cls, fw: Framework, frame: FrameType) -> Self | None:
        """The loop of the `fit` in `frame`, or None if it lacks a name that this class needs."""
        found = frame.f_locals
        is_known = (
            all(name in found for name in ("callbacks", "epochs", "initial_epoch", "x"))
            and isinstance(getattr(found["callbacks"], "callbacks", None), list)
            and all(hasattr(found.get(cls.feed_name), name) for name in cls.feed_attributes)
            and all(name in frame.f_code.co_names for name in cls.fit_names)
        )
        return cls(fw, frame) if is_known else None

    def __init__(self, fw: Framework, frame: FrameType) -> None:
        found = frame.f_locals
        self._fw = fw
        self.model = found["self"]
        self._feed = found[self.feed_name]
        self._list = found["callbacks"]
        self._frame_id, self._thread_id = id(frame), threading.get_ident()
        self._token = weakref.ref(found.setdefault("_kerchive_token", _FrameToken()))
        self.epochs = found["epochs"]
        self.initial_epoch = found["initial_epoch"]
        self.validates = found.get("validation_data") is not None
        self.data = {name: found.get(name) for name in _DATA}
        self.options = {name: found.get(name) for name in _OPTIONS}
        self.reasons = []
        self._private = PrivateNames(self.reasons)
        self._after_epoch_begin: Callable[[], None] | None = None
        self._evaluations = self._evaluations_to_replay = 0
        # Where `go_to` has sent the loop, until it has been seen there.
        self._expected_epoch: int | None = None
        self._expected_batch = 0
        pipelines = {name: pipeline_of(self.data[name]) for name in ("x", "val_x")}
        self._pipelines = {name: found for name, found in pipelines.items() if found}
        self._fits_before = {name: found.times_used() for name, found in self._pipelines.items()}

    @property
    def callbacks(self) -> list[Any]:
        return list(self._list.callbacks)

    def _stack(self) -> list[FrameType] | None:
        """The frames that `fit` has called. None if it is not running."""
        inner, frame = [], sys._current_frames().get(self._thread_id)
        while frame is not None and id(frame) != self._frame_id:
            inner.append(frame)
            frame = frame.f_back
        is_running = frame is not None and frame.f_code.co_name == "fit"
        return inner if is_running and self._token() is not None else None

    def is_running(self) -> bool:
        return self._stack() is not None

    def is_waiting_for_data(self) -> bool:
        return data_workers.is_loading(self._stack() or ())

    def when_gone(self, action: Callable[[], object]) -> None:
        if (token := self._token()) is not None:
            weakref.finalize(token, action).atexit = False

    def mark_data_used(self) -> None:
        for pipeline in self._pipelines.values():
            pipeline.mark_used()

    def detach(self) -> None:
        self._private.undo()
        if self.workers is not None:
            self.workers.release()

    def attach(self, listener: Listener) -> None:
        """Add a last callback to the list, which `on_train_begin` is still going through."""
        self._listener = listener
        last = self._fw.objects.keras.callbacks.Callback()

        def begin(logs: Any = None) -> None:
            self._list.callbacks.remove(last)
            self._guarded(listener.training_began)

        last.on_train_begin = begin
        self._list.callbacks.append(last)

    def _follow(
        self, name: str, after: Callable[..., None], before: Callable[..., None] | None = None
    ) -> None:
        """Wrap one event of the callback list, to run `before` and `after` around all callbacks."""
        original = getattr(self._list, name)

        def hook(*args: Any, **kwargs: Any) -> None:
            try:
                if before is not None:
                    before(*args, **kwargs)
                original(*args, **kwargs)
                after(*args, **kwargs)
            except BaseException:
                self._listener.failed()
                raise

        self._private.patch(self._list, name, hook)

    def install(self, states: Mapping[str, OwnState]) -> None:
        listener, self._states = self._listener, states
        self._first_shape = self._shape()
        self._follow("on_epoch_begin", self._epoch_began, self._check_epoch)
        # Only to hear of an exception there.
        self._follow("on_train_batch_begin", lambda *_, **__: None)
        self._follow("on_train_batch_end", self._step_ended, self._step_computed)
        self._follow("on_test_begin", self._validation_began)
        self._follow("on_test_batch_end", lambda *_, **__: listener.validation_step_ended())
        self._follow("on_epoch_end", listener.epoch_ended, lambda *_, **__: listener.steps_ended())
        self._follow("on_train_end", lambda logs=None: listener.training_ended())
        self._watch_loading(self._feed, in_validation=False)
        loaders = filter(own_state.is_loader, self.data.values())
        has_workers = any(loader.num_workers for loader in loaders)
        workers = data_workers.DataWorkers(self._fw, has_loader_workers=has_workers)
        self.workers = workers
        self.when_gone(workers.release)

    def _watch_loading(self, feed: Any, *, in_validation: bool) -> None:
        """Hear of a failure to load a batch, by wrapping the context in which Keras loads it."""
        if "catch_stop_iteration" in vars(feed) or not hasattr(feed, "catch_stop_iteration"):
            return
        original = feed.catch_stop_iteration

        @contextlib.contextmanager
        def watching() -> Iterator[None]:
            try:
                with original():
                    yield
            except BaseException as error:
                frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
                try:
                    if data_workers.is_loading(frames) or "IteratorGetNext" in str(error):
                        self._listener.loading_failed(in_validation=in_validation)
                finally:
                    self._listener.failed()
                raise

        self._private.patch(feed, "catch_stop_iteration", watching)

    def _check_epoch(self, epoch: int, logs: Any = None) -> None:
        """Refuse to train if `fit` did not begin with the epoch that `go_to` set."""
        expected, self._expected_epoch = self._expected_epoch, None
        if expected is None:
            self._expected_batch = 0
        elif epoch != expected:
            raise UsageError(
                f"The run goes on after epoch {expected}, but fit began after epoch {epoch}: "
                f"{unheeded('its private attributes')}, or pass initial_epoch={expected} to fit. "
                "Nothing was trained or saved."
            )

    def _epoch_began(self, epoch: int, logs: Any = None) -> None:
        """Finish a resume in mid-epoch, now that the callbacks have seen the epoch begin."""
        action, self._after_epoch_begin = self._after_epoch_begin, None
        if action is not None:
            action()

    def _step_computed(self, last_batch: int, logs: Any = None) -> None:
        """Check that the first step after a resume has the expected batch number."""
        if self._expected_batch:
            if not 0 <= last_batch - self._expected_batch < self._steps_per_execution():
                self.reasons.append(unheeded("the position in an epoch"))
            self._expected_batch = 0
        self._listener.step_computed(logs)

    @abstractmethod
    def _steps_per_execution(self) -> int:
        """The number of batches that one call of the training function takes."""

    def _step_ended(self, last_batch: int, logs: Any = None) -> None:
        self._listener.step_ended(last_batch + 1, logs)

    def _validation_began(self, logs: Any = None) -> None:
        """Count a validation. Before a resumed run's first one, replay the earlier ones."""
        if (feed := getattr(self.model, self.validation_feed_name, None)) is not None:
            self._watch_loading(feed, in_validation=True)
        count, self._evaluations_to_replay = self._evaluations_to_replay, 0
        if count and is_tf_dataset(self.data["val_x"]):
            self._replay_shuffles(feed, count)
        self._evaluations += 1
        self._listener.validation_began()

    def _replay_shuffles(self, feed: Any, count: int) -> None:
        """Replay validations, and leave the pipeline's random layers as they are."""
        pipeline = self._pipelines["val_x"]
        seeds = pipeline.layer_seeds()
        self._replay_validation(feed, count)
        pipeline.set_layer_seeds(seeds)

    @abstractmethod
    def _replay_validation(self, feed: Any, count: int) -> None:
        """Bring a tf.data pipeline that reshuffles to where `count` evaluations left it."""

    def _sit_out_one_step(self, answer: Callable[..., Any]) -> None:
        """Have the next step train nothing and return `answer`, unseen by the callbacks.

        Keras cannot end an epoch without a step's logs.
        """
        hooks, model = vars(self._list), vars(self.model)
        train = model["train_function"]
        own = {name: hooks[name] for name in ("on_train_batch_begin", "on_train_batch_end")}

        def idle(*args: Any) -> Any:
            model["train_function"] = train
            return answer(*args)

        model["train_function"] = idle
        hooks["on_train_batch_begin"] = lambda *args: None
        hooks["on_train_batch_end"] = lambda *args: hooks.update(own)

    def settle(self) -> None:
        if hasattr(self._list, "_flush_futures"):
            self._list._flush_futures()

    def build(self) -> None:
        if self._fw.backend == "tensorflow":
            from kerchive.frameworks import tf_steps

            if tf_steps.trace_step(self.model, self._element_spec()):
                self.reasons.append(_DRAWS_IN_STEP[self._fw.name])

    @abstractmethod
    def _element_spec(self) -> Any:
        """On TensorFlow, the spec of the batches that the training function is given."""

    def data_position(self) -> DataPosition:
        position = DataPosition(self._first_shape, evaluations=self._evaluations)
        if "val_x" in self._states:
            position.validation = self._states["val_x"].get()
        if pipeline := pipeline_of(self.data["val_x"]):
            position.validation_seeds = pipeline.seeds
        position.fits_before = self._fits_before
        position.layer_seeds = {name: p.layer_seeds() for name, p in self._pipelines.items()}
        return position

    @abstractmethod
    def _shape(self) -> str:
        """A text that describes the data's batching. A position is valid only for the same text."""

    def skip_to_end(self, position: Position, *, is_stopped: bool) -> None:
        """Train nothing, and leave the sources as the finished run did, for a later `fit`."""
        stored = position.data
        is_same_data = bool(stored.shape) and stored.shape == self._shape()
        if position.is_past(self.epochs) or not is_same_data:
            stored = DataPosition()
        if (source := stored.sequence or stored.source) and source.own is not None:
            if source.calls:
                watched = WatchedSequence(self.data["x"], self._states["x"])
                self.reasons += watched.rewind(SequenceState(source.calls, source.own))
            else:
                self.reasons += self._states["x"].put(source.own)
        if stored.validation is not None and "val_x" in self._states:
            self.reasons += self._states["val_x"].put(stored.validation)
        if isinstance(self.data["x"], Iterator):
            self.reasons.append(GENERATOR)
        if stored.shape and self._pipelines:
            self._replay_pipelines(stored)
        super().skip_to_end(position, is_stopped=is_stopped)
        # Keras 2 ends a Sequence's epoch after the callbacks, and so after the checkpoint.
        if stored.sequence is not None and not is_stopped:
            self.data["x"].on_epoch_end()

    def _replay_pipelines(self, stored: DataPosition) -> None:
        """Move the shuffles and the random layers of tf.data on, as a whole `fit` did."""
        if "val_x" in self._pipelines and stored.evaluations:
            self._replay_validation(self._new_validation_feed(), stored.evaluations)
        if "x" in self._pipelines and self._pipelines["x"].reshuffles:
            self._replay_training(stored)
        for name, pipeline in self._pipelines.items():
            pipeline.set_layer_seeds(stored.layer_seeds.get(name, []))

    @abstractmethod
    def _replay_training(self, stored: DataPosition) -> None:
        """Begin each of the stored passes over a tf.data pipeline again."""

    def go_to(self, position: Position) -> None:
        stored, shape = position.data, self._first_shape
        self._expected_epoch = position.epoch
        if position.epoch >= self.epochs or not stored.shape:
            self._start_at(position.epoch)
            return
        if stored.shape != shape:
            self.reasons.append(f"the data was {stored.shape}, and is now {shape}")
            position.batch = 0
            self._start_at(position.epoch)
            return
        self._expected_batch = position.batch
        self._evaluations = self._evaluations_to_replay = stored.evaluations
        if "val_x" in self._states:
            self.reasons += self._states["val_x"].put(stored.validation)
        if any(count != stored.fits_before.get(n, count) for n, count in self._fits_before.items()):
            advice = "make the dataset anew before fit, as reading it moves its shuffle on"
            self.reasons.append(new_draws("the shuffle of a dataset that was read before", advice))
        if validation := pipeline_of(self.data["val_x"], "validation dataset"):
            self.reasons += validation.hazards(stored.validation_seeds)
            validation.set_layer_seeds(stored.layer_seeds.get("val_x", []))
            training = pipeline_of(self.data["x"])
            if training and stored.evaluations and training.shares_shuffle_with(validation):
                self._replay_shared_shuffle(training, validation)
        self._seek(position)

    def _replay_shared_shuffle(self, training: Any, validation: Any) -> None:
        """Replay the validations before the training data, whose order each of them moved on."""
        if (
            training.restarts_shuffle
            or validation.restarts_shuffle
            or self.options["steps_per_epoch"]
        ):
            self.reasons.append(
                "the dataset and the validation dataset share a shuffle, and read it at the same "
                "time; split the data first, and shuffle afterwards"
            )
            return
        count, self._evaluations_to_replay = self._evaluations_to_replay, 0
        self._replay_shuffles(self._new_validation_feed(), count)

    @abstractmethod
    def _new_validation_feed(self) -> Any:
        """A feed over the validation data, like the one that Keras makes to validate."""

    @abstractmethod
    def _start_at(self, epoch: int) -> None:
        """Have `fit` begin with `epoch` and the data as it is, then call `listener.positioned`."""

    @abstractmethod
    def _seek(self, position: Position) -> None:
        """Have `fit` and its data go on from `position`, then call `listener.positioned`."""
