"""Read regions of tensors from the blocks of bytes in which a file holds them."""

import collections
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from kerchive.snapshot import Tensors, buffers, dtypes, pool, regions
from kerchive.snapshot.manifest import TensorInfo
from kerchive.snapshot.regions import Box, Region
from kerchive.snapshot.tensors import LazyArray
from kerchive.stores import Reader, progress_bar, ranges

BLOCK_BYTES = 4 << 20
_HASHING_THREADS = min(8, os.cpu_count() or 1)
_SCRATCH_BYTES = 16 << 20
# Enough for as many requests as a remote store is sent at once.
_REMOTE_SCRATCH_BYTES = 48 << 20


def checksum(data: memoryview | bytes | bytearray) -> int:
    return xxhash.xxh3_64_intdigest(data)


class Block(NamedTuple):
    """Some bytes of a tensor in a file, which are read and checked as one."""

    path: str
    # The chunk that it is in. None in a tensor that is stored in one piece.
    chunk: Box | None
    # Where it starts in that chunk or tensor, and in the file.
    start: int
    offset: int
    size: int
    # None in a format that has none.
    checksum: int | None = None

    def damage(self, memory: memoryview) -> dict[str, str]:
        if self.checksum is None or checksum(memory) == self.checksum:
            return {}
        return {self.path: f"the checksum of its block at byte {self.start:,} does not match"}


# Copies what is wanted of a block, from the memory that the block was read into.
_Copy = Callable[[memoryview], None]


class BlockReader:
    """One read of many blocks. `damage` says which tensors have one that fails its checksum."""

    def __init__(self, reader: Reader, name: str) -> None:
        self._reader, self._name = reader, name
        self.damage: dict[str, str] = {}
        # Blocks that are read straight into an array, and blocks that go through scratch memory.
        self._direct: list[tuple[Block, memoryview]] = []
        self._copies = collections.defaultdict[Block, list[_Copy]](list)

    def want(self, info: TensorInfo, box: Box | None, blocks: Iterable[Block]) -> NDArray[np.uint8]:
        """The memory that `run` will fill with a region, from those of `blocks` that it needs."""
        everything = regions.whole(info.shape)
        if box is None:
            raw, box = pool.for_reading(info.nbytes), everything
        else:
            raw = pool.for_reading(math.prod(regions.shape_of(box)) * dtypes.ITEM_BYTES[info.dtype])
        for block in blocks:
            chunk = block.chunk or everything
            if chunk[1:] == box[1:]:
                # Both have the same rows, so the block's bytes lie in the region as they are.
                rows_ahead = chunk[0][0] - box[0][0] if box else 0
                at = block.start + (rows_ahead and rows_ahead * _row_bytes(info, box))
                if at >= 0 and at + block.size <= len(raw):
                    self._direct.append((block, raw.data[at : at + block.size]))
                    continue
            width = dtypes.ITEM_BYTES[info.dtype]
            first, last = block.start // width, (block.start + block.size) // width
            for start, run in regions.boxes_of_run(chunk, first, last):
                if (shared := regions.overlap(run, box)) is not None:
                    target = raw.view(f"V{width}").reshape(regions.shape_of(box))
                    into = target[regions.index(shared, box)]
                    self._copies[block].append(
                        functools.partial(_copy, into, start - first, run, shared)
                    )
        return raw

    def check(self, blocks: Iterable[Block]) -> None:
        """Have `run` check these blocks, and keep nothing of them."""
        self._copies.update((block, []) for block in blocks)

    def run(self, verb: str = "Reading") -> None:
        total = sum(b.size for b, _ in self._direct) + sum(b.size for b in self._copies)
        with progress_bar.bar(f"{verb} {self._name}", total) as advance:
            self._transfer(self._direct, advance, {})
            for batch in self._through_scratch_memory():
                self._transfer(batch, advance, self._copies)

    def _through_scratch_memory(self) -> Iterator[list[tuple[Block, memoryview]]]:
        """Give each block a part of one buffer, which every batch uses again."""
        if not self._copies:
            return
        limit = _REMOTE_SCRATCH_BYTES if self._reader.read_policy.is_remote else _SCRATCH_BYTES
        memory = buffers.aligned(min(limit, sum(block.size for block in self._copies))).data
        batch: list[tuple[Block, memoryview]] = []
        used = 0
        for block in sorted(self._copies, key=lambda block: block.offset):
            if used + block.size > len(memory):
                yield batch
                batch, used = [], 0
            batch.append((block, memory[used : used + block.size]))
            used += block.size
        yield batch

    def _transfer(
        self,
        batch: list[tuple[Block, memoryview]],
        advance: Callable[[int], None],
        copies: Mapping[Block, list[_Copy]],
    ) -> None:
        """Read each block into its memory, check it, and copy from it."""
        reader, pending = self._reader, iter(batch)

        def fetch(request: ranges.Request) -> None:
            advance(count := reader.read_into(*request))
            if count < sum(map(len, request[1])):
                reader.check_unchanged()

        def finish() -> None:
            for block, memory in pending:
                self.damage.update(block.damage(memory))
                for copy in copies.get(block, ()) if copies else ():
                    copy(memory)

        requests = _requests(reader, [(block.offset, memory) for block, memory in batch])
        if len(requests) <= 1 and not copies:
            for request in requests:
                fetch(request)
            finish()
            return
        # Hashing comes last: each block would wait for the interpreter while layers are built.
        with ranges.side_by_side(reader) as run:
            run(functools.partial(fetch, request) for request in requests)
            run([finish] * _HASHING_THREADS)


def _requests(reader: Reader, pieces: list[tuple[int, memoryview]]) -> list[ranges.Request]:
    """Few requests for these pieces, but enough for every connection or thread that helps."""
    if reader.read_policy.smallest_part:
        return ranges.spread(reader, pieces)
    if not ranges.is_on_disk(reader):
        return list(ranges.merged(reader, pieces))
    share = sum(len(memory) for _, memory in pieces) // reader.read_policy.requests_at_once
    in_order = sorted(pieces, key=lambda piece: piece[0])
    parts = regions.batches(in_order, lambda piece: len(piece[1]), share + BLOCK_BYTES)
    return [request for part in parts for request in ranges.merged(reader, part)]


def _row_bytes(info: TensorInfo, box: Box) -> int:
    return math.prod(regions.shape_of(box[1:])) * dtypes.ITEM_BYTES[info.dtype]


def _copy(into: NDArray[Any], start: int, run: Box, shared: Box, memory: memoryview) -> None:
    """Copy `shared` from the box `run`, whose elements begin at `start` in `memory`."""
    shape = regions.shape_of(run)
    source = np.frombuffer(memory, into.dtype, math.prod(shape), start * into.itemsize)
    np.copyto(into, source.reshape(shape)[regions.index(shared, run)])


class Extents(Tensors):
    """Numeric tensors that each lie in one piece in a file, with no checksums."""

    def __init__(self, reader: Reader, name: str) -> None:
        self._reader, self._name = reader, name
        self._places: dict[str, tuple[int, TensorInfo]] = {}

    def add(self, offset: int, dtype: str, shape: tuple[int, ...]) -> LazyArray:
        """The tensor at an offset, which is read when it is needed."""
        info = TensorInfo(dtype, shape, math.prod(shape) * dtypes.ITEM_BYTES[dtype])
        if offset < 0 or min(shape, default=0) < 0 or offset + info.nbytes > self._reader.size:
            raise ValueError("a tensor lies past the end of the file")
        self._places[key := str(len(self._places))] = offset, info
        return LazyArray(self, key, info)

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        reading, arrays = BlockReader(self._reader, self._name), []
        for path, box in wanted:
            offset, info = self._places[path]
            first, last = 0, info.nbytes
            if box:
                first, last = (row * _row_bytes(info, regions.whole(info.shape)) for row in box[0])
            blocks = (
                Block(path, None, start, offset + start, min(BLOCK_BYTES, last - start))
                for start in range(first, last, BLOCK_BYTES)
            )
            raw = reading.want(info, box, blocks).view(dtypes.NUMERIC[info.dtype])
            arrays.append(raw.reshape(info.shape if box is None else regions.shape_of(box)))
        reading.run()
        # Nothing else would show that some of the bytes are another version's.
        self._reader.check_unchanged()
        return arrays

    @property
    def is_remote(self) -> bool:
        return self._reader.read_policy.is_remote
