"""Divide a file among the workers that write it: chunks for shards, and a few ranges for each.

The tensors that are stored in one piece come first, and any worker that has one may write any part
of it. Behind them, each worker has one extent with the chunks of its shards.
"""

import collections
import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kerchive.formats.native import layout
from kerchive.snapshot import dtypes, regions
from kerchive.snapshot.manifest import TensorInfo
from kerchive.snapshot.regions import Box, Shape

# S3's limit, less the number that workers prove their access with.
MOST_PARTS = 9_999
# Ranges start on a page of their own, as hosts that share a disk each cache whole pages.
_PAGE_BYTES = 64 << 10
_PART_SIZES_TRIED = 512
# HDF5's limit is 4 GiB.
_LARGEST_CHUNK_BYTES = 1 << 31
# Chunks are halved while they are larger than such a size, and fewer than its count. Another
# sharding then finds chunks that are its alone, and a large tensor is read in small steps.
_HALVING = ((128 << 10, 16), (layout.BLOCK_BYTES, 1024))
# An axis of odd length is padded when it is halved, which costs little from this length on.
_SHORTEST_PADDED = 64


class Tiling(msgspec.Struct, array_like=True, frozen=True):
    """The chunks of a sharded tensor, and which worker writes each."""

    chunk: Shape
    # A rank of 4 bytes for each chunk, in row order.
    packed_owners: bytes

    @property
    def owners(self) -> NDArray[np.uint32]:
        return np.frombuffer(self.packed_owners, "<u4")


def tiling(info: TensorInfo, holders: Mapping[Box, list[int]], turn: int) -> Tiling | None:
    """Chunks that each lie within one shard. None if the shards are not those of a regular grid.

    `holders` has the ranks that hold each shard. They own its chunks in turn, from `turn` on.
    """
    if not holders:
        return None
    boxes = np.array(list(holders)).reshape(len(holders), -1, 2)
    starts, stops = boxes[..., 0], boxes[..., 1]
    shard = (stops - starts).max(axis=0)
    counts = regions.grid(info.shape, tuple(shard.tolist()))
    is_regular = (
        not (starts % shard).any() and (stops == np.minimum(starts + shard, info.shape)).all()
    )
    if not is_regular or len(holders) != math.prod(counts) or len(holders) == 1:
        return None
    chunk = _halved(info, tuple(shard.tolist()))
    if layout.pieces(info, chunk)[1] > _LARGEST_CHUNK_BYTES:
        return None
    numbers = np.empty(counts, np.intp)
    numbers[tuple((starts // shard).T)] = np.arange(len(holders))
    axes = zip(regions.grid(info.shape, chunk), chunk, shard, strict=True)
    shards = numbers[np.ix_(*(np.arange(n) * step // size for n, step, size in axes))].ravel()
    ranks, taken = list(holders.values()), [turn] * len(holders)
    owners = []
    for number in shards.tolist():
        owners.append(ranks[number][taken[number] % len(ranks[number])])
        taken[number] += 1
    return Tiling(chunk, np.array(owners, "<u4").tobytes())


def _halved(info: TensorInfo, shard: Shape) -> Shape:
    """A shard's shape, halved again and again along the axis that has the fewest chunks."""
    chunk, width = list(shard), dtypes.ITEM_BYTES[info.dtype]
    while True:
        counts, nbytes = regions.grid(info.shape, tuple(chunk)), math.prod(chunk) * width
        is_wanted = any(nbytes > size and math.prod(counts) < count for size, count in _HALVING)
        axes = [
            axis
            for axis, length in enumerate(chunk)
            if length % 2 == 0 or (shard[axis] == info.shape[axis] and length >= _SHORTEST_PADDED)
        ]
        if not axes or not (is_wanted or nbytes > _LARGEST_CHUNK_BYTES):
            return tuple(chunk)
        axis = min(axes, key=lambda axis: (counts[axis], -chunk[axis]))
        chunk[axis] = -(-chunk[axis] // 2)


class Assignment(NamedTuple):
    """A range of the file, and the worker that writes it."""

    start: int
    stop: int
    rank: int


class Partition(msgspec.Struct, frozen=True):
    """Who writes what. The last range goes on to the end of the file."""

    # Every range starts at a multiple of this, so that an upload's parts are all of one size.
    part_bytes: int
    ranges: list[Assignment]
    # Where each worker's chunks start.
    extents: list[int]

    def largest_load(self) -> int:
        """The most bytes that one worker writes."""
        loads = collections.Counter[int]()
        for start, stop, rank in self.ranges:
            loads[rank] += stop - start
        return max(loads.values())

    def chunk_offsets(
        self, tilings: Mapping[str, Tiling], infos: Mapping[str, TensorInfo]
    ) -> dict[str, list[int]]:
        """The offset of each chunk, by path. A worker's follow each other in the tensors' order."""
        ends, found = np.array(self.extents, np.int64), {}
        for path, tiled in tilings.items():
            owners, nbytes = tiled.owners, layout.pieces(infos[path], tiled.chunk)[1]
            order, counts = (
                np.argsort(owners, kind="stable"),
                np.bincount(owners, minlength=len(ends)),
            )
            earlier = np.empty(len(owners), np.int64)
            earlier[order] = np.arange(len(owners)) - np.repeat(counts.cumsum() - counts, counts)
            found[path] = (ends[owners] + earlier * nbytes).tolist()
            ends += counts * nbytes
        return found


@dataclass(frozen=True)
class Sharing:
    """What the workers hold of a file's tensors, and the smallest part that its store takes."""

    workers: int
    tilings: dict[str, Tiling]
    # The tensors that every worker has, with the same bytes. The rest are the chief's to write.
    common: frozenset[str]
    smallest_part: int

    def partition(self, infos: Mapping[str, TensorInfo], chiefs_end: int, end: int) -> Partition:
        """Share out the `end` bytes before the chunks, and place those.

        The chief alone has what lies before `chiefs_end`.
        """
        held = np.zeros(self.workers, np.int64)
        for path, tiled in self.tilings.items():
            nbytes = layout.pieces(infos[path], tiled.chunk)[1]
            held += np.bincount(tiled.owners, minlength=self.workers) * nbytes
        sizes: list[int] = held.tolist()
        parts = self._part_sizes([end + sizes[0], *filter(None, sizes[1:])])
        options = (self._dealt(sizes, chiefs_end, end, part) for part in parts)
        return min(options, key=Partition.largest_load)

    def _dealt(self, sizes: list[int], chiefs_end: int, end: int, part: int) -> Partition:
        """The partition with parts of one size. `sizes` are those of the workers' chunks."""
        # The chief also takes what is left over of the whole parts, and its chunks follow that.
        count, first = end // part, min(end // part, -(-chiefs_end // part))
        parts = [first] + [0] * (self.workers - 1)
        loads = [(size + parts[rank] * part, rank) for rank, size in enumerate(sizes)]
        loads[0] = loads[0][0] + end % part, 0
        heapq.heapify(loads)
        for _ in range(count - first):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + part, rank))
            parts[rank] += 1

        ranges: list[Assignment] = []

        def add(nbytes: int, rank: int) -> int:
            """Give a worker the next bytes, from the next part on. Returns where they start."""
            start = ranges[-1].stop + -ranges[-1].stop % part if ranges else 0
            if ranges:
                ranges[-1] = ranges[-1]._replace(stop=start)
            if ranges and ranges[-1].rank == rank:
                ranges[-1] = ranges[-1]._replace(stop=start + nbytes)
            else:
                ranges.append(Assignment(start, start + nbytes, rank))
            return start

        for rank, taken in enumerate(parts):
            if taken:
                add(taken * part, rank)
        add(end % part + sizes[0], 0)
        others = [add(size, rank) if size else 0 for rank, size in enumerate(sizes) if rank]
        return Partition(part, ranges, [end, *others])

    def _part_sizes(self, extents: list[int]) -> list[int]:
        """Sizes of part that keep within the count, and leave the least padding between extents."""
        # Each extent ends in a part that is not full, and the checksums may need one more.
        smallest = max(self.smallest_part, -(-sum(extents) // (MOST_PARTS - len(extents) - 1)))
        sizes = (-(-smallest // _PAGE_BYTES) + np.arange(_PART_SIZES_TRIED)) * _PAGE_BYTES
        sizes = sizes[sizes <= 2 * sizes[0]]
        padding = (-np.array(extents[:-1], np.int64)[:, None] % sizes).sum(axis=0)
        # With few parts, their size also decides how evenly they can be dealt out.
        count = max(1, 1000 // (sum(extents) // smallest + self.workers))
        return list(sizes[padding.argsort(kind="stable")[:count]].tolist())
