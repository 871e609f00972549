"""Keras's classic HDF5 layout, as hard links to the tensors that are already in the file."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import h5py
import numpy as np
import xxhash
from h5py import h5a, h5s, h5t

from kerchive.snapshot import StockView

GROUP = "model_weights"
TOP_LEVEL = "top_level_model_weights"
MODEL_CONFIG = "model_config"


def add(file: Any, view: StockView, tensors: Any, new_group: Callable[[Any, str], Any]) -> int:
    """Write the view, and return a checksum of its attributes: HDF5 has none for large ones."""
    digest = xxhash.xxh3_64()

    def annotate(target: Any, name: str, text: str | list[str]) -> None:
        # Fixed-length strings, as variable-length ones live in a heap without checksums.
        value = np.array(
            text.encode() if isinstance(text, str) else [t.encode() for t in text], bytes
        )
        space = h5s.create_simple(value.shape) if value.shape else h5s.create(h5s.SCALAR)
        kind = h5t.py_create(value.dtype)
        h5a.create(target, name.encode(), kind, space).write(value, mtype=kind)
        digest.update(value.data)

    weights = new_group(file, GROUP)
    if view.model_config is not None:
        annotate(file, MODEL_CONFIG, view.model_config)
    for target in (file, weights):
        annotate(target, "keras_version", view.keras_version)
        annotate(target, "backend", view.backend)
    annotate(weights, "layer_names", [name for name, _ in view.layers])
    for layer, members in (*view.layers, (TOP_LEVEL, view.top_level)):
        group = new_group(weights, layer)
        annotate(group, "weight_names", [name for name, _ in members])
        for name, path in members:
            group.links.create_hard(name.encode(), tensors, path.encode())
    return digest.intdigest()


def checksum(file: Any, child: Callable[[Any, str], Any]) -> int:
    """Recompute what `add` returned. `child` opens a member, if it is a hard link."""
    digest = xxhash.xxh3_64()
    for value in _attributes(file, child):
        digest.update(value.tobytes())
    return digest.intdigest()


def read(file: Any, child: Callable[[Any, str], Any], paths: Mapping[Any, str]) -> StockView:
    """The view that `add` wrote. `paths` gives the path of each tensor's dataset."""
    weights = child(file, GROUP)

    def text(name: str) -> str:
        return str(_read(file, name).item().decode())

    def members(layer: str) -> list[tuple[str, str]]:
        group = child(weights, layer)
        names = [name.decode() for name in _read(group, "weight_names")]
        return [(name, paths[child(group, name)]) for name in names]

    layers = [(name.decode(), members(name.decode())) for name in _read(weights, "layer_names")]
    config = text(MODEL_CONFIG) if h5a.exists(file, MODEL_CONFIG.encode()) else None
    return StockView(text("keras_version"), text("backend"), layers, members(TOP_LEVEL), config)


def _attributes(file: Any, child: Callable[[Any, str], Any]) -> Iterator[Any]:
    weights = child(file, GROUP)
    if h5a.exists(file, MODEL_CONFIG.encode()):
        yield _read(file, MODEL_CONFIG)
    for target in (file, weights):
        yield _read(target, "keras_version")
        yield _read(target, "backend")
    yield (layers := _read(weights, "layer_names"))
    for layer in (*(name.decode() for name in layers), TOP_LEVEL):
        group = child(weights, layer)
        yield (names := _read(group, "weight_names"))
        for name in names:
            child(group, name.decode())


def _read(target: Any, name: str) -> Any:
    attribute = h5a.open(target, name.encode())
    if h5py.check_vlen_dtype(attribute.dtype) is not None:
        raise ValueError(f"{name} is a variable-length string")
    value = np.empty(attribute.shape, attribute.dtype)
    attribute.read(value)
    return value
