"""The architecture: a flat table of records, each of which makes one object.

Records name each other by their index in the table, which is how sharing is kept.
"""

from collections.abc import Iterable
from typing import Literal, TypeAlias

import msgspec

from kerchive.snapshot.values import Fields, Items, Ref, Tagged, Value, Wire, descend

# The module under which files name the layers that replace those that Keras has removed.
STAND_INS = "kerchive.stand_ins"
_LINKS = Ref, Wire

# The one field of a namespace through which stored functions share a global, such as a dict.
SHARED = "@shared"


class Symbol(Tagged, tag="symbol"):
    """A class or a function, by name."""

    module: str
    name: str
    registered: str | None = None
    # The Code record that stands in where the name cannot be imported.
    code: int | None = None

    @property
    def label(self) -> str:
        return f"{self.module}.{self.name}" if self.module else self.name


class Code(Tagged, tag="code"):
    """A function, a class or a part of a module, with the values of the names that it uses."""

    kind: Literal["function", "class", "module"]
    module: str
    name: str
    source: str | None = None
    # Only where there is no source; it runs under the Python version that wrote it alone.
    bytecode: str | None = None
    globals: dict[str, Value] = {}
    closure: dict[str, Value] = {}
    defaults: Value = None
    keyword_defaults: Value = None


class Import(Tagged, tag="import"):
    """A library that stored code uses."""

    module: str
    submodules: list[str] = []


class Graph(msgspec.Struct, omit_defaults=True):
    """The wiring of a functional model."""

    inputs: Value
    outputs: Value
    # Node records, each after those that feed it.
    nodes: list[int]


class Node(Tagged, tag="node"):
    """One call of a layer or an operation in a functional graph."""

    operation: int
    args: Value = None
    kwargs: Value = None
    # The shape and dtype of each output; None for an input layer, which makes its own.
    outputs: Value = None
    # For a graph from an old file, whose shapes only calling its layers can tell. Never stored.
    is_called: bool = False


class Attached(msgspec.Struct, omit_defaults=True):
    """What is put on an object once it has been constructed."""

    attributes: dict[str, Value] = {}
    # The arguments of `compile`, and the attributes that a user's own `compile` set.
    compile: Value = None
    compiled_attributes: dict[str, Value] = {}


class Instance(Tagged, tag="object"):
    """An object: rebuilt from `config` by its class, or from `attributes` on top of `base`."""

    cls: int
    way: Literal["config", "attributes"]
    config: Value = None
    base: int | None = None
    graph: Graph | None = None
    attached: Attached | None = None
    # What Keras keeps about the object outside its config and attributes.
    internals: dict[str, Value] = {}
    # Parts of it that have something attached.
    parts: list[int] = []
    # The object's path in the stored state.
    place: str | None = None


class Variable(Tagged, tag="variable"):
    """A variable that belongs to an object rebuilt from its attributes."""

    path: str
    options: Value = None


class Part(Tagged, tag="part"):
    """An object that `owner` makes for itself, found by following `steps` from it."""

    owner: int
    steps: list[str]
    attached: Attached | None = None


class Made(Tagged, tag="made"):
    """An object from one of a fixed set of makers, such as `functools.partial`."""

    maker: str
    args: list[Value]


Record: TypeAlias = Symbol | Code | Import | Node | Instance | Variable | Part | Made


class Architecture(msgspec.Struct, omit_defaults=True):
    """The records, and the index of the one that makes the model."""

    records: list[Record]
    root: int
    # Objects with state that only stored code reaches, by their path in the stored state.
    captured: dict[str, int] = {}


def values_of(record: Record, *, compiled: bool = True) -> list[Value]:
    """Every value that a record holds, with the records it names by index as `Ref`s.

    A symbol's stand-in code is left out: whether it is needed depends on who loads the file.
    """
    if isinstance(record, Instance):
        found: list[Value] = [Ref(record.cls), record.config]
        if record.internals:
            found.append(Fields(record.internals))
        found += map(Ref, record.parts)
        if record.base is not None:
            found.append(Ref(record.base))
        if record.graph is not None:
            nodes = Items("list", [Ref(node) for node in record.graph.nodes])
            found += (nodes, record.graph.inputs, record.graph.outputs)
        return found + _attached_values(record.attached, compiled=compiled)
    if isinstance(record, Node):
        return [Ref(record.operation), record.args, record.kwargs, record.outputs]
    if isinstance(record, Code):
        scopes = (Fields(record.globals), Fields(record.closure))
        return [*scopes, record.defaults, record.keyword_defaults]
    if isinstance(record, Variable):
        return [record.options]
    if isinstance(record, Part):
        return [Ref(record.owner), *_attached_values(record.attached, compiled=compiled)]
    return list(record.args) if isinstance(record, Made) else []


def _attached_values(attached: Attached | None, *, compiled: bool) -> list[Value]:
    if attached is None:
        return []
    if not compiled:
        return [Fields(attached.attributes)]
    return [Fields(attached.attributes), attached.compile, Fields(attached.compiled_attributes)]


def references(*values: Value) -> list[int]:
    """The indices of the records that these values name."""
    links = [part for part in descend(*values) if isinstance(part, _LINKS)]
    return [part.id if isinstance(part, Ref) else part.node for part in links]


def reachable(
    records: list[Record], roots: Iterable[int], *, compiled: bool = True, into_code: bool = True
) -> dict[int, Record]:
    """The records that making `roots` takes, when every name can be imported."""
    found: dict[int, Record] = {}
    pending = list(roots)
    while pending:
        if (index := pending.pop()) not in found:
            found[index] = record = records[index]
            if into_code or not isinstance(record, Code):
                pending += references(*values_of(record, compiled=compiled))
    return found
