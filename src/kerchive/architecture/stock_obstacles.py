"""Find what would make stock Keras predict otherwise from a classic HDF5 file, with no error."""

import functools
import re
import types
from typing import Any, NamedTuple

from kerchive.architecture import stock_trials
from kerchive.architecture.stock_trials import Outcome
from kerchive.display import printable
from kerchive.frameworks.kinds import STATEFUL, Role
from kerchive.introspection import named_parts, origins
from kerchive.introspection.assignments import assigned_by, closure_of, functions_in
from kerchive.introspection.mentions import Mentions
from kerchive.snapshot import dtypes, paths
from kerchive.snapshot.manifest import Manifest
from kerchive.snapshot.records import Instance, Record
from kerchive.snapshot.values import array_paths
from kerchive.state import live_codec
from kerchive.state.walk import StateNode, Walk

_READABLE_DTYPES = {name for name in dtypes.NUMERIC if "float8" not in name and "int4" not in name}
_NOT_FOR_PREDICTING = (
    *("__init__", "get_config", "from_config", "compile", "fit", "evaluate"),
    *("train_step", "test_step", "compute_loss", "compute_metrics", "metrics"),
)
_SEED = re.compile(r"(\w*_)?seed")


class ConfigObstacles(NamedTuple):
    """Why stock Keras would build another model from the config, and why it would raise."""

    silent: str | None = None
    loud: str | None = None


class Obstacles:
    """Judges one model. Where a layer's config may not say everything, the layer gets a trial."""

    def __init__(self, walk: Walk, manifest: Manifest) -> None:
        self._walk, self._fw, self._manifest = walk, walk.fw, manifest
        self._root = next(iter(walk))
        # The nodes that predictions use: no optimizers, metrics, losses or seeds of Keras's.
        self.nodes = _used_to_predict(walk, self._root)
        self._trials: dict[StateNode, Outcome | None] = {}

    @functools.cached_property
    def weights(self) -> tuple[list[tuple[Any, list[Any]]], list[Any]]:
        """The layers' weights and the model's own, as `Stock.weights` gives them."""
        return self._fw.stock.weights(self._root.obj)

    def _maker(self, node: StateNode) -> StateNode | None:
        """The outermost layer whose constructor makes a node. A network's config lists its own."""
        layers = (n for n in node.lineage() if n.role is Role.LAYER)
        makers = [layer for layer in layers if not self._fw.graphs.is_network(layer.obj)]
        return makers[-1] if makers else None

    def _trial(self, maker: StateNode | None) -> Outcome | None:
        if maker is not None and maker not in self._trials:
            is_frozen = not all(network.trainable for network in _networks_around(maker))
            outcome = stock_trials.run(self._fw, maker.obj, self._matters, is_frozen=is_frozen)
            self._trials[maker] = outcome
        return None if maker is None else self._trials[maker]

    def to_weights(self) -> str | None:
        """Why a new model would predict otherwise once it has this one's weights, if it would."""
        fw, root = self._fw, self._root
        if not root.obj.built:
            return "the model is not built"
        layers, own = self.weights
        top_level = {id(layer) for layer, _ in layers}
        listed = {self._walk.find(w) for w in (*own, *(w for _, held in layers for w in held))}
        if None in listed:
            return "one of the model's weights is not a variable"
        for node in self.nodes:
            if node.role is Role.LAYER:
                depth = 0 if node is root else 1 if id(node.obj) in top_level else 2
                obstacle = fw.stock.obstacle(node.obj, depth)
            else:
                obstacle = self._in_weight(node) if node in listed else self._in_other_state(node)
            if obstacle:
                return f"{_label(node)} {obstacle}"
        return None

    def _in_weight(self, node: StateNode) -> str | None:
        if paths.is_unnamed(node.path) and not self._manifest.state.variables[node.path]:
            return "is a leftover weight, which a new model would not have"
        if self._manifest.tensors[node.path].dtype not in _READABLE_DTYPES:
            return "has a dtype that it does not read"
        return None

    def _in_other_state(self, node: StateNode) -> str | None:
        if node.is_accessor and node.path.endswith(("@own_variables", "@assets", "@get_state")):
            return "is saved by the class's own method"
        if self._is_outside_weights(node):
            outcome = self._trial(self._maker(node))
            is_made_again = outcome is not None and outcome.state
        else:
            outcome = self._trial_of_attributes(node)
            is_made_again = outcome is None or outcome.state
        return None if is_made_again else "is state that a new layer would not have"

    def _is_outside_weights(self, node: StateNode) -> bool:
        """Whether a node that is not among the weights is a variable, or has arrays that matter."""
        if node.role is Role.VARIABLE:
            owner = next(n for n in node.lineage() if n.role is Role.LAYER)
            return not stock_trials.is_recurrent_state(self._fw, owner.obj, node.obj)
        if not node.path.endswith(paths.ATTRIBUTES):
            return False
        arrays = array_paths(self._manifest.state.values.get(node.path))
        if not any(self._manifest.tensors[path].shape for path in arrays):
            return False
        return any(live_codec.has_arrays(self._fw, v) for v in self._attributes(node).values())

    def _attributes(self, node: StateNode) -> dict[str, Any]:
        """Those of an accessor's plain attributes that matter."""
        assert node.parent is not None
        cls = type(node.parent.obj)
        return {name: value for name, value in node.obj.get().items() if self._matters(cls, name)}

    def _trial_of_attributes(self, node: StateNode) -> Outcome | None:
        """The trial of a layer of the project's, if it has attributes beside its arguments."""
        if not node.path.endswith(paths.ATTRIBUTES) or node.parent is None:
            return None
        maker, cls = self._maker(node), type(node.parent.obj)
        if maker is self._root or not origins.is_users(cls.__module__):
            return None
        # What `call` assigns, such as a count of calls, differs from any new layer's.
        known = self._fw.objects.facts(cls).user.init_parameters | assigned_by(cls, "call")
        return self._trial(maker) if self._attributes(node).keys() - known else None

    def _matters(self, cls: type, name: str) -> bool:
        """Whether predictions may depend on an attribute, unlike on an agent's replay buffer."""
        return not _SEED.fullmatch(name) and self._read_to_predict.may_read(cls, name)

    @functools.cached_property
    def _read_to_predict(self) -> Mentions:
        classes, entries = set[type](), list[Any]()
        for node in self.nodes:
            facts = self._fw.objects.facts(type(node.obj))
            held = vars(node.obj).values() if node.role is Role.LAYER else [node.obj]
            entries += (x for x in held if isinstance(x, types.FunctionType | types.MethodType))
            classes.update(facts.user_classes)
            for name, member in (item for cls in facts.user_classes for item in vars(cls).items()):
                # Keras calls the methods that override its own.
                if hasattr(facts.base, name) and name not in _NOT_FOR_PREDICTING:
                    entries += functions_in(member)
        return Mentions([], entries, classes)

    def to_config(self, records: list[Record]) -> ConfigObstacles:
        """What stands in the way of the model that stock Keras builds from its own config."""
        fw, root = self._fw, self._root
        instances = (record for record in records if isinstance(record, Instance))
        unconfigured = {r.place for r in instances if r.way == "attributes" and r.cls != r.base}
        loud = None if fw.graphs.is_network(root.obj) else "the model is a subclass"
        doubted = [maker for maker, outcome in self._trials.items() if outcome is not None]
        for node in self.nodes:
            is_layer = node.role is Role.LAYER
            if is_layer and (obstacle := self._in_layer(node)):
                return ConfigObstacles(f"{_label(node)} {obstacle}")
            has_doubt = node.path in unconfigured and not self._is_plain_network(node)
            if has_doubt or (is_layer and self._has_changed_weights(node)):
                if (maker := self._maker(node)) is None or maker is root:
                    return ConfigObstacles(loud or f"{_label(node)} is not rebuilt from a config")
                doubted.append(maker)
        for maker in doubted:
            outcome = self._trial(maker)
            is_alike = outcome is not None and outcome.state and outcome.settings
            # A nested network sorts its layers' weights by their flags.
            if outcome is None or not is_alike or (_networks_around(maker) and not outcome.flags):
                return ConfigObstacles(f"its config may not give {_label(maker)} as it is")
            if not outcome.is_from_config:
                loud = loud or f"it cannot make {_label(maker)} from a config"
        return ConfigObstacles(loud=loud)

    def _is_plain_network(self, node: StateNode) -> bool:
        """Whether a node is a network whose class adds methods alone, such as a `train_step`."""
        is_network = node.role is Role.LAYER and self._fw.graphs.is_network(node.obj)
        has_attributes = paths.join(node.path, paths.ATTRIBUTES) in self._manifest.state.values
        has_constructor = self._fw.objects.facts(type(node.obj)).defines("__init__")
        return is_network and not has_attributes and not has_constructor

    def _has_changed_weights(self, node: StateNode) -> bool:
        """Whether a layer's weights may have other types, or another order, than a new layer's."""
        fw, layer = self._fw, node.obj
        if getattr(layer, "quantization_mode", None) or getattr(layer, "lora_enabled", False):
            return True
        # The order depends on these flags, and a config keeps only a layer's.
        if not layer.trainable:
            return False
        if not all(map(fw.variables.is_trainable, fw.objects.tracked(layer)["trainable"])):
            return True
        parts = (child for _, child in self._walk.children(node) if child.role is Role.LAYER)
        return not fw.graphs.is_network(layer) and not all(part.obj.trainable for part in parts)

    def _in_layer(self, node: StateNode) -> str | None:
        functions = [x for x in vars(node.obj).values() if isinstance(x, types.FunctionType)]
        if any(map(_holds_unused_data, functions)):
            return "has a function that holds data it does not use"
        function = node.obj.function if self._fw.layers.is_lambda(node.obj) else None
        held = closure_of(function).values() if function in functions else ()
        if any(self._fw.objects.role(value) in STATEFUL for value in held):
            return "has a function that holds a layer or a variable"
        if not self._fw.graphs.is_network(node.obj):
            return None
        if self._fw.graphs.graph(node.obj) is None:
            return "has no graph yet"
        children = [child for _, child in self._walk.children(node) if child.role is Role.LAYER]
        top = node.path.partition("/")[0]
        if node.parent is not None and any(
            child.parent is not node and paths.is_within(child.path, top) for child in children
        ):
            return "shares a layer with a model around it"
        return None


def _used_to_predict(walk: Walk, root: StateNode) -> list[StateNode]:
    found = {root: None}
    pending = [root]
    while pending:
        for edge, child in walk.children(pending.pop()):
            if child not in found and stock_trials.serves_predictions(walk.fw, edge):
                found[child] = None
                pending.append(child)
    return list(found)


def _networks_around(maker: StateNode) -> list[Any]:
    """The networks between a layer and the model."""
    return [node.obj for node in maker.lineage() if node.role is Role.LAYER][1:-1]


def _label(node: StateNode) -> str:
    return printable(node.path) or "the model"


def _holds_unused_data(function: types.FunctionType) -> bool:
    """Whether a function has more in its closure and defaults than a save takes along.

    Keras would write all of it into the config, and it may be private.
    """
    if origins.is_framework(function.__module__ or ""):
        return False
    closure, named = closure_of(function), named_parts.of(function)
    kept = (*(named[name] for name in closure), *named_parts.defaults(function).values())
    whole = (*closure.values(), *(function.__defaults__ or ()))
    return any(part is not value for part, value in zip(kept, whole, strict=False))
