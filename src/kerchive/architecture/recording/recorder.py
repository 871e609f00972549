"""Describe live objects as the records from which `building/builder.py` makes them again."""

import functools
import types
from typing import Any

from numpy.typing import NDArray

from kerchive.architecture import factories
from kerchive.architecture.recording.code import CodeRecorder
from kerchive.architecture.recording.instances import InstanceRecorder
from kerchive.architecture.recording.record_table import RecordTable
from kerchive.frameworks.kinds import STATEFUL, LiveGraph, Role
from kerchive.introspection import named_parts, origins
from kerchive.snapshot import paths
from kerchive.snapshot.codec import CannotRecord, describe
from kerchive.snapshot.records import Architecture, Graph, Made, Node, Part, Variable
from kerchive.snapshot.values import Ref, Serialized, Value, Wire
from kerchive.state.attached_data import AttachedData
from kerchive.state.live_codec import LiveEncoder, LiveTensors
from kerchive.state.redaction import Redactor
from kerchive.state.walk import StateNode, Walk

_HEAP_TYPE = 1 << 9


class Recorder(LiveEncoder):
    """An encoder that gives each object that is not plain data a record, and refers to that."""

    # A load checks the architecture before it reads any tensor, so nothing may hide in one.
    packs = False

    def __init__(self, walk: Walk, tensors: LiveTensors, *, code: bool) -> None:
        super().__init__(walk.fw, tensors, lambda _: None)
        self.walk = walk
        self.key = walk.fw.variables.key
        self.table = RecordTable()
        self.code = CodeRecorder(self, everything=code)
        self.instances = InstanceRecorder(self)
        self.attached = AttachedData(walk)
        self.redactor = Redactor(walk.fw.objects.plain)
        for node in walk:
            is_object = node.role is not Role.VARIABLE and not node.is_accessor
            if is_object and not self.fw.objects.facts(type(node.obj)).is_keras:
                self.redactor.learn(self.fw.objects.user_attributes(node.obj))
        self._wires: dict[int, Wire] = {}
        self._captured: list[StateNode] = []

    def architecture(self, model: Any) -> Architecture:
        root = self.reference(model, "")
        self._share_whole_objects()
        self.code.note_split_globals()
        found = {node.path: self.table.find(self.key(node.obj)) for node in self._captured}
        captured = {path: ref.id for path, ref in found.items() if ref is not None}
        return Architecture(self.table.records, root.id, captured)

    def _share_whole_objects(self) -> None:
        """Give code the whole object in place of its named fields, if that is stored anyway.

        Other code may change the object, and this code must see that.
        """
        for index, obj in enumerate(self.table.objects):
            if not isinstance(obj, named_parts.Fields):
                continue
            if (whole := self.table.find(self.key(obj.__origin__))) is not None:
                self.table.put(index, Part(whole.id, []))

    @functools.cached_property
    def _wrappers(self) -> dict[int, Any]:
        """Keras's variables, by the id of the back end's own variable inside each."""
        variables = self.fw.variables
        natives = ((variables.native(n.obj), n.obj) for n in self.walk.having(Role.VARIABLE))
        return {id(own): outer for own, outer in natives if self.key(own) != self.key(outer)}

    def store(self, array: NDArray[Any], where: str, origin: object) -> str:
        return super().store(array, f"{paths.CONSTANTS}/{where.strip('/')}", origin)

    def node_of(self, obj: Any) -> StateNode:
        """The node of an object's state. One that the walk did not reach becomes a new root."""
        if (node := self.walk.find(obj)) is None:
            self.walk.visit({f"{paths.CAPTURED}/{len(self._captured)}": obj})
            self._captured.append(node := self.node_of(obj))
        return node

    def container(self, value: Any, where: str, origin: object) -> Value:
        if type(value) is dict and (embedded := self.fw.configs.embedded_in(value)):
            if "inbound_nodes" in value:
                raise CannotRecord(where, "is a graph inside a config")
            return Serialized(self.encode(embedded.value, where))
        return super().container(value, where, origin)

    def other(self, value: Any, where: str) -> Value:
        role = self.fw.objects.role(value)
        if role is Role.WIRE:
            self.object_types.add(type(value))
            # One that is in no graph was left on an attribute by a symbolic call.
            return self._wires.get(id(value))
        if role is Role.TENSOR or (
            role is Role.CONTAINER and self.fw.objects.plain(value) is not value
        ):
            return super().other(value, where)
        return self.reference(value, where)

    def reference(self, obj: Any, where: str) -> Ref:
        """Record any object, once, and return the reference to it."""
        if (known := self.instances.known(obj, where)) is not None:
            return known
        role = self.fw.objects.role(obj)
        if role in STATEFUL:
            where = self.node_of(obj).path
        if role is Role.VARIABLE and (wrapper := self._wrappers.get(id(obj))) is not None:
            return self.made(obj, "native_variable", [wrapper], where)
        if role is Role.VARIABLE:
            index = self.table.reserve(self.key(obj), obj)
            options = self.encode(self.fw.variables.options(obj), where)
            return self.table.put(index, Variable(where, options))
        if isinstance(obj, types.ModuleType):
            return self.code.module(obj, frozenset(), None, where)
        if (
            type(obj) in self.object_types
            and role is not Role.WIRE
            and (role is Role.LAYER or not self.code.goes_by_name(obj, has_recipe=False))
        ):
            return self.instances.record(obj, where)
        public = self.redactor.partial(obj, where) if type(obj) is functools.partial else obj
        recipe = factories.recipe(public) or self.fw.objects.recipe(obj)
        if self.code.goes_by_name(obj, has_recipe=recipe is not None):
            return self.code.symbol(obj, where)
        if recipe is not None:
            maker, arguments = recipe
            return self.made(obj, maker, arguments, where)
        if (keywords := self.fw.objects.arguments(obj)) is not None:
            return self.instances.by_arguments(obj, keywords, where)
        if not self._is_made_of_attributes(obj):
            raise CannotRecord(where, f"is {describe(obj)}, which cannot be recorded")
        if self.fw.objects.is_keras(type(obj)) and self.fw.objects.facts(type(obj)).is_keras:
            # Keras's own classes have a recipe for all of their objects, or for none.
            self.object_types.add(type(obj))
        return self.instances.record(obj, where)

    def public(self, value: Any, where: str) -> Value:
        """Encode a value of the user's, with None for each credential in it."""
        return self.encode(self.redactor.redacted(value, where), where)

    def public_member(self, name: str, value: Any, where: str) -> Value:
        """Like `public`, for an attribute or a variable. `where` ends in its name."""
        return self.encode(self.redactor.named(name, value, where), where)

    def made(self, obj: Any, maker: str, arguments: list[Any], where: str) -> Ref:
        """Record an object as a call of a known maker."""
        index = self.table.reserve(self.key(obj), obj)
        with self.instances.constructing(
            index, allow_reentry=maker.endswith(("method", "function"))
        ):
            args = [self.public(argument, where) for argument in arguments]
        return self.table.put(index, Made(maker, args))

    def _is_made_of_attributes(self, obj: Any) -> bool:
        """Whether a config or attributes can stand for the whole object."""
        cls = type(obj)
        facts = self.fw.objects.facts(cls)
        if facts.base is not None:
            return self.fw.objects.role(obj) is not Role.CALLBACK
        if facts.defines("get_config"):
            return not origins.is_framework(cls.__module__)
        # Anything from C or from a framework keeps part of itself where attributes do not show.
        return cls is not object and all(
            c.__flags__ & _HEAP_TYPE
            and "__new__" not in vars(c)
            and not origins.is_framework(c.__module__)
            for c in cls.__mro__
            if c.__module__ not in ("abc", "typing", "collections.abc") and c is not object
        )

    def graph(self, graph: LiveGraph, where: str) -> Graph:
        """Record a functional graph's calls. A call that models share is recorded once."""
        nodes = []
        for call in graph.calls:
            known = self.table.find(id(call.key))
            index = self.table.reserve(id(call.key), call.key) if known is None else known.id
            nodes.append(index)
            if known is None:
                path = paths.join(where, paths.escape(call.operation.name))
                node = Node(self.reference(call.operation, path).id)
                if call.output_specs is not None:
                    # Most calls take only tensors, among which there is no credential to look for.
                    are_wires = all(id(argument) in self._wires for argument in call.args)
                    node.args = (self.encode if are_wires else self.public)(call.args, path)
                    node.kwargs = self.public(call.kwargs, path) if call.kwargs else None
                    node.outputs = self.encode(call.output_specs, path)
                self.table.put(index, node)
                for position, tensor in enumerate(call.outputs):
                    self.table.remember(self._wires, id(tensor), Wire(index, position))
        return Graph(self.encode(graph.inputs, where), self.encode(graph.outputs, where), nodes)
