"""Stream a snapshot as an HDF5 file, front to back."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.errors import UnsavableError
from kerchive.formats.native import index, layout
from kerchive.formats.native.partition import Sharing
from kerchive.formats.native.skeleton import Ahead, lay_out
from kerchive.snapshot import Snapshot, buffers, limits, regions
from kerchive.snapshot.manifest import Manifest, TensorInfo
from kerchive.stores import Writer
from kerchive.stores.streams import FOOTER_BYTES

_MANIFEST_STEP_BYTES = 1024
# Room for a block and for the small ones before it. A disk takes a few large writes fastest.
_BUFFER_BYTES = layout.BLOCK_BYTES + (2 << 20)
# From this size on, NumPy copies. Unlike a memoryview it releases the GIL, but it is slow to start.
_LARGE_BYTES = 64 << 10
# What an array takes beside its values, rounded up generously.
_ARRAY_OBJECT_BYTES = 16 << 10


def blocks(snapshot: Snapshot, paths: Iterable[str]) -> Iterator[tuple[str, int, memoryview]]:
    """Each block of the tensors at `paths`, in order: its path, its start and its bytes.

    Copy the bytes, and hash and write the copy. Otherwise another thread could change a tensor
    between its hash and its write: even a read-only array of JAX's may share NumPy's memory.
    """
    infos = snapshot.manifest.tensors

    def memory_of(path: str) -> int:
        return infos[path].nbytes + _ARRAY_OBJECT_BYTES

    for batch in regions.batches(paths, memory_of, layout.BLOCK_BYTES):
        arrays = snapshot.tensors.read(batch)[::-1]
        for path in batch:
            data = _stored_bytes(path, infos[path], arrays.pop())
            for start in range(0, len(data), layout.BLOCK_BYTES):
                yield path, start, (block := data[start : start + layout.BLOCK_BYTES])
                # Or the caller's variable would keep a device tensor's copy while the next is made.
                block.release()
            del data


class ArchiveWriter:
    """A file that is laid out, and so has a size, but whose tensors have yet to be read."""

    def __init__(
        self, snapshot: Snapshot, sharing: Sharing | None = None, ahead: Ahead | None = None
    ) -> None:
        """With `sharing`, workers write its ranges, and `write` is not used."""
        self._snapshot, described = snapshot, snapshot.manifest
        manifest = encoded(described)
        self._manifest_checksum = layout.checksum(manifest)
        self.block_spans, count = layout.block_spans(described)
        self.skeleton = skeleton = lay_out(snapshot, manifest, count, sharing, ahead)
        self.table = np.zeros(count + 1, "<u8")
        self._head: list[tuple[int, bytes | bytearray]] = [
            (0, skeleton.records),
            (skeleton.seal.manifest_offset, manifest),
            (
                skeleton.seal.index_offset,
                index.encode(described, skeleton.tensor_offsets, skeleton.records),
            ),
        ]
        self.size = skeleton.seal.end + FOOTER_BYTES

    def start(self, sink: Writer, advance: Callable[[int], None]) -> "Cursor":
        """Write all that comes before the tensors."""
        cursor = Cursor(sink, advance, 0)
        for offset, content in self._head:
            cursor.write(offset, content)
        return cursor

    def checksums(self) -> dict[str, list[int]]:
        """Each tensor's checksums, once the file has been written."""
        return {path: self.table[span].tolist() for path, span in self.block_spans.items()}

    def holds(self, path: str, info: TensorInfo, checksums: layout.Checksums) -> bool:
        """Whether the file, once it has been written, itself stores such a tensor at `path`."""
        manifest = self._snapshot.manifest
        if path in manifest.references or manifest.tensors.get(path) != info:
            return False
        blocks = tuple(self.table[self.block_spans[path]].tolist())
        return (manifest.chunks.get(path), blocks) == checksums

    @property
    def identity(self) -> int:
        """The `identity` that the file has for a reader, once it has been written."""
        return int(self.table[-1])

    def tail(self) -> bytes:
        """The checksums and the footer, once `table` has those of all the written blocks."""
        for path in self._snapshot.manifest.references:
            self.table[self.block_spans[path]] = self._snapshot.referenced[path]
        self.table[-1] = layout.seal(self.table[:-1].tobytes(), self._manifest_checksum)
        return self.table.tobytes() + self.skeleton.seal.footer()

    def write(self, sink: Writer, advance: Callable[[int], None]) -> None:
        """Write the whole file without seeking."""
        self.write_rest(self.start(sink, advance), self.skeleton.tensor_offsets)

    def write_rest(self, cursor: "Cursor", paths: Iterable[str]) -> None:
        """Write the last tensors, which are those at `paths`, and all that comes behind them."""
        offsets = self.skeleton.tensor_offsets
        in_order = sorted(paths, key=offsets.__getitem__)
        for path, start, data in blocks(self._snapshot, in_order):
            number = self.block_spans[path].start + start // layout.BLOCK_BYTES
            self.table[number] = layout.checksum(cursor.write_block(offsets[path][0] + start, data))
        cursor.write(self.skeleton.seal.checksums_offset, self.tail())
        cursor.finish(self.size)


class Cursor:
    """Copies pieces of a file into buffers, in order, and writes each buffer when it is full."""

    def __init__(self, sink: Writer, advance: Callable[[int], None], position: int) -> None:
        self._sink, self._advance = sink, advance
        self._position = position
        self._buffer, self._used = memoryview(b""), 0

    def write(self, offset: int, data: bytes | bytearray) -> None:
        for start in range(0, len(data), layout.BLOCK_BYTES):
            self.write_block(offset + start, memoryview(data)[start : start + layout.BLOCK_BYTES])

    def write_block(self, offset: int, data: memoryview) -> memoryview:
        """Write at most a block's bytes. Returns the copy that is written, which never changes."""
        if offset != self._position:
            self._fill_gap(offset)
        return self._append(data)

    def finish(self, end: int) -> None:
        """Write all that is left before the offset `end`."""
        self._fill_gap(end)
        self._flush()

    def _fill_gap(self, end: int) -> None:
        if end < self._position:
            raise AssertionError("Two pieces of the file overlap")
        for start in range(self._position, end, layout.BLOCK_BYTES):
            self._append(bytes(min(end - start, layout.BLOCK_BYTES)))

    def _append(self, data: memoryview | bytes) -> memoryview:
        size = len(data)
        if self._used + size > len(self._buffer):
            self._flush()
            # A new one, as the sink may still be writing the last.
            self._buffer, self._used = buffers.aligned(_BUFFER_BYTES).data, 0
        copy = self._buffer[self._used : self._used + size]
        if size < _LARGE_BYTES:
            copy[:] = data
        else:
            np.copyto(np.asarray(copy), np.frombuffer(data, np.uint8))
        self._used += size
        self._position += size
        return copy

    def _flush(self) -> None:
        if self._used:
            self._sink.write(self._buffer[: self._used])
            self._advance(self._used)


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
    return _stored_bytes(path, snapshot.manifest.tensors[path], snapshot.tensor(path))


def _stored_bytes(path: str, info: TensorInfo, array: NDArray[Any]) -> memoryview:
    data = layout.to_bytes(array)
    if len(data) != info.nbytes:
        raise UnsavableError(f"{printable(path)} changed its size during the save.")
    return data
