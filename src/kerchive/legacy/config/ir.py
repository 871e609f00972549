"""Specs: the intermediate form of an architecture, between a Keras config and our records."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# The names under which a Lambda's function may know `keras.backend`.
BACKEND_NAMES = ("K", "backend", "KB", "kb", "keras_backend")


@dataclass(frozen=True)
class TargetKeras:
    """The Keras that will build the model."""

    framework: Literal["keras2", "keras3"]
    backend: str
    # Whether Keras has a name in a module, and whether the caller has given one.
    has: Callable[[str, str], bool]
    is_given: Callable[[str], bool]
    operations: Container[str]
    # Whether a module that the caller trusts has a name. An empty module stands for any.
    is_trusted: Callable[[str, str], bool] = lambda module, name: False
    runs_code: bool = False
    # The caller's `custom_objects`.
    given: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Name:
    """A class or a function. An old file does not say which module a user's came from."""

    module: str
    name: str
    registered: str | None = None

    @property
    def is_keras(self) -> bool:
        return self.module.partition(".")[0] == "keras"


@dataclass(frozen=True, eq=False)
class Translated:
    """A Lambda's function as a formula."""

    layer: str
    source: str
    # The module that each of its names for a library stands for.
    libraries: dict[str, str]
    # Its other names: data, and the `Name`s of the caller's functions.
    values: dict[str, Any]
    defaults: Any
    # Whether it was written for Keras 2 or before.
    is_old: bool
    reads_mask: bool


@dataclass(frozen=True)
class Bytecode:
    """A function that is no formula, and that only its own Python can run."""

    layer: str
    code: bytes
    defaults: Any
    closure: list[Any]
    # Whether it was written for Keras 2 or before.
    is_old: bool = False
    # Whether it gave a new tensor then, and so ended a mask, and may not now.
    ended_masks: bool = False


@dataclass(eq=False)
class ObjectSpec:
    """An object that its class makes from a config."""

    cls: Name
    config: dict[str, Any]
    # A layer's name in the file.
    stored_name: str = ""


@dataclass(eq=False)
class Operation:
    """A layer that calls one of TensorFlow's functions."""

    function: str
    stored_name: str = ""


@dataclass(eq=False)
class CallSpec:
    """One call of a layer in a graph."""

    layer: "ObjectSpec | Network | Operation"
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    # Whether it was given `mask=None`, which in Keras 2 turned the inputs' masks off.
    ignores_masks: bool = False


@dataclass(frozen=True)
class Output:
    """One output of a call."""

    call: CallSpec
    index: int = 0


@dataclass(eq=False)
class Network:
    """A functional model."""

    name: str
    inputs: Any
    outputs: Any
    stored_name: str = ""
    # Losses that hang on the graph, and that no output depends on.
    losses: list[Output] = field(default_factory=list)
    # The layers in the file's order, by which it may list their weights.
    layers: list[Any] = field(default_factory=list)
    # The author's subclass, if it was one, and the other arguments that its config names.
    cls: Name | None = None
    arguments: list[str] = field(default_factory=list)


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """Apply `function` to each leaf of a nest of lists, tuples, dicts and slices."""
    if isinstance(nest, list | tuple):
        return type(nest)(mapped(function, item) for item in nest)
    if isinstance(nest, dict):
        return {key: mapped(function, item) for key, item in nest.items()}
    if isinstance(nest, slice):
        return slice(*(mapped(function, part) for part in (nest.start, nest.stop, nest.step)))
    return function(nest)


def flattened(nest: Any) -> list[Any]:
    """The leaves of a nest in Keras's order, which takes a dict's keys sorted."""
    if isinstance(nest, dict):
        nest = [nest[key] for key in sorted(nest)]
    if isinstance(nest, list | tuple):
        return [leaf for item in nest for leaf in flattened(item)]
    return [nest]


def outputs_in(nest: Any) -> list[Output]:
    found: list[Any] = []
    mapped(found.append, nest)
    return [leaf for leaf in found if isinstance(leaf, Output)]


def calls_behind(nest: Any) -> list[CallSpec]:
    """The calls that `nest` depends on, each after those that feed it."""
    done: dict[CallSpec, None] = {}
    pending = [(output.call, False) for output in reversed(outputs_in(nest))]
    while pending:
        call, is_ready = pending.pop()
        if is_ready:
            done[call] = None
        elif call not in done:
            pending.append((call, True))
            pending += ((o.call, False) for o in reversed(outputs_in([call.args, call.kwargs])))
    return list(done)


def specs_in(spec: Any) -> list[ObjectSpec]:
    """A spec, and all that are nested in it."""
    seen: dict[Any, None] = {}
    pending = [spec]
    while pending:
        if isinstance(found := pending.pop(), ObjectSpec | Network) and found not in seen:
            seen[found] = None
            if isinstance(found, Network):
                pending += (call.layer for call in calls_behind(found.outputs))
            else:
                mapped(pending.append, found.config)
    return [found for found in seen if isinstance(found, ObjectSpec)]
