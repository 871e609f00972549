"""Decide what stock Keras may be shown: nothing that would give it other predictions."""

import json
import warnings
import weakref
from typing import Any

import msgspec
import xxhash

from kerchive.display import printable
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import StockView, dtypes, paths
from kerchive.snapshot.manifest import Manifest
from kerchive.snapshot.records import (
    Architecture,
    Code,
    Instance,
    Made,
    Part,
    Record,
    Symbol,
    Variable,
    reachable,
    values_of,
)
from kerchive.snapshot.values import array_paths
from kerchive.state.redaction import Redactor
from kerchive.state.walk import StateNode, Walk

_TOP_LEVEL = "top_level_model_weights"
_FOR_TRAINING = Role.OPTIMIZER, Role.METRIC
_READABLE_DTYPES = {name for name in dtypes.NUMERIC if "float8" not in name and "int4" not in name}
# By a live model's id: the digest of what a save read from it, and its config for stock Keras.
_last_configs: dict[int, tuple[bytes, str]] = {}


def view(walk: Walk, manifest: Manifest, redactor: Redactor) -> tuple[StockView | None, list[str]]:
    """What stock Keras is shown, if anything, and notes on what was left out of it."""
    fw, root = walk.fw, next(iter(walk))
    inside = _used_to_predict(walk, root)
    reason = _obstacle_in_layers(walk, root, inside) if root.obj.built else "the model is not built"
    if reason is None:
        layers, own = fw.layers.stock_weights(root.obj)
        weights = [*own, *(weight for _, members in layers for weight in members)]
        reason = _obstacle_in_weights(walk, manifest, inside, weights)
    if reason is not None:
        return None, [f"Stock Keras cannot open the file: {reason}."]

    def named(members: list[Any]) -> list[tuple[str, str]]:
        taken: set[str] = set()
        nodes = [node for node in map(walk.find, members) if node is not None]
        return [(paths.unique(node.path.rpartition("/")[2], taken), node.path) for node in nodes]

    names = {_TOP_LEVEL}
    groups = [
        (paths.unique(paths.escape(layer.name), names), named(members))
        for layer, members in layers
        if members
    ]
    config, reason = _model_config(walk, manifest, inside, groups)
    secrets = (text for texts in redactor.withheld.values() for text in texts)
    if config is not None and any(json.dumps(_as_text(text)) in config for text in secrets):
        config, reason = None, "its config holds a credential"
    notes = [f"Stock Keras can load the weights, but not the model: {reason}."] if reason else []
    return StockView(fw.version, fw.backend, groups, named(own), config), notes


def _as_text(secret: str | bytes) -> str:
    return secret if isinstance(secret, str) else secret.decode(errors="replace")


def _model_config(
    walk: Walk, manifest: Manifest, inside: list[StateNode], groups: object
) -> tuple[str | None, str | None]:
    """The config from which stock Keras rebuilds the model, or else why it would not.

    The last save's serves again only if all that it was made from has just been read, and is the
    same: the records hold each layer's config and the graph, and the state has the rest.
    """
    fw, model, architecture = walk.fw, inside[0].obj, manifest.architecture
    if architecture is None:
        return None, "the architecture was not stored"
    state = manifest.state
    described = architecture, state.layers, state.variables, state.links, groups
    read = xxhash.xxh3_128_digest(msgspec.json.encode(described))
    last_read, config = _last_configs.get(id(model), (None, None))
    if read == last_read:
        return config, None
    records = list(reachable(architecture.records, [architecture.root], compiled=False).values())
    if reason := _obstacle_in_records(architecture, records) or _obstacle_in_configs(walk, inside):
        return None, reason
    try:
        with warnings.catch_warnings(action="ignore"):
            config = fw.configs.stock(model)
    except Exception as error:
        return None, f"it cannot describe the model ({type(error).__name__})"
    if _say_everything(records, inside):
        if id(model) not in _last_configs:
            weakref.finalize(model, _last_configs.pop, id(model), None)
        _last_configs[id(model)] = read, config
    return config, None


def _say_everything(records: list[Record], inside: list[StateNode]) -> bool:
    """Whether the records leave nothing of stock Keras's config open.

    They do not show what the user's code does, an array's values or a vocabulary.
    """
    for record in records:
        if isinstance(record, Symbol) and record.module.partition(".")[0] != "keras":
            return False
        if isinstance(record, Instance) and record.attached and record.attached.attributes:
            return False
    values = (value for record in records for value in values_of(record, compiled=False))
    return not array_paths(*values) and not any(node.is_accessor for node in inside)


def _used_to_predict(walk: Walk, root: StateNode) -> list[StateNode]:
    """The nodes under `root`, without optimizers, metrics, losses and Keras's seeds."""
    found = {root: None}
    pending = [root]
    while pending:
        for edge, child in walk.children(pending.pop()):
            if child in found or child.role in _FOR_TRAINING or edge.name == paths.LOSS:
                continue
            if child.role is not Role.HOLDER or not walk.fw.objects.is_keras(type(child.obj)):
                found[child] = None
                pending.append(child)
    return list(found)


def _label(node: StateNode) -> str:
    return printable(node.path) or "the model"


def _obstacle_in_layers(walk: Walk, root: StateNode, inside: list[StateNode]) -> str | None:
    """Why stock Keras would not bring one of the layers back exactly, if it would not."""
    top_level = {id(layer) for layer in root.obj.layers}
    for node in inside:
        if node.role is Role.LAYER:
            depth = 0
            if node is not root:
                depth = 1 if id(node.obj) in top_level else 2
            if obstacle := walk.fw.layers.stock_obstacle(node.obj, depth):
                return f"{_label(node)} {obstacle}"
    return None


def _obstacle_in_weights(
    walk: Walk, manifest: Manifest, inside: list[StateNode], weights: list[Any]
) -> str | None:
    """Why `weights` is not all of the state that predictions use, if it is not."""
    listed = {walk.find(weight) for weight in weights}
    if None in listed:
        return "one of the model's weights is not a variable"
    for node in inside:
        if node.role is Role.VARIABLE:
            if node not in listed:
                return f"{_label(node)} is not among the model's weights"
            if paths.is_unnamed(node.path) and not manifest.state.variables[node.path]:
                return f"{_label(node)} is a leftover weight, which a new model would not have"
            if manifest.tensors[node.path].dtype not in _READABLE_DTYPES:
                return f"{_label(node)} has a dtype that it does not read"
        elif node.path.endswith(paths.ATTRIBUTES):
            arrays = array_paths(manifest.state.values.get(node.path))
            if any(manifest.tensors[path].shape for path in arrays):
                return f"{_label(node)} holds arrays that are not weights"
        elif node.is_accessor and node.path.endswith(("@own_variables", "@assets", "@get_state")):
            return f"{_label(node)} is saved by the class's own method"
    return None


def _obstacle_in_records(architecture: Architecture, records: list[Record]) -> str | None:
    """Why a config cannot say what one of these records does, if it cannot."""
    for record in records:
        if isinstance(record, Code) or (
            isinstance(record, Made) and not record.maker.startswith(("tf.", "input"))
        ):
            return "it holds a function that has no name to load it by"
        if isinstance(record, Symbol) and "<" in record.name and record.code is not None:
            return f"{printable(record.name)} has no name to load it by"
        if isinstance(record, Part | Variable):
            return "its layers share state in a way that a config cannot say"
        if (
            isinstance(record, Instance)
            and record.way == "attributes"
            and record.cls != record.base
        ):
            name = getattr(architecture.records[record.cls], "name", "a class")
            return f"{printable(name)} is not rebuilt from a config"
    return None


def _obstacle_in_configs(walk: Walk, inside: list[StateNode]) -> str | None:
    """Why stock Keras would not rebuild one of the layers from its config, if it would not."""
    for node in inside:
        if node.role is Role.LAYER and (reason := _obstacle_in_layer_config(walk, node)):
            return f"{_label(node)} {reason}"
    return None


def _obstacle_in_layer_config(walk: Walk, node: StateNode) -> str | None:
    """Why stock Keras would not rebuild one layer from its config, if it would not."""
    fw, layer = walk.fw, node.obj
    own = fw.objects.tracked(layer)["trainable"]
    # Stock Keras matches weights by an order that depends on these flags, and keeps only a layer's.
    if layer.trainable and not all(map(fw.variables.is_trainable, own)):
        return "has a frozen variable"
    children = [child for _, child in walk.children(node) if child.role is Role.LAYER]
    if not fw.graphs.is_network(layer):
        if layer.trainable and not all(child.obj.trainable for child in children):
            return "has a frozen part"
        if fw.objects.is_model(layer) and node.parent is None:
            return "is a subclass, which it would not build"
        return None
    graph = fw.graphs.graph(layer)
    if graph is None:
        return "has no graph yet"
    if any(map(fw.graphs.breaks_stock_config, graph.calls)):
        return "has an operation whose arguments it cannot read back"
    if node.parent is not None and any(child.parent is not node for child in children):
        top = node.path.partition("/")[0]
        if any(c.parent is not node and paths.is_within(c.path, top) for c in children):
            return "shares a layer with a model around it"
    return None
