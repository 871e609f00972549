"""Find what would make stock Keras predict otherwise from a classic HDF5 file, with no error."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from kerchive.architecture import stock_trials
from kerchive.display import printable
from kerchive.frameworks.kinds import Role
from kerchive.introspection import named_parts, origins
from kerchive.introspection.assignments import closure_of, functions_in
from kerchive.introspection.mentions import Mentions
from kerchive.snapshot import dtypes, paths
from kerchive.snapshot.manifest import Manifest
from kerchive.snapshot.records import Instance, Record
from kerchive.snapshot.values import array_paths
from kerchive.state import live_codec
from kerchive.state.walk import StateNode, Walk

_READABLE_DTYPES = {name for name in dtypes.NUMERIC if "float8" not in name and "int4" not in name}
_NOT_FOR_PREDICTING = (
    *("__init__", "get_config", "from_config", "compile", "fit", "evaluate"),
    *("train_step", "test_step", "compute_loss", "compute_metrics", "metrics"),
)


class ConfigObstacles(NamedTuple):
    """Why stock Keras would build another model from the config, and why it would raise."""

    silent: str | None = None
    loud: str | None = None


def used_to_predict(walk: Walk, root: StateNode) -> list[StateNode]:
    """The nodes under `root`, without optimizers, metrics, losses and Keras's seeds."""
    found = {root: None}
    pending = [root]
    while pending:
        for edge, child in walk.children(pending.pop()):
            if child not in found and stock_trials.serves_predictions(walk.fw, edge):
                found[child] = None
                pending.append(child)
    return list(found)


def _label(node: StateNode) -> str:
    return printable(node.path) or "the model"


def _maker(walk: Walk, node: StateNode) -> StateNode | None:
    """The outermost layer whose constructor makes a node. A network's config lists its layers."""
    layers = (n for n in node.lineage() if n.role is Role.LAYER)
    makers = [layer for layer in layers if not walk.fw.graphs.is_network(layer.obj)]
    return makers[-1] if makers else None


def to_weights(walk: Walk, manifest: Manifest, inside: list[StateNode]) -> str | None:
    """Why a new model would predict otherwise once it has this one's weights, if it would."""
    fw, root = walk.fw, inside[0]
    if not root.obj.built:
        return "the model is not built"
    layers, own = fw.stock.weights(root.obj)
    top_level = {id(layer) for layer, _ in layers}
    listed = {walk.find(w) for w in (*own, *(w for _, weights in layers for w in weights))}
    if None in listed:
        return "one of the model's weights is not a variable"
    made_again = set[StateNode]()
    read = functools.cache(lambda: _read_to_predict(walk, inside))
    for node in inside:
        if node.role is Role.LAYER:
            depth = 0 if node is root else 1 if id(node.obj) in top_level else 2
            obstacle = fw.stock.obstacle(node.obj, depth)
        elif node in listed:
            obstacle = _in_weight(manifest, node)
        elif node.is_accessor and node.path.endswith(("@own_variables", "@assets", "@get_state")):
            obstacle = "is saved by the class's own method"
        elif _is_outside_weights(walk, manifest, node, read):
            maker = _maker(walk, node)
            if maker is not None and (maker in made_again or stock_trials.run(fw, maker.obj).state):
                made_again.add(maker)
                continue
            obstacle = "is state outside the weights, which a new layer would not have"
        else:
            continue
        if obstacle:
            return f"{_label(node)} {obstacle}"
    return None


def _in_weight(manifest: Manifest, node: StateNode) -> str | None:
    if paths.is_unnamed(node.path) and not manifest.state.variables[node.path]:
        return "is a leftover weight, which a new model would not have"
    if manifest.tensors[node.path].dtype not in _READABLE_DTYPES:
        return "has a dtype that it does not read"
    return None


def _is_outside_weights(
    walk: Walk, manifest: Manifest, node: StateNode, read: Callable[[], Mentions]
) -> bool:
    """Whether a node that is not among the weights is a variable, or has arrays that are `read`."""
    if node.role is Role.VARIABLE:
        owner = next(n for n in node.lineage() if n.role is Role.LAYER)
        return not stock_trials.is_recurrent_state(walk.fw, owner.obj, node.obj)
    if not node.path.endswith(paths.ATTRIBUTES) or node.parent is None:
        return False
    arrays = array_paths(manifest.state.values.get(node.path))
    if not any(manifest.tensors[path].shape for path in arrays):
        return False
    names = (n for n, value in node.obj.get().items() if live_codec.has_arrays(walk.fw, value))
    return any(read().may_read(type(node.parent.obj), name) for name in names)


def _read_to_predict(walk: Walk, inside: list[StateNode]) -> Mentions:
    """What the user's code may read as the model predicts, unlike an agent's replay buffer."""
    objects, classes, entries = walk.fw.objects, set[type](), list[Any]()
    for node in inside:
        facts = objects.facts(type(node.obj))
        held = vars(node.obj).values() if node.role is Role.LAYER else [node.obj]
        entries += (x for x in held if isinstance(x, types.FunctionType | types.MethodType))
        classes.update(facts.user_classes)
        members = (item for cls in facts.user_classes for item in vars(cls).items())
        for name, member in members:
            # Keras calls the methods that override its own.
            if hasattr(facts.base, name) and name not in _NOT_FOR_PREDICTING:
                entries += functions_in(member)
    return Mentions([], entries, classes)


def to_config(walk: Walk, records: list[Record], inside: list[StateNode]) -> ConfigObstacles:
    """What stands in the way of the model that stock Keras builds from its own config.

    Where a layer's config may not say everything, a layer is made from it and compared.
    """
    fw, root = walk.fw, inside[0]
    instances = (record for record in records if isinstance(record, Instance))
    unconfigured = {r.place for r in instances if r.way == "attributes" and r.cls != r.base}
    loud = None if fw.graphs.is_network(root.obj) else "the model is a subclass"
    doubted: dict[StateNode, None] = {}
    for node in inside:
        is_layer = node.role is Role.LAYER
        if is_layer and fw.graphs.is_network(node.obj) and (obstacle := _in_network(walk, node)):
            return ConfigObstacles(f"{_label(node)} {obstacle}")
        if is_layer and any(map(_holds_unused_data, vars(node.obj).values())):
            return ConfigObstacles(f"{_label(node)} has a function that holds data it does not use")
        if node.path in unconfigured or (is_layer and _has_changed_weights(walk, node)):
            maker = _maker(walk, node)
            if maker is None or maker is root:
                return ConfigObstacles(loud or f"{_label(node)} is not rebuilt from a config")
            doubted[maker] = None
    for maker in doubted:
        outcome = stock_trials.run(fw, maker.obj)
        if not (outcome.state and outcome.settings):
            return ConfigObstacles(f"its config would not give {_label(maker)} as it is")
        if not outcome.is_from_config:
            loud = loud or f"it cannot make {_label(maker)} from a config"
    return ConfigObstacles(loud=loud)


def _holds_unused_data(function: Any) -> bool:
    """Whether a function has more in its closure and defaults than a save takes along.

    Keras would write all of it into the config, and it may be private.
    """
    if not isinstance(function, types.FunctionType) or origins.is_framework(
        function.__module__ or ""
    ):
        return False
    named = named_parts.of(function)
    kept = [named[name] for name in closure_of(function)] + [
        *named_parts.defaults(function).values()
    ]
    whole = (*closure_of(function).values(), *(function.__defaults__ or ()))
    return any(part is not value for part, value in zip(kept, whole, strict=False))


def _has_changed_weights(walk: Walk, node: StateNode) -> bool:
    """Whether a layer's weights may have other types, or another order, than a new layer's."""
    fw, layer = walk.fw, node.obj
    if getattr(layer, "quantization_mode", None) or getattr(layer, "lora_enabled", False):
        return True
    # Stock Keras matches weights by an order that depends on these flags, and keeps only a layer's.
    if not layer.trainable:
        return False
    if not all(map(fw.variables.is_trainable, fw.objects.tracked(layer)["trainable"])):
        return True
    parts = (child for _, child in walk.children(node) if child.role is Role.LAYER)
    return not fw.graphs.is_network(layer) and not all(part.obj.trainable for part in parts)


def _in_network(walk: Walk, node: StateNode) -> str | None:
    if walk.fw.graphs.graph(node.obj) is None:
        return "has no graph yet"
    children = [child for _, child in walk.children(node) if child.role is Role.LAYER]
    if node.parent is not None and any(child.parent is not node for child in children):
        top = node.path.partition("/")[0]
        if any(c.parent is not node and paths.is_within(c.path, top) for c in children):
            return "shares a layer with a model around it"
    return None
