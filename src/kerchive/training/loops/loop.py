"""A running `fit` as the rest of kerchive sees it, whatever the generation of Keras."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from kerchive.training.loops import data_workers
from kerchive.training.loops.own_state import OwnState
from kerchive.training.loops.schema import DataPosition, Position


class Listener(Protocol):
    """Hears a loop's events: after every callback has seen them, unless a method says otherwise."""

    def training_began(self) -> None:
        """Training is about to begin. This must call the loop's `install`."""

    def positioned(self) -> None:
        """The loop is where `go_to` sent it, and Keras has made its resets."""

    def step_computed(self, logs: Any) -> None:
        """Called before any callback has seen the step."""

    def step_ended(self, batch: int, logs: Any) -> None: ...

    def validation_began(self) -> None: ...

    def validation_step_ended(self) -> None: ...

    def steps_ended(self) -> None:
        """Called before any callback has seen the epoch's end."""

    def epoch_ended(self, epoch: int, logs: dict[str, Any]) -> None: ...

    def training_ended(self) -> None: ...

    def loading_failed(self, *, in_validation: bool) -> None:
        """No batch has come, so the model is as the last step left it. `failed` follows."""

    def failed(self) -> None: ...


class Loop(ABC):
    """A running `fit`. The defaults are those of a loop of which nothing can be seen."""

    # Whether the listener hears of each step, and not only of each epoch.
    sees_steps = False
    model: Any
    epochs: int
    initial_epoch: int
    validates: bool
    # The data that `fit` was given, and its other arguments that decide the result, by name.
    data: dict[str, Any]
    options: dict[str, Any]
    # Why the run cannot go on bit for bit.
    reasons: list[str]
    workers: data_workers.DataWorkers | None = None
    _listener: Listener

    @property
    @abstractmethod
    def steps_in_epoch(self) -> int | None:
        """The number of batches in an epoch, if it is known."""

    @abstractmethod
    def attach(self, listener: Listener) -> None:
        """Have `listener` hear of the loop's events. Call this from `on_train_begin`."""

    @abstractmethod
    def go_to(self, position: Position) -> None:
        """Have `fit` go on from `position`, or from its epoch's start if the data has changed."""

    def skip_to_end(self, position: Position, *, is_stopped: bool) -> None:
        """Have `fit` train nothing, as the run has finished."""
        self.go_to(Position(position.step, max(position.epoch, self.epochs)))

    @property
    def callbacks(self) -> list[Any]:
        return []

    def data_position(self) -> DataPosition:
        """Where the data sources stand now."""
        return DataPosition()

    def is_running(self) -> bool:
        """Whether `fit` is known to be under way, so that a signal can wait for a step's end."""
        return False

    def is_waiting_for_data(self) -> bool:
        return False

    def when_gone(self, action: Callable[[], object]) -> None:
        """Run `action` once `fit` can no longer be seen, however it ends."""
        action()

    def install(self, states: Mapping[str, OwnState]) -> None:
        """Begin to follow `fit`. `states` are those of the sources in `data` that have any."""

    def mark_data_used(self) -> None:
        """Note that this `fit` reads its data, whose shuffles a later one finds moved on."""

    def detach(self) -> None:
        """Take back what `install` did."""

    def settle(self) -> None:
        """Wait for the callbacks that Keras runs on other threads."""

    def build(self) -> None:
        """Make the variables that TensorFlow would make in the first step."""

    def _guarded(self, action: Callable[..., object], *args: Any) -> None:
        """Run `action`, and tell the listener if it raises."""
        try:
            action(*args)
        except BaseException:
            self._listener.failed()
            raise


def is_tf_dataset(source: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return bool(tf and isinstance(source, tf.data.Dataset | tf.distribute.DistributedDataset))


def pipeline_of(source: Any, name: str = "dataset") -> Any:
    """The `Pipeline` of a tf.data source. None for any other, without importing TensorFlow."""
    if not is_tf_dataset(source):
        return None
    from kerchive.training.loops.tf_graphs import Pipeline

    return Pipeline(source, name)


# How a reason begins if all that is lost is a sequence of random numbers.
NEW_DRAWS = "random draws start afresh in "


def new_draws(where: str, advice: str) -> str:
    """The reason for a resume that loses no progress, and only draws other random numbers."""
    return f"{NEW_DRAWS}{where}; {advice}"


GENERATOR = (
    "the data is a generator, whose position cannot be saved; use arrays, a PyDataset or "
    "Sequence, a tf.data.Dataset or a DataLoader"
)
