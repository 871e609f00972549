"""The layout of `.keras` and `.weights.h5` files, which follows the objects' attributes."""

import collections
import re
from typing import Any

import numpy as np

from kerchive.formats.keras.stored import NamedArray, WeightTree
from kerchive.frameworks import preprocessing
from kerchive.frameworks.kinds import Role
from kerchive.interop.binding import optimizers
from kerchive.interop.binding.binder import Binder
from kerchive.snapshot import paths

_LAYER_LISTS = ("layers", "self_tracked_trackables", "operations")
# Keras 2.13 went through this, which lists each layer that has weights twice.
_DEPENDENCIES = "layer_checkpoint_dependencies"
_OF_METRICS = re.compile(r"_*(compiled?_)?(metrics|loss|loss_tracker)")
_OTHER_NAMES = {"model": "functional"}


def _letters(name: str) -> str:
    letters = name.replace("_", "").lower()
    return _OTHER_NAMES.get(letters, letters)


def _members(container: Any) -> dict[tuple[str, int], Any]:
    """A container's members by their class and count, which is how Keras names them."""
    counts: collections.Counter[str] = collections.Counter()
    found = {}
    for member in container.values() if isinstance(container, dict) else container:
        is_time_major = type(member).__name__ == "TimeMajor"
        member = member.layer if is_time_major else member
        kind = _letters(type(member).__name__)
        found[kind, counts[kind]] = member
        counts[kind] += 1
    return found


def _child(binder: Binder, obj: Any, name: str) -> Any:
    """The live object that a group's name stands for, or None."""
    objects, public = binder.fw.objects, name.lstrip("_")
    if objects.role(obj) is Role.CONTAINER:
        if isinstance(obj, dict) and name in obj:
            return obj[name]
        stem, _, number = name.rpartition("_")
        members = _members(obj)
        counted = _letters(stem), int(number) if number.isdecimal() else -1
        return members.get((_letters(name), 0), members.get(counted))
    if objects.is_model(obj) and public in (*_LAYER_LISTS, _DEPENDENCIES):
        is_doubled = public == _DEPENDENCIES
        return [x for y in obj.layers for x in ([y, y] if is_doubled and y.weights else [y])]
    attributes = objects.every_attribute(obj)
    return next(
        (attributes[key] for key in (name, public, f"_{public}") if key in attributes), None
    )


def _own_variables(binder: Binder, obj: Any, tree: WeightTree) -> None:
    fw, where = binder.fw, binder.path_of(obj)
    lists = fw.objects.tracked(obj)
    own = binder.variables_of(
        [v for k in ("trainable", "non_trainable", "variables") for v in lists.get(k, ())]
    )
    facts = fw.objects.facts(type(obj))
    if facts.defines("load_own_variables"):
        binder.put_value(paths.join(where, "@own_variables"), tree.variables)
        binder.unstored.update(map(binder.path_of, own))
        return
    if getattr(obj, "lora_enabled", False):
        # Stock Keras has merged the adapters into the kernel.
        for adapter in (v for v in own if "lora" in v.name):
            spec = fw.variables.spec(adapter)
            binder.put(adapter, np.zeros(spec.shape, spec.dtype))  # type: ignore[arg-type]
        own = sorted((v for v in own if "lora" not in v.name), key=lambda v: v.name == "bias")
    elif getattr(obj, "quantization_mode", None) and facts.is_keras:
        obj.save_own_variables(order := dict[str, Any]())
        own = binder.variables_of(order.values())
    arrays = tree.in_order()
    for variable, array in zip(own, arrays, strict=False):
        binder.put(variable, array)
    binder.add_unmatched(
        where, (NamedArray(f"vars {n}", a) for n, a in enumerate(arrays) if n >= len(own))
    )


def _visit(binder: Binder, obj: Any, tree: WeightTree, where: str) -> None:
    fw = binder.fw
    role = fw.objects.role(obj)
    if role is Role.OPTIMIZER:
        optimizers.bind_tree(binder, obj, tree)
        return
    if role is Role.LAYER and preprocessing.takes_vocabulary(fw.objects, type(obj)):
        if found := preprocessing.stock_vocabulary(fw.objects, obj, tree.assets, tree.variables):
            binder.put_value(paths.join(binder.path_of(found[0]), "vocabulary"), found[1])
        # What `adapt` counts with.
        binder.unstored.update(map(binder.path_of, obj.weights))
        if found or not tree.children:
            return
    elif role is not Role.CONTAINER:
        if tree.variables:
            _own_variables(binder, obj, tree)
        if tree.assets:
            binder.put_value(paths.join(binder.path_of(obj), "@assets"), tree.assets)
    for name, inner in tree.children.items():
        child, path = _child(binder, obj, name), paths.join(where, paths.escape(name))
        if child is not None and fw.objects.role(child) is not Role.ATOM:
            if not (fw.objects.is_model(obj) and _OF_METRICS.fullmatch(name)):
                _visit(binder, child, inner, path)
        elif name.lstrip("_") == paths.OPTIMIZER:
            optimizers.add_unmatched(binder, path, list(inner.arrays()))
        elif not _OF_METRICS.fullmatch(name):
            binder.add_unmatched(path, inner.arrays())


def bind(binder: Binder, tree: WeightTree) -> None:
    if "" in binder.roots:
        _visit(binder, binder.roots[""], tree, "")
    else:
        optimizers.bind_tree(binder, binder.roots[paths.OPTIMIZER], tree.at(paths.OPTIMIZER))
