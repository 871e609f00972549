"""Find every member that may hold state under a model, a data source or a callback of a `fit`.

Unlike a `Walk`, which finds variables, this finds each attribute and item, at any depth. It says
for each whether it is ours to write: another library's objects and the script's own variables are
not.
"""

import collections
import ctypes
import enum
import functools
import io
import queue
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from kerchive.frameworks import Framework, generators, settings
from kerchive.frameworks.kinds import STATEFUL, Role, StateAccessor
from kerchive.introspection import origins, source
from kerchive.introspection.assignments import closure_of, code_objects
from kerchive.snapshot import structs
from kerchive.state import accessors, libraries, live_codec
from kerchive.state.tracking import digests
from kerchive.state.tracking.changes import Path

Assign = Callable[[Any, Any], object]

SCRIPT, COMPILE = "@script", "compile"
# What these assign as they run is restored with the model's variables.
STEP_METHODS = ("call", "__call__", "train_step", "test_step", "compute_loss", "update_state")
_NAMESPACES = ("SimpleNamespace", "Namespace", "UserDict", "UserList", "ChainMap")


class RootKind(enum.Enum):
    """What the root of an object graph is."""

    MODEL = enum.auto()
    DATA = enum.auto()
    CALLBACK = enum.auto()


# How many of another library's objects a path may go through. An augmenter nests several.
_LIBRARY_DEPTH = {RootKind.MODEL: 2, RootKind.DATA: 8, RootKind.CALLBACK: 2}


class MemberKind(enum.Enum):
    """What a member holds, which decides how it is compared and restored."""

    DATA = enum.auto()
    VARIABLE = enum.auto()
    # State behind a getter and a setter, such as a random generator's.
    ACCESSOR = enum.auto()
    # Anything else. Its own state, if it has any, is in the members under it.
    OBJECT = enum.auto()
    # An object whose position changes unseen.
    ITERATOR = enum.auto()
    # A file, a lock or a connection, which may come and go.
    HANDLE = enum.auto()


class AccessRules(NamedTuple):
    """How the members under an object are treated. Its children inherit these."""

    is_writable: bool = True
    # Only random generators and variables count, as among the variables of the script.
    ignores_data: bool = False
    # Whether a walk saves the variables here, which then need no members.
    is_walked: bool = False
    # Under an object that has `get_state`, nothing is state, but it shows what the data is.
    is_setting: bool = False
    # How many objects of other libraries the path has gone through.
    libraries: int = 0


@dataclass(slots=True)
class Member:
    """One attribute or item."""

    kind: MemberKind
    value: Any
    access: AccessRules
    owner: Any
    # Given the key and a value, replaces this one. None where that is impossible.
    assign: Assign | None
    accessor: StateAccessor | None = None
    # The same for the members of this one.
    assign_member: Assign | None = None
    # Whether a walk from here saves the variables under it.
    starts_walk: bool = False


class _MemberGroup(NamedTuple):
    """Members of one object that share their setter and their rules."""

    items: Mapping[Any, Any]
    assign: Assign | None
    access: AccessRules


class _View(dict[str, Any]):
    """Members that no one object holds, and that cannot be replaced."""


class _ScriptView(_View):
    """Globals, class attributes, and the variables of functions that are still running."""


class ObjectGraph:
    """The members under one root. `outside` names, by id, objects that another root owns."""

    def __init__(
        self, fw: Framework, root: Any, root_kind: RootKind, outside: Mapping[int, str]
    ) -> None:
        self._fw, self._root, self._root_kind, self._outside = fw, root, root_kind, outside
        self._running = _running_code()

    def members(self) -> dict[Path, Member]:
        """All members by path, breadth first so that a shared object has its shortest path."""
        found: dict[Path, Member] = {}
        entered: set[int] = set()
        first = AccessRules(is_walked=self._root_kind is RootKind.MODEL)
        root: tuple[Path, Any, Any, Assign | None, AccessRules] = (), self._root, None, None, first
        # The script's variables go last, in case an object is ours as well.
        ours, scripts = collections.deque([root]), collections.deque[Any]()
        kept_alive = []
        while ours or scripts:
            path, value, owner, assign, access = (ours or scripts).popleft()
            is_outside = bool(path) and id(value) in self._outside
            member = self._member(path, value, access, owner, assign, is_outside=is_outside)
            if member is None:
                continue
            if not access.ignores_data or member.kind in (MemberKind.VARIABLE, MemberKind.ACCESSOR):
                found[path] = member
            if (
                member.kind not in (MemberKind.OBJECT, MemberKind.ACCESSOR)
                or is_outside
                or id(value) in entered
            ):
                continue
            entered.add(id(value))
            kept_alive.append(value)
            for items, assign_member, inner in self._groups_in(path, member):
                member.assign_member = member.assign_member or assign_member
                todo = scripts if inner.ignores_data else ours
                todo.extend(((*path, k), v, value, assign_member, inner) for k, v in items.items())
        return found

    def _member(
        self,
        path: Path,
        value: Any,
        access: AccessRules,
        owner: Any,
        assign: Assign | None,
        *,
        is_outside: bool,
    ) -> Member | None:
        """Classify one value. None for a symbolic tensor, which has no state."""
        fw, role = self._fw, self._fw.objects.role(value)
        member = Member(MemberKind.OBJECT, value, access, owner, assign)
        if role is Role.ATOM:
            member.kind = MemberKind.DATA
        elif role is Role.WIRE:
            return None
        elif is_outside:
            pass
        elif role is Role.VARIABLE:
            member.kind = MemberKind.VARIABLE
        elif self._is_data(value, role):
            member.kind = MemberKind.DATA
        elif role is Role.OTHER and _is_handle(value):
            member.kind = MemberKind.HANDLE
        elif (accessor := self._accessor_of(value, role, access, is_root=not path)) is not None:
            member.kind, member.accessor = MemberKind.ACCESSOR, accessor
        elif role is Role.OTHER and isinstance(value, Iterator) and not self._is_users(value):
            member.kind = MemberKind.ITERATOR
        is_own = access == AccessRules() and self._root_kind is RootKind.CALLBACK and not is_outside
        if is_own and role in STATEFUL and not fw.objects.is_model(value):
            member.starts_walk = True
            member.access = access._replace(is_walked=True)
        return member

    def _is_data(self, value: Any, role: Role) -> bool:
        """Whether a value is compared whole, and not member by member."""
        if role is not Role.CONTAINER:
            is_array = role in (Role.ARRAY, Role.TENSOR)
            return is_array or isinstance(value, enum.Enum) or digests.is_table(value)
        if isinstance(value, _View):
            return False
        if len(value) > digests.MANY_ITEMS:
            return self._fw.objects.role(next(iter(value))) not in STATEFUL
        is_buffer = isinstance(value, list | collections.deque)
        opening = structs.IMMUTABLE if is_buffer else frozenset()
        return isinstance(value, set | frozenset) or live_codec.is_data(self._fw, value, opening)

    def _accessor_of(
        self, value: Any, role: Role, access: AccessRules, *, is_root: bool
    ) -> StateAccessor | None:
        """The accessor that stands for a value's whole state, if it has one that may be used."""
        if role is Role.HOLDER:
            return next(iter(self._fw.layers.accessors(value).values()), None)
        if not generators.is_generator(value):
            has_methods = hasattr(type(value), "get_state") and hasattr(type(value), "set_state")
            # Another library's object may stand for much more than its part in this `fit`.
            may_ask = is_root or self._root_kind is RootKind.DATA or self._is_users(value)
            if role in STATEFUL or access.ignores_data or not (has_methods and may_ask):
                return None
        return next(iter(accessors.protocol(value).values()), None)

    def _is_users(self, value: Any) -> bool:
        """Whether all its classes are the user's, a framework's or Python's, and one the user's."""
        modules = [cls.__module__ for cls in self._fw.objects.facts(type(value)).user_classes]
        own = [module for module in modules if not origins.is_framework(module)]
        return bool(own) and not any(map(origins.is_library, own))

    def _groups_in(self, path: Path, member: Member) -> Iterator[_MemberGroup]:
        """The members directly under one member."""
        value, access = member.value, member.access
        role = self._fw.objects.role(value)
        if member.kind is MemberKind.ACCESSOR and role is not Role.HOLDER:
            if self._root_kind is RootKind.DATA and not generators.is_generator(value):
                yield self._constants_of(value, access)
        elif isinstance(value, _ScriptView):
            yield _MemberGroup(value, None, access._replace(ignores_data=True, is_walked=False))
        elif role is Role.CONTAINER:
            yield self._items_of(value, access)
        elif isinstance(value, types.FunctionType):
            yield from self._of_function(value, access)
        elif isinstance(value, functools.partial):
            parts = {"func": value.func, "args": value.args, "keywords": value.keywords}
            yield _MemberGroup(parts, None, access)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            parts = {"__self__": value.__self__, "__func__": getattr(value, "__func__", None)}
            yield _MemberGroup(parts, None, access)
        elif not isinstance(value, type | types.ModuleType | enum.Enum):
            yield from self._of_object(path, value, access)

    def _items_of(self, container: Any, access: AccessRules) -> _MemberGroup:
        if not isinstance(container, dict):
            items = dict(enumerate(list(container)))
            if isinstance(container, tuple):
                return _MemberGroup(items, None, access)
            return _MemberGroup(items, functools.partial(_set_or_append, container), access)
        pairs = list(container.items())
        if isinstance(container, _View):
            return _MemberGroup(container, None, access)
        if all(live_codec.is_data(self._fw, key) for key, _ in pairs):
            return _MemberGroup(dict(pairs), container.__setitem__, access)
        keys = {f"#{position}": key for position, (key, _) in enumerate(pairs)}
        named = {name: item for name, (_, item) in zip(keys, pairs, strict=True)}
        return _MemberGroup(
            named, lambda name, item: container.__setitem__(keys[name], item), access
        )

    def _of_function(self, function: Any, access: AccessRules) -> Iterator[_MemberGroup]:
        """The closure, attributes, defaults and globals of a function of the user's."""
        if origins.is_library(function.__globals__.get("__name__") or "__main__"):
            if hasattr(function, "__wrapped__") and not self._fw.objects.is_keras(function):
                yield _MemberGroup({"__wrapped__": function.__wrapped__}, None, access)
            return
        script, closure = _ScriptView(_globals_of(function)), closure_of(function)
        if function.__code__ in self._running:
            script.update(closure)
        else:
            held = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            yield _MemberGroup(closure, lambda n, v: setattr(held[n], "cell_contents", v), access)
        attributes = {n: v for n, v in vars(function).items() if not n.startswith("__")}
        yield _MemberGroup(attributes, functools.partial(setattr, function), access)
        defaults = {
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
        }
        yield _MemberGroup(
            {n: v for n, v in defaults.items() if v} | {SCRIPT: script}, None, access
        )

    def _constants_of(self, obj: Any, access: AccessRules) -> _MemberGroup:
        """Of an object that has `get_state`, the attributes that only its constructor sets."""
        code = self._fw.objects.facts(type(obj)).user
        changing = code.running | code.mentioned_from(["get_state"])
        changing |= code.assigned_from(["set_state"])
        found = self._fw.objects.user_attributes(obj)
        constants = {name: value for name, value in found.items() if name not in changing}
        return _MemberGroup(constants, None, access._replace(is_setting=True))

    def _of_object(self, path: Path, obj: Any, access: AccessRules) -> Iterator[_MemberGroup]:
        """An object's attributes, without those that Keras or a walk looks after."""
        fw, facts = self._fw, self._fw.objects.facts(type(obj))
        assign = functools.partial(settings.assign, fw, obj)
        if _is_shared_number(obj):
            yield _MemberGroup({"value": obj.value}, functools.partial(setattr, obj), access)
            return
        if isinstance(obj, queue.Queue) and self._root_kind is RootKind.CALLBACK:
            # Only watched, as another thread may be waiting on it.
            yield _MemberGroup({"queue": list(obj.queue)}, None, access._replace(is_writable=False))
            return
        is_python = facts.is_keras and _package(obj) in sys.stdlib_module_names
        if is_python and type(obj).__name__ not in _NAMESPACES:
            return
        is_of_keras = facts.base is not None
        # The root is what `fit` was given, so it is ours even if a library defines its class.
        is_root = not path and not facts.is_keras
        if not (is_python or is_of_keras or is_root or self._is_users(obj)):
            yield from self._of_library_object(obj, access, assign)
            return
        found = fw.objects.user_attributes(obj) if is_of_keras else fw.objects.attributes(obj)
        if fw.objects.role(obj) is Role.LAYER:
            found = libraries.without_working_data(fw, obj, found)
            found = {n: v for n, v in found.items() if not settings.is_initializer(fw, v)}
        if fw.objects.role(obj) is Role.CALLBACK:
            found = {n: v for n, v in found.items() if n not in settings.GIVEN_TO_CALLBACKS}
        if access.is_walked:
            stepped = facts.user.assigned_from(STEP_METHODS)
            found = {name: value for name, value in found.items() if name not in stepped}
        if is_of_keras:
            found = settings.of(fw, obj) | self._parts_of(obj) | found
        yield _MemberGroup(found, assign, access)
        if not facts.is_keras:
            yield _MemberGroup({SCRIPT: _script_of(facts.user_classes)}, None, access)

    def _parts_of(self, obj: Any) -> dict[str, Any]:
        """What a model keeps outside its attributes. Layers with made-up names go by position."""
        fw = self._fw
        if not fw.objects.is_model(obj):
            return {}
        parts = {"optimizer": vars(obj).get("optimizer")}
        parts[COMPILE] = _View(settings.given_to_compile(fw, obj))
        if fw.graphs.is_network(obj):
            counts = collections.Counter[str]()
            parts["layers"] = layers = _View()
            for layer in obj.layers:
                kind = type(layer).__name__
                if fw.graphs.has_generated_name(layer):
                    layers[f"#{kind}.{counts[kind]}"] = layer
                    counts[kind] += 1
                else:
                    layers[layer.name] = layer
        return parts

    def _of_library_object(
        self, obj: Any, access: AccessRules, assign: Assign
    ) -> Iterator[_MemberGroup]:
        """The attributes of another library's object.

        Under a data source they are restored, as an augmenter's must be. Elsewhere they are only
        watched.
        """
        if access.libraries >= _LIBRARY_DEPTH[self._root_kind]:
            return
        if self._root_kind is not RootKind.DATA:
            # Nobody could add get_state to a library's own callback, to say what matters in it.
            is_in_library = self._root_kind is RootKind.CALLBACK and not self._is_users(self._root)
            if access.ignores_data or is_in_library:
                return
        is_writable = access.is_writable and self._root_kind is RootKind.DATA
        inner = access._replace(is_writable=is_writable, libraries=access.libraries + 1)
        public, private = {}, {}
        for name, value in self._fw.objects.every_attribute(obj).items():
            if not name.startswith("_"):
                public[name] = value
            elif settings.is_followed_in_library(name, value):
                private[name] = value
        yield _MemberGroup(public, assign, inner)
        yield _MemberGroup(private, None, inner._replace(ignores_data=True))


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _is_shared_number(value: Any) -> bool:
    """Whether it is a `multiprocessing.Value`, through which a script talks to its data workers."""
    is_synchronized = _package(value) == "multiprocessing" and hasattr(type(value), "value")
    return is_synchronized or isinstance(value, ctypes._SimpleCData)


def _is_handle(value: Any) -> bool:
    """Whether a value is a file, a lock, a thread or a connection."""
    if isinstance(value, io.IOBase) or _package(value) in ("threading", "_thread", "concurrent"):
        return True
    is_library = origins.is_library(type(value).__module__)
    return is_library and hasattr(type(value), "close") and not isinstance(value, Iterator)


def _set_or_append(sequence: Any, index: int, item: Any) -> None:
    if index == len(sequence):
        sequence.append(item)
    else:
        sequence[index] = item


def _globals_of(function: types.FunctionType) -> dict[str, Any]:
    """The globals that a function names, and what it may take from the user's own modules."""
    found, mentioned = source.globals_of(function), source.mentioned_names(function.__code__)
    pending, seen = list(found.items()), set()
    for prefix, value in pending:
        is_own = isinstance(value, types.ModuleType) and not origins.is_library(value.__name__)
        if is_own and id(value) not in seen:
            seen.add(id(value))
            names = sorted(mentioned & vars(value).keys())
            pending += ((f"{prefix}.{name}", vars(value)[name]) for name in names)
    return dict(pending)


def _script_of(classes: tuple[type, ...]) -> _ScriptView:
    """What the methods of the user's classes can reach, apart from the instance."""
    found = _ScriptView()
    for cls in classes:
        if not origins.is_library(cls.__module__):
            for method in _methods_of(cls):
                found.update(_globals_of(method) | closure_of(method))
            found.update({n: v for n, v in vars(cls).items() if not hasattr(type(v), "__get__")})
    return _ScriptView({name: found[name] for name in found if not name.startswith("__")})


_methods_of = functools.lru_cache(256)(source.methods_of)


def _running_code() -> set[types.CodeType]:
    """The functions that are defined inside one that is running now, and so share its variables."""
    found: set[types.CodeType] = set()
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        is_function = frame.f_code.co_name != "<module>"
        if is_function and not origins.is_library(frame.f_globals.get("__name__", "__main__")):
            found.update(code_objects(frame.f_code))
        frame = frame.f_back
    return found
