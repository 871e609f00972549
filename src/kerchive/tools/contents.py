"""What a file holds beyond its weights: texts, arrays and code. Nothing in it is run."""

import collections
import contextlib
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from kerchive.display import counted, size
from kerchive.errors import KerchiveError
from kerchive.formats.base import ModelFile
from kerchive.introspection import lambdas
from kerchive.introspection.bytecode import reading
from kerchive.legacy.readers.file import KerasFile
from kerchive.legacy.readers.stored import WeightTree
from kerchive.snapshot import codec, dtypes, paths, structs
from kerchive.snapshot.records import (
    Code,
    Import,
    Instance,
    Made,
    Node,
    Part,
    Record,
    Symbol,
    references,
)
from kerchive.snapshot.values import (
    Array,
    Compound,
    Fields,
    Items,
    Pairs,
    Ref,
    Scalar,
    Serialized,
    Text,
    Value,
    array_paths,
    descend,
)

# How many bytes of tensors are read to find the texts in them. The rest are listed as arrays.
_MOST_BYTES = 16 << 20
# With fewer numbers and nothing else, an attribute is a setting and no data.
_FEWEST_NUMBERS = 16
_MOST_SHOWN = 400
_ALWAYS_LISTED = ("metadata", "state", "global")
_KINDS_BY_LAST_PART = {
    paths.ATTRIBUTES: "attribute",
    "vocabulary": "vocabulary",
    "@table": "vocabulary",
    "@assets": "asset",
    "constants": "constant",
}
_READABLE = re.compile(rb"[ -~]{2,}")


@dataclass
class Item:
    """One thing that a file holds, such as an attribute or a function."""

    kind: str
    path: str
    # Its first keys and values, in words.
    summary: str = ""
    # All the texts in it, with the keys of its dicts.
    texts: list[str] = field(default_factory=list)
    # The dtype and shape of each array, by the tensor's path.
    arrays: dict[str, str] = field(default_factory=dict)
    numbers: int = 0
    # For code. Of bytecode, it is as much as can be read, and the `texts` are its names and texts.
    source: str | None = None


def of(file: ModelFile) -> list[Item]:
    """All that the file holds apart from its variables and the configs of Keras's own classes."""
    reader = _Reader(file)
    found = reader.of_keras_file(file) if isinstance(file, KerasFile) else reader.of_manifest()
    # An attribute may be both in a record and in the state.
    unique = {(item.kind, item.path, item.summary): item for item in found if _is_listed(item)}
    return list(unique.values())


def _is_listed(item: Item) -> bool:
    has_data = item.texts or item.arrays or item.numbers >= _FEWEST_NUMBERS
    return bool(has_data) or item.kind in (*_ALWAYS_LISTED, "code")


def _bytecode(path: str, raw: bytes) -> Item:
    """What marshalled code shows without being loaded, which could crash the interpreter."""
    texts, found = [text.decode() for text in _READABLE.findall(raw)], reading.read(raw)
    python = "this" if lambdas.is_of_this_python(raw) else "another"
    summary = f"{size(len(raw))} of bytecode for {python} Python"
    if found.obstacle is None:
        summary += f", read as {' '.join(found.source.split())}"
    else:
        summary += f", which cannot be read in full, as {found.obstacle}"
    return Item("code", path, summary, texts, source=found.source or None)


class _Reader:
    """Makes items from a file's values, whether they are stored or decoded."""

    def __init__(self, file: ModelFile) -> None:
        self._file, self._manifest = file, file.manifest
        self._records = file.manifest.records()
        self._bytes_left = _MOST_BYTES

    def of_manifest(self) -> Iterator[Item]:
        manifest, state = self._manifest, self._manifest.state
        if manifest.metadata is not None:
            yield from self._members("metadata", paths.METADATA, manifest.metadata)
        for index, record in enumerate(self._records):
            yield from self._of_record(index, record)
        for path, value in state.values.items():
            yield from self._of_state(path, value)
        for number, rank in enumerate(manifest.ranks):
            for path, value in rank.values.items():
                yield from self._of_state(path, value, f"{paths.RANKS}/{number}/")
        for key in state.entries:
            inside = [p for p in state.variables if paths.is_within(p, paths.of_entry(key))]
            if inside:
                yield self._item("state", paths.of_entry(key), list(map(Array, inside)))
        yield self._item("settings", "", manifest.settings)
        if manifest.mark is not None and manifest.mark.origin:
            yield self._item("training", "resume_from", manifest.mark.origin)

    def _of_state(self, path: str, value: Value, prefix: str = "") -> Iterator[Item]:
        owner, _, last = path.rpartition("/")
        if path.startswith(paths.OWN_STATE):
            yield from self._members("training", prefix + path, value)
        elif path.startswith(paths.STATE):
            yield self._item("state", prefix + path, value)
        elif last in (paths.ATTRIBUTES, "@assets"):
            yield from self._members(_KINDS_BY_LAST_PART[last], prefix + owner, value)
        elif not path.endswith(paths.FINGERPRINTS):
            kind = "generator" if path.startswith(paths.RANDOM) else "data"
            yield self._item(_KINDS_BY_LAST_PART.get(last, kind), prefix + path, value)

    def _of_record(self, index: int, record: Record) -> Iterator[Item]:
        if isinstance(record, Code):
            yield from self._of_code(record)
        elif isinstance(record, Node):
            # The state has the arrays among a call's arguments.
            item = self._item(
                "constant", self._label(record.operation), [record.args, record.kwargs]
            )
            yield from [item] if item.texts or item.numbers >= _FEWEST_NUMBERS else []
        elif isinstance(record, Instance | Part):
            path = self._label(index)
            if (attached := record.attached) is not None:
                attributes = attached.attributes | attached.compiled_attributes
                yield from self._members("attribute", path, Fields(attributes))
                yield from self._members("config", path, attached.compile, only_data=True)
            if isinstance(record, Instance):
                is_keras = getattr(self._records[record.cls], "module", "").startswith("keras")
                only_data = is_keras or record.way == "attributes"
                yield from self._members("config", path, record.config, only_data=only_data)
                yield from self._members("attribute", path, record.internals.get("arguments"))

    def _label(self, index: int) -> str:
        """The path of a record's object, or else its class."""
        record = self._records[index]
        if isinstance(record, Part):
            owner = self._records[record.owner]
            return "/".join(filter(None, [getattr(owner, "place", None), *record.steps]))
        if not isinstance(record, Instance):
            return ""
        name = getattr(self._records[record.cls], "name", "")
        return str(name if record.place is None else record.place)

    def _of_code(self, code: Code) -> Iterator[Item]:
        path = code.module if code.kind == "module" else f"{code.module}.{code.name}"
        if code.source is not None:
            lines = counted(code.source.count("\n") + 1, "line")
            yield Item("code", path, f"{code.kind}, {lines}", source=code.source)
        elif code.bytecode is not None:
            yield _bytecode(path, lambdas.decoded(code.bytecode))
        yield from self._members("global", path, Fields(code.globals | code.closure))
        if code.defaults is not None or code.keyword_defaults is not None:
            yield self._item("global", f"{path}/defaults", [code.defaults, code.keyword_defaults])

    def of_keras_file(self, file: KerasFile) -> Iterator[Item]:
        """The Lambdas, vocabularies and assets in one of Keras's own files."""
        pending = [("", "", file.stored.config), ("", "", file.stored.training)]
        for name, key, value in pending:
            if isinstance(value, list):
                pending += ((name, key, item) for item in value)
            elif isinstance(value, dict):
                name = str(value.get("name", name))
                yield from self._of_keras_config(name, key, value)
                pending += ((name, inner, item) for inner, item in value.items())
        if file.stored.tree is not None:
            yield from self._assets("", file.stored.tree)

    def _of_keras_config(self, name: str, key: str, config: dict[str, Any]) -> Iterator[Item]:
        functions = {k: v for k, v in config.items() if config.get(f"{k}_type") == "lambda"}
        if config.get("class_name") == "__lambda__" and isinstance(config.get("config"), dict):
            parts = [config["config"].get(k) for k in ("code", "defaults", "closure")]
            functions[key] = config["config"].get("value") or parts
        for role, function in functions.items():
            if isinstance(function, dict):
                # A tuple, in one of the ways in which Keras 2 marks those.
                function = function.get("items", function.get("config"))
            code, *values = function if isinstance(function, list) and function else [function]
            raw = lambdas.decoded(str(code)) or str(code).encode(errors="replace")
            yield _bytecode(path := paths.join(name, role), raw)
            if any(values):
                yield self._item("global", f"{path}/closure", values)
        for held, kind in (("vocabulary", "vocabulary"), ("arguments", "config")):
            yield self._item(kind, paths.join(name, held), config.get(held))

    def _assets(self, path: str, tree: WeightTree) -> Iterator[Item]:
        yield from self._members("asset", path, Fields(dict[str, Any](tree.assets)))
        for name, child in tree.children.items():
            yield from self._assets(paths.join(path, name), child)

    def _members(
        self, kind: str, path: str, value: Value, *, only_data: bool = False
    ) -> Iterator[Item]:
        """An item for each key of a dict. `only_data` passes over a config's plain settings."""
        if not isinstance(value, Fields):
            yield self._item(kind, path, value)
            return
        for key, member in value.items.items():
            item = self._item(kind, paths.join(path, key), member)
            is_data = item.arrays or item.numbers >= _FEWEST_NUMBERS or key == "arguments"
            if is_data or not only_data or self._has_partial(member):
                yield item

    def _has_partial(self, value: Value) -> bool:
        named = map(self._records.__getitem__, references(value))
        return any(isinstance(record, Made) and record.maker == "partial" for record in named)

    def _item(self, kind: str, path: str, value: Any) -> Item:
        item, words = Item(kind, path), list[str]()
        pending, seen = [("", value)], set[int]()
        while pending:
            key, current = pending.pop()
            if isinstance(current, Ref) and current.id in seen:
                continue
            if isinstance(current, Ref):
                seen.add(current.id)
            if (inner := self._inside(current, item)) is not None:
                words += [f"{key}:"] if key and len(words) < _MOST_SHOWN else []
                pending += reversed(inner)
            elif (word := self._leaf(current, item)) and len(words) < _MOST_SHOWN:
                words.append(f"{key}: {word}," if key else f"{word},")
        item.summary = " ".join(words).removesuffix(",")
        return item

    def _inside(self, value: Any, item: Item) -> list[tuple[str, Any]] | None:
        """What a value holds, each with its key. None for a value that holds nothing."""
        if isinstance(value, Array | Compound | Text | Scalar | bytes):
            opened = self._opened(value)
            return None if opened is value else [("", opened)]
        if isinstance(value, Ref) and isinstance(made := self._records[value.id], Made):
            # A namespace's first argument says which class it is.
            value = made.args[1:] if made.maker == "namespace" else made.args
        elif isinstance(value, Fields | Items):
            value = value.items
        elif isinstance(value, Pairs | Serialized):
            value = value.items if isinstance(value, Pairs) else [value.value]
        elif structs.kind_of(type(value)):
            value = structs.fields_of(value)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
            value = value.reshape(-1).tolist()
        if isinstance(value, dict):
            # Keys may be data too, such as words or the names of files.
            item.texts += (key for key in value if isinstance(key, str))
            return [(str(key), member) for key, member in value.items()]
        is_sequence = isinstance(value, list | tuple | set | frozenset | collections.deque)
        return [("", member) for member in value] if is_sequence else None

    def _opened(self, value: Array | Compound | Text | Scalar | bytes) -> Any:
        """A value in a form that shows the texts in it. The value itself if there is none."""
        if isinstance(value, bytes):
            return _unpacked(value)
        infos, held = self._manifest.tensors, array_paths(value)
        if isinstance(value, Array) and value.kind != "bytes":
            if infos[value.path].dtype != dtypes.STRING:
                return value
        elif isinstance(value, Compound) and value.kind in structs.KINDS:
            return value.parts[-1:]
        parts = value.parts if isinstance(value, Compound) else value
        if isinstance(value, Compound) and value.kind == codec.PACKED:
            parts = list(map(Array, held))
            columns = (part.items for part in descend(value) if isinstance(part, Items))
            if not any(column[:1] in (["str"], ["bytes"]) for column in columns):
                return parts
        if (needed := sum(infos[path].nbytes for path in held)) > self._bytes_left:
            return parts
        self._bytes_left -= needed
        # The list is still of use if a tensor is damaged, or lies in a base that is not here.
        with contextlib.suppress(KerchiveError):
            decoded = codec.Decoder(self._file.snapshot().tensor).decode(value)
            return _as_plain(decoded)
        return parts

    def _leaf(self, value: Any, item: Item) -> str:
        """Count a value that holds nothing, and return it in words."""
        if isinstance(value, str):
            item.texts.append(value)
            return repr(value[:_MOST_SHOWN])
        if isinstance(value, Array):
            info = self._manifest.tensors[value.path]
            item.arrays[value.path] = f"{info.dtype} {info.shape}"
            return item.arrays[value.path]
        if isinstance(value, np.ndarray | bytes):
            spelled = (
                size(len(value)) if isinstance(value, bytes) else f"{value.dtype} {value.shape}"
            )
            item.arrays[f"{item.path}/#{len(item.arrays)}"] = spelled
            return spelled
        if isinstance(value, int | float | complex | np.generic):
            item.numbers += 1
            return hex(value) if type(value) is int and value.bit_length() > 64 else str(value)
        if value is None:
            return "None"
        record = self._records[value.id] if isinstance(value, Ref) else None
        if isinstance(record, Symbol | Import):
            return record.label if isinstance(record, Symbol) else f"import {record.module}"
        return "" if record is None else f"<{self._label(value.id) or 'code'}>"


def _as_plain(decoded: Any) -> Any:
    """A small value, such as a path or a date, as a text and any other as it is."""
    is_spelled = type(decoded) in codec.ATOMS and not isinstance(decoded, int | float | bytes)
    return str(decoded) if is_spelled else decoded


def _unpacked(raw: bytes) -> Any:
    """The data or the text in bytes. A checkpoint has both zipped JSON and MessagePack."""
    with contextlib.suppress(zlib.error, msgspec.DecodeError, RecursionError, ValueError):
        return msgspec.json.decode(zlib.decompressobj().decompress(raw, _MOST_BYTES))
    with contextlib.suppress(UnicodeError):
        if "\0" not in (text := raw.decode()):
            return text
    with contextlib.suppress(msgspec.DecodeError, RecursionError, ValueError):
        if isinstance(data := msgspec.msgpack.decode(raw), dict | list):
            return data
    return raw
