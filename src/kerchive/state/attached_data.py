"""Find the data that was hung on a layer from outside, and that the model's code never names.

`model.x_val = x_val` is a script's way of carrying data around. It is no part of the model, and
may be private, so a save leaves it out.
"""

import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from kerchive.display import printable
from kerchive.frameworks.kinds import STATEFUL, Role
from kerchive.introspection import origins
from kerchive.introspection.mentions import Mentions
from kerchive.snapshot import paths
from kerchive.state import live_codec
from kerchive.state.credentials import is_credential
from kerchive.state.edges import Edge
from kerchive.state.redaction import with_members
from kerchive.state.walk import StateNode, Walk

# A longer container holds data, and no functions.
_MOST_ITEMS = 1000
_OWNERS = (Role.LAYER, Role.METRIC, Role.OPTIMIZER)
_LEFT_OUT = (
    "Not stored, as the model's code never names them: {}. "
    "To keep such data with the model, give it as metadata=."
)
_KEPT = "Stored, as the model's code may read them, although they were set from outside: {}."
_mentions: "weakref.WeakKeyDictionary[Walk, tuple[Mentions, Mentions]]" = (
    weakref.WeakKeyDictionary()
)


def is_left_out(walk: Walk, obj: Any, name: str, value: Any) -> bool:
    """Whether a save leaves this attribute out, as data that was hung on the object.

    `walk` must be complete: the code of any object in it may read the attribute.
    """
    return _is_unread(walk, obj, name, value) and not _holds_state(walk, obj, value)


def _is_unread(walk: Walk, obj: Any, name: str, value: Any) -> bool:
    return _is_hung(walk, obj, name, value) and not _mentions_in(walk)[0].may_read(type(obj), name)


def _is_owner(walk: Walk, obj: Any) -> bool:
    """Whether an object's class says which attributes it has: a layer's, or a user's helper's."""
    if (role := walk.fw.objects.role(obj)) is not Role.OTHER:
        return role in _OWNERS
    cls, node = type(obj), walk.find(obj)
    if node is None or node.path.startswith(paths.STATE) or dataclasses.is_dataclass(cls):
        return False
    classes = cls.__mro__[:-1]
    has_constructor = any("__init__" in vars(c) for c in classes)
    return has_constructor and all(origins.is_users(c.__module__) for c in classes)


def _lends_a_method(walk: Walk, obj: Any) -> bool:
    """Whether a helper is in the model for a bound method alone, as by `loss=self.loss`."""
    node = walk.find(obj)
    if node is None or node.parent is None or not isinstance(node.parent.obj, types.MethodType):
        return False
    has_hooks = any(hasattr(type(obj), hook) for hook in ("get_config", "get_state", "state_dict"))
    return node.role is Role.OTHER and not has_hooks and _is_owner(walk, obj)


def _is_hung(walk: Walk, obj: Any, name: str, value: Any) -> bool:
    """Whether an attribute is data that no class of the model's has given its object."""
    objects = walk.fw.objects
    if callable(value) or hasattr(type(obj), name) or not _is_owner(walk, obj):
        return False
    if name in objects.facts(type(obj)).user.anywhere and not _lends_a_method(walk, obj):
        return False
    if name not in objects.user_attributes(obj) or is_credential(name, value):
        return False
    # Keras also sets attributes from outside a layer's class, as when it quantises the layer.
    is_private, is_number = name.startswith("_"), isinstance(value, int | float)
    is_keras_own = objects.role(value) is Role.OTHER and objects.is_keras(type(value))
    if value is None or is_keras_own or (is_private and is_number):
        return False
    return not ((is_private or is_number) and name in _mentions_in(walk)[1].names)


class AttachedData:
    """What a save leaves out of one walk: attributes, and the nodes that only those lead to."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        # The names of the attributes, by their object's node.
        self._names: dict[StateNode, list[str]] = {}
        # What is stored of each container that has state among its data, by the container's id.
        self._parts: dict[int, Any] = {}
        # For the report: the paths of what is left out, and of data that must stay.
        self._left_out: list[str] = []
        self._kept: list[str] = []
        for node in walk:
            if not node.is_accessor and _is_owner(walk, node.obj):
                for name, value in walk.fw.objects.user_attributes(node.obj).items():
                    self._sort(node, name, value)

    def _sort(self, node: StateNode, name: str, value: Any) -> None:
        walk, path = self._walk, paths.join(node.path, name)
        if is_left_out(walk, node.obj, name, value):
            self._names.setdefault(node, []).append(name)
            self._left_out.append(path)
        elif _is_unread(walk, node.obj, name, value):
            self._state_in(node.obj, value, path)
        elif not isinstance(value, int | float) and _is_hung(walk, node.obj, name, value):
            self._kept += [] if _holds_state(walk, node.obj, value) else [path]

    def _state_in(self, owner: Any, value: Any, path: str) -> Any:
        """A container with None for each item that holds no state."""
        plain = self._walk.fw.objects.plain(value) if isinstance(value, dict | list) else value
        if type(plain) not in (dict, list, tuple) or id(value) in self._parts:
            return self._parts.get(id(value), value)
        self._parts[id(value)], changed = value, dict[Any, Any]()
        for key, item in plain.items() if isinstance(plain, dict) else enumerate(plain):
            if callable(item) or _holds_state(self._walk, owner, item):
                changed[key] = self._state_in(owner, item, f"{path}/{key}")
            elif item is not None:
                changed[key] = None
                self._left_out.append(f"{path}/{key}")
        if any(item is not plain[key] for key, item in changed.items()):
            self._parts[id(value)] = with_members(plain, changed)
        return self._parts[id(value)]

    def without(self, obj: Any, attributes: dict[str, Any]) -> dict[str, Any]:
        """Those of an object's attributes that are stored."""
        node = self._walk.find(obj) if self._names else None
        left_out = self._names.get(node, ()) if node else ()
        stored = {name: value for name, value in attributes.items() if name not in left_out}
        if self._parts:
            is_unread = functools.partial(_is_unread, self._walk, obj)
            stored |= {n: self._parts.get(id(v), v) for n, v in stored.items() if is_unread(n, v)}
        return stored

    @functools.cached_property
    def hidden(self) -> set[StateNode]:
        """The nodes that only attached data, or an object that is a credential, leads to."""
        nodes = list(self._walk)
        if not self._names and not any(n.role is Role.OTHER and not n.is_accessor for n in nodes):
            return set()

        def is_followed(owner: StateNode, edge: Edge) -> bool:
            is_attached = edge.attribute in self._names.get(owner, ())
            if id(owner.obj) in self._parts and not callable(edge.child):
                is_attached = not _holds_state(self._walk, owner.obj, edge.child)
            return not is_attached and not is_credential(edge.attribute or edge.name, edge.child)

        # Generators and gradients are added to a walk without edges that lead to them.
        linked = {child for node in nodes for _, child in self._walk.children(node)}
        return linked - _reached(self._walk, is_followed)

    def notes(self) -> list[str]:
        """The notes for a save's report, on what is left out and on what must stay."""
        notes = {_LEFT_OUT: self._left_out, _KEPT: self._kept}
        return [
            note.format(printable(", ".join(found), 2000)) for note, found in notes.items() if found
        ]


def _holds_state(walk: Walk, owner: Any, value: Any) -> bool:
    """Whether a variable, a generator or a state hook is in a value, other than by its owner."""
    if any(role in STATEFUL for _, role in live_codec.types_in(walk.fw, value, frozenset())):
        return True
    top, start = walk.find(owner), walk.find(value)
    seen = set(top.lineage()) if top else set()
    pending = [start] if start else []
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            is_plain = node.path.endswith((paths.ATTRIBUTES, paths.FINGERPRINTS))
            if node.role in STATEFUL or (node.is_accessor and not is_plain):
                return True
            pending += (child for _, child in walk.children(node))
    return False


def _mentions_in(walk: Walk) -> tuple[Mentions, Mentions]:
    """What the users' code in a walk mentions, and what Keras's classes in it do.

    The code of an attached object, such as a trainer, counts only once other code names it.
    """
    if walk in _mentions:
        return _mentions[walk]
    objects, users = walk.fw.objects, Mentions((), ())
    parts: list[Any] = []
    while len(found := list(_parts_with_code(walk, users))) > len(parts):
        parts = found
        classes: dict[bool, set[type]] = {False: set(), True: set()}
        for part in parts:
            classes[_lends_a_method(walk, part)].update(objects.facts(type(part)).user_classes)
        users = Mentions(classes[False], filter(callable, parts), lenders=classes[True])
    ancestors = {cls for part in parts for cls in type(part).__mro__}
    _mentions[walk] = users, Mentions(filter(objects.is_keras, ancestors), None)
    return _mentions[walk]


def _parts_with_code(walk: Walk, users: Mentions) -> Iterator[Any]:
    """The model's objects, and the callables that they hold, such as activations and losses."""

    def is_followed(owner: StateNode, edge: Edge) -> bool:
        if owner.role not in _OWNERS or edge.attribute is None or callable(edge.child):
            return True
        is_users = edge.attribute in fw.objects.user_attributes(owner.obj)
        return not is_users or users.may_read(type(owner.obj), edge.attribute)

    fw = walk.fw
    for node in _reached(walk, is_followed):
        if node.is_accessor or node.role in (Role.VARIABLE, Role.CONTAINER):
            continue
        yield node.obj
        held = list(getattr(node.obj, "__dict__", {}).values())
        if fw.objects.is_model(node.obj):
            held.append(fw.layers.compile_arguments(node.obj))
        for value in held:
            is_short = fw.objects.role(value) is not Role.CONTAINER or len(value) <= _MOST_ITEMS
            leaves = live_codec.leaves(fw, value) if is_short else ()
            yield from (leaf for leaf, role in leaves if role is Role.OTHER and callable(leaf))


def _reached(walk: Walk, is_followed: Callable[[StateNode, Edge], bool]) -> set[StateNode]:
    """The roots and the nodes with variables, and all that the followed edges lead to."""
    pending = [node for node in walk if node.parent is None or node.role in STATEFUL]
    reached = set(pending)
    while pending:
        parent = pending.pop()
        for edge, child in walk.children(parent):
            if child not in reached and is_followed(parent, edge):
                reached.add(child)
                pending.append(child)
    return reached
