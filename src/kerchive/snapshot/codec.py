"""Plain Python and NumPy data, to and from the manifest's values."""

import collections
import functools
import math
import zoneinfo
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.errors import FormatError, RebuildError, UnsavableError
from kerchive.snapshot import dtypes, limits, packing, paths, spellings, structs
from kerchive.snapshot.values import (
    TENSOR_COMPOUNDS,
    Array,
    ArrayKind,
    Compound,
    Fields,
    Items,
    Pairs,
    Scalar,
    Tagged,
    Text,
    Value,
)

PACKED = "packed"
_INLINE_BYTES = 256
_SEQUENCES: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": collections.deque,
}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered": collections.OrderedDict,
    "counter": collections.Counter,
    "defaultdict": collections.defaultdict,
}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}


_SEQUENCE_KINDS: dict[type, Any] = {cls: kind for kind, cls in _SEQUENCES.items()}
_MAPPING_KINDS: dict[type, Any] = {cls: kind for kind, cls in _MAPPINGS.items()}

ATOMS = frozenset({type(None), bool, slice, range, *spellings.TEXT_KINDS, *spellings.WITH_PARTS})
CONTAINERS = frozenset({*_SEQUENCE_KINDS, *_MAPPING_KINDS})


class CannotRecord(UnsavableError):
    """Raised where a value has no stored form; the API adds the ways out."""

    def __init__(self, where: str, what: str) -> None:
        super().__init__(f"{printable(where or 'the model')} {what}")
        self.where = where


def describe(value: object) -> str:
    """A value's type in words, for an error."""
    cls = type(value)
    return f"a {cls.__module__}.{cls.__qualname__}".replace("builtins.", "", 1)


def _has_room(texts: NDArray[Any]) -> bool:
    """Whether an array is wider than its longest text, which the texts alone would not tell."""
    width = texts.itemsize // (4 if texts.dtype.kind == "U" else 1)
    return bool(width > np.char.str_len(texts).max(initial=1))


def has_storable_factory(mapping: Any) -> bool:
    """False for a defaultdict that makes its values with anything but a built-in type."""
    return getattr(mapping, "default_factory", None) in (None, *_FACTORIES.values())


def _is_json_text(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= c <= "\udfff" for c in text)


def is_json(value: Any) -> bool:
    """Whether JSON holds the value exactly as it is."""
    cls = type(value)
    if cls is str:
        return value.isascii() or _is_json_text(value)
    if cls is int:
        return -(2**63) <= value < 2**63  # type: ignore[no-any-return]
    return cls is bool or value is None or (cls is float and math.isfinite(value))


def has_text_keys(mapping: Mapping[Any, Any]) -> bool:
    """Whether the keys can be those of a JSON object."""
    return set(map(type, mapping)) <= {str} and _is_json_text("".join(mapping))


class Encoder(ABC):
    """Turns data into values. Subclasses store the arrays and extend `other`."""

    # Whether a container of many values is packed into a few arrays.
    packs = True

    def __init__(self) -> None:
        self._open: set[int] = set()
        # Types that a subclass has found to be no kind of data, and that go straight to `other`.
        self.object_types: set[type] = set()

    @abstractmethod
    def store(self, array: NDArray[Any], where: str, origin: object) -> str:
        """Keep `array`, which was made from `origin`, as a tensor, and return its path."""

    def other(self, value: Any, where: str) -> Value:
        """Encode a value that is not plain data, or raise `CannotRecord`."""
        if not structs.kind_of(type(value)):
            raise CannotRecord(where, f"is {describe(value)}, which is not plain data")
        self._enter(value, where)
        try:
            fields = self.fields(structs.fields_of(value), where)
        finally:
            self._open.discard(id(value))
        kind, module, name, _ = structs.type_of(type(value), ())
        return Compound(kind, [module, name, Fields(fields)])

    def dense_tensor(self, value: Any, where: str) -> tuple[ArrayKind, NDArray[Any]] | None:
        """The kind of `Array` and the value, if `value` is a back end's dense tensor."""
        return None

    def _enter(self, origin: object, where: str) -> None:
        """Add a container to those that are being encoded, unless it is one of them."""
        if id(origin) in self._open:
            raise CannotRecord(where, "contains itself")
        self._open.add(id(origin))

    def encode(self, value: Any, where: str) -> Value:
        """The stored form of a value. `where` is its path, for errors and for its arrays."""
        cls = type(value)
        if cls in CONTAINERS:
            return self.container(value, where, value)
        if is_json(value):
            return value  # type: ignore[no-any-return]
        if cls in self.object_types:
            return self.other(value, where)
        if cls is bytes and len(value) > _INLINE_BYTES:
            return Array(self.store(np.frombuffer(value, np.uint8), where, value), "bytes")
        if kind := spellings.TEXT_KINDS.get(cls):
            return self._from_parts(value, where) or Text(kind, spellings.TEXTS[kind].write(value))
        if cls is slice or cls is range:
            bounds = self.each((value.start, value.stop, value.step), where)
            return Items("slice" if cls is slice else "range", bounds)
        if cls is np.ndarray or cls is np.memmap:
            return self._array(value, where)
        if isinstance(value, np.str_ | np.bytes_):
            return self.encode(value.item(), where)
        if isinstance(value, np.generic) and value.dtype.name in dtypes.NUMERIC:
            return Scalar(value.dtype.name, np.asarray(value).tobytes().hex())
        if isinstance(value, np.dtype) and value.name in dtypes.NUMERIC:
            return Text("dtype", value.name)
        return self._from_parts(value, where) or self.other(value, where)

    def _from_parts(self, value: Any, where: str) -> Compound | None:
        """A value that `spellings` takes apart, such as a time zone. None for any other."""
        found = spellings.parts_of(value)
        return None if found is None else Compound(found[0], self.each(found[1], where))

    def fields(self, items: Mapping[str, Any], where: str) -> dict[str, Value]:
        return {
            key: item
            if item is None or is_json(item)
            else self.encode(item, paths.join(where, paths.escape(key)))
            for key, item in items.items()
        }

    def container(self, value: Any, where: str, origin: object) -> Value:
        """Encode a list, a dict or their like. `origin` is the object that it was made from."""
        self._enter(origin, where)
        try:
            if type(value) is not tuple:
                # In one step, as another thread may be adding to it.
                value = value.copy()
            if self.packs and packing.is_worth_packing(value):
                return self._packed(value, where)
            if type(value) not in _SEQUENCE_KINDS:
                return self._mapping(value, where)
            maxlen = getattr(value, "maxlen", None)
            return Items(_SEQUENCE_KINDS[type(value)], self.each(value, where), maxlen)
        finally:
            self._open.discard(id(origin))

    def _packed(self, container: Any, where: str) -> Value:
        """The container without its items, the items as columns, and what those refer to."""
        packer = packing.Packer(lambda value: self.dense_tensor(value, where))
        is_mapping = isinstance(container, dict)
        lists = [container, container.values()] if is_mapping else [container]
        columns = [packer.column(list(items)) for items in lists]
        if type(container) is tuple:
            container = ()
        else:
            container.clear()
        empty = self.encode(container, where)
        others = Items("list", self.each(packer.others, f"{where}/others"))
        packs, self.packs = self.packs, False
        try:
            packed = self.each([packer.finish(), *columns], f"{where}/packed")
        finally:
            self.packs = packs
        return Compound(PACKED, [empty, others, *packed])

    def each(self, items: Iterable[Any], where: str) -> list[Value]:
        return [
            item if is_json(item) else self.encode(item, f"{where}/{index}")
            for index, item in enumerate(items)
        ]

    def _mapping(self, value: Any, where: str) -> Value:
        if type(value) is dict and has_text_keys(value):
            return Fields(self.fields(value, where))
        factory: Any = getattr(value, "default_factory", None)
        if not has_storable_factory(value):
            raise CannotRecord(where, "is a defaultdict with a factory of its own")
        pairs = []
        for key, item in value.items():
            place = paths.join(where, paths.escape(str(key)))
            pairs.append((self.encode(key, place), self.encode(item, place)))
        return Pairs(_MAPPING_KINDS[type(value)], pairs, factory.__name__ if factory else None)

    def _array(self, array: NDArray[Any], where: str) -> Value:
        if array.dtype.name in dtypes.NUMERIC:
            native = array.astype(dtypes.NUMERIC[array.dtype.name], copy=False)
            return Array(self.store(native, where, array))
        is_texts = array.dtype.kind == "O" or (array.dtype.kind in "SU" and not _has_room(array))
        if not is_texts and (compound := self._from_parts(array, where)):
            return compound
        items = array.reshape(-1).tolist()
        kind: Any
        if array.dtype.kind in "OS" and all(isinstance(item, bytes) for item in items):
            kind = "numpy" if array.dtype.kind == "O" else "bytes_array"
        elif array.dtype.kind in "OUT" and all(isinstance(item, str) for item in items):
            kind = "str_array" if array.dtype.kind == "U" else "str_objects"
            items = [spellings.to_utf8(item) for item in items]
        else:
            raise CannotRecord(where, f"is an array of dtype {array.dtype}")
        texts = dtypes.strings(items, array.shape)
        if array.dtype.kind in "SU" and (excess := limits.excess_of_padding(texts)):
            raise CannotRecord(where, f"{excess}, which no load allows. Give it dtype=object")
        return Array(self.store(texts, where, array), kind)


def decode_small(value: Text | Scalar) -> Any:
    try:
        if isinstance(value, Scalar):
            return np.frombuffer(bytes.fromhex(value.hex), dtypes.NUMERIC[value.dtype])[0]
        if value.kind == "dtype":
            return dtypes.NUMERIC[value.text]
        return spellings.TEXTS[value.kind].read(value.text)
    except (LookupError, ValueError, TypeError, ArithmeticError) as error:
        raise FormatError(f"The manifest has a bad value: {printable(value)}.") from error


class Decoder:
    """Turns values back into data. Subclasses extend `tensor`, `compound` and `other`."""

    # Whether a struct whose class is not defined here is an error, and not given a substitute.
    needs_exact_classes = False

    def __init__(self, read: Callable[[str], NDArray[Any]]) -> None:
        self._read = read
        self._struct_maker = functools.cache(
            functools.partial(structs.maker, exact=self.needs_exact_classes)
        )

    def tensor(self, array: NDArray[Any], kind: str) -> Any:
        return array

    def other(self, value: Value) -> Any:
        raise FormatError("The manifest has an object where plain data belongs.")

    def decode(self, value: Value) -> Any:
        if not isinstance(value, Tagged):
            return value
        if isinstance(value, Fields):
            return self.fields(value.items)
        if isinstance(value, Items):
            items: list[Any] = [self.decode(x) if isinstance(x, Tagged) else x for x in value.items]
            if value.kind in ("slice", "range"):
                return slice(*items) if value.kind == "slice" else range(*items)
            if value.kind == "deque":
                return collections.deque(items, value.maxlen)
            return _SEQUENCES[value.kind](items)
        if isinstance(value, Pairs):
            pairs = {self.decode(key): self.decode(item) for key, item in value.items}
            if value.kind == "defaultdict":
                return collections.defaultdict(_FACTORIES.get(value.factory or ""), pairs)
            return _MAPPINGS[value.kind](pairs)
        if isinstance(value, Array):
            return self._array(value)
        if isinstance(value, (Text, Scalar)):
            return decode_small(value)
        if isinstance(value, Compound):
            parts = [self.decode(part) for part in value.parts]
            try:
                return self.compound(value.kind, parts)
            except zoneinfo.ZoneInfoNotFoundError as error:
                raise RebuildError(
                    f"The time zone {printable(parts[0])} is not known here. Install tzdata."
                ) from error
            except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
                raise FormatError(
                    f"The manifest has a bad {printable(value.kind)}: {printable(error, 300)}."
                ) from error
        return self.other(value)

    def compound(self, kind: str, parts: list[Any]) -> Any:
        """Make a `Compound` from its decoded parts."""
        if kind == PACKED:
            return self._unpack(*parts)
        if kind in structs.KINDS:
            module, name, fields = parts
            make = self._struct_maker(structs.StructType(kind, module, name, tuple(fields)))
            return make(list(fields.values()))
        if kind in TENSOR_COMPOUNDS:
            return parts
        return spellings.FROM_PARTS[kind](*parts)

    def _unpack(self, empty: Any, others: list[Any], arrays: Any, *columns: Any) -> Any:
        unpacker = packing.Unpacker(arrays, others, self.tensor, self._struct_maker)
        lists = [unpacker.items(column) for column in columns]
        if isinstance(empty, dict):
            # Not with `update`, by which a Counter would count the pairs.
            for key, item in zip(*lists, strict=True):
                empty[key] = item
            return empty
        (items,) = lists
        empty += tuple(items) if isinstance(empty, tuple) else items
        return empty

    def fields(self, items: Mapping[str, Value]) -> dict[str, Any]:
        return {key: self.decode(x) if isinstance(x, Tagged) else x for key, x in items.items()}

    def _array(self, value: Array) -> Any:
        array = self._read(value.path)
        if value.kind == "numpy":
            return array
        if value.kind == "bytes":
            return array.tobytes()
        if value.kind not in ("bytes_array", "str_array", "str_objects"):
            return self.tensor(array, value.kind)
        if value.kind != "str_objects":
            limits.refuse("the file", printable(value.path), limits.excess_of_padding(array))
        if value.kind == "bytes_array":
            return array.astype(bytes)
        text = [spellings.from_utf8(item) for item in array.flat]
        return np.array(text, str if value.kind == "str_array" else object).reshape(array.shape)
