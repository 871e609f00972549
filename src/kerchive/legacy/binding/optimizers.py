"""An old optimizer's state, which files list by position alone."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kerchive.frameworks.kinds import Role
from kerchive.legacy.binding.binder import Binder
from kerchive.legacy.binding.classic import BoundGroup
from kerchive.legacy.config import compiling
from kerchive.legacy.readers import optimizers as tables
from kerchive.legacy.readers.stored import NamedArray, WeightTree
from kerchive.snapshot import paths
from kerchive.snapshot.manifest import OptimizerInfo
from kerchive.snapshot.tensors import AnyArray
from kerchive.state import slots
from kerchive.state.walk import Walk

Arrays = list[AnyArray]

_TWIN = "@twin"
# What the optimizer has from its config, or starts anew.
_SETTINGS = {"learning_rate", "current_learning_rate", "hyper", "u_product", "m_cache"}
_SETTINGS |= {"step_counter", "dynamic_scale", "loss_scale", "iterations"}


class Order(NamedTuple):
    """One way in which an optimizer may have listed the variables that it trains."""

    # The variables' paths and their stored shapes. None if they are not known.
    variables: Sequence[str | None] | None = None
    shapes: list[tuple[Any, ...]] | None = None
    # Turns a slot's stored arrays into those of the variables.
    convert: Callable[[Arrays], Arrays] = list


def add_unmatched(binder: Binder, path: str, weights: list[NamedArray], what: str = "") -> None:
    if weights and (what or not binder.is_loading):
        binder.state.optimizers[path] = OptimizerInfo(what or "Optimizer")
        binder.add_unmatched(path, weights)


def _model_of(binder: Binder, optimizer: Any) -> Any:
    node = binder.walk.find(optimizer)
    model: Any = node.parent.obj if node and node.parent else None
    return model if binder.fw.objects.is_model(model) and model.optimizer is optimizer else None


def _by_twin(binder: Binder, optimizer: Any, arrays: Arrays) -> bool:
    """Bind a Keras 3 optimizer, by the order of the variables in a new one. False if it fails."""
    fw, path, model = binder.fw, binder.path_of(optimizer), _model_of(binder, optimizer)
    twin = type(optimizer).from_config(optimizer.get_config())
    # One without slots has as many variables once it is built, so only its count of steps tells.
    if model is not None and (len(twin.variables) != len(arrays) or np.any(arrays[0])):
        fw.optimizers.build(twin, list(model.trainable_variables))
    if [tuple(v.shape) for v in twin.variables] != [array.shape for array in arrays]:
        return False
    walk = Walk(fw).visit(binder.roots).visit({_TWIN: twin})

    def moved(found: str | None) -> Any:
        return found and path + found.removeprefix(_TWIN)

    for node in walk.having(Role.OPTIMIZER):
        if node.path.startswith(_TWIN):
            info = binder.state.optimizers[moved(node.path)] = slots.describe(walk, node)
            info.slots = {name: list(map(moved, found)) for name, found in info.slots.items()}
    for variable, array in zip(twin.variables, arrays, strict=True):
        binder.put_at(moved(getattr(walk.find(variable), "path", None)), array)
    return True


def _listed(binder: Binder, layer: Any, *, is_keras2: bool) -> list[Any]:
    """A layer's variables, in the order of the Keras that wrote the file. Some come twice."""
    parts = binder.layers_of(layer, is_keras2=is_keras2)
    inner = [variable for part in parts for variable in _listed(binder, part, is_keras2=is_keras2)]
    own = binder.fw.objects.tracked(layer).get("trainable", [])
    is_own_last = is_keras2 and binder.fw.objects.is_model(layer)
    return (inner + own if is_own_last else own + inner) + list(layer.trainable_variables)


def _live_order(binder: Binder, optimizer: Any, *, is_keras2: bool) -> Order:
    if (model := _model_of(binder, optimizer)) is None:
        return Order()
    variables = binder.variables_of(model.trainable_variables)
    if is_keras2 != (binder.fw.name == "keras2"):
        trained = set(map(id, variables))
        listed = _listed(binder, model, is_keras2=is_keras2)
        variables = binder.variables_of(v for v in listed if id(v) in trained)
    return Order(list(map(binder.path_of, variables)), [tuple(v.shape) for v in variables])


def _stored_order(placed: list[BoundGroup], *, frozen_too: bool, by_name: bool) -> Order:
    sources, seen = [], set()
    members: list[tuple[int, int, NamedArray]] = []
    for number, (weights, found) in enumerate(placed):
        for source in found:
            target = source.target
            if target.path not in seen and (
                target.is_trainable or (frozen_too and target.could_train)
            ):
                seen.add(target.path)
                sources.append((number, source))
                members += ((number, index, weights[index]) for index in source.indices)
    members.sort(key=lambda member: member[2].name if by_name else member[:2])

    def convert(arrays: Arrays) -> Arrays:
        at = {member[:2]: array for member, array in zip(members, arrays, strict=True)}
        return [s.made_of([at[number, index] for index in s.indices]) for number, s in sources]

    shapes = [weight.array.shape for _, _, weight in members]
    return Order([s.target.path for _, s in sources], shapes, convert)


def _with_unused_slots(
    weights: list[NamedArray], placed: list[BoundGroup], config: Mapping[str, Any]
) -> list[NamedArray]:
    """An optimizer's weights by their names, with new slots for variables that had no gradient.

    An optimizer of the old kind made none for those. Where names do not say, nothing changes.
    """
    trained = {
        source.target.path: group.weights[source.indices[0]]
        for group in placed
        for source in sorted(group.sources, key=lambda source: source.indices)
        if source.target.is_trainable
    }
    variables = {name.removesuffix(":0"): array for name, array in trained.values()}
    # Such as "Adam/dense/kernel/m:0", with "training/" before it in TensorFlow 2.0 and 2.1.
    named = [re.fullmatch(r"(?:training\w*/)?[^/]+/(.+)/(\w+):0", w.name) for w in weights]
    slots = {(n[2], n[1]): w for n, w in zip(named, weights, strict=True) if n}
    numbers = [w for n, w in zip(named, weights, strict=True) if not n]
    is_clear = len(variables) == len(trained) and len(slots) + len(numbers) == len(weights)
    if not (is_clear and slots and all(name in variables for _, name in slots)):
        return weights
    found = numbers
    for slot in dict.fromkeys(slot for slot, _ in slots):
        start = config.get("initial_accumulator_value", 0) if slot == "accumulator" else 0
        for name, array in variables.items():
            found.append(
                slots.get((slot, name))
                or NamedArray(slot, np.full(array.shape, start, array.dtype))
            )
    return found


def _bind_product(binder: Binder, nadam: Any, steps: int) -> None:
    """Bind the product of a Nadam's momenta so far, which not every release stored."""
    is_legacy, config = binder.fw.optimizers.is_legacy(nadam), nadam.get_config()
    if binder.fw.name == "keras3" or is_legacy:
        pace = config["decay"] if is_legacy else getattr(nadam, "pace", 1)
        momenta = config["beta_1"] * (
            1 - 0.5 * 0.96 ** (pace * np.arange(1, min(steps, 10_000) + 1))
        )
        path = paths.join(binder.path_of(nadam), "m_cache" if is_legacy else "u_product")
        binder.put_at(path, np.asarray(momenta.prod(), "float32"))


def _by_table(
    binder: Binder, optimizer: Any, arrays: Arrays, orders: list[Order], *, is_new: bool
) -> bool:
    """Bind an optimizer by its known slots, in the first order that fits. False if none does."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    cls, config, path = type(inner).__name__, inner.get_config(), binder.path_of(inner)
    if not tables.is_known(cls):
        return False
    for variables, shapes, convert in orders:
        whole = tables.with_placeholders(arrays, shapes) if cls == "Adafactor" else arrays
        split = tables.split(cls, config, whole, len(shapes) if shapes else None, is_new=is_new)
        if split is None:
            continue
        found = ([array.shape for array in slot] for slot in split.slots.values())
        if shapes is not None and cls != "Adafactor" and any(own != shapes for own in found):
            continue
        info = binder.state.optimizers[path] = OptimizerInfo(cls)
        old_names = tables.slot_names(cls, config) if binder.fw.optimizers.is_legacy(inner) else {}
        for name, stored in split.slots.items():
            name, converted = old_names.get(name, name), convert(stored)
            info.variables = list(variables or [None] * len(converted))
            info.slots[name] = [
                f"{path}/{name}/{v or f'#{n}'}" for n, v in enumerate(info.variables)
            ]
            for slot_path, array in zip(info.slots[name], converted, strict=True):
                binder.put_at(slot_path or "", array)
        if split.iterations is not None:
            binder.put_at(f"{path}/iterations", split.iterations)
        needs_none = binder.fw.name == "keras3" and not tables.slot_names(cls, config)
        if split.iterations and needs_none and orders[-1].variables:
            # It has trained, though no slot shows on what.
            info.variables = info.variables or list(orders[-1].variables)
        if cls == "Nadam" and split.slots:
            _bind_product(binder, inner, int(split.iterations or 0))
        if inner is not optimizer:
            outer = OptimizerInfo(type(optimizer).__name__, info.variables)
            binder.state.optimizers[binder.path_of(optimizer)] = outer
        owners = {path, binder.path_of(optimizer)}
        binder.unstored.update(f"{owner}/{name}" for owner in owners for name in _SETTINGS)
        return True
    return False


def _bind(
    binder: Binder, optimizer: Any, weights: list[NamedArray], orders: list[Order], *, is_new: bool
) -> None:
    """Bind an optimizer's weights, in one of `orders` or else in that of the live model."""
    arrays = [weight.array for weight in weights]
    has_rate = is_new and len(arrays) > 1 and not arrays[1].ndim
    is_keras3 = not binder.is_keras2 or (binder.stored.keras == "" and has_rate)
    if not arrays or (
        is_keras3 and binder.fw.name == "keras3" and _by_twin(binder, optimizer, arrays)
    ):
        return
    rate = arrays.pop(1) if is_keras3 and has_rate else None
    is_keras2 = not has_rate if binder.is_keras2 is None else not is_keras3
    orders = [*orders, _live_order(binder, optimizer, is_keras2=is_keras2)]
    if _by_table(binder, optimizer, arrays, orders, is_new=is_new):
        if rate is not None:
            binder.put_at(f"{binder.path_of(optimizer)}/learning_rate", rate)
    else:
        what = f"list of {len(weights)} arrays that belongs to another optimizer or other variables"
        add_unmatched(binder, binder.path_of(optimizer), weights, what)


def _stored_class(binder: Binder) -> tuple[str | None, dict[str, Any] | None]:
    found = binder.stored.optimizer
    return (None, None) if found is None or "LossScale" in found.cls else found


def _is_other(binder: Binder, optimizer: Any, cls: str | None, weights: list[NamedArray]) -> bool:
    live = type(getattr(optimizer, "inner_optimizer", optimizer)).__name__
    if live == "MissingOptimizer":
        return True
    if cls in (None, live):
        return False
    add_unmatched(binder, binder.path_of(optimizer), weights, cls or "")
    return True


def bind_listed(
    binder: Binder, optimizer: Any, weights: list[NamedArray], orders: list[Order], *, is_new: bool
) -> None:
    """Bind an optimizer's named weights, unless they are those of another class."""
    is_own = binder.path_of(optimizer) == paths.OPTIMIZER
    cls = (_stored_class(binder)[0] if is_own else None) or tables.class_in(weights)
    if not _is_other(binder, optimizer, cls, weights):
        _bind(binder, optimizer, weights, orders, is_new=is_new)


def bind_tree(binder: Binder, optimizer: Any, tree: WeightTree) -> None:
    if not tree.variables and (inner := tree.children.get("_optimizer")):
        tree = inner
    weights = [NamedArray(str(number), array) for number, array in enumerate(tree.in_order())]
    is_own = binder.path_of(optimizer) == paths.OPTIMIZER
    cls, config = _stored_class(binder) if is_own else (None, None)
    if not _is_other(binder, optimizer, cls, weights):
        is_new = config is None or not compiling.is_of_old_kind(config)
        _bind(binder, optimizer, weights, [], is_new=is_new)


def bind_classic(binder: Binder, placed: list[BoundGroup], rename: Mapping[str, str]) -> None:
    """Bind a file's optimizers to the live ones in order, or where `rename` sends them."""
    found = [
        p
        for p in binder.walk.having(Role.OPTIMIZER)
        if p.parent is None or p.parent.role is not Role.OPTIMIZER
    ]
    live = {node.path: node.obj for node in sorted(found, key=lambda p: p.path != paths.OPTIMIZER)}
    free = [path for path in live if path not in rename.values()]
    for name, weights in binder.stored.optimizers.items():
        path = rename.get(name) or (free.pop(0) if free else "")
        if path not in live:
            add_unmatched(binder, paths.escape(name), weights)
            continue
        orders = []
        if placed and path == paths.OPTIMIZER:
            # The first releases sorted the variables by name. Layers may have been frozen since.
            is_sorted = binder.stored.version < (2,) and not binder.stored.is_theano
            orders = [
                _stored_order(placed, frozen_too=frozen_too, by_name=by_name)
                for frozen_too in (False, True)
                for by_name in (is_sorted, not is_sorted)
            ]
            weights = _with_unused_slots(weights, placed, _stored_class(binder)[1] or {})
        cls = _stored_class(binder)[0] or tables.class_in(weights)
        if not _is_other(binder, live[path], cls, weights):
            _bind(binder, live[path], weights, orders, is_new=tables.is_of_new_kind(weights))
