"""Values that are stored as a text, and those that are stored as a few simpler values."""

import datetime
import decimal
import fractions
import pathlib
import re
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


def to_utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def from_utf8(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _datetime(text: str) -> datetime.datetime:
    """Parse a date and time. A word after it marks the hour that repeats when clocks go back."""
    spelled, _, fold = text.partition(" ")
    return datetime.datetime.fromisoformat(spelled).replace(fold=int(bool(fold)))


def _timedelta(text: str) -> datetime.timedelta:
    return datetime.timedelta(*map(int, text.split()))


def _fraction(text: str) -> fractions.Fraction:
    """Parse "3/4". `Fraction` itself also takes exponents, and would work out any power."""
    return fractions.Fraction(*map(int, text.split("/")))


class Spelling(NamedTuple):
    """How one kind of `Text` is written and read."""

    cls: type
    write: Callable[[Any], str]
    read: Callable[[str], Any]


TEXTS = {
    "int": Spelling(int, hex, lambda text: int(text, 16)),
    "float": Spelling(float, repr, float),
    "complex": Spelling(complex, repr, complex),
    "str": Spelling(
        str, lambda text: to_utf8(text).hex(), lambda text: from_utf8(bytes.fromhex(text))
    ),
    "bytes": Spelling(bytes, bytes.hex, bytes.fromhex),
    "bytearray": Spelling(bytearray, bytearray.hex, bytearray.fromhex),
    "ellipsis": Spelling(type(...), lambda _: "", lambda _: ...),
    "path": Spelling(type(pathlib.Path()), str, pathlib.Path),
    "datetime": Spelling(
        datetime.datetime,
        lambda moment: f"{moment.isoformat()} again" if moment.fold else moment.isoformat(),
        _datetime,
    ),
    "date": Spelling(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": Spelling(
        datetime.timedelta, lambda t: f"{t.days} {t.seconds} {t.microseconds}", _timedelta
    ),
    "decimal": Spelling(decimal.Decimal, str, decimal.Decimal),
    "fraction": Spelling(fractions.Fraction, str, _fraction),
    "uuid": Spelling(uuid.UUID, str, uuid.UUID),
}
TEXT_KINDS = {spelling.cls: kind for kind, spelling in TEXTS.items()}
# The types, beside NumPy's, that `parts_of` takes apart.
WITH_PARTS = frozenset({datetime.time, datetime.timezone, zoneinfo.ZoneInfo})


def parts_of(value: Any) -> tuple[str, list[Any]] | None:
    """The kind of `Compound` in `FROM_PARTS` that a value is, and its parts. None for others."""
    cls = type(value)
    if cls is datetime.datetime and (zone := _named_zone(value)) is not None:
        return "zoned", [value.replace(tzinfo=None, fold=0), zone, _fold(value, zone)]
    if cls is datetime.time:
        return "time", [value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold]
    if cls is datetime.timezone:
        return "timezone", list(value.__getinitargs__())
    if cls is zoneinfo.ZoneInfo and value.key is not None:
        return "zone", [value.key]
    if isinstance(value, np.dtype) and _can_describe(value):
        return "dtype", [np.lib.format.dtype_to_descr(value)]
    if (cls in (np.ndarray, np.memmap) or isinstance(value, np.generic)) and _can_describe(
        value.dtype
    ):
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        shape = None if isinstance(value, np.generic) else value.shape
        return "raw_array", [content, np.lib.format.dtype_to_descr(value.dtype), shape]
    return None


def _named_zone(moment: datetime.datetime) -> Any:
    """A moment's time zone, if it says more than the offset. pytz's and dateutil's become ours."""
    zone = moment.tzinfo
    if type(zone) is datetime.timezone:
        return zone if len(zone.__getinitargs__()) > 1 else None  # type: ignore[attr-defined]
    of_dateutil = re.fullmatch(r"tzfile\('.*zoneinfo/(.+)'\)", repr(zone))
    key = of_dateutil[1] if of_dateutil else getattr(zone, "key", getattr(zone, "zone", None))
    if not isinstance(key, str):
        return None
    try:
        named = zoneinfo.ZoneInfo(key)
    except (LookupError, ValueError, OSError):
        return None
    offsets = [moment.replace(tzinfo=named, fold=fold).utcoffset() for fold in (0, 1)]
    return named if moment.utcoffset() in offsets else None


def _fold(moment: datetime.datetime, zone: Any) -> int:
    """Which of two moments with the same time on the clock it is. pytz does not set `fold`."""
    is_same = moment.replace(tzinfo=zone).utcoffset() == moment.utcoffset()
    return moment.fold if is_same else 1 - moment.fold


def _can_describe(dtype: np.dtype[Any]) -> bool:
    """Whether the bytes of such an array and NumPy's description of it make it again."""
    if dtype.hasobject or dtype.kind == "T" or not dtype.itemsize:
        return False
    return bool(np.lib.format.descr_to_dtype(np.lib.format.dtype_to_descr(dtype)) == dtype)


def _raw_array(content: NDArray[np.uint8], description: Any, shape: Any) -> Any:
    array = np.frombuffer(content, np.lib.format.descr_to_dtype(description))
    return array[0] if shape is None else array.reshape(shape)


FROM_PARTS: dict[str, Callable[..., Any]] = {
    "zoned": lambda moment, zone, fold: moment.replace(tzinfo=zone, fold=fold),
    "time": lambda text, zone, fold: datetime.time.fromisoformat(text).replace(
        tzinfo=zone, fold=fold
    ),
    "timezone": datetime.timezone,
    "zone": zoneinfo.ZoneInfo,
    "dtype": np.lib.format.descr_to_dtype,
    "raw_array": _raw_array,
}
