"""Stream a snapshot as an HDF5 file, front to back."""

import queue
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Self

import msgspec
import numpy as np

from kerchive.archive import index, layout
from kerchive.archive.skeleton import lay_out
from kerchive.errors import UnsavableError, printable
from kerchive.snapshot import Snapshot, limits
from kerchive.snapshot.manifest import Manifest
from kerchive.stores import Writer

# Below this size, a block is hashed in less time than it takes to hand it over.
_HAND_OVER_BYTES = 256 << 10
# Bounds the copies of device tensors that wait for the hashing thread.
_BLOCKS_IN_FLIGHT = 8
_MANIFEST_STEP_BYTES = 1024


class _Hasher:
    """Fills in the checksum table on a second thread."""

    def __init__(self, blocks: int) -> None:
        self.table = np.zeros(blocks + 1, "<u8")
        self._queue: queue.Queue[tuple[int, memoryview] | None] = queue.Queue(_BLOCKS_IN_FLIGHT)
        self._thread = threading.Thread(target=self._run, name="kerchive-hash", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._queue.put(None)
        self._thread.join()

    def add(self, index: int, block: memoryview) -> None:
        if len(block) < _HAND_OVER_BYTES:
            self.table[index] = layout.checksum(block)
        else:
            self._queue.put((index, block))

    def _run(self) -> None:
        while (job := self._queue.get()) is not None:
            self.table[job[0]] = layout.checksum(job[1])
            del job


class Outgoing:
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
        # What fills each hole: bytes, or the tensor at a path.
        self._holes: dict[int, bytes | str] = {
            skeleton.manifest_offset: manifest,
            skeleton.index_offset: index.encode(offsets, records),
            **{offset: path for path, offset in skeleton.tensor_offsets.items()},
        }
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

        with _Hasher(self._blocks) as hasher:
            for offset, content in sorted(self._holes.items()):
                if isinstance(content, bytes):
                    emit(offset, content)
                    continue
                data = bytes_of(self._snapshot, content)
                for number, start in enumerate(range(0, len(data), layout.BLOCK_BYTES)):
                    block = data[start : start + layout.BLOCK_BYTES]
                    hasher.add(self._first_blocks[content] + number, block)
                    emit(offset + start, block)
                # Frees a device tensor's copy before the next one is made.
                del data, block
        hasher.table[-1] = layout.seal(hasher.table[:-1].tobytes(), self._manifest_checksum)
        emit(self._skeleton.checksums_offset, hasher.table.tobytes())
        emit(self.size, b"")


def encoded(manifest: Manifest) -> bytes:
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
    data = layout.to_bytes(snapshot.tensor(path))
    if len(data) != snapshot.manifest.tensors[path].nbytes:
        raise UnsavableError(f"{printable(path)} changed its size during the save.")
    return data
