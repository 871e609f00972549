"""The search for all members under the model, a data source or a callback of a `fit`."""

import collections
import functools
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from kerchive.frameworks import Framework, generators, settings
from kerchive.frameworks.kinds import Role
from kerchive.introspection import origins
from kerchive.introspection.assignments import code_objects
from kerchive.snapshot import paths
from kerchive.state import children, digests, libraries
from kerchive.state.branches import Branch
from kerchive.state.children import SCRIPT, Children, Part, Script
from kerchive.state.tracking.classifier import HANDLE_PACKAGES, Classifier
from kerchive.state.tracking.members import (
    COMPILE,
    DEEPEST,
    MISSING,
    STEP_METHODS,
    Boundary,
    Kind,
    Member,
    RootKind,
    Scope,
    Visitor,
    is_users,
)

_NAMESPACES = ("SimpleNamespace", "Namespace", "UserDict", "UserList", "ChainMap", "Values")
# How many of another library's objects a path may go through. An augmenter nests several.
_LIBRARY_DEPTH = {RootKind.MODEL: 2, RootKind.DATA: 8, RootKind.CALLBACK: 2}


class MemberFinder:
    """Lists the members under one root."""

    def __init__(self, fw: Framework, root: Any, root_kind: RootKind, boundary: Boundary) -> None:
        self._fw, self._root, self._root_kind, self._boundary = fw, root, root_kind, boundary
        self.classifier = Classifier(fw, root_kind, boundary)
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
            self.classifier.classify(member, visitor)
            visitor.visit(member)
            if member.value is MISSING:
                continue
            if not member.scope.ignores_data or member.kind in (Kind.VARIABLE, Kind.ACCESSOR):
                found[member.path] = member
            has_identity = self.classifier.has_identity(member)
            if has_identity and by_id.setdefault(id(member.value), member) is not member:
                member.link = by_id[id(member.value)]
                continue
            for child in self._children(member, visitor):
                if child.scope.ignores_data or not child.scope.is_writable:
                    watched.append(child)
                else:
                    (scripts if child.scope.is_script else ours).append(child)
        return found

    def _children(self, member: Member, visitor: Visitor) -> Iterator[Member]:
        """The members directly under one member."""
        if self.classifier.is_outside(member) or member.path.count("/") > DEEPEST:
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
        elif (
            member.kind is Kind.IGNORED
            and role is Role.OTHER
            and origins.package_of(type(value)) not in HANDLE_PACKAGES
            and not _is_pythons(value)
        ):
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
        if isinstance(value, collections.defaultdict):
            yield Children({".default_factory": value.default_factory}), scope
        if is_users(value) and getattr(value, "__dict__", value) is not value:
            own = {f".{name}": item for name, item in vars(value).items()}
            yield Children(own, lambda name, item: setattr(value, name[1:], item)), scope

    def _of_code(self, value: Any, scope: Scope) -> Iterator[tuple[Children, Scope]]:
        """The children of a function, a class, and the others that `children.of` has a rule for."""
        group = children.of(value)
        if isinstance(value, types.FunctionType) and value.__code__ in self._running:
            shared = value.__code__.co_freevars
            group = group._replace(items={n: v for n, v in group.items.items() if n not in shared})
        if group.make is not None and not isinstance(value, Script):
            # A resume calls the function again, so its result need not be stored.
            scope = scope._replace(has_samples=True)
        if origins.package_of(type(value)) in ("queue", "_queue", "threading"):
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


def _is_collection(value: Any) -> bool:
    return isinstance(value, Collection) and origins.is_library(origins.home_of(type(value)))


def _content_of(collection: Any) -> Any:
    if isinstance(collection, Mapping):
        return dict(collection)
    return list(collection) if _is_pythons(collection) else collection


def _is_pythons(value: Any) -> bool:
    return origins.package_of(type(value)) in sys.stdlib_module_names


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
