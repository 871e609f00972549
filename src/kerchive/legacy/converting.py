"""From an old file to a Snapshot of its architecture. Its weights are placed once that is built."""

import contextlib
import importlib.resources
import platform
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kerchive.errors import FormatError, KerchiveError, UsageError, printable
from kerchive.legacy import compiling, kerchive2
from kerchive.legacy.parsing import Parser
from kerchive.legacy.recording import Recorder
from kerchive.legacy.stored import Stored
from kerchive.legacy.things import Network, Target, Thing
from kerchive.snapshot import Snapshot, held
from kerchive.snapshot.manifest import Writer
from kerchive.snapshot.records import Architecture


@dataclass(frozen=True)
class Converted:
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
) -> Converted:
    if not isinstance(model, Thing | Network):
        raise ValueError("it describes no model")
    recorder = Recorder(parser.target)
    architecture = Architecture(recorder.records, recorder.root(model, arguments))
    # No back end's name, so that `compile` does not keep another's settings.
    writer = Writer("", parser.target.framework, parser.stored.keras, "", platform.python_version())
    snapshot = held.snapshot(parser.stored.name, writer, recorder.arrays)
    snapshot.manifest.architecture = architecture
    is_built = (name for name, layer in layers.items() if isinstance(layer, Thing | Network))
    found = {n: recorder.indices[layers[n]] for n in is_built if layers[n] in recorder.indices}
    return Converted(snapshot, found, build)


def from_keras(stored: Stored, target: Target, *, compiled: bool) -> Converted:
    if stored.config is None:
        holds = "weights" if stored.groups or stored.tree or stored.flat else "an optimizer's state"
        raise UsageError(
            f"{stored.name} holds {holds} alone, with no architecture. Make the model in code, and "
            "pass it to restore()."
        )
    if stored.version >= (3,) and target.framework == "keras2":
        raise UsageError(f"Keras 3 wrote {stored.name}, so it does not load into tf_keras.")
    with _explaining(stored.name):
        parser = Parser(stored, target)
        model = parser.thing(stored.config)
        arguments = compiling.arguments(parser, model) if compiled else None
        build = parser.value(stored.config.get("build_config"))
        parser.check()
        return _converted(parser, model, arguments, parser.layers, build)


class _AnyName:
    def __contains__(self, name: object) -> bool:
        return True


def without_keras(stored: Stored) -> Snapshot:
    """The architecture as far as a list of Keras's names can tell. It is not fit to be built."""
    names = set((importlib.resources.files(__package__) / "keras_names.txt").read_text().split())
    target = Target("keras3", "", lambda _, name: name in names, lambda _: False, _AnyName())
    with _explaining(stored.name), warnings.catch_warnings(action="ignore"):
        parser = Parser(stored, target)
        model = parser.thing(stored.config)
        return _converted(parser, model, compiling.arguments(parser, model), {}).snapshot


def from_tf_keras(snapshot: Snapshot, target: Target, *, compiled: bool) -> Converted:
    with _explaining(snapshot.name):
        parser = Parser(Stored(snapshot.name, "2.15.0"), target)
        reader = kerchive2.Reader(snapshot, parser)
        model, arguments = reader.model(compiled=compiled)
        parser.check()
        return _converted(parser, model, arguments, reader.places)
