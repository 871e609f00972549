"""An architecture from `to_yaml`, as the plain data that `to_json` would have written."""

from typing import Any

import numpy as np
import yaml

from kerchive.display import printable
from kerchive.errors import FormatError
from kerchive.legacy.readers import inert
from kerchive.legacy.readers.inert import Call
from kerchive.snapshot import limits

_PYTHON = "tag:yaml.org,2002:python/"
_SCALARS = {"unicode": "str", "str": "str", "long": "int", "int": "int", "float": "float"}
MOST_BYTES = 8 << 20
# An alias repeats a whole part, so a short file can stand for any number of values.
_MOST_VALUES = 2_000_000


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Reads Python's tags as descriptions, where Keras's own loader would call what they name."""


def _python_value(loader: _Loader, tag: str, node: Any) -> Any:
    kind, _, name = tag.partition(":")
    if kind in _SCALARS:
        return getattr(loader, f"construct_yaml_{_SCALARS[kind]}")(node)
    if kind == "name":
        return name.rpartition(".")[2]
    if isinstance(node, yaml.SequenceNode):
        items = loader.construct_sequence(node, deep=True)
        return items if kind in ("tuple", "list") else Call(name or kind, items)
    fields = loader.construct_mapping(node, deep=True) if isinstance(node, yaml.MappingNode) else {}
    if kind == "object":
        return Call(name, state=fields)
    return Call(
        name or kind, fields.get("args", ()), fields.get("state"), fields.get("listitems", [])
    )


_Loader.add_multi_constructor(_PYTHON, _python_value)


class _Flattener:
    """Makes plain data of what the loader gives."""

    def __init__(self, name: str) -> None:
        self._name, self._left = name, _MOST_VALUES

    def plain(self, value: Any) -> Any:
        self._left -= 1 + (len(value) // 16 if isinstance(value, str | bytes) else 0)
        if self._left < 0:
            limits.refuse(self._name, "the YAML", f"has over {_MOST_VALUES:,} values")
        if isinstance(value, list | tuple):
            return list(map(self.plain, value))
        if isinstance(value, dict):
            return {key: self.plain(item) for key, item in value.items()}
        return self.plain(self._data_of(value)) if isinstance(value, Call) else value

    def _data_of(self, call: Call) -> Any:
        """The data of the few kinds of object that Keras has in a config."""
        cls = call.name.rpartition(".")[2]
        if call.name.startswith("numpy.") and cls in ("scalar", "_reconstruct"):
            return np.asarray(inert.array_of(call, self._name)).tolist()
        if cls == "OrderedDict":
            return dict(*call.args)
        if cls in ("ListWrapper", "_ListWrapper"):
            return call.items or (call.args[0] if call.args else call.state["_storage"])
        if cls in ("TensorShape", "TensorShapeV1", "Dimension", "_TupleWrapper", "_DictWrapper"):
            return call.args[0] if call.args else call.state.get("_dims", call.state.get("_value"))
        raise FormatError(
            f"{self._name} asks for a {printable(call.name)}, which kerchive does not make. Build "
            "the model yourself and use restore()."
        )


def parse(text: bytes, name: str) -> Any:
    """The data in a YAML file. `text` may be a byte longer than the limit."""
    if len(text) > MOST_BYTES:
        limits.refuse(name, "the YAML", f"has over {MOST_BYTES:,} bytes")
    found = yaml.load(text, _Loader)
    # `yaml.dump(model.to_yaml())` writes it all as one string.
    return _Flattener(name).plain(yaml.load(found, _Loader) if isinstance(found, str) else found)
