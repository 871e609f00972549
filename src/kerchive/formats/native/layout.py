"""The names, types and checksums that the writer and the reader agree on."""

import functools
import math
from typing import Any

import h5py
import numpy as np
import xxhash
from numpy.typing import NDArray

from kerchive.snapshot import dtypes
from kerchive.snapshot.manifest import TensorInfo

GROUP = "kerchive"
MANIFEST = "manifest"
INDEX = "index"
TENSORS = "tensors"
CHECKSUMS = "checksums"

VERSION_ATTRIBUTE = "format_version"
MANIFEST_CHECKSUM_ATTRIBUTE = "manifest_xxh3"
VIEW_CHECKSUM_ATTRIBUTE = "stock_view_xxh3"
DTYPE_ATTRIBUTE = "dtype"

BLOCK_BYTES = 4 << 20


def checksum(data: memoryview | bytes) -> int:
    return xxhash.xxh3_64_intdigest(data)


def seal(table: memoryview | bytes, manifest_checksum: int) -> int:
    """The table's last entry. It ties the tensors to their manifest, so versions cannot mix."""
    return xxhash.xxh3_64_intdigest(table, manifest_checksum)


def block_count(nbytes: int) -> int:
    return -(-nbytes // BLOCK_BYTES)


def first_blocks(tensors: dict[str, TensorInfo]) -> tuple[dict[str, int], int]:
    """Where each tensor's checksums start in the table, and how many blocks there are."""
    starts, total = {}, 0
    for path, info in tensors.items():
        starts[path] = total
        total += block_count(info.nbytes)
    return starts, total


def is_tagged(dtype: str) -> bool:
    """Whether the dtype is stored as plain bytes, because HDF5 has no type for it."""
    return dtype == dtypes.STRING or dtype.startswith("float8") or dtype in ("int4", "uint4")


@functools.cache
def hdf5_type(dtype: str) -> Any:
    if is_tagged(dtype):
        return h5py.h5t.STD_U8LE
    if dtype == "bfloat16":
        kind = h5py.h5t.IEEE_F32LE.copy()
        kind.set_fields(15, 7, 8, 0, 7)
        kind.set_precision(16)
        kind.set_size(2)
        return kind
    return h5py.h5t.py_create(dtypes.NUMERIC[dtype], logical=True)


def dataset_shape(info: TensorInfo) -> tuple[int, ...]:
    return (info.nbytes,) if info.dtype == dtypes.STRING else info.shape


def to_bytes(array: NDArray[Any]) -> memoryview:
    """A tensor's stored bytes, without a copy where its memory already has that form."""
    if array.dtype == object:
        items = list(array.flat)
        ends = np.cumsum([len(item) for item in items], dtype="<u8")
        return memoryview(b"".join([ends.tobytes(), *items]))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def from_bytes(raw: NDArray[np.uint8], info: TensorInfo) -> NDArray[Any]:
    if info.dtype != dtypes.STRING:
        return raw.view(dtypes.NUMERIC[info.dtype]).reshape(info.shape)
    split = 8 * math.prod(info.shape)
    ends = raw[:split].view("<u8").tolist()
    text = raw[split:].tobytes()
    items = [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return dtypes.strings(items, info.shape)
