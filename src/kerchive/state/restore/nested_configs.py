"""Find the dicts in a stored value from which Keras's own deserialiser would build an object."""

from collections.abc import Iterator

from kerchive.snapshot import codec
from kerchive.snapshot.values import Compound, Fields, Pairs, Ref, Text, Value, descend

# What Keras's deserialiser turns into data, and not into an object.
_DATA_CLASSES = frozenset(
    {"__bytes__", "__ellipsis__", "__keras_tensor__", "__numpy__", "__slice__", "__tensor__"}
)
_MAPPINGS = Fields, Pairs
UNKNOWN_KEY = "?"


def is_inert(value: Value) -> bool:
    """Whether a value is free of configs that Keras would build something from."""
    is_packed = any(getattr(part, "kind", None) == codec.PACKED for part in descend(value))
    return not is_packed and next(configs_in(value), None) is None


def configs_in(*values: Value) -> Iterator[dict[str, Value]]:
    """The items of each dict, at any depth, that Keras may take for an object's config."""
    for part in descend(*values):
        items = items_of(part) if isinstance(part, _MAPPINGS) else {}
        present = len(items.keys() & {"class_name", "config"})
        if present == 2 or (present and UNKNOWN_KEY in items):
            name = items.get("class_name")
            if not (isinstance(name, str) and name in _DATA_CLASSES):
                yield items


def items_of(value: object) -> dict[str, Value]:
    """The items of a stored dict whose keys are texts, as a load will decode them.

    A key that only a record can make, and that may turn out to be a text, is `UNKNOWN_KEY`.
    """
    if not isinstance(value, Pairs):
        return value.items if isinstance(value, Fields) else {}
    items = {}
    for key, item in value.items:
        if isinstance(key, Text):
            key = codec.decode_small(key)
        elif isinstance(key, Ref | Compound):
            key = UNKNOWN_KEY
        if isinstance(key, str):
            items[key] = item
    return items
