"""Stream a snapshot as an HDF5 file, front to back."""

import _thread
import collections
import contextlib
import queue
from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple

import msgspec
import numpy as np

from kerchive.display import printable
from kerchive.errors import UnsavableError
from kerchive.formats.native import index, layout
from kerchive.formats.native.skeleton import lay_out
from kerchive.snapshot import Snapshot, limits
from kerchive.snapshot.manifest import Manifest
from kerchive.stores import Writer

# Below this size, a block is copied and hashed in less time than it takes to hand it over.
_HAND_OVER_BYTES = 256 << 10
# How far the copying may be ahead of the writing.
_AHEAD_BYTES = 2 * layout.BLOCK_BYTES
_MANIFEST_STEP_BYTES = 1024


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
            # Unlike bytes(), NumPy releases the GIL while it copies.
            data = np.array(data).data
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

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        tensors = snapshot.manifest.tensors
        manifest = encoded(snapshot.manifest)
        self._manifest_checksum = layout.checksum(manifest)
        self._skeleton = skeleton = lay_out(snapshot, manifest)
        self._first_blocks, self._blocks = layout.first_blocks(tensors)
        offsets = [skeleton.tensor_offsets.get(path, 0) for path in tensors]
        records = skeleton.image.between(0, skeleton.manifest_offset)
        self._head = [
            (skeleton.manifest_offset, manifest),
            (skeleton.index_offset, index.encode(offsets, records)),
        ]
        self.size = max(skeleton.image.size, skeleton.checksums_offset + 8 * (self._blocks + 1))

    def write(self, sink: Writer, advance: Callable[[int], None]) -> None:
        """Write the whole file without seeking."""
        position = 0

        def emit(offset: int, data: memoryview | bytes) -> None:
            nonlocal position
            if offset < position:
                raise AssertionError("HDF5 placed two datasets out of order")
            if offset > position:
                sink.write(self._skeleton.image.between(position, offset))
            sink.write(data)
            advance(offset + len(data) - position)
            position = offset + len(data)

        for offset, content in sorted(self._head):
            emit(offset, content)
        offsets, table = self._skeleton.tensor_offsets, np.zeros(self._blocks + 1, "<u8")
        in_order = sorted(offsets, key=offsets.__getitem__)
        with contextlib.closing(blocks(self._snapshot, in_order)) as coming:
            for path, start, data, checksum in coming:
                table[self._first_blocks[path] + start // layout.BLOCK_BYTES] = checksum
                emit(offsets[path] + start, data)
        table[-1] = layout.seal(table[:-1].tobytes(), self._manifest_checksum)
        emit(self._skeleton.checksums_offset, table.tobytes())
        emit(self.size, b"")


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
