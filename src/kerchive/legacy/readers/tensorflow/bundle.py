"""The tensors of a checkpoint by name: a *bundle* of an index and its data files, the shards."""

import collections
import functools
import io
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.errors import CorruptError, FormatError
from kerchive.formats.blocks import BLOCK_BYTES, Extents
from kerchive.legacy.readers.parts import Parts, whole
from kerchive.legacy.readers.tensorflow import messages, table
from kerchive.snapshot import Tensors, buffers, dtypes, limits, regions
from kerchive.snapshot.manifest import TensorInfo
from kerchive.snapshot.regions import Box, Region
from kerchive.snapshot.tensors import AnyArray, ArrayTensors, LazyArray
from kerchive.stores import Reader
from kerchive.stores.ranges import Slice

STRING, INT64 = 7, 9
# By TensorFlow's numbers. No weight has any of its other types.
DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    8: "complex64",
    INT64: "int64",
    10: "bool",
    14: "bfloat16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
}


class _Piece(NamedTuple):
    """A tensor, or a slice of one, that lies in one place and has one checksum."""

    box: Box
    array: LazyArray
    stored: Reader
    checksum: int


def _crc(array: NDArray[Any], start: int = 0) -> int:
    found: int = google_crc32c.extend(start, array.reshape(-1).view(np.uint8))
    return found


class _Bundle(Tensors):
    """Numeric tensors, each of which is checked when it is read."""

    def __init__(self, name: str, shards: list[Reader]) -> None:
        self._name, self._shards = name, shards
        self._extents = [Extents(shard, name) for shard in shards]
        self._pieces: dict[str, list[_Piece]] = {}
        self._infos: dict[str, TensorInfo] = {}
        # The pieces that were checked whole, so that parts of them could be read.
        self._checked: set[_Piece] = set()

    def add(self, key: str, entry: Any, slices: list[Any]) -> LazyArray:
        """The tensor of an entry of the index. `slices` are the entries of its slices."""
        dtype, shape = DTYPES[entry.dtype], _shape(entry)
        info = TensorInfo(dtype, shape, math.prod(shape) * dtypes.ITEM_BYTES[dtype])
        boxes = _boxes(entry) or [regions.whole(shape)]
        pieces = []
        for box, stored in zip(boxes, slices or [entry], strict=True):
            array = self._extents[stored.shard_id].add(stored.offset, dtype, regions.shape_of(box))
            if array.nbytes != stored.size:
                raise ValueError(f"{key} has another size than its shape says")
            place = Slice(self._shards[stored.shard_id], stored.offset, stored.size)
            pieces.append(_Piece(box, array, place, stored.crc32c))
        if sum(piece.array.nbytes for piece in pieces) != info.nbytes:
            raise ValueError(f"{key} lacks a slice")
        self._pieces[key], self._infos[key] = pieces, info
        return LazyArray(self, key, info)

    def strings(self, key: str, entry: Any) -> NDArray[Any]:
        """A string tensor, which is stored as its lengths, their checksum, and the texts."""
        data = whole(Slice(self._shards[entry.shard_id], entry.offset, entry.size))
        stream, shape = io.BytesIO(data), _shape(entry)
        lengths = [table.varint(stream) for _ in range(math.prod(shape))]
        crc = google_crc32c.extend(_crc(np.array(lengths, "<u4")), data[stream.tell() :])
        self._compare(key, crc, entry.crc32c)
        stream.read(4)
        return dtypes.strings(list(map(stream.read, lengths)), shape)

    def _compare(self, key: str, crc: int, stored: int) -> None:
        if table.masked(crc) != stored:
            raise CorruptError(
                f"{self._name} is damaged: the checksum of {printable(key)} does not match. Use "
                "another copy of it.",
                [key],
            )

    def _check_unread(self, key: str, piece: _Piece) -> None:
        """Check a piece of which only a part is wanted, without holding all of it."""
        if piece in self._checked:
            return
        block, crc = buffers.aligned(BLOCK_BYTES), 0
        for start in range(0, piece.stored.size, BLOCK_BYTES):
            crc = _crc(block[: piece.stored.read_into(start, [block.data])], crc)
        self._compare(key, crc, piece.checksum)
        self._checked.add(piece)

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        plain = [r for r in wanted if r.box is None and len(self._pieces[r.path]) == 1]
        pieces = {key: self._pieces[key][0] for key, _ in plain}
        source = ArrayTensors({key: piece.array for key, piece in pieces.items()})
        found = dict(zip(plain, source.read_regions(plain), strict=True))
        for (key, _), array in found.items():
            self._compare(key, _crc(array), pieces[key].checksum)
        return [found[r] if r in found else self._assembled(*r) for r in wanted]

    def _assembled(self, key: str, box: Box | None) -> NDArray[Any]:
        info = self._infos[key]
        box = box or regions.whole(info.shape)
        found = np.zeros(regions.shape_of(box), dtypes.NUMERIC[info.dtype])
        for piece in self._pieces[key]:
            shared = regions.overlap(piece.box, box)
            if shared is None:
                continue
            if shared == piece.box:
                part = np.asarray(piece.array)
                self._compare(key, _crc(part), piece.checksum)
            else:
                self._check_unread(key, piece)
                within = tuple((s.start, s.stop) for s in regions.index(shared, piece.box))
                (part,) = piece.array.source.read_regions([Region(piece.array.path, within)])
            found[regions.index(shared, box)] = part
        return found

    @functools.cached_property
    def is_remote(self) -> bool:
        return any(extents.is_remote for extents in self._extents)


def _shape(entry: Any) -> tuple[int, ...]:
    return tuple(dimension.size for dimension in entry.shape.dim)


def _boxes(entry: Any) -> list[Box]:
    """A tensor's slices, in the order in which the index has their entries."""

    def box(extents: Any) -> Box:
        # An extent with no length takes in the whole axis.
        sides = zip(extents, _shape(entry), strict=True)
        return tuple((e.start, e.start + e.length if e.length else size) for e, size in sides)

    return sorted(box(found.extent) for found in entry.slices)


def read(parts: Parts, prefix: str, name: str) -> dict[str, AnyArray]:
    """The tensors of the checkpoint whose files begin with `prefix`. Numbers are read later."""
    header, entries = None, {}
    slices = collections.defaultdict[str, list[Any]](list)
    for count, (key, value) in enumerate(table.entries(parts.read(f"{prefix}.index"))):
        if count > limits.TENSORS:
            limits.refuse(name, "the list of tensors", f"is longer than {limits.TENSORS:,}")
        if not key:
            header = messages.parse("BundleHeader", value)
        elif key.startswith(b"\0"):
            # A slice: a zero, its tensor's name, an end mark, and its place.
            owner = key[1:].partition(b"\0\1")[0].decode()
            slices[owner].append(messages.parse("BundleEntry", value))
        else:
            entries[key.decode()] = messages.parse("BundleEntry", value)
    if header is None:
        raise ValueError("its index has no header")
    if header.endianness:
        raise FormatError(f"{name} is from a big-endian machine. Save it as HDF5 there.")
    count = header.num_shards
    shards = [parts.open(f"{prefix}.data-{n:05}-of-{count:05}") for n in range(count)]
    listed = [*entries.values(), *(entry for found in slices.values() for entry in found)]
    if sum(abs(entry.size) for entry in listed) > sum(shard.size for shard in shards):
        raise ValueError("its data files are shorter than its index says")
    bundle = _Bundle(name, shards)
    arrays: dict[str, AnyArray] = {}
    for path, entry in entries.items():
        if entry.dtype in DTYPES:
            arrays[path] = bundle.add(path, entry, slices[path])
        elif entry.dtype == STRING:
            # A string is never cut, but TensorFlow may store it as its one slice.
            arrays[path] = bundle.strings(path, *slices[path] or [entry])
    return arrays
