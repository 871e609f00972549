"""Record what changes under an object as training goes, and put that back in another process.

What is as it was when training began will be so again, and need not be stored.
"""

import inspect
import math
import weakref
from typing import Any

import numpy as np

from kerchive.display import printable
from kerchive.frameworks import Framework, generators, settings
from kerchive.frameworks.kinds import Role
from kerchive.introspection import origins
from kerchive.snapshot import paths
from kerchive.state import children, credentials, digests, live_codec
from kerchive.state.tracking import contents
from kerchive.state.tracking.baseline import Baseline, First
from kerchive.state.tracking.changes import INSTANCE_OF, ObjectState
from kerchive.state.tracking.contents import EPOCH_HOOKS, UNSTORABLE, Contents
from kerchive.state.tracking.finder import MemberFinder
from kerchive.state.tracking.members import (
    Boundary,
    Kind,
    Member,
    RootKind,
    holds_variables,
    is_progress,
    is_saved_with_model,
)

_MOST_SEED_WORDS = 8
_LOADING = (*EPOCH_HOOKS, "__getitem__", "__iter__", "__next__", "set_epoch")
# The digest of a member whose state cannot be known, and so is never what it was.
_UNKNOWN = "unknown"


class Tracker:
    """Compares the members under one root with what they were when `add_new_members` saw them."""

    def __init__(self, fw: Framework, root: Any, root_kind: RootKind, boundary: Boundary) -> None:
        self.fw, self.root, self.root_kind, self._boundary = fw, root, root_kind, boundary
        self.name = type(root).__name__
        self.finder = MemberFinder(fw, root, root_kind, boundary)
        self.classifier = self.finder.classifier
        self.baseline = Baseline(fw)
        # Once a member has changed or been restored, its first value proves nothing any more.
        self.changed: set[str] = set()
        self.restored_whole: set[str] = set()
        # The members that the last restore did not bring back. No later one can make up for that.
        self.lost: set[str] = set()
        self._places_of_collections: set[Any] = set()
        # The arrays that it held when its state was last taken, by id.
        self.arrays = weakref.WeakValueDictionary[int, Any]()

    @property
    def known(self) -> tuple[int, ...]:
        """The ids of the objects that a record may refer to, and that are no part of it."""
        return id(self.root), *self._boundary.outside

    def add_new_members(self) -> dict[str, Member]:
        """Take new members as there from the start, as after a build. Returns all members."""
        members, first = self.members(), self.baseline.by_path
        earlier, known = set(first), self.known
        for path, member in members.items():
            is_late = member.parent is not None and member.parent.path in earlier
            if path in earlier or (is_late and self._is_set_from_outside(member)):
                continue
            if member.link is not None and member.link.path in first:
                first[path] = first[member.link.path]
                continue
            has_identity = self.classifier.has_identity(member)
            self.baseline.add(member, self.digest(member), known, has_identity=has_identity)
        collections = (m for m in members.values() if m.kind is Kind.DATA)
        self._places_of_collections = {
            m.place for m in collections if self.classifier.has_identity(m)
        }
        return members

    def follows(self, member: Member) -> bool:
        """Whether a member that another tracker has met holds one of this one's collections."""
        is_own = self.baseline.home_of(member.value) is not None
        return is_own or member.place in self._places_of_collections

    def _is_set_from_outside(self, member: Member) -> bool:
        """Whether a member is data that no method of its owner assigns."""
        facts = self.fw.objects.facts(type(member.owner))
        is_own = member.key in facts.user.anywhere or member.key in facts.concrete.anywhere
        return member.kind is Kind.DATA and not is_own

    def members(self) -> dict[str, Member]:
        """The members that are tracked, by path."""
        return {path: m for path, m in self.finder.members().items() if self.counts(m)}

    def counts(self, member: Member) -> bool:
        """Whether a member is the tracker's to keep, and not a walk's."""
        if not member.scope.is_walked or member.starts_walk or member.kind is Kind.OBJECT:
            return True
        if member.kind is Kind.VARIABLE:
            return self._is_hyperparameter(member)
        if member.key == "training" and hasattr(member.owner, "state_dict"):
            return False  # Keras sets a PyTorch module's mode before each use.
        return member.kind is not Kind.ACCESSOR and not is_saved_with_model(self.fw, member)

    def _is_hyperparameter(self, member: Member) -> bool:
        """Whether a script sets the variable's first value, as it does a learning rate's."""
        fw, variable, owner = self.fw, member.value, member.owner
        if fw.objects.role(owner) is Role.OPTIMIZER:
            return settings.is_hyperparameter(owner, member.key)
        if variable.shape != () or fw.objects.role(owner) is Role.METRIC:
            return False
        is_users = member.key not in fw.objects.facts(type(owner)).concrete.anywhere
        # Not from its value, which a variable lacks between JAX's steps.
        is_float = "float" in str(variable.dtype)
        return is_users and is_float and not fw.variables.is_trainable(variable)

    def digest(self, member: Member) -> str:
        """A text that differs when the member's content does."""
        if member.starts_walk:
            return type(member.value).__name__
        if member.kind is Kind.ITERATOR:
            return f"{type(member.value).__name__} {_position_of(member.value)}"
        if member.kind is Kind.IGNORED:
            return repr(None)
        if member.kind is Kind.OBJECT and self.classifier.is_outside(member):
            return self._boundary.outside[id(member.value)]
        if member.kind is Kind.OBJECT and self.fw.objects.role(member.value) is Role.CONTAINER:
            return "a container"
        if member.kind is Kind.ACCESSOR and self._is_always_stored(member):
            return "its own state"
        value = member.value if member.accessor is None else _content(member)
        return digests.of(self.fw, value, self.known)

    def proof(self, member: Member, *, is_moved: bool) -> str:
        """What a checkpoint keeps in order to tell that a member has come back by other means."""
        if is_moved and member.kind is Kind.OBJECT:
            return digests.deep(self.fw, member.value, self.known)
        return digests.hashed(self.digest(member))

    def _is_always_stored(self, member: Member) -> bool:
        """Whether its first value may differ in the next process, or is known to be state."""
        fw, value = self.fw, member.value
        if not member.scope.is_writable:
            return False
        if member.kind is Kind.ACCESSOR:
            # A PyTorch module may be large, and seldom changes.
            return not hasattr(value, "state_dict")
        if member.kind is Kind.VARIABLE:
            is_whole = "int" in fw.variables.spec(value).dtype
            return is_whole and math.prod(filter(None, value.shape)) <= _MOST_SEED_WORDS
        if member.kind is not Kind.DATA or self.root_kind is not RootKind.DATA:
            return member.kind is Kind.DATA and is_progress(fw, member)
        code = fw.objects.facts(type(member.owner)).user
        if isinstance(value, int | float | np.number):
            return member.key in code.assigned_from(_LOADING)
        # The constructor often calls the hook that shuffles, and perhaps without a seed.
        is_shuffled = member.key in code.mentioned_from(EPOCH_HOOKS)
        return is_shuffled and contents.are_distinct_positions(value)

    def state(self, *, copied: bool = True) -> ObjectState:
        """What has changed. Without `copied`, its arrays and containers are the live ones."""
        state, members = ObjectState(), self.members()
        data = self._contents(members)
        for path, member in members.items():
            if member.scope.is_setting or member.kind is Kind.IGNORED or member.starts_walk:
                continue
            self._add_identity(state, member)
            if member.link is None:
                self._add_content(state, member, data)
                self._add_keys(state, member)
            if path in state.moved and path not in state.values:
                state.digests[path] = self.proof(member, is_moved=True)
        state.digests |= dict.fromkeys(self.lost & members.keys(), _UNKNOWN)
        self.arrays.update(
            (id(m.value), m.value) for m in members.values() if type(m.value) is np.ndarray
        )
        stored = state.paths()
        for member in (member for path, member in members.items() if path in stored):
            if self.baseline.at_place_of(member) is None and children.is_plain_key(member.key):
                state.added[member.path] = member.key
        if copied:
            for path, value in state.values.items():
                if not generators.is_generator(members[path].value):
                    state.values[path] = live_codec.detached(self.fw, value)
        return state

    def _contents(self, members: dict[str, Member]) -> Contents:
        return Contents(self.fw, self.baseline, members, self.known, self.pools())

    def pools(self) -> dict[str, First]:
        """The collections whose first rows an order may refer to: its own, and the data's."""
        baselines = {"": self.baseline} | {f"@{name}": b for name, b in self._boundary.data.items()}
        return {
            paths.join(name, first.path): first
            for name, baseline in baselines.items()
            for first in baseline.by_path.values()
            if first.length and (not name or baseline is not self.baseline)
        }

    def _add_identity(self, state: ObjectState, member: Member) -> None:
        """Note if a member holds another object than it did at first."""
        first = self.baseline.at_place_of(member)
        can_change = member.group.assign is not None or isinstance(member.owner, tuple)
        if not (can_change and member.scope.is_writable and self.classifier.has_identity(member)):
            return
        if (first is not None and first.value() is member.value) or self.classifier.is_outside(
            member
        ):
            return
        if member.link is not None:
            state.links[member.path] = member.link.path
        elif (home := self.baseline.home_of(member.value)) is not None:
            state.moved[member.path] = home.path
        elif first is not None:
            state.replaced.append(member.path)

    def _add_keys(self, state: ObjectState, member: Member) -> None:
        """Note the children that an object has lost, and a dict's order if that has changed."""
        first = self.baseline.of(member)
        if first is None or member.kind is not Kind.OBJECT or first.cls is not type(member.value):
            return
        before, now = first.names, member.names
        if list(before) == list(now):
            return
        for name in before:
            lost = self.baseline.by_path.get(paths.join(first.path, name))
            if name not in now and lost is not None and lost.kind is not Kind.IGNORED:
                state.removed.append(paths.join(member.path, name))
        expected = [name for name in before | now if name in now]
        if isinstance(member.value, dict) and list(now) != expected:
            state.key_orders[member.path] = list(now)

    def _add_content(self, state: ObjectState, member: Member, data: Contents) -> None:
        """Add a member's content if it has changed, or its digest if that cannot be stored."""
        path, first = member.path, self.baseline.of(member)
        if self._is_unknown(member):
            state.digests[path] = _UNKNOWN
            return
        digest = self.digest(member)
        is_changed = first is None or digest != first.digest
        if member.kind is not Kind.OBJECT:
            is_changed = is_changed or path in self.changed or self._is_always_stored(member)
        elif first is not None and isinstance(member.value, dict | list):
            is_changed |= first.cls is not type(member.value)
        # A step that is traced leaves such tensors behind.
        if not is_changed or digest == digests.UNREADABLE:
            return
        self.changed.add(path)
        if not (member.scope.is_writable and self._store(state, member, data)):
            is_lost = member.kind is Kind.ACCESSOR and _content(member) is UNSTORABLE
            state.digests[path] = _UNKNOWN if is_lost else digests.hashed(digest)

    def _store(self, state: ObjectState, member: Member, data: Contents) -> bool:
        """Put a member's content into `state`. False if that does not vouch for all of it."""
        fw, path, value = self.fw, member.path, member.value
        if member.kind is Kind.DATA:
            return data.add(state, member, prefers_whole=path in self.restored_whole)
        if member.kind is Kind.VARIABLE:
            state.values[path] = np.asarray(fw.variables.read(value))
            return True
        if member.kind is Kind.ACCESSOR:
            return self._store_accessor(state, member)
        if member.kind is Kind.OBJECT and (empty := self._empty_like(member)) is not UNSTORABLE:
            state.made[path] = empty
        return path in state.made

    def _empty_like(self, member: Member) -> Any:
        """What a restore makes for a new object, before it fills in the members under that."""
        value, cls = member.value, type(member.value)
        fields = children.of(value).items
        has_credential = any(credentials.is_credential(*field) for field in fields.items())
        if has_credential or holds_variables(self.fw, value):
            return UNSTORABLE
        if self.fw.objects.role(value) is Role.CONTAINER and not isinstance(value, tuple):
            plain = self.fw.objects.plain(value)
            if contents.without_class(plain) is not plain or not all(
                map(children.is_plain_key, fields)
            ):
                return UNSTORABLE
            (empty := plain.copy()).clear()
            return empty
        if member.scope.has_samples:
            return UNSTORABLE
        # The code that has made an object names its class, so the class is a member too.
        home = self.baseline.home_of(cls)
        has_own_new = any("__new__" in vars(base) for base in cls.__mro__[:-1])
        if home and not has_own_new and self.classifier.is_inert(value, 0):
            return {INSTANCE_OF: home.path}
        return contents.storable(self.fw, value)

    def _store_accessor(self, state: ObjectState, member: Member) -> bool:
        path, content = member.path, _content(member)
        if generators.is_generator(member.value):
            state.values[path] = content
        elif not contents.add_whole(self.fw, state, path, content):
            return False
        state.accessors.append(path)
        first, kind = self.baseline.of(member), generators.kind_of(member.value)
        if kind is not None and (first is None or first.cls is not type(member.value)):
            state.made[path] = kind
        return True

    def _is_unknown(self, member: Member) -> bool:
        """Whether a member has state that cannot be read, such as an iterator's position."""
        fw = self.fw
        if member.kind is Kind.VARIABLE:
            return not member.scope.is_walked and fw.variables.is_sharded(member.value)
        if member.kind is not Kind.OBJECT or self.root_kind is not RootKind.DATA:
            return member.kind is Kind.ITERATOR and _position_of(member.value) is None
        is_layer = fw.objects.role(member.value) is Role.LAYER and not self.classifier.is_outside(
            member
        )
        return is_layer and bool(fw.layers.unsaved_randomness(member.value))

    def first_content(self, member: Member) -> Any:
        """A member's data as it was at first. A KeyError if that is no longer known."""
        first = self.baseline.of(member)
        if first is None or digests.of(self.fw, first.content(), self.known) != first.digest:
            raise KeyError(member.path)
        return live_codec.detached(self.fw, first.content())

    def changed_data(self, members: dict[str, Member]) -> dict[str, Any]:
        """Copies of the plain data among `members` that is not what it was at first."""
        data, found = self._contents(members), {}
        for path, member in members.items():
            if member.kind is Kind.DATA and member.link is None:
                digest = self.digest(member)
                is_same = digest == getattr(self.baseline.of(member), "digest", None)
                value = (
                    UNSTORABLE if is_same or digest == digests.UNREADABLE else data.whole(member)
                )
                if value is not UNSTORABLE:
                    found[path] = live_codec.detached(self.fw, value)
        return found

    def walked(self) -> dict[str, Any]:
        """The layers, optimizers, metrics and variables that a walk should save."""
        return {path: member.value for path, member in self.members().items() if member.starts_walk}

    def label(self, path: str) -> str:
        """A path as a message shows it."""
        parts = [part for part in path.split("/") if part not in ("", paths.SCRIPT, "self", "func")]
        return printable(".".join([self.name, *parts]))


def _content(member: Member) -> Any:
    assert member.accessor is not None
    try:
        return member.accessor.get()
    except Exception:
        return UNSTORABLE  # A user's getter may fail.


def _position_of(iterator: Any) -> Any:
    """What tells how far an iterator has come. None if nothing does."""
    if inspect.isgenerator(iterator):
        state = inspect.getgeneratorstate(iterator)
        return state if state in (inspect.GEN_CREATED, inspect.GEN_CLOSED) else None
    is_built_in = origins.home_of(type(iterator)) == "builtins"
    return (
        iterator.__length_hint__() if is_built_in and hasattr(iterator, "__length_hint__") else None
    )
