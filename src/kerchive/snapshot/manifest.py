"""The manifest: all that a file says, apart from its tensors' bytes."""

import math
import ntpath
import re
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from kerchive.snapshot import dtypes, limits
from kerchive.snapshot.records import Architecture, Record, Symbol, Variable, references, values_of
from kerchive.snapshot.values import Value, array_paths

# The version of every file that is written. Earlier ones are read too.
FORMAT_VERSION = 3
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
    # The variables and values that `only=` has left out.
    left_out: list[str] = []
    # The dtype that each variable had, if `dtype=` has rounded it.
    cast_from: dict[str, str] = {}
    # Whether it was saved with `include_optimizer=False`, and so not to go on with its training.
    without_optimizer: bool = False
    # The paths of the credentials, in whose places the file has None.
    redacted: list[str] = []
    # Set by `migrations` alone. The kinds of state that the file's release did not store: that in
    # other libraries' helper objects, and the attributes of a subclass of a container in `state=`.
    gaps: list[Literal["helpers", "container_attributes"]] = []
    # Set by `migrations` alone. Stored variables and values that the model may have no place for.
    spare: list[str] = []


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


class PhaseInfo(msgspec.Struct, frozen=True):
    """One of the `fit`s that a model has gone through in a run."""

    # From 1.
    number: int = 1
    # A random name, which its resumes keep.
    id: str = ""
    # The step at which the phase before it ended.
    first_step: int = 0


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
    # The files in the run's folder that it has references into.
    bases: list[str] = []
    # Which way each of its metrics is better, as far as the live metrics said.
    directions: dict[str, Literal["min", "max"]] = {}
    phase: PhaseInfo = PhaseInfo()

    def numbers(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.metrics.items()}


class StockView(msgspec.Struct, frozen=True):
    """What stock Keras needs in order to open the file."""

    keras_version: str
    backend: str
    # Each layer's name, with the name and tensor path of each weight, in Keras's order.
    layers: list[tuple[str, list[tuple[str, str]]]]
    top_level: list[tuple[str, str]]
    model_config: str | None = None
    training_config: str | None = None
    optimizer: list[tuple[str, str]] = []
    # False for a config that other tools can show, and that stock Keras fails to build from.
    builds: bool = True

    def paths(self) -> list[str]:
        groups = (*(members for _, members in self.layers), self.top_level, self.optimizer)
        return [path for members in groups for _, path in members]

    def support(self) -> StockSupport:
        return "model" if self.model_config is not None and self.builds else "weights"


class Reference(msgspec.Struct, array_like=True, frozen=True):
    """Where a tensor's bytes are: in which of the manifest's `bases`, and at which path there."""

    base: Count
    path: str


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
    # A digest of which weights were split in which way. None if that is not known.
    splits: str | None = ""
    # The shape of the chunks, for each tensor that is not stored in one piece.
    chunks: dict[str, tuple[Annotated[int, msgspec.Meta(ge=1)], ...]] = {}
    # The names of the files that `references` lead into. Empty for one that had no name.
    bases: list[str] = []
    references: dict[str, Reference] = {}
    # The stock view that references keep the file from having, for a copy that stands alone.
    unwritten_view: StockView | None = None
    # The settings that neither the records nor the state hold. `stored_settings.of` gives all.
    settings: dict[str, str] = {}
    # The older format version that it was first written in. 0 if it has never been upgraded.
    upgraded_from: Count = 0

    def records(self) -> list[Record]:
        """The architecture's records. Empty if there is none."""
        return self.architecture.records if self.architecture else []

    def tensor_bytes(self) -> int:
        return sum(info.nbytes for info in self.tensors.values())

    def stored(self) -> dict[str, TensorInfo]:
        """The tensors whose bytes are in the file itself."""
        if not self.references:
            return self.tensors
        return {path: info for path, info in self.tensors.items() if path not in self.references}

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

        for path, chunk in self.chunks.items():
            chunked = self.tensors.get(path)
            if chunked is None or chunked.dtype == dtypes.STRING or not _fits(chunk, chunked.shape):
                yield f"the chunks of {path} do not fit it"
        for name in (*self.bases, *(self.mark.bases if self.mark else ())):
            if not is_plain_name(name):
                yield f"its base {name} lies outside its folder"
        if any(reference.base >= len(self.bases) for reference in self.references.values()):
            yield "a reference has no base"

        for path, optimizer in self.state.optimizers.items():
            if any(
                len(slot) != len(optimizer.variables or ()) for slot in optimizer.slots.values()
            ):
                yield f"the slots of {path} do not match its variables"
        values, records = self._values(), self.records()
        indices = references(*values)
        if self.architecture is not None:
            indices += (self.architecture.root, *self.architecture.captured.values())
        indices += (r.code for r in records if isinstance(r, Symbol) and r.code is not None)
        needed = (*self.references, *self.needed_tensors(values))
        yield from (f"there is no tensor {path}" for path in needed if path not in self.tensors)
        yield from (f"there is no record {n}" for n in indices if not 0 <= n < len(records))

    def _values(self) -> list[Value]:
        """The values in the metadata, the state and the records."""
        values = [self.metadata, *self.state.values.values()]
        for layer in self.state.layers.values():
            values += (layer.build, layer.quantization)
        for record in self.records():
            values += values_of(record)
        return values

    def needed_tensors(self, values: list[Value] | None = None) -> list[str]:
        """The paths of the tensors that something in the manifest refers to."""
        needed = [*self.state.variables, *array_paths(*values or self._values())]
        needed += (record.path for record in self.records() if isinstance(record, Variable))
        if self.unwritten_view is not None:
            needed += self.unwritten_view.paths()
        for rank in self.ranks:
            needed += (*rank.tensors.values(), *rank.replicas.values())
            held = (path for value in rank.values.values() for path in array_paths(value))
            needed += (path for path in held if path not in rank.tensors)
        for optimizer in self.state.optimizers.values():
            needed += (path for slot in optimizer.slots.values() for path in slot if path)
        return needed


def _fits(chunk: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return 0 < len(chunk) == len(shape) and all(map(int.__le__, chunk, shape))


def is_plain_name(name: str) -> bool:
    """Whether a name stays within a folder, on any system and in any URL."""
    return not (re.search(r"[/\\\0]|::|^\.\.?$", name) or ntpath.splitdrive(name)[0])
