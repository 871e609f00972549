"""The Keras model in a SavedModel: its config, its variables and its vocabularies.

The graph's operations are neither run nor translated.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.legacy.readers.formats import GRAPH_FILE
from kerchive.legacy.readers.parts import Parts, whole
from kerchive.legacy.readers.stock_needs import keras_names
from kerchive.legacy.readers.stored import SAVED_MODEL, WITHOUT_CONFIG, KerasContent
from kerchive.legacy.readers.tensorflow import bundle, messages, trackables
from kerchive.legacy.readers.tracked import Trackable
from kerchive.snapshot import dtypes, limits


class _Graph:
    """What `saved_model.pb` says of the objects. It is large, and so read only where needed."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    @functools.cached_property
    def _meta(self) -> Any:
        return messages.parse("SavedModel", self._parts.read(GRAPH_FILE)).meta_graphs[0]

    def metadata(self) -> dict[int, bytes]:
        """Each Keras object's JSON by its number, which was kept here before TensorFlow 2.5."""
        nodes = enumerate(self._meta.object_graph_def.nodes)
        return {n: node.user_object.metadata for n, node in nodes if node.user_object.metadata}

    def table(self, number: int) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """The keys and values that a fixed lookup table is filled with, if it has any."""
        objects = self._meta.object_graph_def
        edges = {edge.local_name: edge.node_id for edge in objects.nodes[number].children}
        names = objects.nodes[edges["_initialize"]].function.concrete_functions
        fillers = (found.value for found in objects.concrete_functions if found.key in names)
        inputs = [objects.nodes[captured] for found in fillers for captured in found.bound_inputs]
        constants = [self._constant(x.constant.operation) for x in inputs if x.HasField("constant")]
        if len(constants) == 2:
            return constants[0], constants[1]
        for asset in (x.asset for x in inputs if x.HasField("asset")):
            filename = self._meta.asset_file_def[asset.asset_file_def_index].filename
            lines = self._parts.read(f"assets/{filename}").splitlines()
            return dtypes.strings(lines, (len(lines),)), np.zeros(0, np.int64)
        return None

    def _constant(self, name: str) -> NDArray[Any]:
        node = next(node for node in self._meta.graph_def.node if node.name == name)
        tensor = next(found.value.tensor for found in node.attr if found.key == "value")
        if tensor.dtype == bundle.STRING:
            return dtypes.strings(list(tensor.string_val), (len(tensor.string_val),))
        if tensor.dtype == bundle.INT64 and not tensor.tensor_content:
            return np.array(tensor.int64_val, np.int64)
        return np.frombuffer(tensor.tensor_content, bundle.DTYPES[tensor.dtype])


def _as_in_hdf5(value: Any, *, is_authors: bool = False) -> Any:
    """A config with lists for its tuples, as HDF5 has it. An author's layer keeps its tuples."""
    if isinstance(value, list):
        return [_as_in_hdf5(item, is_authors=is_authors) for item in value]
    if not isinstance(value, dict):
        return value
    cls = value.get("class_name")
    if cls in ("__tuple__", "TensorShape") and "items" in value and not is_authors:
        return _as_in_hdf5(value["items"])
    found = {
        key: _as_in_hdf5(item, is_authors=is_authors)
        for key, item in value.items()
        if key != "config"
    }
    if "config" in value:
        config = value["config"]
        is_graph = isinstance(config, dict) and "layers" in config
        found["config"] = _as_in_hdf5(config, is_authors=not is_graph and cls not in keras_names())
    return found


def _model_config(root: dict[str, Any], version: tuple[int, ...]) -> dict[str, Any]:
    """A model's config as Keras's other formats have it, from the metadata of the first object."""
    config = root.get("config") or root.get("model_config", {}).get("config")
    if not config and (config is None or version < (2, 11)):
        config = {WITHOUT_CONFIG: True}
    shape = _as_in_hdf5(root.get("build_input_shape"))
    found: dict[str, Any] = _as_in_hdf5({"class_name": root["class_name"], "config": config})
    if root["class_name"] == "Sequential" and shape:
        if all(entry["class_name"] != "InputLayer" for entry in config.get("layers", ())):
            found["config"].setdefault("build_input_shape", shape)
    elif shape and "layers" not in config:
        found["build_config"] = {"input_shape": shape}
    return found


def _without_file_names(config: Any) -> None:
    """Take out the paths of vocabularies' files. The SavedModel has a copy of each."""
    if isinstance(config, dict) and isinstance(config.get("vocabulary"), str):
        config["vocabulary"] = None
    if isinstance(config, dict | list):
        for item in config.values() if isinstance(config, dict) else config:
            _without_file_names(item)


def _lookup_tables(nodes: list[Trackable]) -> list[int]:
    """The numbers of the lookup layers' tables that the checkpoint does not hold."""
    tables = {node.children.get(name) for node in nodes for name in ("lookup_table", "_table")}
    return [
        number
        for number, node in enumerate(nodes)
        if node in tables and node.table is None and "_initialize" in node.children
    ]


def read(parts: Parts) -> KerasContent:
    """A SavedModel. One that was exported for serving has weights alone."""
    graph, name = _Graph(parts), parts.name
    arrays = bundle.read(parts, "variables/variables", name)
    if (file := parts.find("keras_metadata.pb")) is not None:
        listed = messages.parse("KerasMetadata", whole(file)).nodes
        texts = {node.node_id: node.metadata for node in listed}
    else:
        texts = graph.metadata()
    metadata = {n: limits.parse_json(text, name, "the metadata") for n, text in texts.items()}
    nodes = trackables.read(arrays)
    for number in _lookup_tables(nodes):
        nodes[number].table = graph.table(number)
    for number, node in enumerate(nodes):
        node.name = str(metadata.get(number, {}).get("name") or "")
    tracked = trackables.weights(nodes, arrays)
    stored = KerasContent(name, backend="tensorflow", tracked=tracked, kind=SAVED_MODEL)
    if "class_name" in (root := metadata.get(0, {})):
        stored.keras = str(root.get("keras_version") or "2.2.4-tf")
        stored.config = _model_config(root, stored.version)
        stored.training = _as_in_hdf5(root.get("training_config"))
        _without_file_names(stored.config)
    return stored
