"""What a stored model takes and gives, as far as its file records that."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kerchive.formats.base import ModelFile
from kerchive.legacy.readers.file import KerasFile
from kerchive.snapshot.manifest import Manifest
from kerchive.snapshot.records import Instance, Node, Record
from kerchive.snapshot.values import Fields, Items, Ref, Value, Wire


class Port(NamedTuple):
    """An input or an output. `shape` is None, and a text is empty, if the file does not say."""

    name: str
    dtype: str = ""
    shape: tuple[Any, ...] | None = None


class Signature(NamedTuple):
    """A model's inputs and outputs."""

    inputs: list[Port]
    outputs: list[Port]


def of(file: ModelFile) -> Signature:
    try:
        if isinstance(file, KerasFile):
            return _of_config(file.stored.config)
        return _of_manifest(file.manifest)
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError):
        # No config, or none that Keras writes.
        return Signature([], [])


def _plain(value: Value) -> Any:
    if isinstance(value, Fields):
        return {key: _plain(item) for key, item in value.items.items()}
    return tuple(map(_plain, value.items)) if isinstance(value, Items) else value


def _leaves(nest: Any, is_leaf: Callable[[Any], Any], key: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested dicts and sequences, in Keras's order, each with the nearest key."""
    if is_leaf(nest):
        yield key, nest
    elif isinstance(nest, dict):
        for name, item in sorted(nest.items()):
            yield from _leaves(item, is_leaf, name)
    elif isinstance(nest, list | tuple):
        for item in nest:
            yield from _leaves(item, is_leaf, key)


def _is_shape(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(n, int | None) for n in value)


def _input(name: str, config: dict[str, Any]) -> Port:
    shape = config.get("batch_shape", config.get("batch_input_shape"))
    dtype = config.get("dtype", config.get("input_dtype"))
    return Port(name, dtype if isinstance(dtype, str) else "", shape and tuple(shape))


def _built_on(build: Any) -> list[Port]:
    """The inputs of a model that has no graph, from the shapes that it was built on."""
    shapes = _leaves(build, lambda value: value and _is_shape(value))
    return [Port(key.removesuffix("_shape"), "", tuple(shape)) for key, shape in shapes]


def _of_manifest(manifest: Manifest) -> Signature:
    layers, architecture = manifest.state.layers, manifest.architecture
    records: list[Record] = architecture.records if architecture else []
    root = records[architecture.root] if architecture else None

    def port(key: str, wire: Wire) -> Port:
        node = records[wire.node]
        assert isinstance(node, Node)
        called = records[node.operation]
        place = getattr(called, "place", None)
        name = key or (layers[place].name if place in layers else "")
        if node.outputs is None:
            return _input(name, _plain(getattr(called, "config", None)) or {})
        specs = _plain(node.outputs)
        # Keras 2 has a record for each output's TensorSpec.
        if made := [records[ref.id] for _, ref in _leaves(specs, lambda v: isinstance(v, Ref))]:
            specs = [list(map(_plain, getattr(spec, "args", ()))) for spec in made]
        shape, dtype = specs[wire.index][:2]
        return Port(name, str(dtype), shape)

    if isinstance(root, Instance) and root.graph is not None:
        inputs, outputs = (
            [port(*found) for found in _leaves(_plain(side), lambda v: isinstance(v, Wire))]
            for side in (root.graph.inputs, root.graph.outputs)
        )
        return Signature(inputs, outputs)
    if layers[""].signature:
        return Signature(*([Port(*found) for found in side] for side in layers[""].signature))
    own = [x.name for path, x in layers.items() if x.cls == "InputLayer" and "/" not in path]
    return Signature(_built_on(_plain(layers[""].build)) or [Port(name) for name in own], [])


def _output(name: str, entry: dict[str, Any]) -> Port:
    """A config has each layer's input shape alone, from which a few classes' outputs follow."""
    shape = (entry.get("build_config") or {}).get("input_shape")
    if shape and _is_shape(shape) and entry["class_name"] == "Dense":
        return Port(name, "", (*shape[:-1], entry["config"]["units"]))
    return Port(name)


def _of_config(model: dict[str, Any]) -> Signature:
    config = {"layers": model["config"]} if isinstance(model["config"], list) else model["config"]
    entries = {x.get("name") or x["config"].get("name", ""): x for x in config.get("layers", ())}
    if not entries:
        return Signature(_built_on(model.get("build_config")), [])
    first, last = next(iter(entries)), next(reversed(entries))
    inputs, outputs = (
        [
            (key or found[0], entries[found[0]])
            for key, found in _leaves(side, lambda v: isinstance(v, list) and isinstance(v[0], str))
        ]
        for side in (config.get("input_layers", [first]), config.get("output_layers", [last]))
    )
    return Signature(
        [_input(name, entry["config"]) for name, entry in inputs],
        [_output(name, entry) for name, entry in outputs],
    )
