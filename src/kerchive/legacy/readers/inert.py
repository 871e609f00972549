"""Python objects as a pickle or a YAML file describes them, which are never made."""

import io
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerchive import stores
from kerchive.formats.blocks import Extents
from kerchive.legacy.readers.parts import whole
from kerchive.snapshot import dtypes
from kerchive.snapshot.tensors import AnyArray
from kerchive.stores import Reader


@dataclass(eq=False)
class Call:
    """A call that would make an object, and what that object would then be given."""

    # The class or the function, with its module.
    name: str
    args: Any = ()
    state: Any = None
    # What a subclass of list or dict would be filled with.
    items: list[Any] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Blob:
    """A long run of bytes, of which only the first have been read."""

    reader: Reader
    head: bytes

    @classmethod
    def of(cls, value: "Blob | bytes | str") -> "Blob":
        """Any bytes as a blob. Python 2's, and those of the oldest protocols, are texts."""
        if isinstance(value, Blob):
            return value
        data = value.encode("latin-1") if isinstance(value, str) else value
        return cls(stores.locate(io.BytesIO(data)).open(), data[:512])


def bytes_of(value: Blob | bytes | str) -> bytes:
    return whole(Blob.of(value).reader)


def item_bytes(dtype: Call) -> int | None:
    """The size of one element of a NumPy dtype. None if it holds Python objects."""
    size, flags = dtype.state[5], dtype.state[7]
    return None if flags & 1 else size if size > 0 else int(dtype.args[0][1:])


def array_of(call: Call, name: str) -> AnyArray:
    """The NumPy array or scalar that a call would make. `name` is the file's."""
    is_scalar = call.name.endswith("scalar")
    _, shape, dtype, is_fortran, data = (
        (1, (), call.args[0], False, call.args[1]) if is_scalar else call.state
    )
    if not re.fullmatch(r"[biuf][1248]", code := dtype.args[0]):
        raise ValueError(f"it has an array of the type {code}")
    kind, reader = np.dtype(code).name, Blob.of(data).reader
    shape = tuple(map(int, shape[::-1] if is_fortran else shape))
    if reader.size != np.prod(shape, dtype=object) * dtypes.ITEM_BYTES[kind]:
        raise ValueError("an array has another size than its shape says")
    array: AnyArray = Extents(reader, name).add(0, kind, shape)
    if dtype.state[1] == ">":
        array = np.asarray(array).byteswap()
    return np.asarray(array).T if is_fortran else array
