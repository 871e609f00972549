"""All workers write one file, each its own ranges, and the chief commits it."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kerchive import stores
from kerchive.display import printable
from kerchive.distributed import WorkerGroup
from kerchive.distributed.holdings import Holdings
from kerchive.errors import StoreError, UnsavableError
from kerchive.formats.native import layout
from kerchive.formats.native.partition import Assignment, Partition, Sharing
from kerchive.formats.native.writer import ArchiveWriter, Cursor, blocks
from kerchive.saving import staging
from kerchive.saving.target import SaveTarget, Written
from kerchive.snapshot import Snapshot, Tensors
from kerchive.snapshot.manifest import FORMAT_VERSION, Manifest, State, TensorInfo, WriterInfo
from kerchive.snapshot.regions import Region
from kerchive.stores import progress_bar
from kerchive.stores.base import SharedUpload


class _PlannedTensor(msgspec.Struct, array_like=True):
    """A tensor that a worker may have to write a part of."""

    path: str
    info: TensorInfo
    # None for one that is stored in chunks.
    offset: int | None
    first_block: int


class _Plan(msgspec.Struct):
    """What the chief tells the workers of the file's layout."""

    size: int
    checksums_offset: int
    partition: Partition
    tensors: list[_PlannedTensor]


class _Piece(NamedTuple):
    """A chunk, or some whole blocks of a tensor, and its place in the file and its table."""

    offset: int
    nbytes: int
    first_block: int
    read: Callable[[], NDArray[Any]]


class _Pieces(Tensors):
    """A worker's pieces as tensors of bytes, whose paths are their positions in the list."""

    def __init__(self, pieces: list[_Piece]) -> None:
        self._pieces = pieces

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        arrays = (self._pieces[int(path)].read() for path, _ in wanted)
        return [np.asarray(layout.to_bytes(array)) for array in arrays]

    def snapshot(self) -> Snapshot:
        infos = {
            str(n): TensorInfo("uint8", (p.nbytes,), p.nbytes) for n, p in enumerate(self._pieces)
        }
        writer = WriterInfo("", "keras3", "", "", "")
        return Snapshot(Manifest(FORMAT_VERSION, writer, "model", infos, State()), self)


class SharedWrite:
    """One worker's part in an upload that all have joined. Its methods are `ChiefWrite`'s."""

    def __init__(
        self,
        workers: WorkerGroup,
        holdings: Holdings,
        upload: SharedUpload,
        lay_out: Callable[[], tuple[Snapshot, Sharing]],
        target: SaveTarget,
    ) -> None:
        """All workers make theirs together. `lay_out` is called on the chief alone."""
        self._holdings, self._upload, self._target = holdings, upload, target
        self._archive: ArchiveWriter | None = None
        self._plan: _Plan = workers.from_chief(lambda: self._planned(*lay_out()), _Plan)
        *ranges, last = self._plan.partition.ranges
        ranges.append(last._replace(stop=self._plan.size))
        self._writers = len({assignment.rank for assignment in ranges})
        self._ranges = [assignment for assignment in ranges if assignment.rank == workers.rank]
        self._pieces = self._own_pieces()
        self._source = _Pieces(self._pieces).snapshot()

    def _planned(self, snapshot: Snapshot, sharing: Sharing) -> _Plan:
        self._archive = archive = ArchiveWriter(snapshot, sharing)
        skeleton, infos = archive.skeleton, snapshot.manifest.tensors
        assert skeleton.partition is not None
        tensors = [
            _PlannedTensor(
                path,
                infos[path],
                None if path in sharing.tilings else offsets[0],
                archive.block_spans[path].start,
            )
            for path, offsets in skeleton.tensor_offsets.items()
        ]
        return _Plan(archive.size, skeleton.seal.checksums_offset, skeleton.partition, tensors)

    def _own_pieces(self) -> list[_Piece]:
        """All that reaches into this worker's ranges, in the file's order."""
        holdings, plan, pieces = self._holdings, self._plan, []
        chunked = {t.path: t for t in plan.tensors if t.offset is None}
        tilings = {path: holdings.tilings[path] for path in chunked}
        offsets = plan.partition.chunk_offsets(tilings, {p: t.info for p, t in chunked.items()})
        for path, tensor in chunked.items():
            nbytes = layout.pieces(tensor.info, tilings[path].chunk)[1]
            for number, box in holdings.own_chunks(path):
                first = tensor.first_block + number * layout.block_count(nbytes)
                read = functools.partial(holdings.chunk, path, box)
                pieces.append(_Piece(offsets[path][number], nbytes, first, read))

        def bytes_of(path: str, start: int, stop: int) -> NDArray[Any]:
            return np.asarray(layout.to_bytes(holdings.whole(path))[start:stop])

        for path, info, offset, first in map(msgspec.structs.astuple, plan.tensors):
            for own in self._ranges if offset is not None else ():
                start, stop = max(0, own.start - offset), min(info.nbytes, own.stop - offset)
                if start < stop:
                    # Whole blocks, since a checksum is of one.
                    start -= start % layout.BLOCK_BYTES
                    stop = min(info.nbytes, stop + -stop % layout.BLOCK_BYTES)
                    read = functools.partial(bytes_of, path, start, stop)
                    pieces.append(
                        _Piece(
                            offset + start, stop - start, first + start // layout.BLOCK_BYTES, read
                        )
                    )
        return sorted(pieces, key=lambda piece: piece.offset)

    def copy(self, workers: WorkerGroup, cleanup: contextlib.ExitStack) -> None:
        self._source = staging.copy(self._source, cleanup)
        self._holdings.release()

    def write(self, workers: WorkerGroup, *, quiet: bool) -> Written | None:
        plan, archive, receipts = self._plan, self._archive, []
        checksums: list[tuple[int, int]] = []
        total = sum(own.stop - own.start for own in self._ranges)
        last_round, is_finishing = time.monotonic(), False

        def all_are_done(*, is_done: bool) -> bool:
            """One round, by which a slow worker shows that it is alive, and hears of a failure."""
            nonlocal last_round
            answer = bool(workers.exchange(is_done, all))
            last_round = time.monotonic()
            return answer

        def finish() -> bytes:
            while not all_are_done(is_done=True):
                pass
            return bytes(workers.exchange(checksums, self._sealed_table))

        def advance(nbytes: int) -> None:
            show(nbytes)
            if time.monotonic() - last_round > workers.heartbeat_seconds and not is_finishing:
                all_are_done(is_done=False)

        def fill(own: Assignment, sink: stores.Writer) -> None:
            nonlocal is_finishing
            if archive is not None and own.start == 0:
                cursor = archive.start(sink, advance)
            else:
                cursor = Cursor(sink, advance, own.start)
            checksums.extend(self._write_pieces(own, cursor))
            if own.stop == plan.size:
                is_finishing = True
                cursor.write(plan.checksums_offset, finish())
            cursor.finish(own.stop)

        label = f"Saving {self._target.label}"
        with progress_bar.bar(label, total, quiet=quiet or not workers.is_chief) as show:
            for own in self._ranges:
                span, filling = range(own.start, own.stop), functools.partial(fill, own)
                stored = self._upload.write(span, plan.size, plan.partition.part_bytes, filling)
                receipts.append((own.start, stored))
        if not is_finishing:
            finish()
        # Each checks the next worker's ranges, as it may see its own in a copy that no other does.
        theirs = workers.exchange(receipts, list)[(workers.rank + 1) % workers.size]
        is_whole = self._upload.holds([receipt for _, stored in theirs for receipt in stored])
        workers.exchange((is_whole, receipts), self._commit)
        return None if archive is None else Written(plan.size, self._writers, archive)

    def _write_pieces(self, own: Assignment, cursor: Cursor) -> list[tuple[int, int]]:
        """Write what lies in a range. Returns each block's place in the table, and its checksum."""
        found, position = [], own.start
        inside = [
            str(number)
            for number, piece in enumerate(self._pieces)
            if piece.offset < own.stop and own.start < piece.offset + piece.nbytes
        ]
        for number, start, data in blocks(self._source, inside):
            piece = self._pieces[int(number)]
            offset = piece.offset + start
            first, last = max(offset, position), min(offset + len(data), own.stop)
            if last - first == len(data):
                copy = cursor.write_block(offset, data)
            else:
                # Another worker writes the rest of this block, but a checksum is of all of it.
                copy = memoryview(bytes(data))
                if first < last:
                    cursor.write_block(first, copy[first - offset : last - offset])
            position = max(position, last)
            found.append((piece.first_block + start // layout.BLOCK_BYTES, layout.checksum(copy)))
        return found

    def _sealed_table(self, sent: list[list[tuple[int, int]]]) -> bytes:
        assert self._archive is not None
        seen = collections.defaultdict[int, set[int]](set)
        for checksums in sent:
            for number, checksum in checksums:
                seen[number].add(checksum)
        for number, found in seen.items():
            # Two workers have each written a part of such a block.
            if len(found) > 1:
                path = next(
                    p for p, span in self._archive.block_spans.items() if number < span.stop
                )
                raise UnsavableError(
                    f"{printable(path)} changed during the save. Nothing was written."
                )
            self._archive.table[number] = found.pop()
        return self._archive.tail()

    def _commit(self, sent: list[tuple[bool, list[tuple[int, list[Any]]]]]) -> None:
        assert self._archive is not None
        if not all(is_whole for is_whole, _ in sent):
            self._upload.distrust()
            raise StoreError(
                f"Could not write {self._target.label}: the store has lost a range that a worker "
                "wrote, as a mount does that keeps only the last handle to close. Whatever was "
                "there before is unchanged. Save again, and the chief will write alone."
            )
        in_order = sorted((pair for _, pairs in sent for pair in pairs), key=lambda pair: pair[0])
        self._target.committing(self._archive)
        self._upload.commit([receipt for _, receipts in in_order for receipt in receipts])
