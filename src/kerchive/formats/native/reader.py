"""Read a file. Its seal and its index say where the bytes are, or else h5py does.

h5py never reads a tensor, and never sees the records of a sealed file before they are checked.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import h5py
from h5py import h5l
from numpy.typing import NDArray

from kerchive import busy
from kerchive.errors import CorruptError, FormatError
from kerchive.formats.base import PIECE_ELEMENTS, RawFile, StockConfigs
from kerchive.formats.blocks import Block, BlockReader
from kerchive.formats.native import index, layout, seal
from kerchive.formats.native.file import ADVICE, VIEW, NativeFile
from kerchive.snapshot import StockView, dtypes, limits, regions
from kerchive.snapshot.manifest import StockSupport, TensorInfo
from kerchive.snapshot.regions import Box, Region, Shape
from kerchive.stores import Location, Reader
from kerchive.stores.streams import HDF5_SIGNATURE, HEAD_BYTES, declared_size, hdf5_end

Result = TypeVar("Result")

# Without a seal, it pays from this many tensors on to fetch the index and all of the records.
_MANY_TENSORS = 4
# In a repacked file, the manifest may lie behind any number of tensors.
_INDEXED_RECORDS_LIMIT = 128 << 20


@functools.lru_cache(16)
def _found_whole(version: str, identity: int) -> dict[tuple[str, Shape | None], Any]:
    return {}


def no_signature_error(name: str) -> FormatError:
    return FormatError(
        f"{name} is not a model file, or its header is damaged: "
        "it does not start with the HDF5 signature."
    )


class ArchiveFile(NativeFile):
    """A native file on a store."""

    reader: Reader

    def __init__(self, source: Location | RawFile) -> None:
        """If this fails, a `RawFile` stays open, for another format to try."""
        self.name = source.name
        self._lock = threading.Lock()
        # The h5py file, once something has needed it.
        self._file: Any = None
        self._indexed: dict[str, list[int]] | None = None
        self._starts: dict[str, int] = {}
        self._records_checksum: int | None = None
        with contextlib.ExitStack() as resources:
            if not isinstance(source, RawFile):
                opened = resources.enter_context(contextlib.closing(source.open()))
                source = RawFile(source.name, opened)
            self.reader, self._stream = source.reader, source.pages
            self.size = self.reader.size
            self._check_signature(source.head)
            self._resources = resources
            with self._part("the HDF5 header"):
                self._seal = seal.read(source)
            if self._seal is None:
                self._with_h5py("the HDF5 header", self._open)
            else:
                self._open()
            self._resources = resources.pop_all()

    def _with_h5py(self, part: str, action: Callable[[], Result]) -> Result:
        def attempt() -> Result:
            if self._file is None:
                self._open_with_h5py()
            with self._part(part):
                return action()

        if self._file is None and self._seal is not None and not self._has_own_records():
            self._raise_for({"the HDF5 structure": "its checksum does not match"})
        with self._lock:
            return self._stream.fetching(attempt)

    def _open_with_h5py(self) -> None:
        with contextlib.ExitStack() as opened:
            with self._part("the HDF5 header"):
                file = opened.enter_context(h5py.File(self._stream, "r"))
                self._find_root(file.id)
            self._resources.push(opened.pop_all())
            self._file = file

    def _number(self, name: str) -> int:
        if self._seal is not None and name == layout.VERSION_ATTRIBUTE:
            return self._seal.version
        if self._seal is not None and name == layout.MANIFEST_CHECKSUM_ATTRIBUTE:
            return self._seal.manifest_checksum
        return super()._number(name)

    def _read_whole(self, name: str) -> memoryview:
        if (sealed := self._seal) is None:
            return super()._read_whole(name)
        if name == layout.MANIFEST:
            start, nbytes = sealed.manifest_offset, sealed.manifest_bytes
        elif name == layout.INDEX:
            start, nbytes = sealed.index_offset, 8 * index.length(self.manifest)
        else:
            start, nbytes = sealed.checksums_offset, sealed.end - sealed.checksums_offset
        limits.refuse(self.name, f"the {name}", limits.excess_of_size(nbytes))
        return self._read_span(name, start, nbytes)

    def stock_view(self) -> StockSupport:
        self._require_open()
        return self._with_h5py(VIEW, super().stock_view)

    def stock_configs(self) -> StockConfigs:
        return self._with_h5py(VIEW, super().stock_configs)

    def has_edited_view(self) -> bool:
        return self._seal is None and not self._index() and super().has_edited_view()

    def close(self) -> None:
        super().close()
        # First, so that other threads stop reading.
        self.reader.close()
        with busy.flag():
            self._resources.close()

    def view(self) -> StockView | None:
        self._fetch_records()
        return self._with_h5py(VIEW, super().view)

    @property
    def is_remote(self) -> bool:
        return self.reader.read_policy.is_remote or self.bases.is_remote

    def found_whole(self) -> dict[tuple[str, Shape | None], Any]:
        version = getattr(self.reader, "version", None)
        return {} if version is None else _found_whole(version, self.identity)

    def _raise_for(self, damage: dict[str, str]) -> None:
        if damage:
            self.found_whole().clear()
        super()._raise_for(damage)

    def _read_stored(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        infos = self.manifest.tensors
        is_worth_it = self._seal or len(wanted) >= _MANY_TENSORS or self.manifest.chunks
        indexed = self._index() if is_worth_it else self._indexed or {}
        # Located first: that proves the file holds the bytes before memory is taken for them.
        offsets = [indexed.get(path) or self._locate(path) for path, _ in wanted]
        reading = BlockReader(self.reader, self.name)
        raw = [
            reading.want(infos[path], box, self._blocks(path, found, box))
            for (path, box), found in zip(wanted, offsets, strict=True)
        ]
        reading.run()
        self._raise_for(reading.damage)
        return [
            layout.from_bytes(data, regions.info_of(region, infos))
            for region, data in zip(wanted, raw, strict=True)
        ]

    def _blocks(self, path: str, offsets: list[int], box: Box | None = None) -> Iterator[Block]:
        """A tensor's blocks. With `box`, those of its chunks that lie outside are left out."""
        info, shape = self.manifest.tensors[path], self.manifest.chunks.get(path)
        nbytes = layout.pieces(info, shape)[1]
        chunks: Iterable[tuple[int, Box | None]] = [(0, None)]
        if shape is not None:
            chunks = regions.chunks_in(box or regions.whole(info.shape), info.shape, shape)
        for number, chunk in chunks:
            first = self._block_spans[path].start + number * layout.block_count(nbytes)
            for n, start in enumerate(range(0, nbytes, layout.BLOCK_BYTES), first):
                size = min(layout.BLOCK_BYTES, nbytes - start)
                yield Block(path, chunk, start, offsets[number] + start, size, self._checksums[n])

    def pieces(self, path: str) -> Iterator[NDArray[Any]]:
        manifest, info = self.manifest, self.manifest.tensors[path]
        if info.dtype == dtypes.STRING or path in manifest.chunks or path in manifest.references:
            yield from super().pieces(path)
            return
        self._require_open()
        blocks = self._blocks(path, self._index().get(path) or self._locate(path))
        count = PIECE_ELEMENTS * dtypes.ITEM_BYTES[info.dtype] // layout.BLOCK_BYTES
        as_bytes = TensorInfo("uint8", (info.nbytes,), info.nbytes)
        while batch := list(itertools.islice(blocks, count)):
            reading = BlockReader(self.reader, self.name)
            span = batch[0].start, batch[-1].start + batch[-1].size
            raw = reading.want(as_bytes, (span,), batch)
            reading.run()
            self._raise_for(reading.damage)
            yield raw.view(dtypes.NUMERIC[info.dtype])

    def verify(self) -> None:
        reading = BlockReader(self.reader, self.name)
        damage = reading.damage
        try:
            indexed = self._index()
            self._fetch_records()
        except CorruptError:
            indexed, damage["the index"] = {}, "its checksum does not match"
        if self._seal is not None and (damage or not self._has_own_records()):
            self._raise_for(damage or {"the HDF5 structure": "its checksum does not match"})
        for path in self.manifest.stored():
            try:
                offsets = self._locate(path)
            except CorruptError:
                damage[path] = "its HDF5 record is damaged"
                continue
            reading.check(self._blocks(path, offsets))
            if indexed.get(path, offsets) != offsets:
                damage[path] = "its HDF5 record and the index disagree"
        reading.run("Checking")
        try:
            self.view()
        except CorruptError:
            damage[VIEW] = "its model_config or its names are edited or damaged"
        self._raise_for(damage)
        self._with_h5py("the HDF5 structure", self._verify_structure)
        self._verify_references()

    def _fetch_records(self) -> None:
        """Fetch all that is not a tensor, in few requests."""
        spans = [
            span for path, offsets in self._index().items() for span in self._spans(path, offsets)
        ]
        if spans and self.size - sum(stop - at for at, stop in spans) <= _INDEXED_RECORDS_LIMIT:
            self._stream.fetch_all_but(spans)

    def _spans(self, path: str, offsets: list[int]) -> list[tuple[int, int]]:
        nbytes = layout.pieces(self.manifest.tensors[path], self.manifest.chunks.get(path))[1]
        return [(offset, offset + nbytes) for offset in offsets] if nbytes else []

    def _index(self) -> dict[str, list[int]]:
        """The offsets by path. Empty if another tool has changed HDF5's records."""
        if self._indexed is None and self._seal is None:
            self._indexed = self._with_h5py("the index", self._read_index_if_valid)
        elif self._indexed is None:
            with self._lock, self._part("the index"):
                self._indexed = self._read_index()
        return self._indexed

    def _read_index(self) -> dict[str, list[int]]:
        offsets, self._records_checksum = index.decode(
            self._read_whole(layout.INDEX), self.manifest
        )
        # Without a seal, the offsets of a file that was repacked may lie anywhere.
        if self._seal is not None or self._records_match():
            for path, starts in offsets.items():
                self._require_inside(path, starts)
            return offsets
        return {}

    def _read_index_if_valid(self) -> dict[str, list[int]]:
        has_index = self._root.links.exists(layout.INDEX.encode())
        is_near = self._starts[layout.MANIFEST] <= _INDEXED_RECORDS_LIMIT
        return self._read_index() if has_index and is_near else {}

    def _records_match(self) -> bool:
        """Whether HDF5's records, which lie before the manifest, are those that the index is of."""
        records = self._read_span("the records", 0, self._starts[layout.MANIFEST])
        return layout.checksum(records) == self._records_checksum

    def _has_own_records(self) -> bool:
        """The same for a sealed file, whose index can be read without them."""
        self._index()
        with self._lock:
            return self._records_match()

    def _require_inside(self, path: str, offsets: list[int]) -> None:
        if any(stop > self.size for _, stop in self._spans(path, [max(offsets)])):
            raise ValueError("it points past the end of the file")

    def _verify_structure(self) -> None:
        kinds: dict[bytes, int] = {}
        self._file.id.links.visit(lambda name, info: kinds.update({name: info.type}), info=True)
        for name, kind in kinds.items():
            if kind != h5l.TYPE_HARD:
                raise self._refusal(name.decode(errors="replace"), "a soft or external link")

    def _raise_store_failure(self) -> None:
        self._stream.raise_failure()

    def _check_unchanged(self) -> None:
        self.reader.check_unchanged()

    def _check_signature(self, head: bytes) -> None:
        if self.size == 0:
            raise CorruptError(f"{self.name} is empty. {ADVICE}", ["the HDF5 header"])
        head = head.ljust(HEAD_BYTES, b"\0")
        if not head.startswith(HDF5_SIGNATURE[: self.size]):
            raise no_signature_error(self.name)
        # An edit that leaves the end where it was cuts just the footer off.
        expected = declared_size(head) or HEAD_BYTES
        if self.size < expected and self.size != hdf5_end(head):
            self._check_unchanged()
            raise CorruptError(
                f"{self.name} is truncated, or its header is damaged: it has {self.size:,} bytes "
                f"of {expected:,}. {ADVICE}",
                ["the end of the file"],
            )

    def _read_dataset(self, dataset: Any, name: str) -> memoryview:
        return self._read_span(name, *self._extent(dataset, name))

    def _read_span(self, name: str, start: int, nbytes: int) -> memoryview:
        if start + nbytes > self.size:
            raise ValueError("it lies past the end of the file")
        self._starts[name] = start
        self._stream.read_at(start, buffer := memoryview(bytearray(nbytes)))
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

    def _locate(self, path: str) -> list[int]:
        """The offset of a tensor, or of each of its chunks, as HDF5's records give them."""
        info, chunk = self.manifest.tensors[path], self.manifest.chunks.get(path)

        def locate() -> list[int]:
            dataset = self._dataset(path)
            if chunk is None:
                offset, nbytes = self._extent(dataset, path)
                if nbytes != info.nbytes:
                    raise ValueError("its size is not what the manifest says")
                return [offset]
            self._require_plain(dataset, path, chunk)
            found: dict[Shape, int] = {}
            dataset.chunk_iter(lambda c: found.update({c.chunk_offset: c.byte_offset}))
            boxes = regions.chunks_in(regions.whole(info.shape), info.shape, chunk)
            offsets = [found[tuple(start for start, _ in box)] for _, box in boxes]
            self._require_inside(path, offsets)
            return offsets

        return self._with_h5py(path, locate)
