"""The layout of `.keras` and `.weights.h5` files, which follows the objects' attributes."""

from typing import Any

import numpy as np

from kerchive.frameworks import preprocessing
from kerchive.frameworks.kinds import Role
from kerchive.legacy.binding import adapted, optimizers, pairing
from kerchive.legacy.binding.binder import Binder
from kerchive.legacy.readers.stored import NamedArray, StoredTensor, WeightTree
from kerchive.snapshot import paths
from kerchive.state import accessors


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


def _numbered_variables(binder: Binder, obj: Any, tree: WeightTree, own: list[Any]) -> None:
    """Bind weights that are stored by position."""
    fw = binder.fw
    order = fw.layers.stored_order(obj, own)
    if getattr(obj, "lora_enabled", False):
        # Stock Keras has merged the adapters into the kernel.
        for adapter in (v for v in own if "lora" in v.name and not any(v is x for x in order)):
            spec = fw.variables.spec(adapter)
            binder.put(adapter, np.zeros(spec.shape, spec.dtype))  # type: ignore[arg-type]
    arrays = tree.in_order()
    places = dict(enumerate(order))
    if len(arrays) != len(order):
        # Either side may lack a weight in the middle, such as a bias. Then only a shape that each
        # side has once, at the same position, says which weight is meant.
        ours, theirs = [fw.variables.spec(v).shape for v in order], [a.shape for a in arrays]
        places = {
            n: order[n]
            for n, shape in enumerate(theirs[: len(ours)])
            if ours[n] == shape and ours.count(shape) == theirs.count(shape) == 1
        }
    for number, array in enumerate(arrays):
        if number in places:
            binder.put(places[number], array)
        else:
            binder.add_unmatched(binder.path_of(obj), [NamedArray(f"vars {number}", array)])


def _own_variables(binder: Binder, obj: Any, tree: WeightTree) -> None:
    fw, lists = binder.fw, binder.fw.objects.tracked(obj)
    own = binder.variables_of(
        [v for k in ("trainable", "non_trainable", "variables") for v in lists.get(k, ())]
    )
    if fw.objects.facts(type(obj)).defines("load_own_variables"):
        store = tree.read() | {accessors.IS_WHOLE: True}
        binder.put_value(paths.join(binder.path_of(obj), "@own_variables"), store)
        binder.unstored.update(map(binder.path_of, own))
    elif all(map(str.isdecimal, tree.variables)):
        _numbered_variables(binder, obj, tree, own)
    else:
        _named_variables(binder, obj, tree, own)


def _vocabulary(binder: Binder, layer: Any, tree: WeightTree) -> bool:
    """Bind a lookup layer's vocabulary. False if the group has none."""
    found = preprocessing.stock_vocabulary(binder.fw.objects, layer, tree.assets, tree.read())
    if found:
        binder.put_value(paths.join(binder.path_of(found.layer), "vocabulary"), found.content)
    # What `adapt` counts with.
    binder.unstored.update(map(binder.path_of, layer.weights))
    return found is not None


def bind(binder: Binder, tree: WeightTree) -> None:
    """Bind every group of the tree."""
    if "" not in binder.roots:
        optimizers.bind_tree(binder, binder.roots[paths.OPTIMIZER], tree.at(paths.OPTIMIZER))
        return
    objects, with_vocabulary = binder.fw.objects, set[str]()
    for path, (obj, group) in pairing.pairs(binder, binder.roots[""], tree).items():
        if not with_vocabulary.isdisjoint(paths.lineage(path)):
            continue
        if obj is None and path.rpartition("/")[2].lstrip("_") == paths.OPTIMIZER:
            optimizers.add_unmatched(binder, path, list(group.arrays()))
        elif obj is None:
            binder.add_unmatched(path, group.arrays())
        elif objects.role(obj) is Role.OPTIMIZER:
            optimizers.bind_tree(binder, obj, group)
        elif preprocessing.takes_vocabulary(objects, type(obj)):
            if _vocabulary(binder, obj, group):
                with_vocabulary.add(path)
        elif adapted.lacks_summary(binder.fw, obj):
            for summary in group.in_order():
                adapted.bind_boundaries(binder, obj, summary)
        else:
            if group.variables:
                _own_variables(binder, obj, group)
            if group.assets:
                binder.put_value(paths.join(binder.path_of(obj), "@assets"), group.assets)
