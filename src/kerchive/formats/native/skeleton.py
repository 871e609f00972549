"""Lay a file out in memory, with a hole where each dataset's bytes belong.

h5py never touches the real file: it can crash on a full disk, and its global lock would stall
every other HDF5 reader in the process for as long as the write takes.
"""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5f, h5o, h5p, h5s

from kerchive.formats.native import hdf5_records, index, layout, stock_view
from kerchive.formats.native.datasets import DatasetFactory
from kerchive.formats.native.partition import Partition, Sharing
from kerchive.formats.native.sparse_file import ELEMENT_BYTES, SparseFile
from kerchive.snapshot import Snapshot, buffers

# An open dataset takes 14 kB, so any further ones are closed, and opened again to be placed.
_OPEN_DATASETS = 800
# HDF5 counts its cached records by their size in the file. In memory they take thirty times that.
_CACHE_BYTES = 128 << 10


@dataclass(frozen=True)
class Skeleton:
    """A file without its datasets' bytes, and where those belong."""

    image: SparseFile
    manifest_offset: int
    index_offset: int
    # One for each chunk of a tensor that has chunks. Empty tensors have no bytes, and so none.
    tensor_offsets: dict[str, list[int]]
    checksums_offset: int
    # Who writes what, if several workers do.
    partition: Partition | None


# All that the latest layout depends on, and that layout. A run saves the same one again and again.
_latest: tuple[object, Skeleton | None] = None, None


def lay_out(snapshot: Snapshot, manifest: bytes, blocks: int, sharing: Sharing | None) -> Skeleton:
    """The skeleton for a snapshot of so many blocks. It is the last one again, if that fits."""
    global _latest
    described = snapshot.manifest
    tensors = list(described.stored().items()), blocks
    key = len(manifest), described.format_version, tensors, snapshot.stock_view, sharing
    latest_key, skeleton = _latest
    if skeleton is None or latest_key != key:
        skeleton = _afresh(snapshot, manifest, sharing)
        _latest = key, skeleton
        return skeleton
    image = skeleton.image.copy()
    with h5py.File(image, "r+") as file:
        checksum = np.uint64(layout.checksum(manifest))
        file[layout.GROUP].attrs.modify(layout.MANIFEST_CHECKSUM_ATTRIBUTE, checksum)
    hdf5_records.clear_times(image)
    return dataclasses.replace(skeleton, image=image)


def _afresh(snapshot: Snapshot, manifest: bytes, sharing: Sharing | None) -> Skeleton:
    image = SparseFile()
    access = h5p.create(h5p.FILE_ACCESS)
    access.set_fileobj_driver(h5py.h5fd.fileobj_driver, image)
    # From this version on, HDF5 checksums its own records.
    access.set_libver_bounds(h5f.LIBVER_V110, h5f.LIBVER_V110)
    access.set_alignment(1, buffers.ALIGNMENT)
    # Nothing is gained by buffering the one element that each dataset is given.
    access.set_sieve_buf_size(0)
    cache = access.get_mdc_config()
    cache.set_initial_size = True
    cache.min_size = cache.initial_size = cache.max_size = _CACHE_BYTES
    access.set_mdc_config(cache)
    creation = h5p.create(h5p.FILE_CREATE)
    # Or HDF5 searches every gap that alignment has left for each new dataset: quadratic time.
    creation.set_file_space_strategy(h5f.FSPACE_STRATEGY_FSM_AGGR, False, buffers.ALIGNMENT)
    creation.set_obj_track_times(False)
    name = f"kerchive-skeleton-{id(image)}".encode()
    with h5py.File(h5f.create(name, h5f.ACC_TRUNC, fcpl=creation, fapl=access)) as file:
        skeleton, chunk_lists = _populate(file, image, snapshot, manifest, sharing)
    for path, (header, at) in chunk_lists.items():
        hdf5_records.list_chunks(image, header, at, np.array(skeleton.tensor_offsets[path]))
    hdf5_records.clear_times(image)
    return skeleton


def _populate(
    file: Any, image: SparseFile, snapshot: Snapshot, manifest: bytes, sharing: Sharing | None
) -> tuple[Skeleton, dict[str, tuple[int, int]]]:
    """Create every group and dataset, and have HDF5 place them.

    It also returns, for each dataset with chunks, its header's address and the room for their list.
    """
    datasets, described = DatasetFactory(), snapshot.manifest
    root = datasets.root(file.id, layout.GROUP, described.format_version, manifest)
    tensors, chunks = described.stored(), described.chunks
    text = datasets.create(root, layout.MANIFEST, "uint8", (len(manifest),))
    offsets = datasets.create(root, layout.INDEX, "uint64", (index.length(described),))
    table = datasets.create(
        root, layout.CHECKSUMS, "uint64", (layout.block_spans(described)[1] + 1,)
    )
    top = datasets.group(root, layout.TENSORS)
    created = (pair for pair in datasets.tensors(top, tensors, chunks) if tensors[pair[0]].nbytes)
    still_open = dict(itertools.islice(created, _OPEN_DATASETS))
    filled = [*still_open, *(path for path, _ in created)]
    if snapshot.stock_view is not None:
        view_checksum = stock_view.add(file.id, snapshot.stock_view, top, datasets.group)
        h5py.Group(root).attrs[layout.VIEW_CHECKSUM_ATTRIBUTE] = np.uint64(view_checksum)
    chunked = [path for path in filled if path in chunks]
    whole = [path for path in filled if path not in chunks]

    # Some records get their place only when they leave the cache, which would be among the tensors.
    file.flush()
    # Only now, so that HDF5's records sit together at the start. It makes room on a first write.
    one, element = h5s.create(h5s.SCALAR), np.zeros(ELEMENT_BYTES, np.uint8)
    corners: dict[tuple[int, ...], Any] = {}
    # Datasets with no name, whose room HDF5 does not use again while they are open.
    fillers: list[Any] = []

    def place(dataset: Any, dtype: str, shape: tuple[int, ...]) -> int:
        if shape not in corners:
            corners[shape] = space = dataset.get_space()
            if shape:
                space.select_hyperslab((0,) * len(shape), (1,) * len(shape))
        dataset.write(one, corners[shape], element, layout.hdf5_type(dtype))
        return int(dataset.get_offset())

    def place_tensor(path: str) -> int:
        info = tensors[path]
        dataset = still_open.pop(path, None) or h5d.open(top, path.encode())
        return place(dataset, info.dtype, layout.dataset_shape(info))

    def reserve(filler: Any, nbytes: int) -> int:
        return place(filler, "uint8", (nbytes,))

    chunk_lists = {}
    if chunked:
        counts = (layout.pieces(tensors[path], chunks[path])[0] for path in chunked)
        starts = [0, *itertools.accumulate(map(hdf5_records.chunk_list_bytes, counts))]
        fillers = [datasets.create(root, None, "uint8", (n,)) for n in (1, starts[-1])]
        first = reserve(fillers[-1], starts[-1])
        headers = (h5o.get_info(h5d.open(top, path.encode())).addr for path in chunked)
        chunk_lists = {p: (h, first + n) for p, h, n in zip(chunked, headers, starts, strict=False)}
    head = place(text, "uint8", text.shape), place(offsets, "uint64", offsets.shape)
    if sharing is not None:
        # What the chief alone has goes first, to be in the range that it writes.
        whole.sort(key=sharing.common.__contains__)
    placed = {path: [place_tensor(path)] for path in whole}

    partition = None
    if sharing is not None:
        own = (placed[p][0] + tensors[p].nbytes for p in whole if p not in sharing.common)
        chiefs_end = max([head[1] + 8 * offsets.shape[0], *own])
        end = max([chiefs_end, *(placed[path][0] + tensors[path].nbytes for path in whole)])
        partition = sharing.partition(tensors, chiefs_end, end + -end % buffers.ALIGNMENT)
        placed |= partition.chunk_offsets(sharing.tilings, tensors)
        if chunked:
            # The header of this filler takes the room of one that was made with the other records.
            fillers.pop(0).close()
            span = partition.chunk_span
            fillers.append(datasets.create(root, None, "uint8", (len(span),)))
            if reserve(fillers[-1], len(span)) != span.start:
                raise AssertionError("HDF5 has left no room for the chunks")
    # Last, so that a stream reaches it once every block has been hashed.
    return Skeleton(
        image, *head, placed, place(table, "uint64", table.shape), partition
    ), chunk_lists
