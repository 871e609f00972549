"""Which live object each group of a `.keras` or `.weights.h5` file stands for.

Keras walks an object's attributes in alphabetical order, and stores each layer where it first meets
it. A member of a list or a dict is named by its class and a count, such as `dense_2`. Keras 3
counts all members. Keras 2 walks backwards, and counts only those that it has not met before.
"""

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from kerchive.frameworks import preprocessing
from kerchive.frameworks.kinds import Role
from kerchive.legacy.binding import orders
from kerchive.legacy.binding.binder import Binder
from kerchive.legacy.config import masks
from kerchive.legacy.readers.stored import WeightTree
from kerchive.snapshot import paths

_LAYER_LISTS = ("layers", "self_tracked_trackables", "operations")
# Keras 2.13 and 2.14 went through this first. It lists each layer that has weights twice, and in
# 2.13 both count.
_DEPENDENCIES = "_layer_checkpoint_dependencies"
OF_METRICS = re.compile(r"_*(compiled?_)?(metrics|loss|loss_tracker)")
_OTHER_NAMES = {"model": "functional"}


class Pair(NamedTuple):
    """A stored group, and its live object. That is None if there is none, or if it is in doubt."""

    obj: Any
    tree: WeightTree


def pairs(binder: Binder, model: Any, tree: WeightTree) -> dict[str, Pair]:
    """The file's groups by their paths. One that has no live object stands for all below it."""
    # A `.weights.h5` does not say which Keras wrote it, so both walks are tried.
    generations = [False, True] if binder.is_keras2 is None else [binder.is_keras2]
    walks = [_Walk(binder, model, tree, is_keras2=is_keras2) for is_keras2 in generations]
    if True in generations and _DEPENDENCIES in tree.children:
        # The numbers in the groups' names tell 2.13 from 2.14.
        of_2_13 = _Walk(binder, model, tree, is_keras2=True, counts_twice=True)
        walks[-1] = min(of_2_13, walks[-1], key=lambda walk: walk.misfits)
    fewest = min(walk.misfits for walk in walks)
    best = [walk for walk in walks if walk.misfits == fewest]
    if len(best) > 1 and (tree.is_named or binder.fw.name == "keras2"):
        # A file with names is Keras 3's. tf_keras takes any other for its own, and so do we.
        best = [walk for walk in best if walk.is_keras2 != tree.is_named]
    if len(best) == 1:
        binder.is_keras2 = best[0].is_keras2
        return best[0].pairs
    first, last = (walk.pairs for walk in best)
    found: dict[str, Pair] = {}
    in_doubt: set[str] = set()
    for path, pair in first.items():
        if not in_doubt.isdisjoint(paths.lineage(path)):
            continue
        if path in last and last[path].obj is pair.obj:
            found[path] = pair
        else:
            found[path] = Pair(None, pair.tree)
            in_doubt.add(path)
    return found


def _letters(name: str) -> str:
    letters = name.replace("_", "").lower()
    return _OTHER_NAMES.get(letters, letters)


def _kind_and_count(name: str, kinds: Iterable[str]) -> tuple[str, int]:
    """A stored member's class and count. The name of a class may itself end in a number."""
    stem, _, number = name.rpartition("_")
    if number.isdecimal() and (_letters(stem) in kinds or _letters(name) not in kinds):
        return _letters(stem), int(number[:9])
    return _letters(name), 0


def _has_arrays(tree: WeightTree) -> bool:
    return any(True for _ in tree.arrays())


class _Walk:
    """Goes through a model as one generation of Keras does, and pairs its objects with groups."""

    def __init__(
        self,
        binder: Binder,
        model: Any,
        tree: WeightTree,
        *,
        is_keras2: bool,
        counts_twice: bool = False,
    ) -> None:
        self._binder, self._fw, self.is_keras2 = binder, binder.fw, is_keras2
        self._counts_twice = counts_twice
        self.pairs: dict[str, Pair] = {}
        # How often the file has weights where the model has none, or the other way round.
        self.misfits = 0
        # The ids of the objects that Keras would have met so far, and of those that have weights
        # from the file.
        self._met: set[int] = set()
        self._filled: set[int] = set()
        self._visit(model, tree, "")

    def _visit(self, obj: Any, tree: WeightTree, where: str) -> None:
        role = self._fw.objects.role(obj)
        if isinstance(obj, set | frozenset):
            self._visit_members(obj, tree, where, is_in_order=lambda members: len(members) < 2)
        elif role is Role.CONTAINER:
            self._visit_members(obj, tree, where)
        elif role is Role.ATOM or (id(obj) in self._filled and _has_arrays(tree)):
            self._leave_unpaired(tree, where)
        else:
            self.pairs[where] = Pair(obj, tree)
            self._met.add(id(obj))
            if _has_arrays(tree):
                self._filled.add(id(obj))
            if role is not Role.OPTIMIZER and not preprocessing.is_opaque(self._fw.objects, obj):
                self._visit_attributes(obj, tree, where)

    def _leave_unpaired(self, tree: WeightTree, where: str) -> None:
        self.pairs[where] = Pair(None, tree)
        self.misfits += _has_arrays(tree)

    def _pass_over(self, value: Any) -> bool:
        """Meet the layers in a value that has no group. True if that leaves out some weights."""
        objects = self._fw.objects
        members = _members(value) if objects.role(value) is Role.CONTAINER else [value]
        layers = [x for x in members if objects.role(x) is Role.LAYER and id(x) not in self._met]
        parts = [part for layer in layers for part in self._fw.layers.layers_under(layer)]
        lists = (objects.tracked(part) for part in parts if id(part) not in self._met)
        is_lacking = any(own["trainable"] or own["non_trainable"] for own in lists)
        self._met.update(map(id, parts))
        self.misfits += is_lacking
        return is_lacking

    def _visit_attributes(self, obj: Any, tree: WeightTree, where: str) -> None:
        objects = self._fw.objects
        is_model, users = objects.is_model(obj), objects.user_attributes(obj)
        for name in self._in_order(obj, tree.children.keys() | users.keys()):
            inner, path = tree.children.get(name), paths.join(where, paths.escape(name))
            if inner is None:
                self._pass_over(users[name])
            elif is_model and (name == _DEPENDENCIES or name.lstrip("_") in _LAYER_LISTS):
                self._visit_layers(obj, name, inner, path)
            else:
                child = self._attribute(obj, name)
                if not (OF_METRICS.fullmatch(name) and (is_model or child is None)):
                    self._visit(child, inner, path)

    def _in_order(self, obj: Any, names: Iterable[str]) -> list[str]:
        """The names of an object's attributes, in the order in which Keras goes through them."""
        if self.is_keras2:
            found, first = sorted(names, reverse=True), _DEPENDENCIES
        else:
            found = sorted(names, key=lambda name: (name.startswith("_"), name))
            first = "layers" if self._fw.graphs.is_network(obj) else _DEPENDENCIES
        return sorted(found, key=lambda name: name != first)

    def _attribute(self, obj: Any, name: str) -> Any:
        """The attribute that a group is named after, or None."""
        objects, public = self._fw.objects, name.lstrip("_")
        classes = objects.facts(type(obj)).user_classes
        if any(isinstance(vars(cls).get(name), property) for cls in classes):
            # Keras too reads each property, and ignores one that fails.
            with contextlib.suppress(Exception):
                return getattr(obj, name)
        # Keras's own layers have some attributes in private in one release, and not in another.
        attributes = objects.every_attribute(obj)
        keys = (name, public, f"_{public}")
        return next((attributes[key] for key in keys if key in attributes), None)

    def _visit_layers(self, model: Any, name: str, tree: WeightTree, where: str) -> None:
        layers = self._binder.layers_of(model, is_keras2=self.is_keras2)
        counts_all = name == _DEPENDENCIES and self._counts_twice
        if counts_all:
            layers = [x for layer in layers for x in [layer] * (2 if layer.weights else 1)]
        self._visit_members(
            layers,
            tree,
            where,
            counts_all=counts_all,
            # A subclass's layers have no order of their own: a new one may come in anywhere.
            may_be_partial=self._fw.graphs.is_network(model),
            is_in_order=functools.partial(
                orders.is_sure, self._fw, model, is_keras2=self.is_keras2
            ),
        )

    def _visit_members(
        self,
        container: Any,
        tree: WeightTree,
        where: str,
        *,
        counts_all: bool = False,
        may_be_partial: bool = True,
        is_in_order: Callable[[list[Any]], bool] = lambda members: True,
    ) -> None:
        """Pair the groups of a list or a dict with its members.

        Members of one class stay unpaired if their order is in doubt: if `is_in_order` says so, or
        if one side has more of them and the list may not be partial.
        """
        members = self._with_kinds(container, tree)
        kinds = collections.Counter(kind for kind, _ in members)
        stored = {_kind_and_count(name, kinds): name for name in tree.children}
        in_doubt: set[str] = set()
        counts: collections.Counter[str] = collections.Counter()
        given: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for kind, member in members:
            if self.is_keras2 and not counts_all and id(member) in self._met:
                continue
            name = stored.pop((kind, counts[kind]), None)
            counts[kind] += 1
            if name is not None:
                given[kind][name] = member
                self._visit(member, tree.children[name], paths.join(where, paths.escape(name)))
            elif kind != "container" and self._pass_over(member) and not may_be_partial:
                in_doubt.add(kind)
        if not may_be_partial:
            in_doubt.update(k for (k, _), n in stored.items() if _has_arrays(tree.children[n]))
        for kind, by_name in given.items():
            if not is_in_order([x for n, x in by_name.items() if _has_arrays(tree.children[n])]):
                in_doubt.add(kind)
        paired = {name for kind in given.keys() - in_doubt for name in given[kind]}
        for name in (name for name in tree.children if name not in paired):
            path = paths.join(where, paths.escape(name))
            if path in self.pairs:
                self.pairs = {p: x for p, x in self.pairs.items() if not paths.is_within(p, path)}
            self._leave_unpaired(tree.children[name], path)

    def _with_kinds(self, container: Any, tree: WeightTree) -> list[tuple[str, Any]]:
        """A container's members, each with the class by which Keras names it.

        A stand-in counts as the layer that it replaces, unless the file has stand-ins.
        """
        of_stand_ins = (masks.PREFIX.lower(), "time_major")
        has_stand_ins = any(name.startswith(of_stand_ins) for name in tree.children)
        found = []
        for member in _members(container):
            if type(member).__name__ == "TimeMajor" and not has_stand_ins:
                member = member.layer
            cls = type(member).__name__
            role = self._fw.objects.role(member)
            if role is Role.CONTAINER:
                cls = "container"
            elif role is Role.LAYER and self.is_keras2:
                cls = orders.stored_class(member) or cls
            found.append((_letters(cls if has_stand_ins else masks.replaced_class(cls)), member))
        return found


def _members(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)
