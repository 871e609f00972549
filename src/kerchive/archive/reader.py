"""Read a file: h5py finds the datasets, and their bytes are read and checked without it."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import h5py
import msgspec
import numpy as np
from h5py import h5a, h5d, h5l, h5o
from numpy.typing import NDArray

from kerchive.archive import index, layout, ranges, stock_view
from kerchive.errors import (
    CorruptError,
    FormatError,
    KerchiveError,
    UsageError,
    VersionError,
    printable,
    table,
)
from kerchive.snapshot import Snapshot, buffers
from kerchive.snapshot.manifest import FORMAT_VERSION, Manifest
from kerchive.stores import Location

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HASHING_THREADS = min(8, os.cpu_count() or 1)
_VERIFY_BYTES = 64 << 20
# From this many tensors on, it pays to fetch the index and all of HDF5's records.
_MANY_TENSORS = 4
# In a repacked file, the manifest may lie behind any number of tensors.
_INDEXED_RECORDS_LIMIT = 128 << 20
_ADVICE = "Use another copy of the file, or an earlier save."


class _Block(NamedTuple):
    path: str
    # Where it starts in the tensor, and in the file.
    start: int
    offset: int
    size: int
    checksum: int


class ArchiveFile:
    """An open file whose manifest has been checked. Tensors are read on demand."""

    def __init__(self, location: Location) -> None:
        self.name = location.name
        self._lock = threading.Lock()
        self._groups: dict[str, Any] = {}
        self._indexed: dict[str, int] | None = None
        with contextlib.ExitStack() as resources:
            self._reader = resources.enter_context(contextlib.closing(location.open()))
            self.size = self._reader.size
            self._stream = ranges.PagedStream(self._reader)
            self._check_signature()
            with self._part("the HDF5 header"):
                self._file = resources.enter_context(h5py.File(self._stream, "r"))
                self._root = self._open_root()
            self.manifest = self._read_manifest()
            self._first_blocks, blocks = layout.first_blocks(self.manifest.tensors)
            self._checksums = self._read_checksums(blocks)
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._groups.clear()
        self._resources.close()

    def snapshot(self) -> Snapshot:
        return Snapshot(self.manifest, self, self.name)

    def stock_view(self) -> tuple[bool, bool]:
        """Whether stock Keras finds weights in the file, and whether it finds a whole model."""
        with self._part("the stock view"):
            has_weights = h5a.exists(self._root, layout.VIEW_CHECKSUM_ATTRIBUTE.encode())
            return has_weights, has_weights and stock_view.MODEL_CONFIG in self._file.attrs

    def read(self, paths: Sequence[str]) -> list[NDArray[Any]]:
        tensors = self.manifest.tensors
        self._require_open()
        indexed = self._index() if len(paths) >= _MANY_TENSORS else self._indexed or {}
        # Located first: that proves the file holds the bytes before memory is taken for them.
        offsets = [indexed[path] if path in indexed else self._locate(path) for path in paths]
        raw = [buffers.aligned(tensors[path].nbytes) for path in paths]
        blocks = [
            (block, buffer.data[block.start : block.start + block.size])
            for path, offset, buffer in zip(paths, offsets, raw, strict=True)
            for block in self._blocks(path, offset)
        ]
        self._raise_for(self._damage_in(blocks))
        return [layout.from_bytes(data, tensors[p]) for p, data in zip(paths, raw, strict=True)]

    def verify(self) -> None:
        """Check every byte that has a meaning, in bounded memory."""
        damage: dict[str, str] = {}
        blocks: list[_Block] = []
        try:
            indexed = self._index()
        except CorruptError:
            indexed, damage["the index"] = {}, "its checksum does not match"
        for path in self.manifest.tensors:
            try:
                offset = self._locate(path)
            except CorruptError:
                damage[path] = "its HDF5 record is damaged"
                continue
            blocks += self._blocks(path, offset)
            if indexed.get(path, offset) != offset:
                damage[path] = "its HDF5 record and the index disagree"
        for batch in _in_batches(blocks):
            damage |= self._damage_in(batch)
        try:
            self._verify_stock_view()
        except CorruptError:
            damage["the stock view"] = "its names or its config are damaged"
        self._raise_for(damage)
        with self._part("the HDF5 structure"):
            self._verify_structure()

    def _index(self) -> dict[str, int]:
        with self._lock, self._part("the index"):
            if self._indexed is None:
                tensors, offsets = self.manifest.tensors, None
                if self._records_end <= _INDEXED_RECORDS_LIMIT:
                    records = memoryview(bytearray(self._records_end))
                    self._stream.read_at(0, records)
                    offsets = index.decode(self._read_whole(layout.INDEX)[1], len(tensors), records)
                indexed = dict(zip(tensors, offsets or (), strict=False))
                if any(start + tensors[p].nbytes > self.size for p, start in indexed.items()):
                    raise ValueError("it points past the end of the file")
                self._indexed = indexed
            return self._indexed

    def _require_open(self) -> None:
        if not self._file:
            raise UsageError(f"{self.name} is closed. Read tensors inside the `with` block.")

    def _verify_stock_view(self) -> None:
        if self.stock_view()[0]:
            with self._part("the stock view"):
                expected = self._number(layout.VIEW_CHECKSUM_ATTRIBUTE)
                if stock_view.checksum(self._file.id, self._child) != expected:
                    raise ValueError("its checksum does not match")

    def _verify_structure(self) -> None:
        kinds: dict[bytes, int] = {}
        self._file.id.links.visit(lambda name, info: kinds.update({name: info.type}), info=True)
        for name, kind in kinds.items():
            if kind != h5l.TYPE_HARD:
                raise self._refusal(name.decode(errors="replace"), "a soft or external link")

    @contextlib.contextmanager
    def _part(self, part: str) -> Iterator[None]:
        """Turn whatever h5py raises into an error that names the part being read."""
        try:
            yield
        except KerchiveError:
            raise
        except Exception as error:
            cause = printable(error.args[0] if error.args else error, 300)
            raise CorruptError(
                f"{self.name} is damaged in {printable(part)}: {cause}. {_ADVICE}", [part]
            ) from error

    def _check_signature(self) -> None:
        head = bytearray(48)
        self._stream.read_at(0, memoryview(head))
        if self.size == 0:
            raise CorruptError(f"{self.name} is empty. {_ADVICE}", ["the HDF5 header"])
        if not head.startswith(_SIGNATURE[: self.size]):
            raise FormatError(
                f"{self.name} is not a kerchive file, or its header is damaged: "
                "it does not start with the HDF5 signature."
            )
        # Superblocks from version 2 on give the file's size at this offset.
        expected = int.from_bytes(head[28:36], "little") if head[8] >= 2 else 0
        if self.size < max(expected, len(head)):
            raise CorruptError(
                f"{self.name} is truncated, or its header is damaged: it has {self.size:,} bytes "
                f"of {max(expected, len(head)):,}. {_ADVICE}",
                ["the end of the file"],
            )

    def _open_root(self) -> Any:
        if not self._file.id.links.exists(layout.GROUP.encode()):
            raise FormatError(
                f"{self.name} is an HDF5 file that kerchive did not write. "
                "If Keras wrote it, open it with keras.models.load_model or load_weights."
            )
        return self._child(self._file.id, layout.GROUP)

    def _number(self, name: str) -> int:
        attribute = h5a.open(self._root, name.encode())
        if attribute.dtype.kind not in "iu" or attribute.shape != ():
            raise ValueError(f"{name} is not a number")
        value = np.empty((), attribute.dtype)
        attribute.read(value)
        return int(value)

    def _check_version(self, version: int) -> None:
        if version > FORMAT_VERSION:
            raise VersionError(
                f"{self.name} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade kerchive to open it."
            )

    def _read_manifest(self) -> Manifest:
        with self._part("the manifest"):
            self._check_version(self._number(layout.VERSION_ATTRIBUTE))
            # The writer puts HDF5's records in front of the manifest.
            self._records_end, text = self._read_whole(layout.MANIFEST)
            if layout.checksum(text) != self._number(layout.MANIFEST_CHECKSUM_ATTRIBUTE):
                raise ValueError("its checksum does not match")
            manifest = msgspec.json.decode(text, type=Manifest)
            self._check_version(manifest.format_version)
            for contradiction in manifest.contradictions():
                raise ValueError(contradiction)
            return manifest

    def _read_checksums(self, blocks: int) -> list[int]:
        with self._part("the checksum table"):
            _, raw = self._read_whole(layout.CHECKSUMS)
            checksums: list[int] = np.frombuffer(raw, "<u8").tolist()
            if len(checksums) != blocks + 1 or layout.checksum(raw[:-8]) != checksums[-1]:
                raise ValueError("its own checksum does not match")
            return checksums

    def _read_whole(self, name: str) -> tuple[int, memoryview]:
        offset, nbytes = self._extent(self._child(self._root, name), name)
        buffer = memoryview(bytearray(nbytes))
        self._stream.read_at(offset, buffer)
        return offset, buffer

    def _refusal(self, name: str, what: str) -> FormatError:
        return FormatError(
            f"In {self.name}, {printable(name)} is {what}. kerchive never writes that, and reads "
            f"only plain bytes of the file itself. {_ADVICE}"
        )

    def _child(self, group: Any, name: str) -> Any:
        encoded = name.encode()
        if "/" in name or group.links.get_info(encoded).type != h5l.TYPE_HARD:
            raise self._refusal(name, "a soft or external link")
        return h5o.open(group, encoded)

    def _extent(self, dataset: Any, name: str) -> tuple[int, int]:
        nbytes = dataset.get_storage_size()
        offset = dataset.get_offset() if nbytes else None
        # Only a dataset whose bytes lie in one piece in this file has an offset.
        if offset is None:
            options = dataset.get_create_plist()
            if options.get_external_count():
                raise self._refusal(name, "stored in an external file")
            if options.get_layout() != h5d.CONTIGUOUS:
                raise self._refusal(name, "a virtual, chunked or filtered dataset")
            return 0, 0
        if offset + nbytes > self.size:
            raise ValueError("it lies past the end of the file")
        return offset, nbytes

    def _group(self, path: str) -> Any:
        if path not in self._groups:
            parent, _, name = path.rpartition("/")
            self._groups[path] = self._child(self._group(parent) if parent else self._root, name)
        return self._groups[path]

    def _locate(self, path: str) -> int:
        with self._lock, self._part(path):
            parent, _, name = f"{layout.TENSORS}/{path}".rpartition("/")
            offset, nbytes = self._extent(self._child(self._group(parent), name), path)
            if nbytes != self.manifest.tensors[path].nbytes:
                raise ValueError("its size is not what the manifest says")
            return offset

    def _blocks(self, path: str, offset: int) -> Iterator[_Block]:
        nbytes = self.manifest.tensors[path].nbytes
        for number, start in enumerate(range(0, nbytes, layout.BLOCK_BYTES)):
            size = min(layout.BLOCK_BYTES, nbytes - start)
            expected = self._checksums[self._first_blocks[path] + number]
            yield _Block(path, start, offset + start, size, expected)

    def _damage_in(self, blocks: list[tuple[_Block, memoryview]]) -> dict[str, str]:
        """Read each block into its memory, and check it."""
        damage: dict[str, str] = {}
        pending = iter(blocks)

        def check() -> None:
            for block, memory in pending:
                if layout.checksum(memory) != block.checksum:
                    where = f"the block at byte {block.offset:,}"
                    damage[block.path] = f"the checksum of {where} does not match"

        reader = self._reader
        requests = list(ranges.merged(reader, ((b.offset, memory) for b, memory in blocks)))
        if len(requests) <= 1:
            for request in requests:
                reader.read_into(*request)
            check()
            return damage
        # Hashing comes last: each block would wait for the interpreter while layers are built.
        pool = ThreadPoolExecutor(reader.appetite.requests_at_once, "kerchive-read")
        try:
            for job in [pool.submit(reader.read_into, *request) for request in requests]:
                job.result()
            for checking in [pool.submit(check) for _ in range(_HASHING_THREADS)]:
                checking.result()
        finally:
            pool.shutdown(cancel_futures=True)
        return damage

    def _raise_for(self, damage: dict[str, str]) -> None:
        if damage:
            damage = dict(sorted(damage.items()))
            raise CorruptError(f"{self.name} is damaged:\n{table(damage)}\n{_ADVICE}", list(damage))


def _in_batches(blocks: list[_Block]) -> Iterator[list[tuple[_Block, memoryview]]]:
    """Give each block a part of one buffer, which every batch uses again."""
    memory = buffers.aligned(min(_VERIFY_BYTES, sum(block.size for block in blocks))).data
    batch: list[tuple[_Block, memoryview]] = []
    used = 0
    for block in blocks:
        if used + block.size > len(memory):
            yield batch
            batch, used = [], 0
        batch.append((block, memory[used : used + block.size]))
        used += block.size
    yield batch
