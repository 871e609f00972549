"""Lay a file out in memory, with a hole where each dataset's bytes belong.

h5py never touches the real file: it can crash on a full disk, and its global lock would stall
every other HDF5 reader in the process for as long as the write takes.
"""

import dataclasses
import io
import struct
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5f, h5p, h5s

from kerchive.formats.native import index, layout, stock_view
from kerchive.formats.native.datasets import DatasetFactory
from kerchive.snapshot import Snapshot, buffers

_PAGE_BYTES = 16 << 10
_ELEMENT_BYTES = 16
# From HDF5's file format specification: the superblock, and the flags of an object header.
_EXTENSION_ADDRESS_OFFSET = 20
_HAS_TIMES, _HAS_ATTRIBUTE_LIMITS, _SIZE_WIDTH = 0x20, 0x10, 0x03


class _SparseFile(io.RawIOBase):
    """A file that takes memory only for the pages written to."""

    def __init__(self) -> None:
        self._pages: dict[int, bytearray] = {}
        self._position = 0
        self.size = 0

    def copy(self) -> "_SparseFile":
        other = _SparseFile()
        other._pages = {number: page.copy() for number, page in self._pages.items()}
        other.size = self.size
        return other

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        total = len(rest)
        if total <= _ELEMENT_BYTES and not any(rest):
            # The element that made HDF5 place a dataset. Each of its records has a signature.
            self._position, rest = self._position + total, rest[:0]
        while rest:
            number, start = divmod(self._position, _PAGE_BYTES)
            piece, rest = rest[: _PAGE_BYTES - start], rest[_PAGE_BYTES - start :]
            if number not in self._pages:
                self._pages[number] = bytearray(_PAGE_BYTES)
            self._pages[number][start : start + len(piece)] = piece
            self._position += len(piece)
        self.size = max(self.size, self._position)
        return total

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        target[:] = self.between(self._position, self._position + len(target))
        self._position += len(target)
        return len(target)

    def between(self, start: int, stop: int) -> bytes:
        pieces = []
        while start < stop:
            number, within = divmod(start, _PAGE_BYTES)
            length = min(stop - start, _PAGE_BYTES - within)
            page = self._pages.get(number)
            pieces.append(bytes(length) if page is None else page[within : within + length])
            start += length
        return b"".join(pieces)


@dataclass(frozen=True)
class Skeleton:
    """A file without its datasets' bytes, and where those belong."""

    image: _SparseFile
    manifest_offset: int
    index_offset: int
    # Empty tensors have no bytes, and so no offset.
    tensor_offsets: dict[str, int]
    checksums_offset: int


# All that the latest layout depends on, and that layout. A run saves the same one again and again.
_latest: tuple[object, Skeleton | None] = None, None


def lay_out(snapshot: Snapshot, manifest: bytes) -> Skeleton:
    """The skeleton for a snapshot. It is the last one again, if that fits."""
    global _latest
    tensors = list(snapshot.manifest.tensors.items())
    key = len(manifest), snapshot.manifest.format_version, tensors, snapshot.stock_view
    latest_key, skeleton = _latest
    if skeleton is None or latest_key != key:
        skeleton = _afresh(snapshot, manifest)
        _latest = key, skeleton
        return skeleton
    image = skeleton.image.copy()
    with h5py.File(image, "r+") as file:
        checksum = np.uint64(layout.checksum(manifest))
        file[layout.GROUP].attrs.modify(layout.MANIFEST_CHECKSUM_ATTRIBUTE, checksum)
    _clear_times(image)
    return dataclasses.replace(skeleton, image=image)


def _afresh(snapshot: Snapshot, manifest: bytes) -> Skeleton:
    image = _SparseFile()
    access = h5p.create(h5p.FILE_ACCESS)
    access.set_fileobj_driver(h5py.h5fd.fileobj_driver, image)
    # From this version on, HDF5 checksums its own records.
    access.set_libver_bounds(h5f.LIBVER_V110, h5f.LIBVER_V110)
    access.set_alignment(1, buffers.ALIGNMENT)
    # Nothing is gained by buffering the one element that each dataset is given.
    access.set_sieve_buf_size(0)
    creation = h5p.create(h5p.FILE_CREATE)
    # Or HDF5 searches every gap that alignment has left for each new dataset: quadratic time.
    creation.set_file_space_strategy(h5f.FSPACE_STRATEGY_FSM_AGGR, False, buffers.ALIGNMENT)
    creation.set_obj_track_times(False)
    name = f"kerchive-skeleton-{id(image)}".encode()
    with h5py.File(h5f.create(name, h5f.ACC_TRUNC, fcpl=creation, fapl=access)) as file:
        skeleton = _populate(file, image, snapshot, manifest)
    _clear_times(image)
    return skeleton


def _clear_times(image: _SparseFile) -> None:
    """Zero the file's only timestamps, so that the same state gives the same bytes.

    They are in the object header of the superblock's extension, which holds the file space
    strategy. HDF5 has no setting that leaves them out.
    """

    def number(start: int, size: int) -> int:
        return int.from_bytes(image.between(start, start + size), "little")

    # The header: signature, version, flags, four times, the messages' size, messages, checksum.
    start = number(_EXTENSION_ADDRESS_OFFSET, 8)
    flags = number(start + 5, 1)
    if image.between(start, start + 5) != b"OHDR\x02" or not flags & _HAS_TIMES:
        return
    size_at = start + (26 if flags & _HAS_ATTRIBUTE_LIMITS else 22)
    width = 1 << (flags & _SIZE_WIDTH)
    end = size_at + width + number(size_at, width)
    header = image.between(start, start + 6) + bytes(16) + image.between(start + 22, end)
    image.seek(start)
    image.write(header + _lookup3(header).to_bytes(4, "little"))


def _lookup3(data: bytes) -> int:
    """Bob Jenkins's lookup3 hash, which is the checksum of HDF5's records."""
    mask = 0xFFFFFFFF

    def rotated(word: int, bits: int) -> int:
        return (word << bits | word >> (32 - bits)) & mask

    a = b = c = (0xDEADBEEF + len(data)) & mask
    blocks = list(struct.iter_unpack("<3I", data + bytes(-len(data) % 12)))
    for done, (x, y, z) in enumerate(blocks, 1):
        a, b, c = (a + x) & mask, (b + y) & mask, (c + z) & mask
        if done == len(blocks):
            break
        # In each round, the three words also move up one place.
        for bits in 4, 6, 8, 16, 19, 4:
            a, b, c = b, (c + b) & mask, ((a - c) & mask) ^ rotated(c, bits)
    for bits in 14, 11, 25, 16, 4, 14, 24:
        a, b, c = b, ((c ^ b) - rotated(b, bits)) & mask, a
    return b


def _populate(file: Any, image: _SparseFile, snapshot: Snapshot, manifest: bytes) -> Skeleton:
    """Create every group and dataset, and have HDF5 place them."""
    datasets = DatasetFactory()
    root = datasets.root(file.id, layout.GROUP, snapshot.manifest.format_version, manifest)
    tensors = snapshot.manifest.tensors
    text = datasets.create(root, layout.MANIFEST, "uint8", (len(manifest),))
    offsets = datasets.create(root, layout.INDEX, "uint64", (index.length(len(tensors)),))
    table = datasets.create(
        root, layout.CHECKSUMS, "uint64", (layout.first_blocks(tensors)[1] + 1,)
    )
    top = datasets.group(root, layout.TENSORS)
    # An open dataset takes 14 kB, so each is closed here and opened again to be placed.
    filled = [path for path, _ in datasets.tensors(top, tensors) if tensors[path].nbytes]
    if snapshot.stock_view is not None:
        view_checksum = stock_view.add(file.id, snapshot.stock_view, top, datasets.group)
        h5py.Group(root).attrs[layout.VIEW_CHECKSUM_ATTRIBUTE] = np.uint64(view_checksum)

    # Only now, so that HDF5's records sit together at the start. It makes room on a first write.
    one, element = h5s.create(h5s.SCALAR), np.zeros(_ELEMENT_BYTES, np.uint8)
    corners: dict[tuple[int, ...], Any] = {}

    def place(dataset: Any, dtype: str, shape: tuple[int, ...]) -> int:
        if shape not in corners:
            corners[shape] = space = dataset.get_space()
            if shape:
                space.select_hyperslab((0,) * len(shape), (1,) * len(shape))
        dataset.write(one, corners[shape], element, layout.hdf5_type(dtype))
        return int(dataset.get_offset())

    def place_tensor(path: str) -> int:
        info = tensors[path]
        return place(h5d.open(top, path.encode()), info.dtype, layout.dataset_shape(info))

    return Skeleton(
        image,
        place(text, "uint8", text.shape),
        place(offsets, "uint64", offsets.shape),
        {path: place_tensor(path) for path in filled},
        # Last, so that a stream reaches it once every block has been hashed.
        place(table, "uint64", table.shape),
    )
