"""Record an object by its config or by its attributes, and find the parts it makes itself."""

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from kerchive.architecture import factories
from kerchive.errors import KerchiveError
from kerchive.frameworks import changed_settings
from kerchive.frameworks.base.configs import named_parameters
from kerchive.frameworks.base.objects import ClassFacts
from kerchive.frameworks.kinds import STATEFUL, Role
from kerchive.introspection import origins
from kerchive.snapshot import codec, packing, paths
from kerchive.snapshot.codec import CannotRecord
from kerchive.snapshot.records import Attached, Instance, Part, reachable, references
from kerchive.snapshot.values import Fields, Ref, Value
from kerchive.state import libraries, live_codec
from kerchive.state.accessors import PlainAttributes
from kerchive.state.edges import Edge, set_by_compile
from kerchive.state.walk import StateNode

if TYPE_CHECKING:
    from kerchive.architecture.recording.recorder import Recorder

# Children that `compile` brings, which are recorded with its arguments.
_FROM_COMPILE = (paths.OPTIMIZER, paths.LOSS, paths.METRICS)
# Makes the record of an object, given its index and its path.
_Way = Callable[[Any, int, str], Instance]
_parameters_of_base = functools.lru_cache(256)(named_parameters)


class InstanceRecorder:
    """Records an object in the first way that works: by its config, or by its attributes.

    By config, a load runs the constructor and `build`, which make the object's parts anew. Those
    parts get no records of their own: they are *claimed*, as the steps that lead to them from their
    owner, so that whatever shares one gets the new one. Attributes that were set later are attached
    afterwards.

    By attributes, a load runs only the Keras base's constructor, and sets all of the user's
    attributes. A way that fails leaves nothing in the table.
    """

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._fw = recorder.fw
        self._table = recorder.table
        # The objects that another makes for itself: that owner's record, and the way from it.
        self._claims: dict[Any, Part] = {}
        # The records that lead to no other object.
        self._leaves: dict[int, None] = {}
        self._constructing: set[int] = set()
        self._config_depth = 0

    def known(self, obj: Any, where: str) -> Ref | None:
        """The record of an object that has one, or that is a part of one that has."""
        key = self._recorder.key(obj)
        ref = self._table.find(key)
        if ref is not None and ref.id in self._constructing:
            raise CannotRecord(where, "refers back to an object that is constructed from it")
        if ref is None and key in self._claims:
            return self._table.put(self._table.reserve(key, obj), self._claims[key])
        return ref

    @contextlib.contextmanager
    def constructing(self, index: int, *, allow_reentry: bool = False) -> Iterator[None]:
        """Within the block, refuse references to the object whose arguments are being recorded."""
        if not allow_reentry:
            self._constructing.add(index)
        try:
            yield
        finally:
            self._constructing.discard(index)

    def record(self, obj: Any, where: str) -> Ref:
        """Record an object. If no way works, raise the first one's failure."""
        if self._fw.objects.role(obj) is Role.OTHER and (ref := self._as_leaf(obj, where)):
            return ref
        failures: list[CannotRecord] = []
        for way in self._ways(obj):
            try:
                return self._table.attempt(self._record_by, way, obj, where)
            except CannotRecord as failure:
                failures.append(failure)
        raise failures[0]

    def _as_leaf(self, obj: Any, where: str) -> Ref | None:
        """Record a stateless object of Keras's whose config is flat, as most initialisers' are."""
        recorder = self._recorder
        if type(obj) not in recorder.object_types or recorder.walk.find(obj) is not None:
            return None
        config = self._config(obj, None, where)
        if not all(map(codec.is_json, config.values())) or not codec.has_text_keys(config):
            return None
        index = self._table.reserve(recorder.key(obj), obj)
        self._table.remember(self._leaves, index, None)
        cls = recorder.code.symbol(type(obj), where)
        return self._table.put(index, Instance(cls.id, "config", Fields(config)))

    def _record_by(self, way: _Way, obj: Any, where: str) -> Ref:
        index = self._table.reserve(self._recorder.key(obj), obj)
        return self._table.put(index, way(obj, index, where))

    def by_arguments(self, obj: Any, arguments: dict[str, Any], where: str) -> Ref:
        """Record an object of a back end's class as a call of that class."""
        index = self._table.reserve(self._recorder.key(obj), obj)
        with self.constructing(index):
            cls = self._recorder.code.symbol(type(obj), where, is_of_backend=True)
            record = Instance(cls.id, "config")
            record.config = self._recorder.public(arguments, where)
        if self._recorder.walk.find(obj) is not None:
            self._claim_parts(obj, record, index, set())
        return self._table.put(index, record)

    def _ways(self, obj: Any) -> list[_Way]:
        """The methods that may record the object, best first."""
        fw, facts = self._fw, self._fw.objects.facts(type(obj))
        if facts.is_keras:
            return [self._by_attributes if fw.graphs.is_network(obj) else self._by_config]
        for cls in facts.user_classes:
            if "get_config" in vars(cls) and not fw.layers.is_lambda(obj):
                return [self._by_whole_config, self._by_attributes, self._by_config]
            if "__init__" in vars(cls) and not _inherits_library_config(facts, cls):
                if self._left_to_subclass(obj):
                    return [self._by_whole_config, self._by_attributes]
                return [self._by_attributes]
        inherits_config = facts.base not in (None, facts.core) and not fw.layers.is_lambda(obj)
        return [self._by_config if inherits_config else self._by_attributes]

    def _left_to_subclass(self, obj: Any) -> dict[str, Any]:
        """The function of Keras 2's wrapper of a loss or a metric, which its config leaves out."""
        base = self._fw.objects.facts(type(obj)).base
        if base is None or self._fw.name != "keras2" or "fn" not in _parameters_of_base(base):
            return {}
        attributes = self._fw.objects.every_attribute(obj)
        return {"fn": attributes.get("fn", attributes.get("_fn"))}

    def _config(self, obj: Any, base: type | None, where: str) -> dict[str, Any]:
        if reason := changed_settings.obstacle(self._fw.objects, obj):
            raise CannotRecord(where, reason)
        try:
            config = self._fw.configs.get(obj, base)
        except KerchiveError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise CannotRecord(where, f"has a get_config that failed ({cause})") from error
        in_effect = changed_settings.in_effect(self._fw.objects, obj)
        return config | {name: value for name, value in in_effect.items() if name in config}

    def _by_whole_config(self, obj: Any, index: int, where: str) -> Instance:
        """Record by config, if it has every argument. One left out would load as its default."""
        cls, facts = type(obj), self._fw.objects.facts(type(obj))
        first = next(c for c in facts.user_classes if vars(c).keys() & {"__init__", "get_config"})
        if not facts.defines("from_config") or "get_config" not in vars(first):
            given = {*self._config(obj, None, where), "name", "trainable", "dtype"}
            if facts.saves_itself:
                # Its hooks bring back what it leaves out, such as a vocabulary.
                given |= facts.library.init_parameters
            if left_out := set(named_parameters(cls)) - given:
                raise CannotRecord(where, f"has a get_config that leaves out {min(left_out)}")
        return self._by_config(obj, index, where)

    def _has_changed_part(self, obj: Any) -> bool:
        """Whether a layer under it has a setting that its constructor would not give again."""
        fw = self._fw
        parts = fw.layers.layers_under(obj) if fw.objects.role(obj) is Role.LAYER else ()
        return any(changed_settings.is_changed(fw.objects, part) for part in parts)

    def _by_config(self, obj: Any, index: int, where: str) -> Instance:
        """Record the config, the parts that it makes, and the attributes that came later."""
        cls, facts = type(obj), self._fw.objects.facts(type(obj))
        if origins.is_users(cls.__module__) and self._has_changed_part(obj):
            raise CannotRecord(
                where,
                "has a layer with other settings than it was made with, which its config would "
                "lose. Have its constructor give them",
            )
        config = self._config(obj, None, where)
        takes_config_as_is = facts.base in (None, facts.core) or self._left_to_subclass(obj)
        if not facts.is_keras and not facts.defines("from_config") and takes_config_as_is:
            try:
                inspect.signature(cls.__init__).bind(obj, **config)
            except TypeError as error:
                raise CannotRecord(
                    where, f"has a config that its constructor refuses: {error}"
                ) from error
        self._constructing.add(index)
        try:
            record = Instance(self._recorder.code.symbol(cls, where).id, "config")
            record.config = self._encode_config(obj, config, where)
        finally:
            self._constructing.discard(index)
        if self._fw.objects.role(obj) in STATEFUL or not facts.is_keras:
            later = self._later_attributes(obj)
            grafts = self._claim_parts(obj, record, index, set(later))
            record.attached = self._attached(obj, later | grafts, where, required=set(grafts))
        return self._finish(obj, record, where, bare=False)

    def _encode_config(self, obj: Any, config: dict[str, Any], where: str) -> Value:
        self._config_depth += 1
        try:
            if self._fw.layers.is_lambda(obj):
                with self._recorder.code.storing_source():
                    return self._recorder.public(config, where)
            if (
                self._fw.objects.facts(type(obj)).is_keras
                and self._fw.objects.role(obj) is Role.LAYER
            ):
                return self._recorder.encode(config, where)
            return self._recorder.public(config, where)
        finally:
            self._config_depth -= 1

    def _by_attributes(self, obj: Any, index: int, where: str) -> Instance:
        """Record the Keras base's config or graph, and each of the user's attributes."""
        fw, recorder = self._fw, self._recorder
        facts = fw.objects.facts(type(obj))
        record = Instance(recorder.code.symbol(type(obj), where).id, "attributes")
        attributes = self._own_attributes(obj)
        base = facts.base
        if base is not None and fw.graphs.is_network(obj):
            record.base = recorder.code.symbol(fw.graphs.base_of(obj), where).id
            graph = fw.graphs.graph(obj)
            record.graph = None if graph is None else recorder.graph(graph, where)
            record.config = recorder.encode(fw.graphs.internals(obj), where)
        elif base is not None:
            record.base = recorder.code.symbol(base, where).id
            config = self._config(obj, base, where) | self._left_to_subclass(obj)
            record.config = self._encode_config(obj, config, where)
            if base is not facts.core or fw.objects.role(obj) is Role.OPTIMIZER:
                attributes |= self._claim_parts(obj, record, index, set(attributes))
        required = set() if facts.is_keras else set(attributes)
        record.attached = self._attached(obj, attributes, where, required=required)
        if not facts.is_keras and fw.objects.role(obj) is not Role.OPTIMIZER:
            tracked = {name: items for name, items in fw.objects.tracked(obj).items() if items}
            record.internals = {"tracked": recorder.encode(tracked, where)}
        if not facts.is_keras:
            record.internals |= recorder.fields(self._about_constructor(obj, attributes), where)
        return self._finish(obj, record, where, bare=True)

    def _about_constructor(self, obj: Any, attributes: dict[str, Any]) -> dict[str, Any]:
        """What a load needs in order to tell which attributes the class has gained since."""
        assigned = self._fw.objects.assigned_at_setup(type(obj), is_built=True)
        unset = sorted(assigned - attributes.keys())
        return {"parameters": named_parameters(type(obj))} | ({"unset": unset} if unset else {})

    def _own_attributes(self, obj: Any) -> dict[str, Any]:
        """The attributes that will be missing after the Keras base's `__init__` and `build`."""
        fw, facts = self._fw, self._fw.objects.facts(type(obj))
        attributes = fw.objects.user_attributes(obj)
        if fw.objects.role(obj) is Role.OPTIMIZER:
            # An optimizer's `build` runs again on a load, so store its attributes as before that.
            for name in facts.user.built & attributes.keys():
                if name not in facts.user.in_init:
                    del attributes[name]
            for name, value in attributes.items():
                if name.lstrip("_") in fw.optimizers.contents(obj).slots:
                    attributes[name] = type(fw.objects.plain(value))()
            if facts.base is facts.core:
                attributes |= fw.optimizers.constructor_state(obj)
        elif facts.defines("build") or facts.defines("build_from_config"):
            # The user's `build` will not run, and so neither will the one that it extends.
            from_build = facts.concrete.built - {"call"}
            inherited = fw.layers.attributes_with_state(obj)
            attributes = {n: v for n, v in inherited.items() if n in attributes or n in from_build}
        attributes |= fw.objects.attributes_named_like_keras(obj)
        attributes = self._recorder.attached.without(obj, attributes)
        # In the order of their assignment, which is that of the weights in Keras 2.
        in_order = {name: None for name in fw.objects.every_attribute(obj) if name in attributes}
        return {n: self._to_attach(obj, n, v) for n, v in (in_order | attributes).items()}

    def _to_attach(self, obj: Any, name: str, value: Any) -> Any:
        """An attribute's value, or what takes its place until the load has put the state back."""
        fw, walk = self._fw, self._recorder.walk
        if libraries.is_transient(fw, obj, name, value):
            if not isinstance(value, set | dict):
                return None
            objects = [node.obj for node in walk if id(node.obj) in value]
            if isinstance(value, set) and len(objects) == len(value):
                return factories.Ids(objects)
        is_buffer = isinstance(value, list | deque) and packing.is_worth_packing(value)
        is_stored = is_buffer and self._is_in_state(obj, name, value)
        if is_stored and not fw.objects.facts(type(obj)).saves_itself:
            return deque(maxlen=value.maxlen) if isinstance(value, deque) else []
        return value

    def _is_in_state(self, obj: Any, name: str, value: Any) -> bool:
        """Whether an attribute is among the plain data that is stored with the state."""
        facts = self._fw.objects.facts(type(obj))
        if facts.is_keras or self._recorder.walk.find(obj) is None:
            return False
        return PlainAttributes(self._fw, obj, loading=True).is_stored(name, value)

    def _later_attributes(self, obj: Any) -> dict[str, Any]:
        """The attributes that a constructor and `build` would not give an object."""
        fw, facts = self._fw, self._fw.objects.facts(type(obj))
        if not (attributes := fw.objects.user_attributes(obj)):
            return {}
        given = facts.user.constructed - facts.user.running - facts.user.compiled
        if fw.objects.role(obj) is Role.OPTIMIZER:
            given = facts.user.anywhere
        attributes = self._recorder.attached.without(obj, attributes)
        attributes = libraries.without_working_data(fw, obj, attributes)
        return {
            name: value
            for name, value in attributes.items()
            if name not in given and not self._is_in_state(obj, name, value)
        }

    def _attached(
        self, obj: Any, attributes: dict[str, Any], where: str, *, required: set[str]
    ) -> Attached | None:
        """Encode the attributes that a load sets afterwards, and the arguments of `compile`.

        One that cannot be recorded is left out, unless it is `required` or holds state.
        """
        fw, recorder = self._fw, self._recorder
        from_compile, arguments = set(), None
        attached = Attached()
        if fw.objects.is_model(obj):
            from_compile = set_by_compile(fw, obj)
            required = required | fw.objects.facts(type(obj)).user.compiled
            arguments = fw.layers.compile_arguments(obj)
            if not recorder.walk.edges.compiled:
                attributes = {n: v for n, v in attributes.items() if n not in from_compile}
                arguments = None
            elif arguments is None and vars(obj).get("optimizer") is not None:
                attributes = attributes | {"optimizer": obj.optimizer}
        for name, value in attributes.items():
            target = attached.compiled_attributes if name in from_compile else attached.attributes
            try:
                place = paths.join(where, paths.escape(name))
                target[name] = self._table.attempt(recorder.public_member, name, value, place)
            except CannotRecord:
                # A class with a config can do without such an attribute, unless it holds state.
                if name in required or any(
                    role in STATEFUL for _, role in live_codec.leaves(fw, value)
                ):
                    raise
        if arguments is not None:
            attached.compile = recorder.encode(arguments, paths.join(where, "compile"))
        return None if attached == Attached() else attached

    def _finish(self, obj: Any, record: Instance, where: str, *, bare: bool) -> Instance:
        """Add what Keras's bases keep outside any config. `bare`: it is recorded by attributes."""
        fw, role = self._fw, self._fw.objects.role(obj)
        internals: dict[str, Any] = {}
        if role is Role.LAYER:
            internals = fw.layers.internals(obj, bare=bare)
            is_built_by_parent = self._config_depth > 0
            runs_build = not bare or not fw.objects.facts(type(obj)).defines("build")
            if runs_build and not is_built_by_parent and not fw.layers.can_be_built_again(obj):
                raise CannotRecord(where, "was built by hand from a shape that it did not keep")
        elif role is Role.OPTIMIZER:
            keys, patterns = fw.optimizers.decay_exemptions(obj)
            if keys or patterns:
                nodes = self._recorder.walk.variables_by_key(obj)
                internals["no_decay"] = [nodes[k].obj for k in keys if k in nodes], patterns
        if internals.get("arguments"):
            internals["arguments"] = self._recorder.redactor.redacted(internals["arguments"], where)
        if internals:
            record.internals = record.internals | self._recorder.fields(internals, where)
        if role in STATEFUL:
            record.place = where
        return record

    def _claim_parts(
        self, obj: Any, record: Instance, index: int, recorded: set[str]
    ) -> dict[str, Any]:
        """Note what `obj` will make for itself, and return attributes that it must be given."""
        walk = self._recorder.walk
        top = walk.find(obj)
        if top is None or not top.edges:
            return {}
        passed = self._given_to(top, record.config)
        owners, seen = {index}, {top}
        grafts: dict[str, Any] = {}
        extended: list[tuple[StateNode, dict[str, Any]]] = []
        pending: deque[tuple[StateNode, list[str], set[str]]] = deque([(top, [], recorded)])
        while pending:
            node, steps, skipped = pending.popleft()
            for edge, child in walk.children(node):
                if child in seen or child.is_accessor or self._is_recorded(node, edge, skipped):
                    continue
                if child in passed or self._belongs_elsewhere(child, owners):
                    if node is top and edge.attribute is not None and child.role in STATEFUL:
                        grafts[edge.attribute] = child.obj
                    elif child not in passed and self._recorder.key(child.obj) in self._claims:
                        raise CannotRecord(
                            child.path, "is shared with an object whose config does not say so"
                        )
                    continue
                seen.add(child)
                way, later = [*steps, edge.alias or edge.name], {}
                if child.role in STATEFUL:
                    owners |= self._claim(child, Part(index, way))
                    if child.role in (Role.LAYER, Role.METRIC):
                        later = self._later_attributes(child.obj)
                        extended.append((child, later))
                pending.append((child, way, set(later)))
        for node, later in extended:
            if attached := self._attached(node.obj, later, node.path, required=set()):
                part = self._claims[self._recorder.key(node.obj)]
                ref = self._recorder.reference(node.obj, node.path)
                self._table.put(ref.id, Part(part.owner, part.steps, attached))
                record.parts = [*record.parts, ref.id]
        return grafts

    def _is_recorded(self, node: StateNode, edge: Edge, attributes: set[str]) -> bool:
        """Whether the child is recorded another way: with `compile`, or among `attributes`."""
        is_compiled = edge.name in _FROM_COMPILE and self._fw.objects.is_model(node.obj)
        return is_compiled or edge.attribute in attributes

    def _belongs_elsewhere(self, node: StateNode, owners: set[int]) -> bool:
        """Whether an object is another owner's part, or is itself still being recorded."""
        key = self._recorder.key(node.obj)
        if key in self._claims:
            return self._claims[key].owner not in owners
        ref = self._table.find(key)
        return ref is not None and not self._table.is_finished(ref.id)

    def _claim(self, node: StateNode, part: Part) -> set[int]:
        """Make an object a part, and return its record if it had one of its own."""
        key = self._recorder.key(node.obj)
        self._table.remember(self._claims, key, part)
        ref = self._table.find(key)
        return set() if ref is None else {self._table.put(ref.id, part).id}

    def _given_to(self, top: StateNode, config: Value) -> set[StateNode]:
        """The nodes of the objects that a config holds, and of everything under them."""
        walk, table = self._recorder.walk, self._table
        if not (roots := [index for index in references(config) if index not in self._leaves]):
            return {top}
        given = (table.objects[index] for index in reachable(table.records, roots))
        pending = [node for node in map(walk.find, given) if node not in (None, top)]
        reached = {top, *pending}
        while pending:
            fresh = {child for _, child in walk.children(pending.pop())} - reached
            reached |= fresh
            pending += fresh
        return reached


def _inherits_library_config(facts: ClassFacts, cls: type) -> bool:
    """Whether a class with a constructor of its own is meant to use a library's `get_config`."""
    in_library = [c for c in facts.user_classes if origins.is_library(c.__module__)]
    has_config = any("get_config" in vars(c) for c in in_library)
    return has_config and (cls in in_library or facts.saves_itself)
