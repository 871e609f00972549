"""The named edges that lead from an object to the state under it."""

import enum
import functools
import types
from typing import Any, NamedTuple

from kerchive.frameworks import Framework, generators
from kerchive.frameworks.kinds import STATEFUL, Role, StateAccessor
from kerchive.introspection import named_parts, origins
from kerchive.snapshot import codec, paths, structs
from kerchive.state import accessors, children, fingerprints, graph_constants, libraries, live_codec
from kerchive.state.branches import Branch


class Edge(NamedTuple):
    """One step from an object to a child. Its name becomes a part of the child's path."""

    name: str
    child: Any
    # For a layer with a made-up name: its class and position, which a rebuilt model shares.
    alias: str | None = None
    # The attribute that holds the child, if one does.
    attribute: str | None = None


def set_by_compile(fw: Framework, model: Any) -> set[str]:
    """The names of the attributes that a model gets from `compile`, Keras's or its own."""
    user = fw.objects.facts(type(model)).user
    return {"optimizer", *(user.compiled - user.constructed)}


class EdgeFinder:
    """Lists the children of an object that may hold state."""

    def __init__(self, fw: Framework, *, loading: bool = False, compiled: bool = True) -> None:
        """Without `compiled`, it passes over all that `compile` has given a model."""
        self._fw = fw
        self.compiled = compiled
        self._loading = loading
        # The helpers that are being looked into, which may refer to each other.
        self._asking: set[int] = set()

    def of(self, obj: Any) -> list[Edge]:
        """The edges from any object, in a fixed order."""
        role = self._fw.objects.role(obj)
        if role is Role.VARIABLE or isinstance(obj, StateAccessor):
            return []
        if isinstance(obj, Branch):
            return [Edge(name, child) for name, child in obj.children.items()]
        if role is Role.CONTAINER:
            return self._of_container(obj)
        if isinstance(obj, types.FunctionType):
            defaults = {"defaults": [obj.__defaults__, obj.__kwdefaults__]}
            return self._with_fingerprints(named_parts.of(obj) | defaults)
        if isinstance(obj, types.MethodType):
            return self._named({"self": obj.__self__}, set())
        if isinstance(obj, functools.partial):
            return self._with_fingerprints(dict(children.of(obj).items))
        if generators.is_generator(obj):
            return [Edge(name, accessor) for name, accessor in accessors.protocol(obj).items()]
        if role is Role.OTHER and not self._is_users(obj):
            return self._of_helper(obj)
        edges = self._of_object(obj, role)
        if self.compiled or not self._fw.objects.is_model(obj):
            return edges
        left_out = set_by_compile(self._fw, obj) | {paths.LOSS, paths.METRICS}
        return [edge for edge in edges if (edge.attribute or edge.name) not in left_out]

    def may_hold_state(self, value: Any) -> bool:
        """Whether a walk should go into the value."""
        role = self._fw.objects.role(value)
        if role is Role.ATOM:
            return False
        if role is Role.CONTAINER:
            if not value or (type(value) is tuple and codec.ATOMS.issuperset(map(type, value))):
                return False
            if live_codec.is_data(self._fw, value, structs.IMMUTABLE):
                return False
            return any(self._leads_to_state(*leaf) for leaf in live_codec.leaves(self._fw, value))
        return self._leads_to_state(value, role)

    def _leads_to_state(self, value: Any, role: Role) -> bool:
        """Whether a value that is not a plain container may have state under it."""
        if role is not Role.OTHER:
            return role in STATEFUL
        if isinstance(value, types.FunctionType):
            # A function that is known by name brings its own globals wherever it is loaded.
            return "<" in value.__qualname__ and not origins.is_framework(value.__module__ or "")
        if isinstance(value, types.MethodType | functools.partial):
            return True
        if generators.is_generator(value):
            return True
        if isinstance(value, type | types.ModuleType | enum.Enum):
            return False
        if self._is_users(value):
            return True
        if id(value) in self._asking or not libraries.is_helper(self._fw, value):
            return False
        self._asking.add(id(value))
        try:
            return bool(self._of_helper(value))
        finally:
            self._asking.discard(id(value))

    def _is_users(self, value: Any) -> bool:
        """Whether a plain object is of the user's own class, or extends one of Keras's."""
        facts = self._fw.objects.facts(type(value))
        is_ours = facts.base is not None or not origins.is_from_index(origins.home_of(type(value)))
        return (is_ours and not facts.is_keras) or isinstance(value, types.SimpleNamespace)

    def _of_helper(self, helper: Any) -> list[Edge]:
        """Edges from a library's plain object. The file or the model may lack its seeds."""
        if not libraries.is_helper(self._fw, helper):
            return []
        objects = self._fw.objects
        return [
            edge._replace(name=f"{paths.RANDOM}/{edge.name}")
            if objects.role(edge.child) is Role.HOLDER and objects.is_keras(type(edge.child))
            else edge
            for edge in self._with_fingerprints(libraries.members_of_helper(self._fw, helper))
        ]

    def _with_fingerprints(self, members: dict[str, Any]) -> list[Edge]:
        """Edges to the members that may hold state, and to the digests of the arrays among them."""
        return self._named(members, set()) + self._fingerprints(members)

    def _fingerprints(self, members: dict[str, Any]) -> list[Edge]:
        arrays = fingerprints.arrays_among(self._fw, members)
        return [Edge(paths.FINGERPRINTS, fingerprints.accessor(self._fw, arrays))] if arrays else []

    def _of_container(self, container: Any) -> list[Edge]:
        if isinstance(container, set | frozenset):
            return []  # No order to go by; Keras's own lists lead to any layers in it.
        items = children.of(container).items
        named = zip(children.names(items), items.values(), strict=True)
        return [Edge(name, value) for name, value in named if self.may_hold_state(value)]

    def _named(self, members: dict[str, Any], taken: set[str]) -> list[Edge]:
        """Edges to the members that may hold state, under names that are not yet `taken`."""
        edges = []
        for attribute, value in members.items():
            if type(value) not in codec.ATOMS and self.may_hold_state(value):
                # Keras moves attributes such as `kernel` behind properties between releases.
                public = attribute.lstrip("_")
                name = attribute if not public or public in members else public
                edges.append(Edge(paths.unique(paths.escape(name), taken), value, None, attribute))
        return edges

    def _of_object(self, obj: Any, role: Role) -> list[Edge]:
        """Edges to an object's attributes and tracked parts, and then to its accessors."""
        fw = self._fw
        if role is Role.OPTIMIZER:
            contents = fw.optimizers.contents(obj)
            edges = self._named(contents.attributes, set(contents.slots))
            edges += self._unattributed(contents.tracked, edges, list(contents.slots.values()))
        else:
            is_model = fw.objects.is_model(obj)
            taken = {paths.OPTIMIZER} if is_model else set()
            members = libraries.without_working_data(fw, obj, fw.layers.attributes_with_state(obj))
            edges = self._of_network(obj, taken) if fw.graphs.is_network(obj) else []
            edges += self._named(
                {n: v for n, v in members.items() if not (is_model and n == "optimizer")}, taken
            )
            if is_model:
                edges += self._of_training(obj)
            if fw.layers.is_lambda(obj):
                edges += self._fingerprints(obj.arguments)
            elif role is Role.HOLDER and libraries.is_helper(fw, obj):
                return edges + self._fingerprints(libraries.members_of_helper(fw, obj))
            if tracked := [item for items in fw.objects.tracked(obj).values() for item in items]:
                edges += self._unattributed(tracked, edges, [])
            if others := fw.objects.attributes_named_like_keras(obj):
                # Last, as files have those that Keras tracks by their positions.
                edges += self._named(self._without(others, tracked), taken)
        found = fw.layers.accessors(obj)
        if not fw.objects.facts(type(obj)).is_keras:
            plain = accessors.PlainAttributes(fw, obj, loading=self._loading)
            found = {paths.ATTRIBUTES: plain.accessor(), **found, **accessors.hooks(fw, obj)}
        names = {edge.name for edge in edges}
        return edges + [
            Edge(paths.unique(name, names), accessor) for name, accessor in found.items()
        ]

    def _of_network(self, model: Any, taken: set[str]) -> list[Edge]:
        """Edges to a network's layers, and to the variables and constants in its graph."""
        edges = [
            Edge(paths.unique(paths.escape(layer.name), taken), layer, alias)
            for layer, alias in libraries.layers_with_aliases(self._fw, model)
        ]
        arguments = self._fw.graphs.arguments(model)
        leaves = live_codec.leaves(self._fw, arguments)
        if variables := [leaf for leaf, role in leaves if role is Role.VARIABLE]:
            edges.append(Edge("@arguments", variables))
        if (constants := graph_constants.accessor(self._fw, model)) is not None:
            edges.append(Edge(paths.GRAPH_CONSTANTS, constants))
        return edges

    def _of_training(self, model: Any) -> list[Edge]:
        """Edges to a model's optimizer, losses and metrics."""
        fw, edges = self._fw, []
        if self.may_hold_state(optimizer := vars(model).get("optimizer")):
            edges.append(Edge(paths.OPTIMIZER, optimizer, None, "optimizer"))
        arguments = fw.layers.compile_arguments(model)
        if arguments is None:
            return edges
        if self.may_hold_state(loss := [arguments["loss"], arguments["loss_weights"]]):
            edges.append(Edge(paths.LOSS, loss))
        leaves = live_codec.leaves(fw, [arguments["metrics"], arguments["weighted_metrics"]])
        given = [leaf for leaf, _ in leaves if self.may_hold_state(leaf)][::-1]
        # By position, since Keras renames them once it has run; its own go by name.
        metrics = {f"#{paths.escape(type(m).__name__)}.{n}": m for n, m in enumerate(given)}
        taken: set[str] = set()
        for metric in fw.layers.metrics_made_by_compile(model):
            if not any(metric is other for other in given):
                metrics[paths.unique(paths.escape(metric.name), taken)] = metric
        return [*edges, Edge(paths.METRICS, Branch(metrics))]

    def _without(self, members: dict[str, Any], tracked: list[Any]) -> dict[str, Any]:
        """The members that hold nothing of `tracked`."""
        ids = set(map(id, tracked))
        return {
            name: value
            for name, value in members.items()
            if not any(id(leaf) in ids for leaf, _ in live_codec.leaves(self._fw, value))
        }

    def _unattributed(self, tracked: list[Any], edges: list[Edge], also: list[Any]) -> list[Edge]:
        """Edges to what Keras tracks and no attribute holds, such as a weight with no handle."""
        key = self._fw.variables.key
        held = [also, *(edge.child for edge in edges)]
        if set(map(key, held)).issuperset(map(key, tracked)):
            return []
        known = {key(leaf) for leaf, _ in live_codec.leaves(self._fw, held)}
        rest = {key(item): item for item in tracked if key(item) not in known}
        return [Edge(f"#{index}", item) for index, item in enumerate(rest.values())]
