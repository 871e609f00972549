"""The layout of TensorFlow's checkpoints and SavedModels: a graph of objects and attributes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kerchive.display import printable
from kerchive.errors import UsageError
from kerchive.frameworks import preprocessing
from kerchive.frameworks.kinds import Role
from kerchive.legacy.binding import adapted, checkpoint_optimizers, classic
from kerchive.legacy.binding.binder import Binder
from kerchive.legacy.readers.layouts import role_of
from kerchive.legacy.readers.stored import NamedArray
from kerchive.legacy.readers.tracked import Trackable
from kerchive.snapshot import paths


class _Pairing:
    """Goes through a stored model and a live one together, as TensorFlow's own restore does."""

    def __init__(self, binder: Binder, root: Trackable, rename: Mapping[str, str]) -> None:
        self._binder, self._fw, self.root = binder, binder.fw, root
        self._met: set[tuple[Trackable, int]] = set()
        # Each stored object with a live one. A variable comes twice if only the file shares it.
        self.variables: list[tuple[Trackable, Any]] = []
        self.lookups: list[tuple[Trackable, Any]] = []
        self.bins: list[tuple[Trackable, Any]] = []
        self.optimizers: list[tuple[Trackable, Any]] = []
        self._visit(root, binder.roots[""], rename)

    @property
    def fits(self) -> int:
        """How many live variables would get a value of their own shape."""
        spec = self._fw.variables.spec
        shapes = ((n.variable and n.variable.array.shape, live) for n, live in self.variables)
        return len({id(live) for shape, live in shapes if shape == spec(live).shape})

    def _visit(self, node: Trackable, obj: Any, rename: Mapping[str, str]) -> None:
        if (node, id(obj)) in self._met:
            return
        self._met.add((node, id(obj)))
        objects = self._fw.objects
        role = objects.role(obj)
        if node.variable is not None:
            if role is Role.VARIABLE and self._binder.path_of(obj):
                self.variables.append((node, obj))
        elif role is Role.OPTIMIZER:
            self.optimizers.append((node, obj))
        elif preprocessing.takes_vocabulary(objects, type(obj)):
            self.lookups.append((node, obj))
        elif adapted.lacks_summary(self._fw, obj) and "summary" in node.children:
            self.bins.append((node.children["summary"], obj))
        elif role is not Role.ATOM:
            if type(obj).__name__ == "TimeMajor":
                obj = obj.layer
            if self._fw.graphs.is_network(obj) and node.layers():
                self._visit_layers(node, obj, rename)
                rename = {}
            for name, child in node.attributes().items():
                self._visit(child, self._member(obj, rename.get(name, name), child), {})

    def _visit_layers(self, node: Trackable, model: Any, rename: Mapping[str, str]) -> None:
        """Pair the layers that have weights, and then those that have a vocabulary."""
        stored, layers = node.layers(), self._binder.layers_of(model, is_keras2=True)
        weighted = [name for name, layer in stored.items() if layer.has_weights]
        live = [layer for layer in layers if self._has_weights(layer)]
        if self._binder.is_loading and len(weighted) == len(live):
            pairs = list(zip(weighted, live, strict=True))
        else:
            groups = {name: stored[name].weights() for name in weighted}
            pairs = list(classic.pair_layers(self._binder, model, groups, live, rename).items())
        tables = [name for name, layer in stored.items() if layer.has_tables]
        lookups = [layer for layer in layers if any(map(self._is_lookup, self._under(layer)))]
        pairs += classic.pair_up(self._binder, tables, lookups, {}).items()
        for name, layer in pairs:
            self._visit(stored[name], layer, {})

    def _under(self, layer: Any) -> list[Any]:
        return list(self._fw.layers.layers_under(layer))

    def _is_lookup(self, layer: Any) -> bool:
        return preprocessing.takes_vocabulary(self._fw.objects, type(layer))

    def _has_weights(self, layer: Any) -> bool:
        """Whether a layer has weights, other than those of metrics and lookups."""
        parts = [part for part in self._under(layer) if not self._is_lookup(part)]
        if any(adapted.lacks_summary(self._fw, part) for part in parts):
            return True
        lists = map(self._fw.objects.tracked, parts)
        return any(own["trainable"] or own["non_trainable"] for own in lists)

    def _is_by_name(self, obj: Any, name: str) -> bool:
        """Whether an edge is a layer's name and no attribute, as all are in TensorFlow 1."""
        if not self._fw.graphs.is_network(obj) or name in self._fw.objects.every_attribute(obj):
            return False
        return any(layer.name == name for layer in obj.layers)

    def _member(self, obj: Any, name: str, child: Trackable) -> Any:
        """What an edge of the graph stands for in a live object, or None."""
        objects = self._fw.objects
        if isinstance(obj, Mapping):
            return obj.get(name)
        if objects.role(obj) is Role.CONTAINER:
            members = list(obj)
            is_within = name.isdecimal() and int(name) < len(members)
            return members[int(name)] if is_within else getattr(obj, name, None)
        if self._is_by_name(obj, name):
            return obj.get_layer(name)
        # Keras's own layers have some attributes in private in one release, and not in another.
        attributes, public = objects.every_attribute(obj), name.lstrip("_")
        found = [attributes[key] for key in (name, public, f"_{public}") if key in attributes]
        if child.variable is not None and objects.role(obj) is Role.LAYER:
            # Such an edge may also have the name that `add_weight` was given.
            own = objects.tracked(obj)
            weights = [*own["trainable"], *own["non_trainable"]]
            named = [v for v in weights if role_of(getattr(v, "name", "")) == role_of(name)]
            found = [v for v in found if objects.role(v) is Role.VARIABLE]
            found += named if len(named) == 1 else []
        return next(iter(found), None)


def _pairing(binder: Binder, root: Trackable, rename: Mapping[str, str]) -> _Pairing:
    """The live model paired with the file's, which `tf.train.Checkpoint` puts further in."""
    chosen = [name for name, target in rename.items() if not target and name in root.children]
    if chosen:
        rest = {name: target for name, target in rename.items() if name != chosen[0]}
        return _Pairing(binder, root.children[chosen[0]], rest)
    whole = _Pairing(binder, root, rename)
    if whole.variables or whole.lookups or whole.bins:
        return whole
    models = (name for name, child in root.attributes().items() if not child.is_optimizer)
    tried = {name: _Pairing(binder, root.children[name], rename) for name in models}
    most = max((pairing.fits for pairing in tried.values()), default=0)
    best = {pairing.root: name for name, pairing in tried.items() if most and pairing.fits == most}
    if len(best) > 1:
        names = [printable(name) for name in best.values()]
        raise UsageError(
            f"{binder.stored.name} holds several models that fit: {', '.join(names)}. Choose one "
            f'with restore(..., rename={{"{names[0]}": ""}}).'
        )
    return next((tried[name] for name in best.values()), whole)


def _bind_vocabulary(binder: Binder, node: Trackable, layer: Any) -> None:
    under = node.paths()
    idf_weights = (n.variable for n, path in under.items() if "idf" in path.rpartition("/")[2])
    weights = next((np.asarray(found.array) for found in idf_weights if found), None)
    for keys, values in (found.table for found in under if found.table):
        found = preprocessing.table_vocabulary(binder.fw.objects, layer, keys, values, weights)
        if found is None:
            binder.add_unmatched(binder.path_of(layer), [NamedArray("vocabulary", keys)])
        elif len(keys):
            binder.put_value(paths.join(binder.path_of(found.layer), "vocabulary"), found.content)
    # What `adapt` counts with.
    binder.unstored.update(map(binder.path_of, layer.weights))


def _add_unmatched(binder: Binder, pairing: _Pairing) -> None:
    """Report the model's variables and tables that have found no place."""
    places = pairing.root.paths()
    settled = {node for node, _ in (*pairing.variables, *pairing.bins)}
    for node in (*(n for n, _ in pairing.lookups), *(n for n in places if n.is_optimizer)):
        # An optimizer may refer to the model's own variables.
        settled.update(
            found
            for found, path in node.paths().items()
            if not path.startswith("_trainable_variables")
        )
    for node, path in places.items():
        array = node.variable.array if node.variable else node.table and node.table[0]
        if node not in settled and array is not None:
            where, _, name = path.rpartition("/")
            binder.add_unmatched(where, [NamedArray(name, array)])


def bind(binder: Binder, root: Trackable, rename: Mapping[str, str]) -> None:
    """Bind the model in a checkpoint, with its optimizer, or else an optimizer alone."""
    if "" not in binder.roots:
        binder.expects_weights = False
        checkpoint_optimizers.bind_alone(binder, root)
        return
    pairing = _pairing(binder, root, rename)
    for node, variable in pairing.variables:
        assert node.variable is not None
        binder.put(variable, node.variable.array)
    for node, layer in pairing.lookups:
        _bind_vocabulary(binder, node, layer)
    for node, layer in pairing.bins:
        if node.variable is not None:
            adapted.bind_boundaries(binder, layer, node.variable.array)
    _add_unmatched(binder, pairing)
    placed = dict(pairing.variables)
    checkpoint_optimizers.bind(binder, root, pairing.root, pairing.optimizers, placed)
