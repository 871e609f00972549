"""The names, types and checksums that the writer and the reader agree on."""

import functools
import math
from typing import Any, NamedTuple

import h5py
import numpy as np
import xxhash
from numpy.typing import NDArray

from kerchive.formats.blocks import BLOCK_BYTES as BLOCK_BYTES
from kerchive.formats.blocks import checksum as checksum
from kerchive.snapshot import dtypes, regions
from kerchive.snapshot.manifest import Manifest, TensorInfo
from kerchive.snapshot.regions import Shape

GROUP = "kerchive"
MANIFEST = "manifest"
INDEX = "index"
TENSORS = "tensors"
CHECKSUMS = "checksums"

VERSION_ATTRIBUTE = "format_version"
MANIFEST_CHECKSUM_ATTRIBUTE = "manifest_xxh3"
VIEW_CHECKSUM_ATTRIBUTE = "stock_view_xxh3"
UNBUILDABLE_ATTRIBUTE = "stock_cannot_build"
DTYPE_ATTRIBUTE = "dtype"


class Checksums(NamedTuple):
    """A tensor's checksums, and the shape of the chunks that they are of, if it has any."""

    chunk: Shape | None
    blocks: tuple[int, ...]


def seal(table: memoryview | bytes, manifest_checksum: int) -> int:
    """The table's last entry. It ties the tensors to their manifest, so versions cannot mix."""
    return xxhash.xxh3_64_intdigest(table, manifest_checksum)


def block_count(nbytes: int) -> int:
    return -(-nbytes // BLOCK_BYTES)


def pieces(info: TensorInfo, chunk: Shape | None) -> tuple[int, int]:
    """How many runs of bytes a tensor is stored as, and the size of each."""
    if chunk is None:
        return 1, info.nbytes
    count = math.prod(regions.grid(info.shape, chunk))
    return count, math.prod(chunk) * dtypes.ITEM_BYTES[info.dtype]


def block_spans(manifest: Manifest) -> tuple[dict[str, slice], int]:
    """Where each tensor's checksums are in the table, and how many blocks there are."""
    spans, total = {}, 0
    for path, info in manifest.tensors.items():
        count, nbytes = pieces(info, manifest.chunks.get(path))
        spans[path] = slice(total, total := total + count * block_count(nbytes))
    return spans, total


def block_checksums(array: NDArray[Any]) -> list[int]:
    """The checksums of an array that is stored in one piece."""
    data = to_bytes(array)
    return [checksum(data[n : n + BLOCK_BYTES]) for n in range(0, len(data), BLOCK_BYTES)]


def checksums(array: NDArray[Any], chunk: Shape | None) -> Checksums:
    """The checksums that a whole tensor would be stored with."""
    if chunk is None:
        return Checksums(None, tuple(block_checksums(array)))
    boxes = regions.chunks_in(regions.whole(array.shape), array.shape, chunk)
    parts = (regions.padded(array[regions.index(box)], chunk) for _, box in boxes)
    return Checksums(chunk, tuple(number for part in parts for number in block_checksums(part)))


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
