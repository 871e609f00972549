"""An optimizer's state in a TensorFlow checkpoint, listed as Keras's own files list it."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from kerchive.errors import UsageError
from kerchive.legacy.binding import optimizers
from kerchive.legacy.binding.binder import Binder
from kerchive.legacy.binding.optimizers import Order
from kerchive.legacy.readers import optimizers as tables
from kerchive.legacy.readers.stored import NamedArray
from kerchive.legacy.readers.tracked import Trackable
from kerchive.snapshot import paths

# The live variable of each stored one.
Placed = Mapping[Trackable, Any]


def _own(node: Trackable, *names: str) -> list[NamedArray]:
    """Those of these attributes that an optimizer has as variables."""
    found = (node.children[name].variable for name in names if name in node.children)
    return list(filter(None, found))


def _list_of(node: Trackable) -> list[NamedArray]:
    """The variables of an optimizer of the new kind, which begin with the count of steps."""
    listed = node.children.get("_variables", Trackable())
    return _own(listed, *sorted(listed.children, key=int)) or _own(node, "_iterations")


def _trained(node: Trackable, placed: Placed) -> list[Trackable]:
    """The stored variables that an optimizer has slots for. Empty if that is not clear."""
    if node.slots:
        return list(dict.fromkeys(v for by_variable in node.slots.values() for v in by_variable))
    by_name = collections.defaultdict(list)
    for stored in placed:
        by_name[stored.variable and stored.variable.name].append(stored)
    # The new kind has only names, such as "Adam/m/dense/kernel".
    owners = [
        by_name[weight.name.split("/", 2)[-1]]
        for weight in _list_of(node)[1:]
        if "/" in weight.name
    ]
    if any(len(found) != 1 for found in owners):
        return []
    return list(dict.fromkeys(found[0] for found in owners))


def _order(binder: Binder, variables: list[Any]) -> Order:
    return Order(list(map(binder.path_of, variables)), [tuple(v.shape) for v in variables])


def _of_old_kind(
    binder: Binder, node: Trackable, optimizer: Any, placed: Placed
) -> tuple[list[NamedArray], list[Order]]:
    """The weights of an optimizer of the old kind, slot by slot, and their variables' order."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    cls, config, trained = type(inner).__name__, inner.get_config(), _trained(node, placed)
    names = list(tables.slot_names(cls, config).values()) if tables.is_known(cls) else []
    weights = _own(node, "iter")
    if set(names) != node.slots.keys() or not placed.keys() >= set(trained):
        by_slot = (node.slots[name] for name in sorted(node.slots, key=[*names, *node.slots].index))
        slots = (slot.variable for found in by_slot for slot in found.values())
        # With no order that fits, they are reported.
        return [*weights, *filter(None, slots)], []
    if optimizer is getattr(binder.roots[""], "optimizer", None):
        # It made no slots for a variable that had no gradient.
        live = set(map(id, binder.roots[""].trainable_variables))
        trained += (n for n, v in placed.items() if id(v) in live and n not in node.slots[names[0]])
    for name in names:
        start = config.get("initial_accumulator_value", 0) if name == "accumulator" else 0
        for owner in trained:
            assert owner.variable is not None
            like, slot = owner.variable.array, node.slots[name].get(owner, Trackable()).variable
            weights.append(slot or NamedArray(name, np.full(like.shape, start, like.dtype)))
    return weights, [_order(binder, [placed[owner] for owner in trained])]


def _bind_one(binder: Binder, node: Trackable, optimizer: Any, placed: Placed) -> None:
    is_new = "_iterations" in node.children
    if is_new:
        weights, trained = _list_of(node), _trained(node, placed)
        orders = [_order(binder, [placed[owner] for owner in trained])] if trained else []
    elif node.slots:
        weights, orders = _of_old_kind(binder, node, optimizer, placed)
    else:
        weights, orders = _own(node, "iter"), []
    optimizers.bind_listed(binder, optimizer, weights, orders, is_new=is_new)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    rate_path = f"{binder.path_of(inner)}/learning_rate"
    is_bound = f"{binder.path_of(inner)}/iterations" in binder.arrays
    if is_bound and any(live.path == rate_path for live in binder.walk):
        for rate in _own(node, "learning_rate", "_learning_rate"):
            binder.put_at(rate_path, rate.array)


def bind(
    binder: Binder,
    root: Trackable,
    model: Trackable,
    paired: list[tuple[Trackable, Any]],
    placed: Placed,
) -> None:
    """Bind the optimizers that the model has as attributes, or the one that was saved beside it."""
    for node, optimizer in paired:
        _bind_one(binder, node, optimizer, placed)
    done = {node for node, _ in paired}
    for node, path in model.paths().items():
        if node.is_optimizer and node not in done:
            optimizers.add_unmatched(binder, path, node.weights())
    live = getattr(binder.roots[""], "optimizer", None)
    if live is None or any(optimizer is live for _, optimizer in paired):
        return
    beside = [node for node in root.children.values() if node.is_optimizer and node not in done]
    if len(beside) > 1:
        beside = [node for node in beside if placed.keys() & _trained(node, placed)]
    if len(beside) == 1:
        _bind_one(binder, beside[0], live, placed)


def bind_alone(binder: Binder, root: Trackable) -> None:
    """Bind the file's one optimizer to one that has no model. Its slots go by position."""
    found = [node for node in root.paths() if node.is_optimizer]
    if len(found) != 1 or found[0].slots:
        raise UsageError(
            f"{binder.stored.name} has no optimizer whose state can be placed without its model. "
            "Compile the model with the optimizer, and pass the model to restore()."
        )
    _bind_one(binder, found[0], binder.roots[paths.OPTIMIZER], {})
