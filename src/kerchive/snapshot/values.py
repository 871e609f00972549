"""The JSON form of Python values. What JSON cannot say exactly gets a tag."""

from typing import Any, Literal, TypeAlias

import msgspec


class Tagged(msgspec.Struct, tag_field="t", omit_defaults=True):
    """A JSON object whose field "t" says what it is."""


class Items(Tagged, tag="items"):
    """A sequence or a set."""

    kind: Literal["list", "tuple", "set", "frozenset", "deque", "slice", "range"]
    items: list["Value"]
    maxlen: int | None = None


class Fields(Tagged, tag="dict"):
    """A dict whose keys are all text."""

    items: dict[str, "Value"]


class Pairs(Tagged, tag="pairs"):
    """A mapping that `Fields` cannot hold."""

    kind: Literal["dict", "ordered", "counter", "defaultdict"]
    items: list[tuple["Value", "Value"]]
    factory: Literal["list", "dict", "set", "int", "float", "str"] | None = None


class Text(Tagged, tag="text"):
    """A small value, spelled out."""

    kind: str
    text: str


class Scalar(Tagged, tag="scalar"):
    """A NumPy scalar, as its bytes in hexadecimal."""

    dtype: str
    hex: str


ArrayKind: TypeAlias = Literal[
    "numpy",
    "tensor",
    "host_tensor",
    "jax_key",
    "bytes",
    "str_array",
    "bytes_array",
    "str_objects",
    # From format version 2: a tensor of a library that was not Keras's back end.
    "jax",
    "tensorflow",
    "torch",
]


class Array(Tagged, tag="array"):
    """A value whose bytes are the tensor at `path`."""

    path: str
    kind: ArrayKind = "numpy"


class Compound(Tagged, tag="compound"):
    """A value that is made from simpler ones, such as a named tuple. From format version 2."""

    kind: str
    parts: list["Value"]


# The kinds of `Compound` that a back end makes: its tensors that are not dense.
TENSOR_COMPOUNDS = frozenset({"jax.sparse", "tf.sparse", "tf.ragged", "torch.sparse"})


class Ref(Tagged, tag="ref"):
    """The object that a record of the architecture describes."""

    id: int


class Serialized(Tagged, tag="serialized"):
    """An object in a config that `from_config` expects in Keras's serialised form."""

    value: "Value"


class Wire(Tagged, tag="wire"):
    """One output of a node in a functional graph."""

    node: int
    index: int


Value: TypeAlias = (
    bool
    | int
    | float
    | str
    | Items
    | Fields
    | Pairs
    | Text
    | Scalar
    | Array
    | Compound
    | Ref
    | Serialized
    | Wire
    | None
)


_ATOMS = frozenset({bool, int, float, str, type(None)})


def descend(*values: Value) -> list[Tagged]:
    """Every tagged value in `values`, themselves included. It is tuned, as loads call it often."""
    found: list[Any] = [value for value in values if type(value) not in _ATOMS]
    for current in found:
        if (kind := type(current)) is Fields:
            found += [item for item in current.items.values() if type(item) not in _ATOMS]
        elif kind is Items:
            found += [item for item in current.items if type(item) not in _ATOMS]
        elif kind is Pairs:
            found += [half for pair in current.items for half in pair if type(half) not in _ATOMS]
        elif kind is Compound:
            found += [item for item in current.parts if type(item) not in _ATOMS]
        elif kind is Serialized and type(current.value) not in _ATOMS:
            found.append(current.value)
    return found


def array_paths(*values: Value) -> list[str]:
    """The paths of the tensors that these values use."""
    return [part.path for part in descend(*values) if type(part) is Array]
