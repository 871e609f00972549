"""A member: one attribute or item under the model, a data source or a callback of a `fit`.

Where a `Walk` finds variables, `finder.py` finds all the rest too, and `classifier.py` says of
each member what kind of thing it holds.
"""

import dataclasses
import enum
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from kerchive.frameworks import Framework, callbacks
from kerchive.frameworks.kinds import STATEFUL, StateAccessor
from kerchive.introspection import origins
from kerchive.snapshot import structs
from kerchive.state import live_codec
from kerchive.state.branches import Branch
from kerchive.state.children import Children, Script

COMPILE = "compile"
# What these assign as they run is restored with the model's variables.
STEP_METHODS = ("call", "__call__", "train_step", "test_step", "compute_loss", "update_state")
# The value of a member that a restore is about to add.
MISSING: Any = object()

# Members that lie deeper are taken as a whole.
DEEPEST = 32


class RootKind(enum.Enum):
    """What the members lie under."""

    MODEL = enum.auto()
    DATA = enum.auto()
    CALLBACK = enum.auto()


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
    # Whether an object above has a credential's name, so that its texts are credentials.
    is_secret: bool = False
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
    # Whether a value is an array that `fit` was given, or one that a data source holds by now.
    is_sample: Callable[[Any], bool] = lambda value: False
    # By the data's names in `fit`, the baselines of its trackers.
    data: dict[str, Any] = dataclasses.field(default_factory=dict)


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
