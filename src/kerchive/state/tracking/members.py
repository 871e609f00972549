"""Every attribute and item under the model, a data source or a callback of a `fit`.

Where a `Walk` finds variables, this finds all the rest too, and says of each member what kind of
thing it holds and whether it is ours to write.
"""

import collections
import dataclasses
import enum
import functools
import io
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kerchive.frameworks import Framework, callbacks, generators, settings
from kerchive.frameworks.kinds import STATEFUL, Role, StateAccessor
from kerchive.introspection import origins, source
from kerchive.introspection.assignments import code_objects
from kerchive.snapshot import paths, structs
from kerchive.state import accessors, children, credentials, digests, libraries, live_codec
from kerchive.state.branches import Branch
from kerchive.state.children import SCRIPT, Children, Part, Script

COMPILE = "compile"
# What these assign as they run is restored with the model's variables.
STEP_METHODS = ("call", "__call__", "train_step", "test_step", "compute_loss", "update_state")
# The value of a member that a restore is about to add.
MISSING: Any = object()

_NAMESPACES = ("SimpleNamespace", "Namespace", "UserDict", "UserList", "ChainMap")
# A data source's dict with more keys is taken for samples, and not for named fields.
_MOST_FIELDS = 32
_DEEPEST = 32


class RootKind(enum.Enum):
    """What the members lie under."""

    MODEL = enum.auto()
    DATA = enum.auto()
    CALLBACK = enum.auto()


# How many of another library's objects a path may go through. An augmenter nests several.
_LIBRARY_DEPTH = {RootKind.MODEL: 2, RootKind.DATA: 8, RootKind.CALLBACK: 2}


class Kind(enum.Enum):
    """What a member holds, which decides how it is compared and restored."""

    # Plain data that is taken as a whole: a number, a text, an array, a table or a flat list.
    DATA = enum.auto()
    VARIABLE = enum.auto()
    # State behind a getter and a setter, such as a random generator's.
    ACCESSOR = enum.auto()
    # A dict or any other object, whose state is in the members under it.
    OBJECT = enum.auto()
    # Its position cannot be restored.
    ITERATOR = enum.auto()
    # A credential, a lock or a connection. It is never stored, and its live value stays.
    IGNORED = enum.auto()


class Scope(NamedTuple):
    """How the members under an object are treated. Its children inherit this."""

    is_writable: bool = True
    # Whether its collections may be training samples, which are never stored.
    has_samples: bool = False
    # Whether a `Walk` saves the variables here.
    is_walked: bool = False
    # Whether it is the script's: a global, a class attribute, a running function's variable, or
    # data that was hung on the model.
    is_script: bool = False
    # Only random generators and variables count, as among a library's private attributes.
    ignores_data: bool = False
    # Under an object that has `get_state`, nothing is state, but it shows what the data is.
    is_setting: bool = False
    # How many objects of other libraries the path has gone through.
    libraries: int = 0
    # The product of the lengths of the containers above, which tells a dataset that is grouped.
    width: int = 1


@dataclasses.dataclass(slots=True, eq=False)
class Member:
    """One attribute or item."""

    path: str
    key: Any
    value: Any
    parent: "Member | None"
    scope: Scope
    # The group of its parent's children that it belongs to, which can replace it.
    group: Children
    kind: Kind = Kind.OBJECT
    accessor: StateAccessor | None = None
    # An earlier member that holds the very same object.
    link: "Member | None" = None
    # Whether a `Walk` from here saves the variables under it.
    starts_walk: bool = False
    # The keys of its own children, by their names.
    names: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def owner(self) -> Any:
        return None if self.parent is None else self.parent.value

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def place(self) -> Any:
        """What tells this attribute, item or variable from all others, by whichever path."""
        is_variable = isinstance(self.owner, Script) and self.owner.place_of(self.key)
        return is_variable or (id(self.owner), self.name)


class Visitor:
    """May change the members as a search meets them. This one leaves them alone."""

    def __init__(self, opened: Collection[str] = ()) -> None:
        # The containers that must have members, even if they would be taken as a whole.
        self.opened = opened

    def visit(self, member: Member) -> None:
        """Called for each member, before its children are listed."""

    def edit(self, member: Member, group: Children) -> Children:
        """The first group of a member's children, as the search should go on with it."""
        return group


@dataclasses.dataclass
class Boundary:
    """What the trackers of one `fit` leave to each other, and to the model's walk."""

    # By id, a name for each object that another root owns.
    outside: dict[int, str] = dataclasses.field(default_factory=dict)
    # The ids of the objects with variables that are saved with the model.
    walked: set[int] = dataclasses.field(default_factory=set)
    # The owner's id and the name of each attribute that a save of the model leaves out.
    attached: set[tuple[int, str]] = dataclasses.field(default_factory=set)
    # Whether a member holds a collection that a data source's tracker follows.
    is_followed_as_data: Callable[[Member], bool] = lambda member: False
    # The arrays that `fit` was given.
    samples: list[Any] = dataclasses.field(default_factory=list)


class MemberFinder:
    """Lists the members under one root."""

    def __init__(self, fw: Framework, root: Any, root_kind: RootKind, boundary: Boundary) -> None:
        self._fw, self._root, self._root_kind, self._boundary = fw, root, root_kind, boundary
        self._running = _running_code()
        # By the function or the class whose code it is.
        self._scripts: dict[Any, Script | None] = {}

    def members(self, visitor: Visitor | None = None) -> dict[str, Member]:
        """All members by path, breadth first so that a shared object has its shortest path."""
        visitor = visitor or Visitor()
        found: dict[str, Member] = {}
        by_id: dict[int, Member] = {}
        scope = Scope(
            has_samples=self._root_kind is RootKind.DATA,
            is_walked=self._root_kind is RootKind.MODEL,
        )
        root = Member("", None, self._root, None, scope, Children({}))
        # An object with several paths is the root's own if it can be, or else the script's.
        ours = collections.deque([root])
        scripts, watched = collections.deque[Member](), collections.deque[Member]()
        while ours or scripts or watched:
            member = (ours or scripts or watched).popleft()
            self.classify(member, visitor)
            visitor.visit(member)
            if member.value is MISSING:
                continue
            if not member.scope.ignores_data or member.kind in (Kind.VARIABLE, Kind.ACCESSOR):
                found[member.path] = member
            if (
                self.has_identity(member)
                and by_id.setdefault(id(member.value), member) is not member
            ):
                member.link = by_id[id(member.value)]
                continue
            for child in self._children(member, visitor):
                if child.scope.ignores_data or not child.scope.is_writable:
                    watched.append(child)
                else:
                    (scripts if child.scope.is_script else ours).append(child)
        return found

    def has_identity(self, member: Member) -> bool:
        """Whether it matters which object a member holds, and not only what is in it."""
        if member.kind is not Kind.DATA:
            return member.kind is not Kind.VARIABLE and member.value is not None
        is_fixed = isinstance(member.value, tuple | frozenset | enum.Enum)
        return not is_fixed and self._fw.objects.role(member.value) is not Role.ATOM

    def classify(self, member: Member, visitor: Visitor) -> None:
        """Set a member's kind from its value."""
        fw, value, scope = self._fw, member.value, member.scope
        role = fw.objects.role(value)
        member.kind, member.accessor = Kind.OBJECT, None
        if role is Role.WIRE or credentials.is_credential(member.key, value):
            member.kind = Kind.IGNORED
        elif role is Role.ATOM:
            member.kind = Kind.DATA
        elif self.is_outside(member):
            pass
        elif role is Role.VARIABLE:
            member.kind = Kind.VARIABLE
        elif self._is_whole(member, role) and not (
            role is Role.CONTAINER and member.path in visitor.opened
        ):
            member.kind = Kind.IGNORED if self._is_left_to_others(member) else Kind.DATA
        elif (accessor := self._accessor_of(member, role)) is not None:
            member.kind, member.accessor = Kind.ACCESSOR, accessor
        elif role is Role.OTHER and _is_handle(value):
            member.kind = Kind.IGNORED
        elif role is Role.OTHER and isinstance(value, Iterator) and not is_users(value):
            member.kind = Kind.ITERATOR if scope.is_writable else Kind.IGNORED
        if role in STATEFUL and not self.is_outside(member):
            member.starts_walk = self._starts_walk(member, role)
            is_walked = member.starts_walk or id(value) in self._boundary.walked
            member.scope = scope._replace(is_walked=scope.is_walked or is_walked, width=1)
        elif any(value is array or _is_view_of(array, value) for array in self._boundary.samples):
            member.scope = scope._replace(has_samples=True)

    def is_outside(self, member: Member) -> bool:
        return member.parent is not None and id(member.value) in self._boundary.outside

    def _starts_walk(self, member: Member, role: Role) -> bool:
        """Whether a callback's layer or optimizer is saved whole, and not only what has changed."""
        scope = member.scope
        is_own = scope._replace(is_script=False, width=1) == Scope()
        is_small = not self._fw.objects.is_model(member.value) and not scope.is_script
        return (
            self._root_kind is RootKind.CALLBACK and is_own and (is_small or role is Role.OPTIMIZER)
        )

    def _is_left_to_others(self, member: Member) -> bool:
        """Whether a collection is a data source's, or a log that a data source only adds to."""
        if self._root_kind is not RootKind.DATA:
            return self._boundary.is_followed_as_data(member)
        if not isinstance(member.owner, Script) or not isinstance(member.value, list):
            return False
        name = member.key.rpartition(".")[2]
        return all(source.only_appends_to(f.__code__, name) for f in member.owner.functions)

    def _is_whole(self, member: Member, role: Role) -> bool:
        """Whether a value is compared as a whole, and not member by member."""
        fw, value = self._fw, member.value
        if role is not Role.CONTAINER:
            return (
                role is Role.TENSOR or digests.is_array_like(value) or isinstance(value, enum.Enum)
            )
        if isinstance(value, set | frozenset) or member.path.count("/") >= _DEEPEST:
            return True
        if is_progress(fw, member) or is_saved_with_model(fw, member):
            return True
        is_dict = isinstance(value, dict)
        if not value:
            return not is_dict
        first = next(iter(value.values() if is_dict else value))
        if fw.objects.role(first) in STATEFUL or generators.is_generator(first) or callable(first):
            return False
        if len(value) * member.scope.width > digests.MANY_ITEMS:
            return True
        if is_dict and settings.holds_ids(dict(value)):
            return True
        if member.scope.has_samples and _may_be_samples(value, first):
            return self._is_inert(value, 0)
        return not is_dict and all(map(self._is_flat, list(value)))

    def _is_flat(self, item: Any) -> bool:
        """Whether an item of a list is data with no named or changeable parts."""
        if isinstance(item, tuple):
            return all(map(self._is_flat, item))
        is_leaf = self._fw.objects.role(item) in (Role.ATOM, Role.ARRAY, Role.TENSOR)
        return is_leaf or isinstance(item, enum.Enum)

    def _is_inert(self, value: Any, depth: int) -> bool:
        """Whether a value is data, or records of data, to judge by its first items."""
        role = self._fw.objects.role(value)
        if role in (Role.ATOM, Role.ARRAY, Role.TENSOR) or isinstance(value, enum.Enum):
            return True
        if role is Role.CONTAINER:
            parts = list(value.values() if isinstance(value, dict) else value)[:_MOST_FIELDS]
        elif is_users(value) or structs.kind_of(type(value)):
            if callable(value) or hasattr(value, "__getitem__") or hasattr(value, "get_state"):
                return False
            parts = list(children.attributes_of(value).values())
        else:
            return False
        return depth < 4 and all(self._is_inert(part, depth + 1) for part in parts)

    def _accessor_of(self, member: Member, role: Role) -> StateAccessor | None:
        """The accessor that stands for a value's whole state, if it has one that may be used."""
        value = member.value
        if role is Role.HOLDER:
            return next(iter(self._fw.layers.accessors(value).values()), None)
        if isinstance(value, io.IOBase):
            is_input = not value.closed and value.seekable() and not value.writable()
            return StateAccessor(value.tell, value.seek) if is_input else None
        if not generators.is_generator(value):
            has_methods = hasattr(type(value), "get_state") and hasattr(type(value), "set_state")
            # Another library's object may stand for much more than its part in this `fit`.
            may_ask = member.parent is None or self._root_kind is RootKind.DATA or is_users(value)
            if role in STATEFUL or member.scope.ignores_data or not (has_methods and may_ask):
                return None
        return next(iter(accessors.protocol(value).values()), None)

    def _children(self, member: Member, visitor: Visitor) -> Iterator[Member]:
        """The members directly under one member."""
        if self.is_outside(member) or member.path.count("/") > _DEEPEST:
            return
        for number, (group, scope) in enumerate(self._groups(member)):
            group = group if number else visitor.edit(member, group)
            names = children.names(group.items)
            for name, (key, value) in zip(names, group.items.items(), strict=True):
                member.names[name] = key
                yield Member(paths.join(member.path, name), key, value, member, scope, group)

    def _groups(self, member: Member) -> Iterator[tuple[Children, Scope]]:
        """A member's children, in groups that share their setter and their scope."""
        value, scope = member.value, member.scope
        role = self._fw.objects.role(value)
        if isinstance(value, Branch):
            yield Children(value.children), scope
        elif role is Role.CONTAINER and member.kind in (Kind.OBJECT, Kind.DATA):
            yield from self._of_container(member)
        elif member.kind is Kind.ACCESSOR and role is not Role.HOLDER:
            if self._root_kind is RootKind.DATA and hasattr(value, "get_state"):
                yield Children(self._constants_of(value)), scope._replace(is_setting=True)
            yield from self._script_of(value, scope)
        elif member.kind is Kind.IGNORED and role is Role.OTHER and not _is_pythons(value):
            # It cannot be put back, but a generator in it shows that it has state, as in a game.
            yield from self._of_library_object(value, scope._replace(is_writable=False), False)
        elif member.kind not in (Kind.OBJECT, Kind.ACCESSOR):
            return
        elif children.has_own_rule(value):
            yield from self._of_code(value, scope)
        else:
            yield from self._of_object(member)

    def _of_container(self, member: Member) -> Iterator[tuple[Children, Scope]]:
        """A container's items, unless it is taken whole, and a subclass's attributes."""
        value, scope = member.value, member.scope
        if member.kind is Kind.OBJECT:
            yield children.of(value), scope._replace(width=scope.width * max(1, len(value)))
        if is_users(value) and getattr(value, "__dict__", value) is not value:
            own = {f".{name}": item for name, item in vars(value).items()}
            yield Children(own, lambda name, item: setattr(value, name[1:], item)), scope

    def _of_code(self, value: Any, scope: Scope) -> Iterator[tuple[Children, Scope]]:
        """The children of a function, a class, and the others that `children.of` has a rule for."""
        group = children.of(value)
        if isinstance(value, types.FunctionType) and value.__code__ in self._running:
            shared = value.__code__.co_freevars
            group = group._replace(items={n: v for n, v in group.items.items() if n not in shared})
        if group.make is not None:
            # A resume calls the function again, so its result need not be stored.
            scope = scope._replace(has_samples=True)
        if type(value).__module__ == "queue":
            if self._root_kind is not RootKind.CALLBACK and not scope.is_script:
                return  # A loader's queue holds the batches that it has read ahead.
            scope = scope._replace(is_writable=False)
        yield group, scope
        if isinstance(value, types.FunctionType | type):
            yield from self._script_of(value, scope)

    def _script_of(self, obj: Any, scope: Scope) -> Iterator[tuple[Children, Scope]]:
        code = obj if isinstance(obj, types.FunctionType | type) else type(obj)
        if code not in self._scripts:
            self._scripts[code] = script = children.script_of(code)
            if script and not isinstance(code, type) and code.__code__ in self._running:
                script.add_closure(code)
        if (script := self._scripts[code]) is not None and not scope.ignores_data:
            has_samples = self._root_kind is RootKind.DATA
            yield Children({SCRIPT: script}), Scope(has_samples=has_samples, is_script=True)

    def _constants_of(self, obj: Any) -> dict[str, Any]:
        """Of an object that has `get_state`, the attributes that only its constructor sets."""
        if generators.is_generator(obj):
            return {}
        code = self._fw.objects.facts(type(obj)).user
        changing = code.running | code.mentioned_from(["get_state"])
        changing |= code.assigned_from(["set_state"])
        found = self._fw.objects.user_attributes(obj)
        return {name: value for name, value in found.items() if name not in changing}

    def _of_object(self, member: Member) -> Iterator[tuple[Children, Scope]]:
        """An object's attributes, without those that Keras or a walk looks after."""
        fw, obj, scope = self._fw, member.value, member.scope
        facts, role = fw.objects.facts(type(obj)), fw.objects.role(obj)
        is_namespace = _is_pythons(obj) and type(obj).__name__ in _NAMESPACES
        if _is_pythons(obj) and not (is_namespace or isinstance(obj, Collection)):
            return
        is_of_keras = facts.base is not None
        # The root is what `fit` was given, so it is ours even if a library defines its class.
        is_root = member.parent is None and not facts.is_keras
        if not (is_namespace or is_of_keras or is_root or is_users(obj)):
            yield from self._of_library_object(obj, scope, True)
            yield from self._script_of(obj, scope)
            return
        found = fw.objects.user_attributes(obj) if is_of_keras else children.attributes_of(obj)
        if role is Role.LAYER:
            found = libraries.without_working_data(fw, obj, found)
            found = {n: v for n, v in found.items() if not settings.is_initializer(fw, v)}
        if role is Role.CALLBACK:
            found = {n: v for n, v in found.items() if n not in settings.GIVEN_TO_CALLBACKS}
        if scope.is_walked:
            stepped = facts.user.assigned_from(STEP_METHODS)
            found = {n: v for n, v in found.items() if n not in stepped or isinstance(v, Iterator)}
        if is_of_keras:
            found = settings.of(fw, obj) | self._parts_of(obj) | found
        attached = {n: found.pop(n) for n in [*found] if (id(obj), n) in self._boundary.attached}
        group = children.of_attributes(obj, found)
        if is_of_keras:
            # Keras's own attributes come and go as it builds and runs an object.
            group = Children(found, functools.partial(settings.assign, fw, obj))
        yield group, scope
        yield group._replace(items=attached), Scope(is_script=True)
        yield from self._script_of(obj, scope)

    def _parts_of(self, obj: Any) -> dict[str, Any]:
        """What a model keeps outside its attributes. Layers with made-up names go by position."""
        fw = self._fw
        if not fw.objects.is_model(obj):
            return {}
        parts = {"optimizer": vars(obj).get("optimizer")}
        parts[COMPILE] = Branch(settings.given_to_compile(fw, obj))
        if fw.graphs.is_network(obj):
            named = libraries.layers_with_aliases(fw, obj)
            parts["layers"] = Branch({Part(a) if a else x.name: x for x, a in named})
        return parts

    def _of_library_object(
        self, obj: Any, scope: Scope, has_data: bool
    ) -> Iterator[tuple[Children, Scope]]:
        """The attributes of another library's object, or without `has_data` its generators.

        Under a data source they are restored, as an augmenter's must be. Elsewhere they are only
        watched.
        """
        is_data = self._root_kind is RootKind.DATA
        # Nobody could add get_state to a library's own callback, to say what matters in it.
        is_in_library = self._root_kind is RootKind.CALLBACK and not is_users(self._root)
        if scope.libraries >= _LIBRARY_DEPTH[self._root_kind] or is_in_library:
            return
        is_writable = scope.is_writable and is_data
        inner = scope._replace(is_writable=is_writable, libraries=scope.libraries + 1)
        attributes = children.attributes_of(obj)
        public = {name: value for name, value in attributes.items() if not name.startswith("_")}
        private = {
            name: value
            for name, value in attributes.items()
            if name not in public and settings.is_followed_in_library(name, value)
        }
        if has_data:
            yield children.of_attributes(obj, public), inner
        if has_data and _is_collection(obj):
            # All that is known of an unknown container is whether its content has changed.
            content = digests.deep(self._fw, attributes or _content_of(obj))
            yield Children({Part("@content"): content}), inner._replace(is_writable=False)
        yield Children(private if has_data else public | private), inner._replace(ignores_data=True)


def is_users(value: Any) -> bool:
    """Whether an object's class is the user's, and extends no library's but a framework's."""
    cls: type = type(value)
    return origins.is_users_class(cls)


def is_progress(fw: Framework, member: Member) -> bool:
    """Whether a member is where one of Keras's callbacks keeps how far it has come."""
    is_named = isinstance(member.key, str) and member.key in callbacks.PROGRESS
    return is_named and member.key in fw.objects.facts(type(member.owner)).concrete.anywhere


def is_saved_with_model(fw: Framework, member: Member) -> bool:
    """Whether a member is an attribute with arrays, which a `Walk` stores and restores."""
    owner, value = member.owner, member.value
    if (
        not member.scope.is_walked
        or isinstance(owner, Branch)
        or fw.objects.facts(type(owner)).is_keras
    ):
        return False
    return live_codec.has_arrays(fw, value) and live_codec.is_data(fw, value, structs.IMMUTABLE)


def holds_variables(fw: Framework, container: Any) -> bool:
    """Whether there is a variable or a layer in a nest of containers, which is a walk's to fill."""
    return any(role in STATEFUL for _, role in live_codec.types_in(fw, container, frozenset()))


def _may_be_samples(container: Any, first: Any) -> bool:
    """Whether a data source's container is neither named fields nor a few groups of samples."""
    size = len(first) if isinstance(first, list) else getattr(first, "size", 0)
    if not isinstance(container, dict):
        return len(container) > 1 and not (isinstance(first, list) and size > len(container))
    are_few = len(container) <= _MOST_FIELDS or size > _MOST_FIELDS
    return not (are_few and all(map(children.is_label, list(container))))


def _is_view_of(part: Any, whole: Any) -> bool:
    return isinstance(part, np.ndarray) and part.base is whole and whole is not None


def _is_collection(value: Any) -> bool:
    return isinstance(value, Collection) and origins.is_library(type(value).__module__)


def _content_of(collection: Any) -> Any:
    if isinstance(collection, Mapping):
        return dict(collection)
    return list(collection) if _is_pythons(collection) else collection


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _is_pythons(value: Any) -> bool:
    return _package(value) in sys.stdlib_module_names


def _is_handle(value: Any) -> bool:
    """Whether a value is a file, a lock, a thread or a connection."""
    if isinstance(value, io.IOBase) or _package(value) in ("threading", "_thread", "concurrent"):
        return True
    is_library = origins.is_library(type(value).__module__)
    return is_library and hasattr(type(value), "close") and not isinstance(value, Iterator)


def _running_code() -> set[types.CodeType]:
    """The functions that are defined inside one that is running now, and so share its variables."""
    found: set[types.CodeType] = set()
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        is_function = frame.f_code.co_name != "<module>"
        if is_function and origins.is_users(frame.f_globals.get("__name__", "__main__")):
            found.update(code_objects(frame.f_code))
        frame = frame.f_back
    return found
