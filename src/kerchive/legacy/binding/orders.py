"""The order of a model's layers in a file from another generation of Keras.

Rewriting a Keras 2 graph for Keras 3 may change that order, so it is kept for as long as the model
lives: its weights may come in a later `restore`. That of a subclass follows from its attributes.
"""

import collections
import weakref
from typing import Any

from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.introspection import assignments
from kerchive.legacy.readers.stored import KerasContent, WeightTree

_ORDERS: weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()
_CLASSES: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
# How the stand-ins that change a graph appear in a tree, which Keras 3 must then have written.
_OF_STAND_INS = ("tensor_operation", "with_losses")


def remember(model: Any, layers: list[Any]) -> None:
    _ORDERS[model] = list(map(weakref.ref, layers))


def remember_class(layer: Any, name: str) -> None:
    """Note the class that a layer had in its file, where layers of one class are counted."""
    if name != type(layer).__name__:
        _CLASSES[layer] = name


def stored_class(layer: Any) -> str | None:
    """The class that a layer had in its file, if that was another."""
    return _CLASSES.get(layer)


def _has_stand_ins(tree: WeightTree) -> bool:
    children = tree.children.items()
    return any(name.startswith(_OF_STAND_INS) or _has_stand_ins(child) for name, child in children)


def may_follow_keras2(stored: KerasContent) -> bool:
    """Whether a file may list its weights in Keras 2's order. A `.weights.h5` does not say."""
    if stored.tree is None or stored.keras:
        return stored.version < (3,)
    return not _has_stand_ins(stored.tree)


def of(model: Any) -> list[Any] | None:
    """The model's layers in the config's order. None if it was not built from one."""
    return [layer() for layer in _ORDERS[model]] if model in _ORDERS else None


def _flattened(fw: Framework, value: Any, depth: int = 8) -> list[Any]:
    """What is in a value's containers, in the order of the Keras that `fw` is not."""
    if fw.objects.role(value) is not Role.CONTAINER or not depth:
        return [value]
    if isinstance(value, dict):
        # Keras 2 sorts a dict by its keys, and Keras 3 does not.
        is_sorted = fw.name == "keras3" and not isinstance(value, collections.OrderedDict)
        is_numbered = all(isinstance(key, int) for key in value)
        keys = sorted(value, key=None if is_numbered else str) if is_sorted else value
        value = [value[key] for key in keys]
    return [leaf for item in value for leaf in _flattened(fw, item, depth - 1)]


def in_other_keras(fw: Framework, layer: Any) -> list[Any]:
    """The layers under a subclass, as the same code lists them in the other generation of Keras."""
    children = fw.layers.children(layer)
    places = {id(child): number for number, child in enumerate(children)}
    attributes = fw.objects.user_attributes(layer)
    held = {
        name: [leaf for leaf in _flattened(fw, value) if id(leaf) in places]
        for name, value in attributes.items()
    }
    containers = [name for name in held if held[name] and id(attributes[name]) not in places]
    if not containers:
        return children
    direct = set(map(id, attributes.values()))

    def place(name: str) -> int:
        only_here = [leaf for leaf in held[name] if name in containers and id(leaf) not in direct]
        return min(places[id(leaf)] for leaf in only_here or held[name])

    names = sorted(filter(held.get, held), key=place)
    if fw.name == "keras3":
        # Keras 2 places a container where it was assigned, and Keras 3 where it was filled.
        classes = fw.objects.facts(type(layer)).user_classes
        assigned = assignments.order_of_setup(classes)
        for name in (name for name in containers if name in assigned):
            later = (
                n for n, other in enumerate(names) if assigned.get(other, -1) >= assigned[name]
            )
            position = next(later)
            names.remove(name)
            names.insert(position, name)
    listed = [*(leaf for name in names for leaf in held[name]), *children]
    return list({id(child): child for child in listed}.values())


def is_sure(fw: Framework, model: Any, layers: list[Any], *, is_keras2: bool) -> bool:
    """Whether some of a model's layers, all of one class, are surely in a file's order.

    Keras 3 lists a container's layers when they are put into it, and Keras 2 keeps no record of
    that moment. Generated names show in which order the layers were made.
    """
    if is_keras2 or fw.name == "keras3" or fw.graphs.is_network(model):
        return True
    wanted, values = set(map(id, layers)), fw.objects.user_attributes(model).values()
    holders = [value for value in values if not wanted.isdisjoint(map(id, _flattened(fw, value)))]
    if len(holders) < 2 or all(id(holder) in wanted for holder in holders):
        return True
    suffixes = (layer.name.rpartition("_")[2] for layer in layers)
    numbers = [int(suffix) if suffix.isdecimal() else 0 for suffix in suffixes]
    return all(map(fw.graphs.has_generated_name, layers)) and numbers == sorted(numbers)
