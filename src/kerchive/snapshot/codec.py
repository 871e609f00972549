"""Plain Python and NumPy data, to and from the manifest's values."""

import collections
import datetime
import decimal
import fractions
import math
import pathlib
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.errors import FormatError, UnsavableError
from kerchive.snapshot import dtypes, paths
from kerchive.snapshot.values import Array, Fields, Items, Pairs, Scalar, Text, Value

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


def _to_utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _from_utf8(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _datetime(text: str) -> datetime.datetime:
    """Parse a date and time. A word after it marks the hour that repeats when clocks go back."""
    spelled, _, fold = text.partition(" ")
    return datetime.datetime.fromisoformat(spelled).replace(fold=int(bool(fold)))


def _timedelta(text: str) -> datetime.timedelta:
    return datetime.timedelta(*map(int, text.split()))


class _Spelling(NamedTuple):
    """How one kind of `Text` is written and read."""

    cls: type
    write: Callable[[Any], str]
    read: Callable[[str], Any]


_SPELLINGS = {
    "int": _Spelling(int, hex, lambda text: int(text, 16)),
    "float": _Spelling(float, repr, float),
    "complex": _Spelling(complex, repr, complex),
    "str": _Spelling(
        str, lambda text: _to_utf8(text).hex(), lambda text: _from_utf8(bytes.fromhex(text))
    ),
    "bytes": _Spelling(bytes, bytes.hex, bytes.fromhex),
    "bytearray": _Spelling(bytearray, bytearray.hex, bytearray.fromhex),
    "ellipsis": _Spelling(type(...), lambda _: "", lambda _: ...),
    "path": _Spelling(type(pathlib.Path()), str, pathlib.Path),
    "datetime": _Spelling(
        datetime.datetime,
        lambda moment: f"{moment.isoformat()} again" if moment.fold else moment.isoformat(),
        _datetime,
    ),
    "date": _Spelling(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": _Spelling(
        datetime.timedelta,
        lambda t: f"{t.days} {t.seconds} {t.microseconds}",
        _timedelta,
    ),
    "decimal": _Spelling(decimal.Decimal, str, decimal.Decimal),
    "fraction": _Spelling(fractions.Fraction, str, fractions.Fraction),
    "uuid": _Spelling(uuid.UUID, str, uuid.UUID),
}
_SPELLED = {spelling.cls: kind for kind, spelling in _SPELLINGS.items()}
_SEQUENCE_KINDS: dict[type, Any] = {cls: kind for kind, cls in _SEQUENCES.items()}
_MAPPING_KINDS: dict[type, Any] = {cls: kind for kind, cls in _MAPPINGS.items()}

ATOMS = frozenset({type(None), bool, slice, range, *_SPELLED})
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


def _is_json_text(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= c <= "\udfff" for c in text)


class Encoder(ABC):
    """Turns data into values. Subclasses store the arrays and extend `other`."""

    def __init__(self) -> None:
        self._open: set[int] = set()

    @abstractmethod
    def store(self, array: NDArray[Any], where: str, origin: object) -> str:
        """Keep `array`, which was made from `origin`, as a tensor, and return its path."""

    def other(self, value: Any, where: str) -> Value:
        """Encode a value that is not plain data, or raise `CannotRecord`."""
        raise CannotRecord(where, f"is {describe(value)}, which is not plain data")

    def encode(self, value: Any, where: str) -> Value:
        """The stored form of a value. `where` is its path, for errors and for its arrays."""
        cls = type(value)
        if value is None or cls is bool:
            return value  # type: ignore[no-any-return]
        if (
            (cls is str and _is_json_text(value))
            or (cls is int and -(2**63) <= value < 2**63)
            or (cls is float and math.isfinite(value))
        ):
            return value  # type: ignore[no-any-return]
        if cls in CONTAINERS:
            return self.container(value, where, value)
        if cls is bytes and len(value) > _INLINE_BYTES:
            return Array(self.store(np.frombuffer(value, np.uint8), where, value), "bytes")
        if cls in _SPELLED:
            return Text(_SPELLED[cls], _SPELLINGS[_SPELLED[cls]].write(value))
        if cls is slice or cls is range:
            bounds = self._each((value.start, value.stop, value.step), where)
            return Items("slice" if cls is slice else "range", bounds)
        if cls is np.ndarray or cls is np.memmap:
            return self._array(value, where)
        if isinstance(value, np.str_ | np.bytes_):
            return self.encode(value.item(), where)
        if isinstance(value, np.generic) and value.dtype.name in dtypes.NUMERIC:
            return Scalar(value.dtype.name, np.asarray(value).tobytes().hex())
        if isinstance(value, np.dtype) and value.name in dtypes.NUMERIC:
            return Text("dtype", value.name)
        return self.other(value, where)

    def fields(self, items: Mapping[str, Any], where: str) -> dict[str, Value]:
        return {
            key: item
            if item is None or type(item) is bool
            else self.encode(item, paths.join(where, paths.escape(key)))
            for key, item in items.items()
        }

    def container(self, value: Any, where: str, origin: object) -> Value:
        """Encode a list, a dict or their like. `origin` is the object that it was made from."""
        if id(origin) in self._open:
            raise CannotRecord(where, "contains itself")
        self._open.add(id(origin))
        try:
            if type(value) is not tuple:
                # In one step, as another thread may be adding to it.
                value = value.copy()
            if type(value) in _SEQUENCE_KINDS:
                maxlen = getattr(value, "maxlen", None)
                return Items(_SEQUENCE_KINDS[type(value)], self._each(value, where), maxlen)
            return self._mapping(value, where)
        finally:
            self._open.discard(id(origin))

    def _each(self, items: Iterable[Any], where: str) -> list[Value]:
        return [self.encode(item, f"{where}/{index}") for index, item in enumerate(items)]

    def _mapping(self, value: Any, where: str) -> Value:
        if type(value) is dict and all(type(key) is str and _is_json_text(key) for key in value):
            return Fields(self.fields(value, where))
        factory: Any = getattr(value, "default_factory", None)
        if factory is not None and factory not in _FACTORIES.values():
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
        items = array.reshape(-1).tolist()
        kind: Any
        if array.dtype.kind in "OS" and all(isinstance(item, bytes) for item in items):
            kind = "numpy" if array.dtype.kind == "O" else "bytes_array"
        elif array.dtype.kind in "OUT" and all(isinstance(item, str) for item in items):
            kind = "str_array" if array.dtype.kind == "U" else "str_objects"
            items = [_to_utf8(item) for item in items]
        else:
            raise CannotRecord(where, f"is an array of dtype {array.dtype}")
        return Array(self.store(dtypes.strings(items, array.shape), where, array), kind)


class Decoder:
    """Turns values back into data. Subclasses extend `tensor` and `other`."""

    def __init__(self, read: Callable[[str], NDArray[Any]]) -> None:
        self._read = read

    def tensor(self, array: NDArray[Any], kind: str) -> Any:
        return array

    def other(self, value: Value) -> Any:
        raise FormatError("The manifest has an object where plain data belongs.")

    def decode(self, value: Value) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Fields):
            return self.fields(value.items)
        if isinstance(value, Items):
            items = [self.decode(item) for item in value.items]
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
        if isinstance(value, Text | Scalar):
            return self._small(value)
        return self.other(value)

    def fields(self, items: Mapping[str, Value]) -> dict[str, Any]:
        return {key: self.decode(item) for key, item in items.items()}

    def _small(self, value: Text | Scalar) -> Any:
        try:
            if isinstance(value, Scalar):
                return np.frombuffer(bytes.fromhex(value.hex), dtypes.NUMERIC[value.dtype])[0]
            if value.kind == "dtype":
                return dtypes.NUMERIC[value.text]
            return _SPELLINGS[value.kind].read(value.text)
        except (LookupError, ValueError, TypeError, ArithmeticError) as error:
            raise FormatError(f"The manifest has a bad value: {printable(value)}.") from error

    def _array(self, value: Array) -> Any:
        array = self._read(value.path)
        if value.kind == "numpy":
            return array
        if value.kind in ("tensor", "host_tensor", "jax_key"):
            return self.tensor(array, value.kind)
        if value.kind == "bytes":
            return array.tobytes()
        if value.kind == "bytes_array":
            return array.astype(bytes)
        text = [_from_utf8(item) for item in array.flat]
        return np.array(text, str if value.kind == "str_array" else object).reshape(array.shape)
