"""The order of a model's layers in the Keras 2 config that it was built from.

Rewriting its graph for Keras 3 may change that order, and Keras 2's files list weights by it. It is
kept for as long as the model lives, since its weights may come in a later `restore`.
"""

import weakref
from typing import Any

from kerchive.formats.keras.stored import KerasContent, WeightTree

_ORDERS: weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()
# How the stand-ins that change a graph appear in a tree, which Keras 3 must then have written.
_OF_STAND_INS = ("tensor_operation", "with_losses")


def remember(model: Any, layers: list[Any]) -> None:
    _ORDERS[model] = list(map(weakref.ref, layers))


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
