"""Decide what stock Keras may be shown: nothing that would give it other predictions."""

import warnings
from typing import Any

from kerchive.capture.state.walk import StateNode, Walk
from kerchive.display import printable
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import StockView, dtypes, paths
from kerchive.snapshot.manifest import Manifest
from kerchive.snapshot.records import Code, Instance, Made, Part, Symbol, Variable, reachable
from kerchive.snapshot.values import array_paths

_TOP_LEVEL = "top_level_model_weights"
_READABLE_DTYPES = {name for name in dtypes.NUMERIC if "float8" not in name and "int4" not in name}


def view(walk: Walk, manifest: Manifest) -> tuple[StockView | None, list[str]]:
    """The view, and notes on what was left out of it."""
    fw, root = walk.fw, next(iter(walk))
    inside = _used_to_predict(walk, root)
    reason = "the model is not built" if not root.obj.built else _against_layers(walk, root, inside)
    if reason is None:
        layers, own = fw.layers.stock_weights(root.obj)
        weights = [*own, *(weight for _, members in layers for weight in members)]
        reason = _against_weights(walk, manifest, inside, weights)
    if reason is not None:
        return None, [f"Stock Keras cannot open the file: {reason}."]

    def named(members: list[Any]) -> list[tuple[str, str]]:
        taken: set[str] = set()
        places = [place for place in map(walk.find, members) if place is not None]
        return [(paths.unique(p.path.rpartition("/")[2], taken), p.path) for p in places]

    names = {_TOP_LEVEL}
    groups = [
        (paths.unique(paths.escape(layer.name), names), named(members))
        for layer, members in layers
        if members
    ]
    config, reason = None, _against_config(walk, manifest, inside)
    if reason is None:
        try:
            with warnings.catch_warnings(action="ignore"):
                config = fw.configs.stock(root.obj)
        except Exception as error:
            reason = f"it cannot describe the model ({type(error).__name__})"
    notes = [f"Stock Keras can load the weights, but not the model: {reason}."] if reason else []
    return StockView(fw.version, fw.backend, groups, named(own), config), notes


def _used_to_predict(walk: Walk, root: StateNode) -> list[StateNode]:
    found = {root: None}
    pending = [root]
    while pending:
        for edge, child in walk.children(pending.pop()):
            is_keras_seed = child.role is Role.HOLDER and walk.fw.objects.is_keras(type(child.obj))
            for_training = child.role in (Role.OPTIMIZER, Role.METRIC) or edge.name == paths.LOSS
            if child not in found and not for_training and not is_keras_seed:
                found[child] = None
                pending.append(child)
    return list(found)


def _label(place: StateNode) -> str:
    return printable(place.path) or "the model"


def _against_layers(walk: Walk, root: StateNode, inside: list[StateNode]) -> str | None:
    top_level = {id(layer) for layer in root.obj.layers}
    for place in inside:
        if place.role is Role.LAYER:
            depth = 0 if place is root else 1 if id(place.obj) in top_level else 2
            if obstacle := walk.fw.layers.stock_obstacle(place.obj, depth):
                return f"{_label(place)} {obstacle}"
    return None


def _against_weights(
    walk: Walk, manifest: Manifest, inside: list[StateNode], weights: list[Any]
) -> str | None:
    listed = {walk.find(weight) for weight in weights}
    if None in listed:
        return "one of the model's weights is not a variable"
    for place in inside:
        if place.role is Role.VARIABLE:
            if place not in listed:
                return f"{_label(place)} is not among the model's weights"
            if paths.is_unnamed(place.path) and not manifest.state.variables[place.path]:
                return f"{_label(place)} is a leftover weight, which a new model would not have"
            if manifest.tensors[place.path].dtype not in _READABLE_DTYPES:
                return f"{_label(place)} has a dtype that it does not read"
        elif place.path.endswith(paths.ATTRIBUTES):
            arrays = array_paths(manifest.state.values.get(place.path))
            if any(manifest.tensors[path].shape for path in arrays):
                return f"{_label(place)} holds arrays that are not weights"
        elif place.is_cell and place.path.endswith(("@own_variables", "@assets", "@get_state")):
            return f"{_label(place)} is saved by the class's own method"
    return None


def _against_config(walk: Walk, manifest: Manifest, inside: list[StateNode]) -> str | None:
    if manifest.architecture is None:
        return "the architecture was not stored"
    records = manifest.architecture.records
    for record in reachable(records, [manifest.architecture.root], compiled=False).values():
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
            name = getattr(records[record.cls], "name", "a class")
            return f"{printable(name)} is not rebuilt from a config"
    for place in inside:
        if place.role is Role.LAYER and (reason := _against_layer_config(walk, place)):
            return f"{_label(place)} {reason}"
    return None


def _against_layer_config(walk: Walk, place: StateNode) -> str | None:
    fw, layer = walk.fw, place.obj
    own = fw.objects.tracked(layer)["trainable"]
    # Stock Keras matches weights by an order that depends on these flags, and keeps only a layer's.
    if layer.trainable and not all(map(fw.variables.is_trainable, own)):
        return "has a frozen variable"
    children = [child for _, child in walk.children(place) if child.role is Role.LAYER]
    if not fw.graphs.is_network(layer):
        if layer.trainable and not all(child.obj.trainable for child in children):
            return "has a frozen part"
        if fw.objects.is_model(layer) and place.parent is None:
            return "is a subclass, which it would not build"
        return None
    graph = fw.graphs.graph(layer)
    if graph is None:
        return "has no graph yet"
    if any(map(fw.graphs.breaks_stock_config, graph.calls)):
        return "has an operation whose arguments it cannot read back"
    if place.parent is not None and any(child.parent is not place for child in children):
        top = place.path.partition("/")[0]
        if any(c.parent is not place and paths.is_within(c.path, top) for c in children):
            return "shares a layer with a model around it"
    return None
