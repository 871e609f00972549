"""From an old file to a Snapshot of its architecture. Its weights are placed once that is built."""

import contextlib
import importlib.resources
import platform
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kerchive.display import printable
from kerchive.errors import FormatError, KerchiveError, UsageError
from kerchive.formats.keras.config import compiling
from kerchive.formats.keras.config.from_tf_keras import ArchitectureReader
from kerchive.formats.keras.config.ir import Network, ObjectSpec, TargetKeras
from kerchive.formats.keras.config.parser import Parser
from kerchive.formats.keras.config.to_records import SpecRecorder
from kerchive.formats.keras.stored import KerasContent
from kerchive.snapshot import Snapshot, tensors
from kerchive.snapshot.manifest import WriterInfo
from kerchive.snapshot.records import Architecture


@dataclass(frozen=True)
class ConvertedArchitecture:
    """A snapshot with an architecture and no state."""

    snapshot: Snapshot
    # The record of each layer, by its name or its path in the file.
    layers: dict[str, int]
    # For a subclassed model, the shapes to build it from.
    build: Any = None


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


def _converted(
    parser: Parser, model: Any, arguments: Any, layers: dict[str, Any], build: Any = None
) -> ConvertedArchitecture:
    if not isinstance(model, ObjectSpec | Network):
        raise ValueError("it describes no model")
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
    return ConvertedArchitecture(snapshot, found, build)


def from_keras(
    stored: KerasContent, target: TargetKeras, *, compiled: bool
) -> ConvertedArchitecture:
    """The architecture in one of Keras's own files."""
    if stored.version >= (3,) and target.framework == "keras2":
        raise UsageError(f"Keras 3 wrote {stored.name}, so it does not load into tf_keras.")
    with _explaining(stored.name):
        parser = Parser(stored, target)
        model = parser.spec(stored.config)
        arguments = compiling.arguments(parser, model) if compiled else None
        build = parser.value(stored.config.get("build_config"))
        parser.check()
        return _converted(parser, model, arguments, parser.layers, build)


class _AnyName:
    """A container of every name."""

    def __contains__(self, name: object) -> bool:
        return True


def without_keras(stored: KerasContent) -> Snapshot:
    """The architecture as far as a list of Keras's names can tell. It is not fit to be built."""
    names = set((importlib.resources.files(__package__) / "keras_names.txt").read_text().split())
    target = TargetKeras("keras3", "", lambda _, name: name in names, lambda _: False, _AnyName())
    with _explaining(stored.name), warnings.catch_warnings(action="ignore"):
        parser = Parser(stored, target)
        model = parser.spec(stored.config)
        return _converted(parser, model, compiling.arguments(parser, model), {}).snapshot


def from_tf_keras(
    snapshot: Snapshot, target: TargetKeras, *, compiled: bool
) -> ConvertedArchitecture:
    """The architecture in a kerchive file from Keras 2, for Keras 3."""
    with _explaining(snapshot.name):
        parser = Parser(KerasContent(snapshot.name, "2.15.0"), target)
        reader = ArchitectureReader(snapshot, parser)
        model, arguments = reader.model(compiled=compiled)
        parser.check()
        return _converted(parser, model, arguments, reader.places)
