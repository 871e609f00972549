"""The layout of `.keras` and `.weights.h5` files, which follows the objects' attributes."""

import collections
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from kerchive.formats.keras.config import masks
from kerchive.formats.keras.stored import NamedArray, StoredTensor, WeightTree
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


def _members(container: Any, names: Iterable[str]) -> dict[tuple[str, int], Any]:
    """A container's members by their class and count, which is how Keras names them.

    A stand-in counts as the layer that it replaces, unless the stored `names` have stand-ins.
    """
    has_stand_ins = any(name.startswith((masks.PREFIX.lower(), "time_major")) for name in names)
    counts: collections.Counter[str] = collections.Counter()
    found = {}
    for member in container.values() if isinstance(container, dict) else container:
        if type(member).__name__ == "TimeMajor" and not has_stand_ins:
            member = member.layer
        cls = type(member).__name__
        kind = _letters(cls if has_stand_ins else masks.replaced_class(cls))
        found[kind, counts[kind]] = member
        counts[kind] += 1
    return found


def _child(binder: Binder, obj: Any, name: str, tree: WeightTree) -> Any:
    """The live object that the name of one of a tree's groups stands for, or None."""
    objects, public = binder.fw.objects, name.lstrip("_")
    if objects.role(obj) is Role.CONTAINER:
        if isinstance(obj, dict) and name in obj:
            return obj[name]
        stem, _, number = name.rpartition("_")
        members = _members(obj, tree.children)
        counted = _letters(stem), int(number) if number.isdecimal() else -1
        return members.get((_letters(name), 0), members.get(counted))
    if objects.is_model(obj) and public in (*_LAYER_LISTS, _DEPENDENCIES):
        is_doubled = public == _DEPENDENCIES
        return [
            x for y in binder.layers_of(obj) for x in ([y, y] if is_doubled and y.weights else [y])
        ]
    attributes = objects.every_attribute(obj)
    return next(
        (attributes[key] for key in (name, public, f"_{public}") if key in attributes), None
    )


def _named_variables(binder: Binder, obj: Any, tree: WeightTree, own: list[Any]) -> None:
    """Bind weights that are stored by name, such as a PyTorch module's."""
    where, left = binder.path_of(obj), dict(tree.variables)
    named = {variable.name: variable for variable in own}
    if "@state_dict" in binder.fw.layers.accessors(obj):
        # It has the buffers too. Its parameters are the layer's variables.
        state = obj.module.state_dict(keep_vars=True)
        by_tensor = {id(binder.fw.variables.native(variable)): variable for variable in own}
        named = {name: by_tensor[id(t)] for name, t in state.items() if id(t) in by_tensor}
        values = {name: StoredTensor(np.asarray(left.pop(name))) for name in state if name in left}
        binder.put_value(paths.join(where, "@state_dict"), values)
    for name in named.keys() & tree.variables.keys():
        binder.put(named[name], tree.variables[name])
        left.pop(name, None)
    binder.add_unmatched(where, (NamedArray(name, array) for name, array in left.items()))


def _own_variables(binder: Binder, obj: Any, tree: WeightTree) -> None:
    fw, where = binder.fw, binder.path_of(obj)
    lists = fw.objects.tracked(obj)
    own = binder.variables_of(
        [v for k in ("trainable", "non_trainable", "variables") for v in lists.get(k, ())]
    )
    facts = fw.objects.facts(type(obj))
    if facts.defines("load_own_variables"):
        binder.put_value(paths.join(where, "@own_variables"), tree.read())
        binder.unstored.update(map(binder.path_of, own))
        return
    if not all(map(str.isdecimal, tree.variables)):
        _named_variables(binder, obj, tree, own)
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
        if found := preprocessing.stock_vocabulary(fw.objects, obj, tree.assets, tree.read()):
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
        child, path = _child(binder, obj, name, tree), paths.join(where, paths.escape(name))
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
