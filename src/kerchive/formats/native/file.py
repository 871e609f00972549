"""What every native file shares, wherever its bytes come from: the manifest, and its checks."""

import contextlib
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from h5py import h5a, h5d, h5l, h5o
from numpy.typing import NDArray

from kerchive import busy, migrations
from kerchive.display import printable, table
from kerchive.errors import (
    CorruptError,
    ForeignError,
    FormatError,
    FormatWarning,
    KerchiveError,
    UsageError,
    VersionError,
)
from kerchive.formats.base import NATIVE, ModelFile, StockConfigs
from kerchive.formats.native import layout, stock_view
from kerchive.formats.native.bases import Bases
from kerchive.formats.native.layout import Checksums
from kerchive.snapshot import Snapshot, StockView, limits
from kerchive.snapshot.manifest import FORMAT_VERSION, Manifest, StockSupport
from kerchive.snapshot.regions import Region, Shape

ADVICE = "Use another copy of the file, or an earlier save."
# What errors call the part that stock Keras reads.
VIEW = "the stock view"
_EDITED = (
    "{} has been edited: its model_config, or another part that stock Keras reads, is not what "
    "kerchive wrote. kerchive goes by its own record of the model, so the edit has no effect here. "
    'To load the edited model, delete the group "kerchive" from a copy of the file, with h5py.'
)


class NativeFile(ModelFile):
    """An open archive whose manifest has been checked. Tensors are read on demand."""

    format = NATIVE

    @property
    def identity(self) -> int:
        return self._checksums[-1]

    def _read_whole(self, name: str) -> memoryview:
        """The bytes of one of the datasets beside the tensors."""
        dataset = self._child(self._root, name)
        limits.refuse(self.name, f"the {name}", limits.excess_of_size(dataset.get_storage_size()))
        return self._read_dataset(dataset, name)

    @abstractmethod
    def _read_dataset(self, dataset: Any, name: str) -> memoryview:
        """All the bytes of an HDF5 dataset."""

    def _raise_store_failure(self) -> None:
        """Raise the store's failure, if that is why h5py has failed."""

    def _check_unchanged(self) -> None:
        """Raise `ChangedError` if the file was replaced, which would pass for damage."""

    def _find_root(self, top: Any) -> None:
        """Open our group. `top` is the one that holds it."""
        self._top = top
        self._groups: dict[str, Any] = {}
        with self._part("the HDF5 header"):
            if not top.links.exists(layout.GROUP.encode()):
                raise ForeignError(f"{self.name} is HDF5 that kerchive did not write.")
            self._root = self._child(top, layout.GROUP)

    def _open(self) -> None:
        """Read and check the manifest and the checksums."""
        self._is_closed = False
        self.manifest = self._read_manifest()
        self._block_spans, blocks = layout.block_spans(self.manifest)
        self._checksums = self._read_checksums(blocks)
        self.bases = Bases(self, self.checksums)

    def close(self) -> None:
        self._is_closed = True
        self.bases.close()

    def checksums(self, path: str) -> Checksums:
        blocks = tuple(self._checksums[self._block_spans[path]])
        return Checksums(self.manifest.chunks.get(path), blocks)

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        self._require_open()
        if not (references := self.manifest.references):
            return self._read_stored(wanted)
        own = iter(self._read_stored([r for r in wanted if r.path not in references]))
        others = iter(self.bases.read_regions([r for r in wanted if r.path in references]))
        return [next(others if region.path in references else own) for region in wanted]

    @abstractmethod
    def _read_stored(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        """Regions of the tensors whose bytes are in this file."""

    def _verify_references(self) -> None:
        for _ in self.snapshot().stream(map(Region, self.manifest.references)):
            pass

    def standalone(self) -> Snapshot:
        """The snapshot of a copy that has all its tensors, each in one piece."""
        mark = self.manifest.mark
        manifest = msgspec.structs.replace(
            self.manifest,
            format_version=FORMAT_VERSION,
            mark=mark and msgspec.structs.replace(mark, bases=[]),
            chunks={},
            bases=[],
            references={},
            unwritten_view=None,
        )
        return Snapshot(manifest, self, self.name, self.view())

    def view(self) -> StockView | None:
        """The stock view that a whole copy of the file should have."""
        if not self._has_stock_view():
            return self.manifest.unwritten_view
        with self._part(VIEW):
            datasets = {self._dataset(path): path for path in self.manifest.stored()}
            view = stock_view.read(self._top, self._child, datasets, builds=self._builds())
            if stock_view.checksum(view) != self._number(layout.VIEW_CHECKSUM_ATTRIBUTE):
                raise ValueError("its model_config or one of its names has been changed")
            return view

    def has_edited_view(self) -> bool:
        try:
            self.view()
        except FormatError:
            return True
        return False

    def snapshot(self) -> Snapshot:
        if self.has_edited_view():
            warnings.warn(_EDITED.format(self.name), FormatWarning, stacklevel=1)
        return super().snapshot()

    def _require_open(self) -> None:
        if self._is_closed:
            raise UsageError(f"{self.name} is closed. Read tensors inside the `with` block.")

    def stock_view(self) -> StockSupport:
        if not self._has_stock_view():
            return None
        with self._part(VIEW):
            if not self._top.links.exists(stock_view.WEIGHTS.encode()):
                return None
            has_config = h5a.exists(self._top, stock_view.MODEL_CONFIG.encode())
            return "model" if has_config and self._builds() else "weights"

    def stock_configs(self) -> StockConfigs:
        def parsed(name: str) -> Any:
            text = "".join(stock_view.texts(self._top, name)) or "null"
            return limits.parse_json(text.encode(errors="replace"), self.name, name)

        with self._part(VIEW):
            return StockConfigs(parsed(stock_view.MODEL_CONFIG), parsed(stock_view.TRAINING_CONFIG))

    def _builds(self) -> bool:
        return not h5a.exists(self._root, layout.UNBUILDABLE_ATTRIBUTE.encode())

    def _has_stock_view(self) -> bool:
        self._require_open()
        with self._part(VIEW):
            return bool(h5a.exists(self._root, layout.VIEW_CHECKSUM_ATTRIBUTE.encode()))

    @contextlib.contextmanager
    def _part(self, part: str) -> Iterator[None]:
        """Turn whatever h5py raises into an error that names the part being read."""
        try:
            with busy.flag():
                yield
        except Exception as error:
            self._raise_store_failure()
            if isinstance(error, KerchiveError):
                raise
            self._check_unchanged()
            cause = printable(error.args[0] if error.args else error, 300)
            raise CorruptError(
                f"{self.name} is damaged in {printable(part)}: {cause}. {ADVICE}", [part]
            ) from error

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
            text = self._read_whole(layout.MANIFEST).tobytes()
            self._manifest_checksum = layout.checksum(text)
            if self._manifest_checksum != self._number(layout.MANIFEST_CHECKSUM_ATTRIBUTE):
                raise ValueError("its checksum does not match")
            limits.refuse(self.name, "the manifest", limits.excess(text))
            manifest = msgspec.json.decode(text, type=Manifest)
            self._check_version(manifest.format_version)
            for contradiction in manifest.contradictions():
                raise ValueError(contradiction)
            # Also stops links from making many tensors of one dataset.
            if (declared := sum(i.nbytes for i in manifest.stored().values())) > self.size:
                raise ValueError(f"it declares {declared:,} bytes, in a file of {self.size:,}")
            migrations.upgrade(manifest)
            return manifest

    def _read_checksums(self, blocks: int) -> list[int]:
        with self._part("the checksum table"):
            raw = self._read_whole(layout.CHECKSUMS)
            checksums: list[int] = np.frombuffer(raw, "<u8").tolist()
            if checksums[blocks:] != [layout.seal(raw[:-8], self._manifest_checksum)]:
                raise ValueError("its own checksum does not match")
            return checksums

    def _refusal(self, name: str, what: str) -> FormatError:
        return FormatError(
            f"In {self.name}, {printable(name)} is {what}. kerchive never writes that, and reads "
            f"only plain bytes of the file itself. {ADVICE}"
        )

    def _child(self, group: Any, name: str) -> Any:
        encoded = name.encode()
        if "/" in name or group.links.get_info(encoded).type != h5l.TYPE_HARD:
            raise self._refusal(name, "a soft or external link")
        return h5o.open(group, encoded)

    def _require_plain(self, dataset: Any, name: str, chunk: Shape | None = None) -> None:
        """Refuse a dataset that is not in one piece, or in the chunks that the manifest gives."""
        options = dataset.get_create_plist()
        if options.get_external_count():
            raise self._refusal(name, "stored in an external file")
        if options.get_layout() == h5d.CHUNKED:
            is_plain = options.get_chunk() == chunk and not options.get_nfilters()
        else:
            is_plain = options.get_layout() == h5d.CONTIGUOUS and chunk is None
        if not is_plain:
            raise self._refusal(name, "a virtual, chunked or filtered dataset")

    def _group(self, path: str) -> Any:
        if path not in self._groups:
            parent, _, name = path.rpartition("/")
            self._groups[path] = self._child(self._group(parent) if parent else self._root, name)
        return self._groups[path]

    def _dataset(self, path: str) -> Any:
        parent, _, name = f"{layout.TENSORS}/{path}".rpartition("/")
        return self._child(self._group(parent), name)

    def _raise_for(self, damage: dict[str, str]) -> None:
        if damage:
            self._check_unchanged()
            damage = dict(sorted(damage.items()))
            raise CorruptError(f"{self.name} is damaged:\n{table(damage)}\n{ADVICE}", list(damage))
