"""What kind of thing a member holds, and whether it is compared whole or part by part."""

import enum
import io
from collections.abc import Iterator, Mapping
from typing import Any

from kerchive.frameworks import Framework, generators, settings
from kerchive.frameworks.kinds import STATEFUL, Role, StateAccessor
from kerchive.introspection import origins, source
from kerchive.snapshot import structs
from kerchive.state import accessors, children, credentials, digests
from kerchive.state.children import Script
from kerchive.state.tracking.members import (
    DEEPEST,
    Boundary,
    Kind,
    Member,
    RootKind,
    Scope,
    Visitor,
    is_progress,
    is_saved_with_model,
    is_users,
)

# A data source's dict with more keys is taken for samples, and not for named fields.
_MOST_FIELDS = 32
# Their objects run threads or show results, and training does not read them.
HANDLE_PACKAGES = frozenset(
    {"threading", "_thread", "concurrent", "csv", "_csv", "logging"}
    | {"IPython", "ipywidgets", "matplotlib", "plotly", "rich"}
)


class Classifier:
    """Classifies the members under one root."""

    def __init__(self, fw: Framework, root_kind: RootKind, boundary: Boundary) -> None:
        self._fw, self._root_kind, self._boundary = fw, root_kind, boundary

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
        is_secret = credentials.is_credential("secret" if scope.is_secret else member.key, value)
        if role is Role.WIRE or is_secret:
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
        elif role is Role.OTHER and _is_handle(value) and not children.has_own_rule(value):
            member.kind = Kind.IGNORED
        elif role is Role.OTHER and isinstance(value, Iterator) and not is_users(value):
            member.kind = Kind.ITERATOR if scope.is_writable else Kind.IGNORED
        if role in STATEFUL and not self.is_outside(member):
            member.starts_walk = self._starts_walk(member, role)
            is_walked = member.starts_walk or id(value) in self._boundary.walked
            member.scope = scope._replace(is_walked=scope.is_walked or is_walked, width=1)
        elif role is not Role.ATOM and self._has_samples(member, role):
            member.scope = scope._replace(has_samples=True)
        elif (
            role is Role.OTHER
            and isinstance(member.key, str)
            and credentials.is_secret_name(member.key)
        ):
            member.scope = scope._replace(is_secret=True)

    def _has_samples(self, member: Member, role: Role) -> bool:
        """Whether a member holds training data or a dataset, though under another root."""
        value = member.value
        if role is Role.OTHER and member.parent is not None and is_users(value):
            is_dataset = hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")
            return is_dataset and not isinstance(value, Mapping)
        return self._boundary.is_sample(value)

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
        if isinstance(value, set | frozenset) or member.path.count("/") >= DEEPEST:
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
            return self.is_inert(value, 0)
        return not is_dict and all(map(self._is_flat, list(value)))

    def _is_flat(self, item: Any) -> bool:
        """Whether an item of a list is data with no named or changeable parts."""
        if isinstance(item, tuple):
            return all(map(self._is_flat, item))
        is_leaf = self._fw.objects.role(item) in (Role.ATOM, Role.ARRAY, Role.TENSOR)
        return is_leaf or isinstance(item, enum.Enum)

    def is_inert(self, value: Any, depth: int) -> bool:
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
        return depth < 4 and all(self.is_inert(part, depth + 1) for part in parts)

    def _accessor_of(self, member: Member, role: Role) -> StateAccessor | None:
        """The accessor that stands for a value's whole state, if it has one that may be used."""
        value = member.value
        if role is Role.HOLDER:
            return next(iter(self._fw.layers.accessors(value).values()), None)
        if isinstance(value, io.IOBase):
            return _position_in(value)
        if not generators.is_generator(value):
            has_methods = hasattr(type(value), "get_state") and hasattr(type(value), "set_state")
            # Another library's object may stand for much more than its part in this `fit`.
            may_ask = member.parent is None or self._root_kind is RootKind.DATA or is_users(value)
            if role in STATEFUL or member.scope.ignores_data or not (has_methods and may_ask):
                return None
        return next(iter(accessors.protocol(value).values()), None)


def _may_be_samples(container: Any, first: Any) -> bool:
    """Whether a data source's container is neither named fields nor a few groups of samples."""
    size = len(first) if isinstance(first, list) else getattr(first, "size", 0)
    if not isinstance(container, dict):
        return len(container) > 1 and not (isinstance(first, list) and size > len(container))
    are_few = len(container) <= _MOST_FIELDS or size > _MOST_FIELDS
    return not (are_few and all(map(children.is_label, list(container))))


def _position_in(file: Any) -> StateAccessor | None:
    """The accessor of a file's position, if it may be one that is read from."""
    is_in_memory = isinstance(file, io.StringIO | io.BytesIO)
    if file.closed or not file.seekable() or (file.writable() and not is_in_memory):
        return None
    return StateAccessor(file.tell, lambda at: file.seek(min(at, file.seek(0, io.SEEK_END))))


def _is_handle(value: Any) -> bool:
    """Whether a value is a file, a lock, a thread, a connection or a figure."""
    if isinstance(value, io.IOBase) or origins.package_of(type(value)) in HANDLE_PACKAGES:
        return True
    is_library = origins.is_library(origins.home_of(type(value)))
    return is_library and hasattr(type(value), "close") and not isinstance(value, Iterator)
