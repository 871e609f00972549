"""A checkpoint's object graph, which says what attribute of what object each tensor was."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from kerchive.legacy.readers.stored import NamedArray
from kerchive.legacy.readers.tensorflow import messages
from kerchive.legacy.readers.tracked import Trackable, TrackedWeights
from kerchive.snapshot import paths
from kerchive.snapshot.tensors import AnyArray

_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
# What Keras and TensorFlow hang on an object while they save it. These lead to its weights again.
_ADDED = {"keras_api", "variables", "trainable_variables", "non_trainable_variables", "layers"}
_ADDED |= {"root", "signatures", "save_counter", "metrics"}
# State that Keras 3 has in another form, and that starts anew: generators, and `adapt`'s counts.
_NOT_CARRIED = {"_rng", "_random_generator", "token_counts", "token_document_counts"}
_NOT_CARRIED |= {"num_documents"}
_NO_WEIGHTS = ("optimizer", "idf_weights", "tf_idf_weights", "_tf_idf_weights")
_OF_METRICS = {"true_positives", "false_positives", "true_negatives", "false_negatives", "total_cm"}


def read(arrays: Mapping[str, AnyArray]) -> list[Trackable]:
    """The objects by their numbers, with the root first."""
    if _GRAPH_KEY not in arrays:
        return _by_names(arrays)
    stored = messages.parse("TrackableGraph", np.asarray(arrays[_GRAPH_KEY]).item()).nodes
    nodes = [Trackable() for _ in stored]
    for node, message in zip(nodes, stored, strict=True):
        node.children = {edge.local_name: nodes[edge.node_id] for edge in message.children}
        for slot in message.slot_variables:
            by_variable = node.slots.setdefault(slot.slot_name, {})
            by_variable[nodes[slot.original_variable_node_id]] = nodes[slot.slot_variable_node_id]
        for attribute in message.attributes:
            _fill(node, attribute, arrays)
    return nodes


def _by_names(arrays: Mapping[str, AnyArray]) -> list[Trackable]:
    """The objects that names such as `dense/kernel` stand for. TensorFlow 1 has no graph."""
    nodes = [Trackable()]
    for key, array in arrays.items():
        node = nodes[0]
        for name in key.split("/"):
            if name not in node.children:
                nodes.append(node.children.setdefault(name, Trackable()))
            node = node.children[name]
        node.variable = NamedArray(key, array)
    return nodes


def _fill(node: Trackable, attribute: Any, arrays: Mapping[str, AnyArray]) -> None:
    key = attribute.checkpoint_key
    if attribute.name == "VARIABLE_VALUE" and key in arrays:
        node.variable = NamedArray(attribute.full_name, arrays[key])
    elif f"{key}-keys" in arrays:
        node.table = np.asarray(arrays[f"{key}-keys"]), np.asarray(arrays[f"{key}-values"])


def _is_metric(node: Trackable) -> bool:
    names = node.children.keys()
    return {"total", "count"} <= names or not _OF_METRICS.isdisjoint(names)


def _prune(nodes: list[Trackable]) -> None:
    """Leave only the edges that lead to a model's own state, and note what each leads to."""
    parents = collections.defaultdict[Trackable, list[Trackable]](list)
    for node in nodes:
        added = node.children.get("keras_api")
        if added is not None and "states" in added.children:
            node.children["states"] = added.children["states"]
    for node in nodes:
        # A subclass may have a list of its own by one of those names, but not with `keras_api`.
        unwanted = _NOT_CARRIED | (_ADDED if "keras_api" in node.children else {"save_counter"})
        node.children = {
            name: child
            for name, child in node.children.items()
            if name not in unwanted and child is not node and not _is_metric(child)
        }
        for child in node.children.values():
            parents[child].append(node)
    with_tables = _above([node for node in nodes if node.table], parents)
    wanted = with_tables | _above([node for node in nodes if node.variable], parents)
    # A layer's place among those with weights does not depend on these.
    passed_over = {node.children.get(name) for node in nodes for name in _NO_WEIGHTS}
    through = {child: found for child, found in parents.items() if child not in passed_over}
    with_weights = _above([node for node in nodes if node.variable], through)
    for node in nodes:
        node.has_weights, node.has_tables = node in with_weights, node in with_tables
        node.children = {name: child for name, child in node.children.items() if child in wanted}


def _above(start: list[Trackable], parents: Mapping[Trackable, list[Trackable]]) -> set[Trackable]:
    """Some nodes, and all that lead to them."""
    found, pending = set(start), list(start)
    while pending:
        new = set(parents.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found


def weights(nodes: list[Trackable], arrays: Mapping[str, AnyArray]) -> TrackedWeights:
    """The weights of a checkpoint with these objects and tensors."""
    _prune(nodes)
    return TrackedWeights(nodes[0], _by_path(nodes[0], arrays))


def _by_path(root: Trackable, arrays: Mapping[str, AnyArray]) -> dict[str, AnyArray]:
    """All of a checkpoint's tensors, under paths like those that kerchive would give them."""
    places = root.paths()
    named = {path: node.variable.array for node, path in places.items() if node.variable}
    for node, path in places.items():
        for name, slots in node.slots.items():
            for owner, slot in slots.items():
                if owner in places and slot.variable is not None:
                    named[f"{path}/{paths.escape(name)}/{places[owner]}"] = slot.variable.array
    placed, taken = set(map(id, named.values())), set(named)
    for key, array in arrays.items():
        if id(array) not in placed and key != _GRAPH_KEY:
            steps = key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE").split("/")
            named[paths.unique("/".join(map(paths.escape, steps)), taken)] = array
    return named
