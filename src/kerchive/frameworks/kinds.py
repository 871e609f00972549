"""The types that `frameworks` shares with its callers."""

import enum
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import msgspec


class Role(enum.Enum):
    """What kind of thing a live value is, whichever framework it belongs to."""

    # A number, a text, None or another value with no parts.
    ATOM = enum.auto()
    # NumPy's array, and a back end's constant tensor.
    ARRAY = enum.auto()
    TENSOR = enum.auto()
    CONTAINER = enum.auto()
    VARIABLE = enum.auto()
    LAYER = enum.auto()
    METRIC = enum.auto()
    OPTIMIZER = enum.auto()
    CALLBACK = enum.auto()
    # Anything else of a framework's that has state, such as a seed generator.
    HOLDER = enum.auto()
    # A tensor of a functional graph.
    WIRE = enum.auto()
    OTHER = enum.auto()

    # Enum's own is written in Python, and a walk looks a role up for every value.
    __hash__ = object.__hash__


# The roles of objects that are or hold variables, which a walk goes into.
STATEFUL = frozenset({Role.VARIABLE, Role.LAYER, Role.METRIC, Role.OPTIMIZER, Role.HOLDER})

# The name of a maker, and the arguments from which it makes an object again.
Recipe: TypeAlias = tuple[str, list[Any]]


@dataclass(frozen=True, eq=False)
class StateAccessor:
    """State that is not a variable: read as plain data, and set from it."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    # Says why stored data does not fit, if it does not.
    check: Callable[[Any], str | None] | None = None
    # Whether traced functions hold the value as a constant.
    traced: bool = False
    # The back end whose tensors `set` needs, if that may be another than Keras's.
    library: str | None = None
    # For settings, which `set` leaves as they are: the names of those that differ from stored ones.
    other_settings: Callable[[Any], list[str]] | None = None


def state_dict_accessor(obj: Any) -> dict[str, StateAccessor]:
    """The accessor of an object that has PyTorch's two methods for its state, under its name."""
    library = "torch" if "torch" in sys.modules else None
    return {"@state_dict": StateAccessor(obj.state_dict, obj.load_state_dict, library=library)}


class LiveCall(msgspec.Struct, frozen=True):
    """One node of a functional graph. `key` is the same in every model that shares the node."""

    key: Any
    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Any]
    # What makes the outputs again; None for an input layer.
    output_specs: Any


class LiveGraph(msgspec.Struct, frozen=True):
    """The graph of a Functional or Sequential model, as live objects."""

    inputs: Any
    outputs: Any
    # Each call comes after those that feed it.
    calls: list[LiveCall]


class Embedded(msgspec.Struct, frozen=True):
    """A live object where a config would hold its serialised form."""

    value: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> "Embedded":
        return self


# The attribute in which a lookalike, a kind of stand-in, has its class of Keras's.
ORIGINAL = "_kerchive_original"


def original_of(cls: type) -> Any:
    """The class of Keras's that a lookalike passes for. Any other class stays as it is."""
    return vars(cls).get(ORIGINAL, cls)
