"""Find the dicts in a stored value from which Keras's own deserialiser would build an object."""

from collections.abc import Iterator

from kerchive.snapshot.values import Fields, Pairs, Value, descend

# What Keras's deserialiser turns into data, and not into an object.
_DATA_CLASSES = frozenset(
    {"__bytes__", "__ellipsis__", "__keras_tensor__", "__numpy__", "__slice__", "__tensor__"}
)
_MAPPINGS = Fields, Pairs


def is_inert(value: Value) -> bool:
    """Whether a value is free of configs that Keras would build something from."""
    return next(configs_in(value), None) is None


def configs_in(*values: Value) -> Iterator[dict[str, Value]]:
    """The items of each dict, at any depth, that Keras would take for an object's config."""
    for part in descend(*values):
        items = items_of(part) if isinstance(part, _MAPPINGS) else {}
        if "class_name" in items and "config" in items:
            name = items["class_name"]
            if not (isinstance(name, str) and name in _DATA_CLASSES):
                yield items


def items_of(value: object) -> dict[str, Value]:
    """A stored dict's items, with "?" for a key that is not text. Empty for other values."""
    if isinstance(value, Pairs):
        # A key that is not plain text might still equal one once it is decoded.
        return {key if isinstance(key, str) else "?": item for key, item in value.items}
    return value.items if isinstance(value, Fields) else {}
