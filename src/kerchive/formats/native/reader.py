"""Read a file: h5py finds the datasets, and their bytes are read and checked without it."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import h5py
from h5py import h5l
from numpy.typing import NDArray

from kerchive.errors import CorruptError, FormatError
from kerchive.formats.base import PIECE_ELEMENTS, RawFile
from kerchive.formats.native import index, layout, stock_view
from kerchive.formats.native.file import ADVICE, NativeFile, StoredBlock
from kerchive.snapshot import buffers, dtypes
from kerchive.snapshot.manifest import StockSupport
from kerchive.stores import Location, progress_bar, ranges
from kerchive.stores.streams import HDF5_SIGNATURE, HEAD_BYTES, declared_size

Result = TypeVar("Result")

_HASHING_THREADS = min(8, os.cpu_count() or 1)
_VERIFY_BYTES = 96 << 20
# From this many tensors on, it pays to fetch the index and all of HDF5's records.
_MANY_TENSORS = 4
# In a repacked file, the manifest may lie behind any number of tensors.
_INDEXED_RECORDS_LIMIT = 128 << 20

# A block, its offset in the file, and the memory that it goes to.
_Transfer = tuple[StoredBlock, int, memoryview]


def no_signature_error(name: str) -> FormatError:
    return FormatError(
        f"{name} is not a model file, or its header is damaged: "
        "it does not start with the HDF5 signature."
    )


class ArchiveFile(NativeFile):
    """A native file on a store."""

    def __init__(self, source: Location | RawFile) -> None:
        """If this fails, a `RawFile` stays open, for another format to try."""
        self.name = source.name
        self._lock = threading.Lock()
        self._indexed: dict[str, int] | None = None
        self._starts: dict[str, int] = {}
        with contextlib.ExitStack() as resources:
            if not isinstance(source, RawFile):
                opened = resources.enter_context(contextlib.closing(source.open()))
                source = RawFile(source.name, opened)
            self._reader, self._stream = source.reader, source.pages
            self.size = self._reader.size
            self._check_signature(source.head)
            self._file = resources.enter_context(
                self._with_h5py("the HDF5 header", lambda: h5py.File(self._stream, "r"))
            )
            self._stream.fetching(lambda: self._open(self._file.id))
            self._resources = resources.pop_all()

    def _with_h5py(self, part: str, action: Callable[[], Result]) -> Result:
        def attempt() -> Result:
            with self._part(part):
                return action()

        with self._lock:
            return self._stream.fetching(attempt)

    def stock_view(self) -> StockSupport:
        return self._with_h5py("the stock view", super().stock_view)

    def close(self) -> None:
        super().close()
        # First, so that other threads stop reading.
        self._reader.close()
        self._resources.close()

    def read(self, paths: Sequence[str]) -> list[NDArray[Any]]:
        self._require_open()
        tensors = self.manifest.tensors
        indexed = self._index() if len(paths) >= _MANY_TENSORS else self._indexed or {}
        # Located first: that proves the file holds the bytes before memory is taken for them.
        offsets = [indexed[path] if path in indexed else self._locate(path) for path in paths]
        raw = [buffers.aligned(tensors[path].nbytes) for path in paths]
        transfers = [
            (block, offset + block.start, buffer.data[block.start : block.start + block.size])
            for path, offset, buffer in zip(paths, offsets, raw, strict=True)
            for block in self._blocks(path)
        ]
        with progress_bar.bar(f"Reading {self.name}", sum(map(len, raw))) as advance:
            self._raise_for(self._damage_in(transfers, advance))
        return [layout.from_bytes(data, tensors[p]) for p, data in zip(paths, raw, strict=True)]

    def pieces(self, path: str) -> Iterator[NDArray[Any]]:
        info = self.manifest.tensors[path]
        if info.dtype == dtypes.STRING:
            yield from super().pieces(path)
            return
        self._require_open()
        offset = self._index().get(path) or self._locate(path)
        dtype, blocks = dtypes.NUMERIC[info.dtype], self._blocks(path)
        count = PIECE_ELEMENTS * dtype.itemsize // layout.BLOCK_BYTES
        while batch := list(itertools.islice(blocks, count)):
            raw, first = buffers.aligned(sum(block.size for block in batch)), batch[0].start
            transfers = [
                (b, offset + b.start, raw.data[b.start - first :][: b.size]) for b in batch
            ]
            self._raise_for(self._damage_in(transfers, lambda _: None))
            yield raw.view(dtype)

    def raw(self, offset: int, count: int) -> bytearray:
        self._reader.read_into(offset, [memoryview(content := bytearray(count))])
        return content

    def verify(self) -> None:
        damage: dict[str, str] = {}
        blocks: list[tuple[StoredBlock, int]] = []
        try:
            indexed = self._index()
        except CorruptError:
            indexed, damage["the index"] = {}, "its checksum does not match"
        tensors = self.manifest.tensors
        spans = [(at, at + tensors[p].nbytes) for p, at in indexed.items() if tensors[p].nbytes]
        if spans and self.size - sum(stop - at for at, stop in spans) <= _INDEXED_RECORDS_LIMIT:
            self._stream.fetch_all_but(spans)
        for path in tensors:
            try:
                offset = self._locate(path)
            except CorruptError:
                damage[path] = "its HDF5 record is damaged"
                continue
            blocks += ((block, offset + block.start) for block in self._blocks(path))
            if indexed.get(path, offset) != offset:
                damage[path] = "its HDF5 record and the index disagree"
        with progress_bar.bar(f"Checking {self.name}", self.size) as advance:
            for batch in _in_batches(blocks):
                damage |= self._damage_in(batch, advance)
        try:
            self._verify_stock_view()
        except CorruptError:
            damage["the stock view"] = "its names or its config are damaged"
        self._raise_for(damage)
        self._with_h5py("the HDF5 structure", self._verify_structure)

    def _index(self) -> dict[str, int]:
        if self._indexed is None:
            self._indexed = self._with_h5py("the index", self._read_index)
        return self._indexed

    def _read_index(self) -> dict[str, int]:
        tensors, offsets = self.manifest.tensors, None
        # The writer puts HDF5's records in front of the manifest.
        records_end = self._starts[layout.MANIFEST]
        has_index = self._root.links.exists(layout.INDEX.encode())
        if has_index and records_end <= _INDEXED_RECORDS_LIMIT:
            self._stream.read_at(0, records := memoryview(bytearray(records_end)))
            offsets = index.decode(self._read_whole(layout.INDEX), len(tensors), records)
        indexed = dict(zip(tensors, offsets or (), strict=False))
        if any(start + tensors[p].nbytes > self.size for p, start in indexed.items()):
            raise ValueError("it points past the end of the file")
        return indexed

    def _verify_stock_view(self) -> None:
        def check() -> None:
            expected = self._number(layout.VIEW_CHECKSUM_ATTRIBUTE)
            if stock_view.checksum(self._file.id, self._child) != expected:
                raise ValueError("its checksum does not match")

        if self.stock_view() is not None:
            self._with_h5py("the stock view", check)

    def _verify_structure(self) -> None:
        kinds: dict[bytes, int] = {}
        self._file.id.links.visit(lambda name, info: kinds.update({name: info.type}), info=True)
        for name, kind in kinds.items():
            if kind != h5l.TYPE_HARD:
                raise self._refusal(name.decode(errors="replace"), "a soft or external link")

    def _raise_store_failure(self) -> None:
        self._stream.raise_failure()

    def _check_unchanged(self) -> None:
        self._reader.check_unchanged()

    def _check_signature(self, head: bytes) -> None:
        if self.size == 0:
            raise CorruptError(f"{self.name} is empty. {ADVICE}", ["the HDF5 header"])
        head = head.ljust(HEAD_BYTES, b"\0")
        if not head.startswith(HDF5_SIGNATURE[: self.size]):
            raise no_signature_error(self.name)
        if self.size < (expected := declared_size(head) or HEAD_BYTES):
            self._check_unchanged()
            raise CorruptError(
                f"{self.name} is truncated, or its header is damaged: it has {self.size:,} bytes "
                f"of {expected:,}. {ADVICE}",
                ["the end of the file"],
            )

    def _read_dataset(self, dataset: Any, name: str) -> memoryview:
        self._starts[name], nbytes = self._extent(dataset, name)
        buffer = memoryview(bytearray(nbytes))
        self._stream.read_at(self._starts[name], buffer)
        return buffer

    def _extent(self, dataset: Any, name: str) -> tuple[int, int]:
        nbytes = dataset.get_storage_size()
        offset = dataset.get_offset() if nbytes else None
        # Only a dataset whose bytes lie in one piece in this file has an offset.
        if offset is None:
            self._require_plain(dataset, name)
            return 0, 0
        if offset + nbytes > self.size:
            raise ValueError("it lies past the end of the file")
        return offset, nbytes

    def _locate(self, path: str) -> int:
        def locate() -> int:
            offset, nbytes = self._extent(self._dataset(path), path)
            if nbytes != self.manifest.tensors[path].nbytes:
                raise ValueError("its size is not what the manifest says")
            return offset

        return self._with_h5py(path, locate)

    def _damage_in(
        self, transfers: list[_Transfer], advance: Callable[[int], None]
    ) -> dict[str, str]:
        """Read each block into its memory, and check it."""
        reader, pending = self._reader, iter(transfers)
        damage: dict[str, str] = {}

        def fetch(request: ranges.Request) -> None:
            advance(reader.read_into(*request))

        def check() -> None:
            for block, _, memory in pending:
                damage.update(block.damage(memory))

        requests = list(ranges.merged(reader, (transfer[1:] for transfer in transfers)))
        if len(requests) <= 1:
            for request in requests:
                fetch(request)
            check()
            return damage
        # Hashing comes last: each block would wait for the interpreter while layers are built.
        with ranges.side_by_side(reader) as run:
            run(functools.partial(fetch, request) for request in requests)
            run([check] * _HASHING_THREADS)
        return damage


def _in_batches(blocks: list[tuple[StoredBlock, int]]) -> Iterator[list[_Transfer]]:
    """Give each block a part of one buffer, which every batch uses again."""
    memory = buffers.aligned(min(_VERIFY_BYTES, sum(block.size for block, _ in blocks))).data
    batch: list[_Transfer] = []
    used = 0
    for block, offset in blocks:
        if used + block.size > len(memory):
            yield batch
            batch, used = [], 0
        batch.append((block, offset, memory[used : used + block.size]))
        used += block.size
    yield batch
