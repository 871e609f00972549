"""The table of settings of live layers and optimizers, and its comparison with a file's."""

import contextlib
import enum
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.introspection import named_parts, origins, references, source
from kerchive.introspection.assignments import functions_in
from kerchive.snapshot import paths, settings, stored_settings
from kerchive.snapshot.manifest import Manifest
from kerchive.snapshot.records import Instance, Node, Record, Symbol
from kerchive.snapshot.settings import Described, Table
from kerchive.snapshot.trust_requirements import RISKY_LAYERS
from kerchive.snapshot.values import Array, Ref, descend
from kerchive.state import libraries
from kerchive.state.attached_data import AttachedData
from kerchive.state.credentials import is_credential
from kerchive.state.walk import StateNode, Walk

# A larger array in a config is data, and no setting.
_MOST_ELEMENTS = 1 << 16
_PLAIN = (bool, int, float, str)
_NUMBERS_AND_FUNCTIONS = (bool, int, float, types.FunctionType, types.BuiltinFunctionType)
# The config of a risky layer holds a pickle or a path.
_WITHOUT_SETTINGS = frozenset({"InputLayer", *RISKY_LAYERS})


def of(fw: Framework, nodes: Iterable[StateNode]) -> Table:
    """The settings of the layers and optimizers among a walk's nodes, by their live paths."""
    reader, table = _Reader(fw), Table()
    for node in filter(reader.has_settings, nodes):
        table |= reader.table(node.obj, node.path)
    return table


def to_store(walk: Walk, manifest: Manifest, attached: AttachedData) -> Table:
    """The settings that a manifest's records do not hold already."""
    fw, records = walk.fw, manifest.records()
    reader, table = _Reader(fw, attached), Table()
    for node in walk.having(Role.LAYER):
        table |= _layers_of(fw, node.obj, node.path)
    if records and not manifest.state.entries and _is_all_keras(manifest):
        return table
    recorded = {r.place: r for r in records if isinstance(r, Instance) and r.place is not None}
    places = set()
    for node in filter(reader.has_settings, walk):
        if node.path not in recorded or not _says_everything(recorded[node.path], records):
            table |= reader.table(node.obj, node.path)
            places.add(node.path)
    known = stored_settings.of(manifest, places) if places else {}
    return {path: text for path, text in table.items() if known.get(path) != text}


def _layers_of(fw: Framework, obj: Any, path: str) -> Table:
    """The classes of a network's layers, which show an edit to those that have no weights."""
    if not fw.graphs.is_network(obj):
        return {}
    classes = (type(layer).__name__ for layer in obj.layers)
    text = ", ".join(name for name in classes if name != "InputLayer")
    return {paths.join(path, settings.LAYERS): settings.shortened(text)}


def _is_all_keras(manifest: Manifest) -> bool:
    """Whether each record says everything, which is quick to tell for Keras's own models."""
    return not any(path.startswith(paths.CONSTANTS) for path in manifest.tensors) and all(
        isinstance(record, Instance | Node) or _says_everything(record, [])
        for record in manifest.records()
    )


def _says_everything(record: Record, records: list[Record], depth: int = 0) -> bool:
    """Whether a record is of Keras's own class, with a config of plain values and more of such."""
    if isinstance(record, Symbol):
        return record.module.partition(".")[0] == "keras"
    if not isinstance(record, Instance) or record.way != "config" or depth > 3:
        return False
    if not _says_everything(records[record.cls], records):
        return False
    for part in descend(record.config):
        if isinstance(part, Array):
            return False
        if isinstance(part, Ref) and not _says_everything(records[part.id], records, depth + 1):
            return False
    return True


def differing(
    fw: Framework, manifest: Manifest, nodes: Sequence[StateNode], *, is_whole: bool
) -> list[str]:
    """The live paths of the settings in which these nodes differ from their stored counterparts.

    Unless the restore `is_whole`, the model may have other layers on purpose.
    """
    if manifest.architecture is None and not manifest.settings:
        return []
    stored, reader, found = stored_settings.of(manifest), _Reader(fw), list[str]()
    is_other_generation = manifest.writer.framework != fw.name
    for node in filter(reader.has_settings, nodes):
        place = node.stored or ""
        for path, texts in settings.differences(stored, reader.table(node.obj, place)).items():
            # Keras 2 and 3 spell these in other ways.
            is_respelled = path.endswith(("axis", "class", "function", "reduction")) or (
                "None" in texts and not path.endswith(("regularizer", "constraint"))
            )
            is_redacted = any(paths.is_within(p, path) for p in manifest.state.redacted)
            if not is_redacted and not (is_other_generation and is_respelled):
                found.append(paths.join(node.path, path[len(place) :].lstrip("/")))
    # A layer of another class has been named already, and more exactly.
    if is_whole and not is_other_generation and not any(p.endswith("/class") for p in found):
        for node in nodes:
            if settings.differences(stored, _layers_of(fw, node.obj, node.stored or "")):
                found.append(paths.join(node.path, settings.LAYERS))
    return found


class _Reader:
    """Describes live values as `snapshot/stored_settings.py` does stored ones."""

    def __init__(self, fw: Framework, attached: AttachedData | None = None) -> None:
        self._fw, self._objects, self._attached = fw, fw.objects, attached
        self._name_of: Callable[[Any], str] = functools.cache(self._stored_name)

    def has_settings(self, node: StateNode) -> bool:
        """False for a part of one of Keras's layers, whose config covers it."""
        if node.role is not Role.LAYER:
            return node.role is Role.OPTIMIZER
        owner = node.parent
        while owner is not None and owner.role is Role.CONTAINER:
            owner = owner.parent
        if owner is None or owner.role is not Role.LAYER:
            return True
        return not (self._is_keras_layer(owner.obj) and self._is_keras_layer(node.obj))

    def _is_keras_layer(self, obj: Any) -> bool:
        """Whether a layer's class is Keras's own, and it is no network of other layers."""
        is_keras = self._objects.facts(type(obj)).is_keras
        return is_keras and not self._fw.graphs.is_network(obj)

    def table(self, obj: Any, path: str) -> Table:
        is_keras = self._is_keras_layer(obj)
        describe = functools.partial(self._describe, with_layers=is_keras)
        table = settings.tabulate(path, self._members(obj), describe)
        if is_keras and self._objects.role(obj) is Role.LAYER:
            table[paths.join(path, "class")] = type(obj).__name__
        return table

    def _members(self, obj: Any) -> dict[str, Any]:
        """An object's config, and those attributes that are objects. The state has plain ones."""
        fw, facts = self._fw, self._objects.facts(type(obj))
        config: dict[str, Any] = {}
        is_network = self._objects.role(obj) is Role.LAYER and fw.graphs.is_network(obj)
        has_config = facts.base is not None or facts.defines("get_config")
        if has_config and not is_network and type(obj).__name__ not in _WITHOUT_SETTINGS:
            is_own = facts.defines("get_config") and not fw.layers.is_lambda(obj)
            # A `get_config` that fails leaves nothing to compare.
            with contextlib.suppress(Exception):
                config = fw.configs.get(obj, None if is_own else facts.base)
        if facts.is_keras:
            return config
        attributes = libraries.without_working_data(fw, obj, self._objects.user_attributes(obj))
        if self._attached is not None:
            attributes = self._attached.without(obj, attributes)
        objects = {
            name: value
            for name, value in attributes.items()
            if self._is_of_objects(value) and name not in facts.user.running
        }
        of_class = {
            name: settings.digest(value) if isinstance(value, str) else value
            for name in _class_constants(type(obj)) & facts.user.mentioned_outside_constructors
            if name not in attributes and not is_credential(name, value := getattr(obj, name))
        }
        return _without_credentials(dict(sorted(of_class.items())) | objects | config)

    def _is_of_objects(self, value: Any) -> bool:
        """Whether a value is an object, or a container of functions."""
        role = self._objects.role
        if role(value) is not Role.CONTAINER:
            return role(value) is Role.OTHER
        items = value.values() if isinstance(value, dict) else value
        return bool(value) and all(callable(x) and role(x) is Role.OTHER for x in items)

    def _describe(self, value: Any, *, with_layers: bool) -> Any:
        role = self._objects.role(value)
        if role is Role.CONTAINER:
            return self._container(value, with_layers=with_layers)
        if isinstance(value, np.generic):
            return value.item()
        if role is Role.ARRAY and value.size <= _MOST_ELEMENTS and value.dtype.kind in "biuf":
            return Described(settings.digest(value.astype("float32").tobytes()))
        if role is Role.LAYER and with_layers and self._is_keras_layer(value):
            return Described(self._name_of(type(value)), self._members(value))
        return self._object(value) if role is Role.OTHER else None

    def _container(self, value: Any, *, with_layers: bool) -> Any:
        if isinstance(value, dict):
            if embedded := self._fw.configs.embedded_in(value):
                return self._describe(embedded.value, with_layers=with_layers)
            return _without_credentials(value)
        if not isinstance(value, list | tuple) or any(is_credential(None, x) for x in value):
            return None
        return [item.item() if isinstance(item, np.generic) else item for item in value]

    def _object(self, value: Any) -> Described | None:
        """A function, a class, an enum's member, or an object such as a regularizer."""
        if isinstance(value, types.FunctionType) and value.__name__ == "<lambda>":
            if (text := source.function_source(value)) is None:
                return None
            return Described(settings.digest(text), _captured_by(value))
        if isinstance(value, types.FunctionType) and "<locals>" in value.__qualname__:
            is_users = origins.is_users(origins.module_of(value))
            return Described(self._name_of(value), _captured_by(value) if is_users else {})
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            return Described(self._name_of(value))
        if isinstance(value, functools.partial):
            arguments = _numbers_in(dict(enumerate(value.args)) | value.keywords)
            return Described("partial", {"func": value.func} | arguments)
        if isinstance(value, enum.Enum):
            return Described(str(value.name))
        facts = self._objects.facts(type(value))
        if facts.base is None and not (facts.user_classes and callable(value)):
            return None
        return Described(self._name_of(type(value)), self._members(value))

    def _stored_name(self, symbol: Any) -> str:
        """The last part of the name under which a record has a class or a function."""
        _, name = self._fw.symbols.name_of(symbol) or ("", origins.importable_name(symbol))
        return (name or str(symbol.__qualname__)).rpartition(".")[2]


def _without_credentials(members: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in members.items() if not is_credential(key, value)}


def _class_constants(cls: type) -> frozenset[str]:
    """The names of the plain attributes of the user's classes that none of their methods sets."""
    classes = [c for c in cls.__mro__ if origins.is_users(c.__module__)]
    members = {name: member for c in reversed(classes) for name, member in vars(c).items()}
    if not (plain := {n for n, m in members.items() if type(m) in _PLAIN and n[:2] != "__"}):
        return frozenset()
    functions = (f for c in classes for member in vars(c).values() for f in functions_in(member))
    return frozenset(plain).difference(*(references.written_by(f.__code__) for f in functions))


def _captured_by(function: types.FunctionType) -> dict[Any, Any]:
    """The settings in a function's globals, closure and defaults, without what it changes."""
    scope = named_parts.of(function) | named_parts.defaults(function)
    written = references.written_by(function.__code__)
    if references.AN_ITEM in written:
        scope = {name: value for name, value in scope.items() if not isinstance(value, list | dict)}
    return _numbers_in({name: value for name, value in scope.items() if name not in written})


def _numbers_in(members: dict[Any, Any], depth: int = 0) -> dict[Any, Any]:
    """The numbers and functions among some members, and in their dicts. Texts may be private."""
    found: dict[Any, Any] = {}
    for key, value in members.items():
        if type(value) in _NUMBERS_AND_FUNCTIONS or isinstance(value, np.integer | np.floating):
            found[key] = value
        elif type(value) is dict and depth < 3:
            found[key] = _numbers_in(value, depth + 1)
        elif type(value) in (list, tuple) and (numbers := _flat_numbers(value[:_MOST_ELEMENTS])):
            # A list may be data, so only a digest is kept.
            found[f"{key}[:]"] = settings.digest(np.array(numbers, "float64").tobytes())
    return found


def _flat_numbers(items: Any, depth: int = 0) -> list[Any]:
    if isinstance(items, list | tuple) and depth < 4:
        return [number for item in items for number in _flat_numbers(item, depth + 1)]
    return [items] if isinstance(items, int | float | np.integer | np.floating) else []
