"""The manifest: all that a file says, apart from its tensors' bytes."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from kerchive.snapshot import dtypes, limits
from kerchive.snapshot.records import Architecture, Symbol, Variable, references, values_of
from kerchive.snapshot.values import Value, array_paths

# A file gets the first version, unless it holds something that only a later one can.
FORMAT_VERSION = 1
NEWEST_FORMAT_VERSION = 2
# What stock Keras can open of a file: the whole model, only its weights, or nothing.
StockSupport = Literal["model", "weights"] | None

Count = Annotated[int, msgspec.Meta(ge=0)]


class _Section(msgspec.Struct, omit_defaults=True):
    """A part of the manifest, which stores only the fields that differ from their defaults."""


class WriterInfo(_Section):
    """The software that wrote a file."""

    kerchive: str
    framework: Literal["keras2", "keras3"]
    keras: str
    backend: str
    python: str


class TensorInfo(_Section):
    """A tensor's type and size."""

    dtype: str
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=limits.RANK)]
    nbytes: Count


class LayerInfo(_Section):
    """What happened to a layer after its constructor ran."""

    cls: str
    name: str
    trainable: bool = True
    built: bool = True
    build: Value = None
    # The name scope of its variables, which patterns such as weight-decay exclusions match on.
    scope: str | None = None
    policy: str | None = None
    quantization: Value = None
    lora: tuple[int, float] | None = None
    # Keras 2 trains with the flags that it saw in `compile`; these are the ones changed since.
    trainable_at_compile: dict[str, bool] = {}
    # For a compiled model: whether Keras had built its losses and metrics. None if not known.
    has_run: bool | None = None
    # Only to be shown, for a saved model of a subclass, whose config may leave its graph out: the
    # name, dtype and shape of each input, and of each output.
    signature: list[list[tuple[str, str, tuple[int | None, ...] | None]]] = []


class OptimizerInfo(_Section):
    """An optimizer's class, and which variable each of its slots belongs to."""

    cls: str
    # The variables it was built on, in order; None stands for one that the file does not hold.
    variables: list[str | None] | None = None
    # For each kind of slot, the tensor that belongs to each of those variables.
    slots: dict[str, list[str | None]] = {}


class State(_Section):
    """The state of the saved objects, by path."""

    # Variables, which are the tensors at the same paths, and whether each is trainable.
    variables: dict[str, bool] = {}
    values: dict[str, Value] = {}
    # Other paths to an object, and the one under which it is stored.
    links: dict[str, str] = {}
    layers: dict[str, LayerInfo] = {}
    optimizers: dict[str, OptimizerInfo] = {}
    metrics: list[str] = []
    # The keys of `state=`.
    entries: list[str] = []
    # For a variable whose memory was not in row order, its axes from the slowest to the fastest.
    axis_orders: dict[str, list[int]] = {}


class Rank(_Section):
    """What one worker had in place of the rest of the file."""

    # A tensor's path, and where this worker's version of it is.
    tensors: dict[str, str] = {}
    # A variable's path, and the tensor that stacks its values on this worker's devices.
    replicas: dict[str, str] = {}
    values: dict[str, Value] = {}
    absent: list[str] = []
    entries: list[str] | None = None


class Rollback(msgspec.Struct, frozen=True):
    """A run went back to `step`, and so left the later checkpoints that it had saved by `time`."""

    step: int
    time: float

    def abandons(self, mark: "CheckpointInfo") -> bool:
        return mark.step > self.step and mark.time <= self.time


class CheckpointInfo(_Section):
    """What makes a file one of a run's checkpoints. Files, and so the code, call it a `mark`."""

    step: Count
    # Seconds since 1970.
    time: Annotated[float, msgspec.Meta(ge=0, le=1e11)]
    # The template of the run's file names.
    filename: str
    epoch: Count | None = None
    metrics: dict[str, float | Literal["nan", "inf", "-inf"]] = {}
    # The metric by which the run keeps its best, and the way in which it improves.
    best_by: tuple[str, Literal["auto", "min", "max"]] | None = None
    # A variable that shows training to have diverged. Empty if none does; None if not checked.
    non_finite: str | None = None
    rollbacks: list[Rollback] = []
    # The `resume_from=` of the Checkpoint that saved it, so that a restart does not go back again.
    origin: str = ""

    def numbers(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.metrics.items()}


class Manifest(_Section):
    """The contents of a file. `docs/format.md` explains each field."""

    format_version: int
    writer: WriterInfo
    root: Literal["model", "optimizer"]
    tensors: dict[str, TensorInfo]
    state: State
    architecture: Architecture | None = None
    metadata: Value = None
    mark: CheckpointInfo | None = None
    ranks: list[Rank] = []
    # A digest of how the variables were spread over devices; empty if they were not.
    sharding: str = ""

    def tensor_bytes(self) -> int:
        return sum(info.nbytes for info in self.tensors.values())

    def contradictions(self) -> Iterator[str]:
        """Yield each way in which the manifest disagrees with itself."""
        for path, info in self.tensors.items():
            count = math.prod(info.shape)
            if info.dtype == dtypes.STRING:
                fits = info.nbytes >= 8 * count
            else:
                width = dtypes.ITEM_BYTES.get(info.dtype)
                fits = width is not None and info.nbytes == count * width
            # NumPy refuses even an empty array whose other sizes overflow.
            if not fits or math.prod(filter(None, info.shape)) >= 2**58:
                yield f"the dtype, shape and size of {path} disagree"

        needed = list(self.state.variables)
        values = [self.metadata, *self.state.values.values()]
        for layer in self.state.layers.values():
            values += (layer.build, layer.quantization)
        records, indices = [], []
        if self.architecture is not None:
            records = self.architecture.records
            indices = [self.architecture.root, *self.architecture.captured.values()]
        for record in records:
            values += values_of(record)
            if isinstance(record, Variable):
                needed.append(record.path)
            elif isinstance(record, Symbol) and record.code is not None:
                indices.append(record.code)
        needed += array_paths(*values)
        indices += references(*values)
        for rank in self.ranks:
            needed += (*rank.tensors.values(), *rank.replicas.values())
            held = (path for value in rank.values.values() for path in array_paths(value))
            needed += (path for path in held if path not in rank.tensors)
        for path, optimizer in self.state.optimizers.items():
            for tensors in optimizer.slots.values():
                needed += filter(None, tensors)
                if len(tensors) != len(optimizer.variables or ()):
                    yield f"the slots of {path} do not match its variables"
        yield from (f"there is no tensor {path}" for path in needed if path not in self.tensors)
        yield from (f"there is no record {n}" for n in indices if not 0 <= n < len(records))
