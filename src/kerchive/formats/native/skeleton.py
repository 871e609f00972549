"""Lay a file out: HDF5's records, and where each dataset's bytes belong behind them."""

import dataclasses
import functools
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import h5py
import numpy as np

from kerchive.formats.native import hdf5_records, index, layout, seal, stock_view
from kerchive.formats.native.hdf5_records import SUPERBLOCK_BYTES, Constant, Node, Records
from kerchive.formats.native.partition import Partition, Sharing
from kerchive.formats.native.seal import Seal
from kerchive.snapshot import Snapshot, buffers, dtypes
from kerchive.snapshot.manifest import TensorInfo
from kerchive.snapshot.regions import Shape


@dataclass(frozen=True)
class Skeleton:
    """A file without its datasets' bytes, and where those belong."""

    # All that lies before the manifest.
    records: bytearray
    seal: Seal
    # One for each chunk of a tensor that has chunks. Empty tensors have no bytes, and so none.
    tensor_offsets: dict[str, list[int]]
    # Who writes what, if several workers do.
    partition: Partition | None
    # Where the records have the value of the attribute with the manifest's checksum.
    checksum_at: int


class Ahead(NamedTuple):
    """The tensors that were written before the layout was known, in order from an offset."""

    start: int
    paths: tuple[str, ...]


class NoRoom(Exception):
    """The records and the manifest do not fit before the tensors that were written ahead."""


# All that the latest layout depends on, and that layout. A run saves the same one again and again.
_latest: tuple[object, Skeleton | None] = None, None


def lay_out(
    snapshot: Snapshot,
    manifest: bytes,
    blocks: int,
    sharing: Sharing | None,
    ahead: Ahead | None = None,
) -> Skeleton:
    """The skeleton for a snapshot of so many blocks. It is the last one again, if that fits."""
    global _latest
    described = snapshot.manifest
    tensors = list(described.stored().items()), blocks
    key = len(manifest), described.format_version, tensors, snapshot.stock_view, sharing, ahead
    latest_key, skeleton = _latest
    if skeleton is None or latest_key != key:
        skeleton = _afresh(snapshot, len(manifest), blocks, sharing, ahead)
        _latest = key, skeleton
    sealed = skeleton.seal._replace(manifest_checksum=layout.checksum(manifest))
    records = skeleton.records.copy()
    records[SUPERBLOCK_BYTES : SUPERBLOCK_BYTES + seal.HEADER_BYTES] = sealed.header()
    struct.pack_into("<Q", records, skeleton.checksum_at, sealed.manifest_checksum)
    return dataclasses.replace(skeleton, records=records, seal=sealed)


@functools.cache
def _datatype(dtype: str) -> bytes:
    return hdf5_records.datatype(layout.hdf5_type(dtype))


def _constant(value: Any) -> Constant:
    """An attribute with a NumPy value."""
    kind = hdf5_records.datatype(h5py.h5t.py_create(value.dtype))
    return Constant(kind, value.shape, value.tobytes())


def _tensor(records: Records, info: TensorInfo, chunk: Shape | None) -> Node:
    kind, shape, tag = _datatype(info.dtype), layout.dataset_shape(info), {}
    if layout.is_tagged(info.dtype):
        tag[layout.DTYPE_ATTRIBUTE] = _constant(np.bytes_(info.dtype))
    if chunk is None:
        return records.dataset(kind, shape, info.nbytes, tag)
    return records.chunked_dataset(kind, shape, chunk, dtypes.ITEM_BYTES[info.dtype], tag)


def _group(records: Records, tree: stock_view.Tree, made: dict[int, Node]) -> Node:
    """Add a group with all that is in it. `made` has the groups that a link has led to already."""
    if id(tree) not in made:
        members = {
            name: member if isinstance(member, Node) else _group(records, member, made)
            for name, member in tree.members.items()
        }
        attributes = {
            name: _constant(value) if isinstance(value, np.ndarray | np.number) else value
            for name, value in tree.attributes.items()
        }
        made[id(tree)] = records.group(members, attributes)
    return made[id(tree)]


class _Placer:
    """Gives datasets their places, one behind another."""

    def __init__(self, records: Records) -> None:
        self._records, self.end = records, len(records.image)

    def place(self, dataset: Node, nbytes: int) -> int:
        start = buffers.padded(self.end)
        self._records.place(dataset, [start])
        self.end = start + nbytes
        return start


def _afresh(
    snapshot: Snapshot,
    manifest_bytes: int,
    blocks: int,
    sharing: Sharing | None,
    ahead: Ahead | None,
) -> Skeleton:
    records, described, view = Records(seal.HEADER_BYTES), snapshot.manifest, snapshot.stock_view
    tensors, chunks = described.stored(), described.chunks
    datasets = {path: _tensor(records, info, chunks.get(path)) for path, info in tensors.items()}
    index_bytes, table_bytes = 8 * index.length(described), 8 * (blocks + 1)
    text = records.dataset(_datatype("uint8"), (manifest_bytes,), manifest_bytes)
    offsets = records.dataset(_datatype("uint64"), (index_bytes // 8,), index_bytes)
    table = records.dataset(_datatype("uint64"), (table_bytes // 8,), table_bytes)

    root = stock_view.Tree() if view is None else stock_view.tree(view, datasets.__getitem__)
    own = root.at(layout.GROUP)
    own.members |= {layout.MANIFEST: text, layout.INDEX: offsets, layout.CHECKSUMS: table}
    top = own.at(layout.TENSORS)
    for path, dataset in datasets.items():
        top.put(path, dataset)
    own.attributes[layout.VERSION_ATTRIBUTE] = np.int64(described.format_version)
    own.attributes |= {} if view is None else stock_view.own_attributes(view)
    # Last, so that its value is the end of the group's header.
    own.attributes[layout.MANIFEST_CHECKSUM_ATTRIBUTE] = np.uint64(0)
    made: dict[int, Node] = {}
    root_node = _group(records, root, made)

    placer = _Placer(records)
    manifest_offset = placer.place(text, manifest_bytes)
    index_offset = placer.place(offsets, index_bytes)
    whole = [path for path, info in tensors.items() if info.nbytes and path not in chunks]
    common = frozenset() if sharing is None else sharing.common

    def place_all(paths: list[str]) -> dict[str, list[int]]:
        return {path: [placer.place(datasets[path], tensors[path].nbytes)] for path in paths}

    placed = {}
    if ahead is not None:
        if placer.end > ahead.start:
            raise NoRoom
        placer.end = ahead.start
        placed = place_all(list(ahead.paths))
    # What the chief alone has goes first, to be in the range that it writes.
    placed |= place_all([path for path in whole if path not in common and path not in placed])
    chiefs_end = placer.end
    placed |= place_all([path for path in whole if path in common])
    partition = None
    if sharing is not None:
        partition = sharing.partition(tensors, chiefs_end, buffers.padded(placer.end))
        for path, starts in partition.chunk_offsets(sharing.tilings, tensors).items():
            records.place(datasets[path], starts)
            placed[path] = starts
        placer.end = partition.ranges[-1].stop
    # Last, so that a stream reaches it once every block has been hashed.
    checksums_offset = placer.place(table, table_bytes)
    records.finish(root_node, placer.end)
    places = manifest_offset, manifest_bytes, 0, index_offset, checksums_offset
    sealed = Seal(placer.end, described.format_version, *places)
    records.image += bytes(manifest_offset - len(records.image))
    return Skeleton(records.image, sealed, placed, partition, made[id(own)].end - 8)
