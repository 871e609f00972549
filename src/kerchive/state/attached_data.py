"""Find the data that was hung on a layer from outside, and that the model's code never names.

`model.x_val = x_val` is a script's way of carrying data around. It is no part of the model, and
may be private, so a save leaves it out.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from kerchive.display import printable
from kerchive.frameworks.kinds import STATEFUL, Role
from kerchive.introspection.mentions import Mentions
from kerchive.snapshot import paths
from kerchive.state import live_codec
from kerchive.state.credentials import is_credential
from kerchive.state.edges import Edge
from kerchive.state.walk import StateNode, Walk

# A longer container holds data, and no functions.
_MOST_ITEMS = 1000
_OWNERS = (Role.LAYER, Role.METRIC, Role.OPTIMIZER)
_mentions: "weakref.WeakKeyDictionary[Walk, tuple[Mentions, Mentions]]" = (
    weakref.WeakKeyDictionary()
)


def is_left_out(walk: Walk, obj: Any, name: str, value: Any) -> bool:
    """Whether a save leaves this attribute out, as data that was hung on the object.

    `walk` must be complete: the code of any object in it may read the attribute.
    """
    objects = walk.fw.objects
    if objects.role(obj) not in _OWNERS or callable(value) or hasattr(type(obj), name):
        return False
    facts = objects.facts(type(obj))
    if name in facts.user.anywhere or name not in objects.user_attributes(obj):
        return False
    if is_credential(name, value) or _holds_state(walk, obj, value):
        return False
    # Keras also sets attributes from outside a layer's class, as when it quantises the layer.
    is_private, is_number = name.startswith("_"), isinstance(value, int | float)
    is_keras_own = objects.role(value) is Role.OTHER and objects.is_keras(type(value))
    if value is None or is_keras_own or (is_private and is_number):
        return False
    users, of_keras = _mentions_in(walk)
    if (is_private or is_number) and name in of_keras.names:
        return False
    return not users.may_read(type(obj), name)


class AttachedData:
    """What a save leaves out of one walk: attributes, and the nodes that only those lead to."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        # The names of the attributes, by their object's node.
        self._names: dict[StateNode, list[str]] = {}
        for node in walk:
            if node.role in _OWNERS:
                attributes = walk.fw.objects.user_attributes(node.obj).items()
                if names := [n for n, v in attributes if is_left_out(walk, node.obj, n, v)]:
                    self._names[node] = names

    def without(self, obj: Any, attributes: dict[str, Any]) -> dict[str, Any]:
        """Those of an object's attributes that are stored."""
        node = self._walk.find(obj) if self._names else None
        left_out = self._names.get(node, ()) if node else ()
        return {name: value for name, value in attributes.items() if name not in left_out}

    @functools.cached_property
    def hidden(self) -> set[StateNode]:
        """The nodes that only attached data, or an object that is a credential, leads to."""
        nodes = list(self._walk)
        if not self._names and not any(n.role is Role.OTHER and not n.is_accessor for n in nodes):
            return set()

        def is_followed(owner: StateNode, edge: Edge) -> bool:
            is_attached = edge.attribute in self._names.get(owner, ())
            return not is_attached and not is_credential(edge.attribute or edge.name, edge.child)

        # Generators and gradients are added to a walk without edges that lead to them.
        linked = {child for node in nodes for _, child in self._walk.children(node)}
        return linked - _reached(self._walk, is_followed)

    def notes(self) -> list[str]:
        """The note for a save's report, if anything is left out."""
        if not self._names:
            return []
        found = (paths.join(n.path, name) for n, names in self._names.items() for name in names)
        listed = ", ".join(map(printable, found))
        return [
            f"Not stored, as the model's code never names them: {listed}. "
            "To keep such data with the model, give it as metadata=."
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
        classes = {cls for part in parts for cls in objects.facts(type(part)).user_classes}
        users = Mentions(classes, filter(callable, parts))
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
