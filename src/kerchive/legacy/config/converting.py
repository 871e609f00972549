"""From an old file to a Snapshot of its architecture. Its weights are placed once that is built."""

import contextlib
import platform
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from kerchive.display import printable
from kerchive.errors import FormatError, KerchiveError, UsageError
from kerchive.legacy.config import compiling, masks, resizing, shapes, sharing
from kerchive.legacy.config.from_tf_keras import ArchitectureReader
from kerchive.legacy.config.ir import Network, ObjectSpec, TargetKeras
from kerchive.legacy.config.parser import OptimizerAge, Parser
from kerchive.legacy.config.to_records import SpecRecorder
from kerchive.legacy.readers.stock_needs import keras_names
from kerchive.legacy.readers.stored import KerasContent
from kerchive.snapshot import Snapshot, tensors
from kerchive.snapshot.manifest import WriterInfo
from kerchive.snapshot.records import STAND_INS, Architecture


@dataclass(frozen=True)
class ConvertedArchitecture:
    """A snapshot with an architecture and no state."""

    snapshot: Snapshot
    # The record of each layer, by its name or its path in the file.
    layers: dict[str, int]
    # For a subclassed model, the shapes to build it from.
    build: Any = None
    # For each functional model's record, those of its layers in the file's order.
    orders: dict[int, list[int]] = field(default_factory=dict)
    # For a Sequential with no input shape, one to build each layer's record from.
    input_shapes: dict[int, shapes.Shape] = field(default_factory=dict)
    missing_losses: tuple[str, ...] = ()
    is_compiled: bool = False
    # Whether it moves from Keras 2 to Keras 3, and then the age of its optimizer.
    is_converted: bool = False
    optimizer_age: OptimizerAge | None = None
    # The class that each layer's record had in the file.
    classes: dict[int, str] = field(default_factory=dict)


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except KerchiveError:
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RuntimeError,
        StopIteration,
    ) as error:
        raise FormatError(
            f"The config in {name} is not one that Keras writes: {type(error).__name__}: "
            f"{printable(error, 300)}. Build the model yourself and use restore()."
        ) from error


def _parsed(
    parser: Parser, *, compiled: bool, weights: KerasContent | None = None
) -> tuple[Any, dict[str, Any] | None]:
    """The spec of the model in one of Keras's files, and the arguments of its `compile`."""
    config, in_doubt = sharing.with_shared_layers(parser.stored, weights)
    if in_doubt:
        names = printable(", ".join(in_doubt), 300)
        parser.why_untrainable = (
            f"the file does not say whether its sub-models share {names}, so each has a copy that "
            "would train apart"
        )
    model = parser.spec(config, is_layer=True)
    arguments = compiling.arguments(parser) if compiled else None
    if in_doubt and arguments is None:
        warnings.warn(f"In {parser.stored.name}, {parser.why_untrainable}.", stacklevel=2)
    return _adapted(parser, model, arguments)


def _adapted(parser: Parser, model: Any, arguments: Any) -> tuple[Any, dict[str, Any] | None]:
    """Make the changes that need the whole model."""
    if not isinstance(model, ObjectSpec | Network):
        raise ValueError("it describes no model")
    arguments = compiling.trainable(parser, arguments)
    if parser.converts:
        resizing.replace_layers(model)
        masked = masks.MaskFlow(parser.stored, model).through(model, (False,))
        if arguments is not None:
            compiling.for_keras3(parser, arguments, model, masked)
    elif arguments is not None:
        compiling.for_tf_keras(parser, arguments, model)
    return model, arguments


def _converted(
    parser: Parser,
    model: Any,
    arguments: Any,
    layers: dict[str, Any],
    weights: KerasContent | None = None,
) -> ConvertedArchitecture:
    build = parser.value((parser.stored.config or {}).get("build_config"))
    input_shapes = {} if weights is None else shapes.complete(model, parser.stored.config, weights)
    recorder = SpecRecorder(parser.target)
    architecture = Architecture(recorder.records, recorder.root(model, arguments))
    # No back end's name, so that `compile` does not keep another's settings.
    writer = WriterInfo(
        "", parser.target.framework, parser.stored.keras, "", platform.python_version()
    )
    snapshot = tensors.snapshot(parser.stored.name, writer, recorder.arrays)
    snapshot.manifest.architecture = architecture
    is_built = (name for name, layer in layers.items() if isinstance(layer, ObjectSpec | Network))
    found = {n: recorder.indices[layers[n]] for n in is_built if layers[n] in recorder.indices}
    indices = recorder.indices
    orders = {
        index: [
            indices[layer]
            for layer in spec.layers
            if isinstance(layer, Hashable) and layer in indices
        ]
        for spec, index in indices.items()
        if parser.converts and isinstance(spec, Network) and spec.layers
    }
    by_index = {indices[layer]: shape for layer, shape in input_shapes.items()}
    missing = tuple(dict.fromkeys(parser.missing_losses))
    return ConvertedArchitecture(
        snapshot,
        found,
        build,
        orders,
        by_index,
        missing,
        is_compiled=arguments is not None,
        is_converted=parser.converts,
        optimizer_age=parser.optimizer_age,
        classes={indices[s]: cls for s, cls in parser.stored_classes.items() if s in indices},
    )


def from_keras(
    stored: KerasContent, weights: KerasContent, target: TargetKeras, *, compiled: bool
) -> ConvertedArchitecture:
    """The architecture in one of Keras's own files. `weights` may be the same file."""
    if stored.version >= (3,) and target.framework == "keras2":
        raise UsageError(f"Keras 3 wrote {stored.name}, so it does not load into tf_keras.")
    with _explaining(stored.name):
        parser = Parser(stored, target)
        model, arguments = _parsed(parser, compiled=compiled, weights=weights)
        parser.check()
        return _converted(parser, model, arguments, parser.layers, weights)


def specs_alone(stored: KerasContent, target: TargetKeras) -> tuple[Any, ObjectSpec | None]:
    """The specs of a file's model and optimizer, to be looked at and not built."""
    with _explaining(stored.name), warnings.catch_warnings(action="ignore"):
        parser = Parser(stored, target)
        model, _ = _parsed(parser, compiled=False)
        optimizer = None
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            optimizer = (compiling.arguments(parser) or {}).get("optimizer")
        return model, optimizer if isinstance(optimizer, ObjectSpec) else None


class _AnyName:
    """A container of every name."""

    def __contains__(self, name: object) -> bool:
        return True


def without_keras(stored: KerasContent) -> Snapshot:
    """The architecture as far as a list of Keras's names can tell. It is not fit to be built."""

    def has(module: str, name: str) -> bool:
        return module == STAND_INS or name in keras_names()

    target = TargetKeras("keras3", "", has, lambda _: False, _AnyName())
    with _explaining(stored.name), warnings.catch_warnings(action="ignore"):
        parser = Parser(stored, target)
        return _converted(parser, *_parsed(parser, compiled=True), {}).snapshot


def from_tf_keras(
    snapshot: Snapshot, target: TargetKeras, *, compiled: bool
) -> ConvertedArchitecture:
    """The architecture in a kerchive file from Keras 2, for Keras 3."""
    with _explaining(snapshot.name):
        parser = Parser(KerasContent(snapshot.name, "2.15.0"), target)
        reader = ArchitectureReader(snapshot, parser)
        model, arguments = _adapted(parser, *reader.model(compiled=compiled))
        parser.check()
        return _converted(parser, model, arguments, reader.places)
