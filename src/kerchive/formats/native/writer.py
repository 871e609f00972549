"""Stream a snapshot as an HDF5 file, front to back."""

import _thread
import collections
import contextlib
import io
import queue
from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple

import msgspec
import numpy as np

from kerchive.display import printable
from kerchive.errors import UnsavableError
from kerchive.formats.native import index, layout
from kerchive.formats.native.partition import Sharing
from kerchive.formats.native.skeleton import lay_out
from kerchive.snapshot import Snapshot, limits
from kerchive.snapshot.manifest import Manifest
from kerchive.stores import Writer

# Below this size, a block is copied and hashed in less time than it takes to hand it over.
_HAND_OVER_BYTES = 256 << 10
# How far the copying may be ahead of the writing.
_AHEAD_BYTES = 2 * layout.BLOCK_BYTES
_MANIFEST_STEP_BYTES = 1024
_GAP_STEP_BYTES = 512 << 10


class CopiedBlock(NamedTuple):
    """A part of a tensor, in memory that nothing changes, and its checksum."""

    path: str
    start: int
    data: memoryview
    checksum: int


def blocks(snapshot: Snapshot, paths: Iterable[str]) -> Generator[CopiedBlock, None, None]:
    """The blocks of the tensors at `paths`, in order. A second thread copies and hashes ahead.

    Without a copy, another thread could change a tensor between its hash and its write. That
    goes for read-only arrays too: even JAX's may share the memory of a NumPy array.
    """
    jobs: queue.SimpleQueue[tuple[str, int, memoryview] | None] = queue.SimpleQueue()
    results: queue.SimpleQueue[CopiedBlock | Exception] = queue.SimpleQueue()
    # None stands for a block that the second thread has.
    ahead: collections.deque[CopiedBlock | None] = collections.deque()
    ahead_bytes = 0

    def hashed(path: str, start: int, data: memoryview) -> CopiedBlock:
        if not snapshot.is_private:
            # Unlike bytes(), NumPy releases the GIL while it copies, but it is slow to start.
            is_small = len(data) < _HAND_OVER_BYTES
            data = memoryview(bytes(data)) if is_small else np.array(data).data
        return CopiedBlock(path, start, data, layout.checksum(data))

    def work() -> None:
        try:
            while (job := jobs.get()) is not None:
                results.put(hashed(*job))
                del job
        except Exception as error:
            results.put(error)

    def down_to(limit: int) -> Generator[CopiedBlock, None, None]:
        nonlocal ahead_bytes
        while ahead_bytes > limit:
            block = ahead.popleft() or results.get()
            if isinstance(block, Exception):
                raise block
            ahead_bytes -= len(block.data)
            yield block

    try:
        # An interruption inside Thread.start can leave one of its locks held.
        has_thread = False
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread while it exits.
            _thread.start_new_thread(work, ())
            has_thread = True
        for path in paths:
            data = bytes_of(snapshot, path)
            if 0 < len(data) < _HAND_OVER_BYTES and not ahead:
                yield hashed(path, 0, data)
                continue
            for start in range(0, len(data), layout.BLOCK_BYTES):
                size = min(layout.BLOCK_BYTES, len(data) - start)
                if size < _HAND_OVER_BYTES or not has_thread:
                    ahead.append(hashed(path, start, data[start : start + size]))
                else:
                    ahead.append(None)
                    jobs.put((path, start, data[start : start + size]))
                ahead_bytes += size
                yield from down_to(_AHEAD_BYTES)
            # Frees the host copy of a large device tensor before the next one is made.
            if len(data) > 8 * _AHEAD_BYTES:
                yield from down_to(0)
            del data
        yield from down_to(0)
    finally:
        jobs.put(None)


class ArchiveWriter:
    """A file that is laid out, and so has a size, but whose tensors have yet to be read."""

    def __init__(self, snapshot: Snapshot, sharing: Sharing | None = None) -> None:
        """With `sharing`, workers write its ranges, and `write` is not used."""
        self._snapshot, described = snapshot, snapshot.manifest
        manifest = encoded(described)
        self._manifest_checksum = layout.checksum(manifest)
        self.skeleton = skeleton = lay_out(snapshot, manifest, sharing)
        self.block_spans, count = layout.block_spans(described)
        self.table = np.zeros(count + 1, "<u8")
        records = io.BytesIO()
        Cursor(records, lambda _: None, 0, skeleton.image.between).write(
            skeleton.manifest_offset, b""
        )
        self._head = [
            (skeleton.manifest_offset, manifest),
            (
                skeleton.index_offset,
                index.encode(described, skeleton.tensor_offsets, records.getvalue()),
            ),
        ]
        self.size = max(skeleton.image.size, skeleton.checksums_offset + self.table.nbytes)

    def start(self, sink: Writer, advance: Callable[[int], None]) -> "Cursor":
        """Write all that comes before the tensors."""
        cursor = Cursor(sink, advance, 0, self.skeleton.image.between)
        for offset, content in sorted(self._head):
            cursor.write(offset, content)
        return cursor

    def checksums(self) -> dict[str, list[int]]:
        """Each tensor's checksums, once the file has been written."""
        return {path: self.table[span].tolist() for path, span in self.block_spans.items()}

    def sealed_table(self) -> bytes:
        """The checksums, once `table` has those of all the blocks that were written."""
        for path in self._snapshot.manifest.references:
            self.table[self.block_spans[path]] = self._snapshot.referenced[path]
        self.table[-1] = layout.seal(self.table[:-1].tobytes(), self._manifest_checksum)
        return self.table.tobytes()

    def write(self, sink: Writer, advance: Callable[[int], None]) -> None:
        """Write the whole file without seeking."""
        cursor, offsets = self.start(sink, advance), self.skeleton.tensor_offsets
        in_order = sorted(offsets, key=offsets.__getitem__)
        with contextlib.closing(blocks(self._snapshot, in_order)) as coming:
            for path, start, data, checksum in coming:
                self.table[self.block_spans[path].start + start // layout.BLOCK_BYTES] = checksum
                cursor.write(offsets[path][0] + start, data)
        cursor.write(self.skeleton.checksums_offset, self.sealed_table())
        cursor.write(self.size, b"")


class Cursor:
    """Writes pieces of a file in order. `between` gives the bytes of each gap, by its two ends."""

    def __init__(
        self,
        sink: Writer,
        advance: Callable[[int], None],
        position: int,
        between: Callable[[int, int], bytes] = lambda start, stop: bytes(stop - start),
    ) -> None:
        self._sink, self._advance, self._between = sink, advance, between
        self._position = position

    def write(self, offset: int, data: memoryview | bytes) -> None:
        if offset < self._position:
            raise AssertionError("HDF5 placed two datasets out of order")
        for start in range(self._position, offset, _GAP_STEP_BYTES):
            self._sink.write(self._between(start, min(offset, start + _GAP_STEP_BYTES)))
        self._sink.write(data)
        done, self._position = offset + len(data) - self._position, offset + len(data)
        self._advance(done)


def encoded(manifest: Manifest) -> bytes:
    """A manifest's bytes. One that a reader would refuse is refused here."""
    text = msgspec.json.encode(manifest)
    # To a round size, so that the next checkpoint can have the same layout.
    text += b" " * (-len(text) % _MANIFEST_STEP_BYTES)
    problem = limits.excess(text)
    if any(len(info.shape) > limits.RANK for info in manifest.tensors.values()):
        problem = f"has a tensor of more than {limits.RANK} axes"
    if problem:
        raise UnsavableError(
            f"The file could not be read again: its manifest {problem}. Put long lists into NumPy "
            "arrays, join small arrays, and flatten deep nests."
        )
    return text


def bytes_of(snapshot: Snapshot, path: str) -> memoryview:
    """The stored bytes of one of a snapshot's tensors."""
    data = layout.to_bytes(snapshot.tensor(path))
    if len(data) != snapshot.manifest.tensors[path].nbytes:
        raise UnsavableError(f"{printable(path)} changed its size during the save.")
    return data
