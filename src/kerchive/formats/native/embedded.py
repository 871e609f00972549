"""An archive inside an HDF5 file that the user has open, read and written through h5py."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from h5py import h5d, h5s
from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.errors import CorruptError, KerchiveError, StoreError, UsageError
from kerchive.formats.native import layout, stock_view
from kerchive.formats.native.datasets import DatasetFactory
from kerchive.formats.native.file import NativeFile
from kerchive.formats.native.writer import blocks, encoded
from kerchive.snapshot import Snapshot, StockView, buffers, part_of, regions
from kerchive.snapshot.regions import Region, Shape
from kerchive.stores.base import exists_error
from kerchive.stores.local import sync_if_supported

_UNFINISHED = f".{layout.GROUP}-unfinished"


class Group:
    """A group, or a whole file, that the user has open in h5py."""

    def __init__(self, group: Any, storage_options: Mapping[str, Any] | None) -> None:
        if storage_options:
            raise UsageError("An open HDF5 file takes no storage_options. Leave them out.")
        if not group:
            raise UsageError("The h5py file is closed. Use it inside its `with` block.")
        self.group = group
        self.name = f"the group {printable(group.name)} of {printable(group.file.filename)}"


class EmbeddedArchive(NativeFile):
    """A native archive in a `Group`."""

    def __init__(self, source: Group) -> None:
        self.name = source.name
        # The bound that the manifest is checked against.
        self.size = source.group.file.id.get_filesize()
        self._find_root(source.group.id)
        self._open()
        self.size = self.manifest.tensor_bytes()

    def _require_open(self) -> None:
        self._is_closed |= not self._root.valid
        super()._require_open()

    def _read_dataset(self, dataset: Any, name: str) -> memoryview:
        return self._raw(dataset, name).data

    def _raw(self, dataset: Any, name: str, chunk: Shape | None = None) -> NDArray[np.uint8]:
        self._require_plain(dataset, name, chunk)
        kind, stored = dataset.get_type(), dataset.get_storage_size()
        # HDF5 fills as many bytes as the type and the shape say, whatever the buffer holds.
        nbytes = kind.get_size() * dataset.get_space().get_simple_extent_npoints()
        if (stored < nbytes if chunk else stored != nbytes) or dataset.dtype.hasobject:
            raise ValueError("its size is not what its shape and type say")
        raw = buffers.aligned(nbytes)
        if nbytes:
            dataset.read(h5s.ALL, h5s.ALL, raw, kind)
        return raw

    def _checked(self, path: str) -> NDArray[Any]:
        info, expected = self.manifest.tensors[path], self.checksums(path)
        with self._part(path):
            raw = self._raw(self._dataset(path), path, expected.chunk)
            if len(raw) != info.nbytes:
                raise ValueError("its size is not what the manifest says")
        stored = layout.from_bytes(raw, info) if expected.chunk else raw
        if layout.checksums(stored, expected.chunk) != expected:
            self._raise_for({path: "a checksum does not match"})
        return layout.from_bytes(raw, info)

    def _read_stored(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        return [part_of(self._checked(path), box) for path, box in wanted]

    def verify(self) -> None:
        damage = {}
        for path in self.manifest.stored():
            try:
                self._checked(path)
            except CorruptError:
                damage[path] = "its record or its checksum does not match"
        self._raise_for(damage)
        self._verify_references()


def write(snapshot: Snapshot, target: Group, *, overwrite: bool, durable: bool) -> int:
    """Write beside what the group holds, and swap at the end. Returns the bytes stored."""
    group, name = target.group, target.name
    if group.file.mode == "r":
        raise UsageError(f'Cannot write to {name}. Open the file with mode "a" or "r+".')
    old = group.get(layout.GROUP)
    if old is not None and layout.VERSION_ATTRIBUTE not in old.attrs:
        raise UsageError(f'{name} has a "{layout.GROUP}" of its own. Save into another group.')
    if old is not None and not overwrite:
        raise exists_error(f"An archive in {name}")
    try:
        _unlink(group, _UNFINISHED)
        nbytes = _write_unfinished(snapshot, group)
        group.file.flush()
        if old is not None and layout.VIEW_CHECKSUM_ATTRIBUTE in old.attrs:
            _remove_view(group)
        _unlink(group, layout.GROUP)
        group.move(_UNFINISHED, layout.GROUP)
        if snapshot.stock_view is not None:
            _add_view(snapshot.stock_view, group)
        group.file.flush()
        if durable and group.file.driver == "sec2" and os.name == "posix":
            sync_if_supported(group.file.id.get_vfd_handle())
    except BaseException as error:
        with contextlib.suppress(Exception):
            if old is None or layout.GROUP in group:
                _unlink(group, _UNFINISHED)
            else:  # The old archive has gone, and the new one is complete.
                group.move(_UNFINISHED, layout.GROUP)
        if isinstance(error, OSError) and not isinstance(error, KerchiveError):
            raise StoreError(f"Could not write to {name}: {printable(error, 300)}.") from error
        raise
    return nbytes


def _unlink(group: Any, name: str) -> None:
    if name in group:
        del group[name]


def has_stock_view(target: Group) -> bool:
    """Whether the archive that was just written has a stock view."""
    return layout.VIEW_CHECKSUM_ATTRIBUTE in target.group[layout.GROUP].attrs


def _add_view(view: StockView, group: Any) -> None:
    """Write the stock view, unless the group has one of its names already."""
    tensors = group[layout.GROUP][layout.TENSORS]
    root = stock_view.tree(view, tensors.__getitem__)
    if any(name in group for name in root.members) or root.attributes.keys() & group.attrs.keys():
        return
    made: dict[stock_view.Tree, Any] = {}

    def fill(target: Any, tree: stock_view.Tree) -> Any:
        target.attrs.update(tree.attributes)
        for name, member in tree.members.items():
            if isinstance(member, stock_view.Tree) and member not in made:
                made[member] = fill(target.create_group(name), member)
            else:
                target[name] = made.get(member, member)
        return target

    # First, so that the next save removes whatever a failure leaves of the view.
    group[layout.GROUP].attrs.update(stock_view.own_attributes(view))
    fill(group, root)


def _remove_view(group: Any) -> None:
    """Remove an earlier archive's view, in which stock Keras would go on finding old weights."""
    if (weights := group.get(stock_view.WEIGHTS)) is not None:
        for name in [name for name in weights if group.get(name) == weights[name]]:
            del group[name]
    for name in stock_view.WEIGHTS, stock_view.OPTIMIZER:
        _unlink(group, name)
    for name in [name for name in group.attrs if stock_view.ROOT_ATTRIBUTES.fullmatch(name)]:
        del group.attrs[name]


def _write_unfinished(snapshot: Snapshot, group: Any) -> int:
    manifest, tensors = encoded(snapshot.manifest), snapshot.manifest.tensors
    datasets = DatasetFactory()
    root = datasets.root(group.id, _UNFINISHED, snapshot.manifest.format_version, manifest)
    _fill(datasets.create(root, layout.MANIFEST, "uint8", (len(manifest),)), manifest)
    top = datasets.group(root, layout.TENSORS)
    filled = [path for path, _ in datasets.tensors(top, tensors) if tensors[path].nbytes]
    checksums = []
    for path, start, data in blocks(snapshot, filled):
        copy = bytes(data)
        _fill_block(h5d.open(top, path.encode()), start, copy)
        checksums.append(layout.checksum(copy))
    checksums.append(layout.seal(np.array(checksums, "<u8").tobytes(), layout.checksum(manifest)))
    table = datasets.create(root, layout.CHECKSUMS, "uint64", (len(checksums),))
    _fill(table, np.array(checksums, "<u8").tobytes())
    return len(manifest) + sum(info.nbytes for info in tensors.values())


def _fill(dataset: Any, data: memoryview | bytes) -> None:
    dataset.write(h5s.ALL, h5s.ALL, np.frombuffer(data, np.uint8), dataset.get_type())


def _fill_block(dataset: Any, offset: int, data: bytes) -> None:
    """Write a block, which may begin and end within a row, as a union of hyperslabs."""
    kind, space = dataset.get_type(), dataset.get_space()
    start, count = offset // kind.get_size(), len(data) // kind.get_size()
    if count < space.get_simple_extent_npoints():
        space.select_none()
        for _, box in regions.boxes_of_run(regions.whole(space.shape), start, start + count):
            corner = tuple(first for first, _ in box)
            space.select_hyperslab(corner, regions.shape_of(box), op=h5s.SELECT_OR)
    dataset.write(h5s.create_simple((count,)), space, np.frombuffer(data, np.uint8), kind)
