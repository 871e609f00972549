"""Where a `fit` is, as a checkpoint stores it. Files hold these names, so they never change."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from kerchive.display import printable
from kerchive.errors import FormatError
from kerchive.state.tracking.changes import ObjectState

Record = TypeVar("Record", bound=Struct)


class ShuffleState(Struct):
    """What decided the order of a pass over the data, as that pass was made or begun."""

    # The number of passes that Keras's adapter has counted, if it seeds its shuffles by that.
    epoch: int | None
    random: dict[str, bytes]
    own: ObjectState | None = None
    # The states of the random layers in a tf.data pipeline.
    layer_seeds: list[Any] = []


class SequenceState(Struct):
    """The state of a PyDataset or a Sequence."""

    # The calls of its epoch hooks, in MessagePack.
    calls: bytes
    own: ObjectState


class Passes(Struct):
    """Keras 3's passes over the training data."""

    # An array of the batches taken in each.
    passes: Any
    epoch: int | None
    opened: ShuffleState | None
    begun: ShuffleState | None
    seeds: list[int] = []
    calls: bytes = b""
    own: ObjectState | None = None
    # The state of Grain's iterator over the last pass, in JSON.
    iterator: str | None = None


class DataPosition(Struct):
    """Where the data sources stand. With no `shape`, nothing is known of that."""

    shape: str = ""
    # The batches in an epoch, if known. Keras 2 counts them in a NumPy integer.
    length: Any = None
    evaluations: int = 0
    validation: ObjectState | None = None
    validation_seeds: list[int] = field(default=[], name="validation seeds")
    # For the tf.data pipelines "x" and "val_x": how many `fit`s had read each before this one, and
    # the states of its random layers.
    fits_before: dict[str, int] = {}
    layer_seeds: dict[str, list[Any]] = {}
    # Keras 3.
    source: Passes | None = None
    is_open: bool = field(default=False, name="is open")
    # Keras 2. `taken` is an array of the batches in each epoch, and `begun` Python's generator.
    first_epoch: int = field(default=0, name="first epoch")
    taken: Any = None
    begun: bytes = b""
    counter: int = 0
    seeds: list[int] = []
    sequence: SequenceState | None = None
    # The states of the pipeline's random layers as its last iterator was made.
    opened: list[Any] = []


class Position(Struct):
    """Where training stands."""

    # Batches trained in all.
    step: int = 0
    # The epoch under way, or else the next one.
    epoch: int = 0
    # Batches done in that epoch; 0 between epochs.
    batch: int = 0
    # The last step's logs, which Keras needs in order to end an epoch.
    logs: Any = {}
    data: DataPosition = field(default_factory=DataPosition)

    def is_past(self, epochs: int) -> bool:
        """Whether training has gone further than a `fit` of so many epochs goes."""
        return (self.epoch, self.batch) > (epochs, 0)


def as_data(value: Any) -> Any:
    """A record as plain data. Unlike msgspec's own conversion, this leaves arrays as they are."""
    if isinstance(value, Struct):
        names = zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
        return {name: as_data(item) for name, item in names}
    if type(value) is list and any(isinstance(item, Struct) for item in value):
        return [as_data(item) for item in value]
    if type(value) is dict and any(isinstance(item, Struct | list) for item in value.values()):
        return {key: as_data(item) for key, item in value.items()}
    return value


def from_data(data: Any, kind: type[Record]) -> Record:
    """A record from what `as_data` returned. A FormatError if it has another form."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise FormatError(f"Its training state has another form: {printable(error)}.") from error
