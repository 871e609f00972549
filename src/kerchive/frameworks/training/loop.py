"""What the loops of both Keras generations share: standing before and after all callbacks."""

import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, ClassVar, Protocol, Self

from kerchive.frameworks.framework import Framework
from kerchive.frameworks.training.own_state import OwnState


@dataclass
class Position:
    # Batches trained in all.
    step: int = 0
    # The epoch under way, or else the next one.
    epoch: int = 0
    # Batches done in that epoch; 0 between epochs.
    batch: int = 0
    # The last step's logs, which Keras needs in order to end an epoch.
    logs: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)


class Listener(Protocol):
    """Each method is called once every callback has seen the event."""

    def training_began(self) -> None: ...

    def positioned(self) -> None:
        """The loop is where `go_to` sent it, and Keras has made its resets."""

    def step_ended(self, batch: int, logs: Any) -> None: ...

    def epoch_ended(self, epoch: int, logs: dict[str, Any]) -> None: ...

    def training_ended(self) -> None: ...

    def failed(self) -> None: ...


class _Token:
    """Goes when `fit`'s frame does, which is the only sign that some exceptions give."""


class Loop:
    # The local variable of `fit` that feeds it, and the attributes of that which we use.
    feed_name: ClassVar[str]
    feed_attributes: ClassVar[tuple[str, ...]]

    @classmethod
    def probe(cls, fw: Framework, frame: FrameType) -> Self | None:
        found = frame.f_locals
        is_known = (
            all(name in found for name in ("callbacks", "epochs", "initial_epoch"))
            and isinstance(getattr(found["callbacks"], "callbacks", None), list)
            and all(hasattr(found.get(cls.feed_name), name) for name in cls.feed_attributes)
        )
        return cls(fw, frame) if is_known else None

    def __init__(self, fw: Framework, frame: FrameType) -> None:
        found = frame.f_locals
        self._fw = fw
        self.model = found["self"]
        self._feed = found[self.feed_name]
        self._list = found["callbacks"]
        self._frame = id(frame), threading.get_ident()
        self._token = weakref.ref(found.setdefault("_kerchive_token", _Token()))
        self._patched: list[tuple[Any, str]] = []
        self._after_epoch_begin: Callable[[], None] | None = None
        self._evaluations = self._evaluations_to_replay = 0
        self.epochs: int = found["epochs"]
        self.initial_epoch: int = found["initial_epoch"]
        self.validates = found.get("validation_data") is not None
        self._validation = found.get("val_x")
        self._validation_state = OwnState.of_source(self._validation)
        # Why the run cannot go on bit for bit.
        self.reasons: list[str] = []

    @property
    def callbacks(self) -> list[Any]:
        return list(self._list.callbacks)

    @property
    def steps_in_epoch(self) -> int | None:
        raise NotImplementedError

    def is_running(self) -> bool:
        frame = sys._current_frames().get(self._frame[1])
        while frame is not None and id(frame) != self._frame[0]:
            frame = frame.f_back
        return frame is not None and frame.f_code.co_name == "fit" and self._token() is not None

    def when_gone(self, action: Callable[[], object]) -> None:
        if (token := self._token()) is not None:
            weakref.finalize(token, action).atexit = False

    def patch(self, owner: Any, name: str, replacement: Any) -> None:
        vars(owner)[name] = replacement
        self._patched.append((owner, name))

    def detach(self) -> None:
        while self._patched:
            owner, name = self._patched.pop()
            vars(owner).pop(name, None)

    def attach(self, listener: Listener) -> None:
        """Call this from `on_train_begin`, which is still going through the list."""
        self._listener = listener
        last = self._fw.objects.keras.callbacks.Callback()

        def begin(logs: Any = None) -> None:
            self._list.callbacks.remove(last)
            self._install()
            self._guarded(listener.training_began)

        last.on_train_begin = begin
        self._list.callbacks.append(last)

    def _guarded(self, action: Callable[..., object], *args: Any) -> None:
        try:
            action(*args)
        except BaseException:
            self._listener.failed()
            raise

    def _follow(self, name: str, after: Callable[..., None]) -> None:
        original = getattr(self._list, name)

        def hook(*args: Any, **kwargs: Any) -> None:
            try:
                original(*args, **kwargs)
                after(*args, **kwargs)
            except BaseException:
                self._listener.failed()
                raise

        self.patch(self._list, name, hook)

    def _install(self) -> None:
        self._follow("on_epoch_begin", self._epoch_began)
        self._follow("on_train_batch_end", self._step_ended)
        self._follow("on_test_begin", self._validation_began)
        self._follow("on_epoch_end", self._listener.epoch_ended)
        self._follow("on_train_end", lambda logs=None: self._listener.training_ended())

    def _epoch_began(self, epoch: int, logs: Any = None) -> None:
        action, self._after_epoch_begin = self._after_epoch_begin, None
        if action is not None:
            action()

    def _step_ended(self, last_batch: int, logs: Any = None) -> None:
        self._listener.step_ended(last_batch + 1, logs)

    def _validation_began(self, logs: Any = None) -> None:
        count, self._evaluations_to_replay = self._evaluations_to_replay, 0
        if count:
            self._replay_validation(count)
        self._evaluations += 1

    def _replay_validation(self, count: int) -> None:
        """Bring a validation set that reshuffles to where `count` evaluations left it."""
        raise NotImplementedError

    def _sit_out_one_step(self, answer: Callable[..., Any]) -> None:
        """Have the next step give `answer`, unseen. An epoch cannot end without a step's logs."""
        hooks, model = vars(self._list), vars(self.model)
        train, ending = model["train_function"], hooks["on_train_batch_end"]

        def idle(*args: Any) -> Any:
            model["train_function"] = train
            return answer(*args)

        def wake(*args: Any) -> None:
            hooks["on_train_batch_end"] = ending
            del hooks["on_train_batch_begin"]

        model["train_function"] = idle
        hooks["on_train_batch_begin"], hooks["on_train_batch_end"] = lambda *args: None, wake

    def settle(self) -> None:
        """Wait for the callbacks that Keras runs on other threads."""
        getattr(self._list, "_flush_futures", int)()

    def build(self) -> None:
        """Make the variables that TensorFlow would make in the first step."""
        if self._fw.backend == "tensorflow":
            from kerchive.frameworks.training import tf_graphs

            self.reasons += tf_graphs.trace_step(self.model, self._element_spec())

    def _element_spec(self) -> Any:
        raise NotImplementedError

    def data_state(self) -> dict[str, Any]:
        return {
            "shape": self._shape(),
            "evaluations": self._evaluations,
            "validation": self._validation_state and self._validation_state.get(),
            "validation seeds": self._seeds_of_validation(),
        }

    def _seeds_of_validation(self) -> list[int]:
        if not is_tf_dataset(self._validation):
            return []
        from kerchive.frameworks.training import tf_graphs

        return tf_graphs.Pipeline(self._validation).seeds

    def _shape(self) -> str:
        """What a position in the data depends on, in words."""
        raise NotImplementedError

    def go_to(self, position: Position) -> None:
        """Have `fit` go on from `position`. Other data moves that to its epoch's start."""
        stored = position.data
        if position.epoch >= self.epochs or not stored:
            self._start_at(position.epoch)
            return
        if stored["shape"] != self._shape():
            self.reasons.append(f"the data was {stored['shape']}, and is now {self._shape()}")
            position.batch = 0
            self._start_at(position.epoch)
            return
        self._evaluations = self._evaluations_to_replay = stored["evaluations"]
        if self._validation_state is not None and stored["validation"] is not None:
            self.reasons += self._validation_state.put(stored["validation"])
        if is_tf_dataset(self._validation):
            from kerchive.frameworks.training import tf_graphs

            pipeline = tf_graphs.Pipeline(self._validation, "validation dataset")
            self.reasons += pipeline.hazards(stored["validation seeds"])
        self._seek(position)

    def _start_at(self, epoch: int) -> None:
        """Begin with `epoch`, and with the data as it is."""
        raise NotImplementedError

    def _seek(self, position: Position) -> None:
        raise NotImplementedError


def is_tf_dataset(source: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return bool(tf and isinstance(source, tf.data.Dataset | tf.distribute.DistributedDataset))


GENERATOR = (
    "the data is a generator, whose position cannot be saved; use arrays, a PyDataset or "
    "Sequence, a tf.data.Dataset or a DataLoader"
)
