"""Create the groups and the empty datasets of an archive in a file that h5py has open."""

import functools
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5p, h5s

from kerchive.formats.native import layout
from kerchive.snapshot.manifest import TensorInfo

_OPEN_GROUPS = 256


class DatasetFactory:
    """Creates groups and datasets through h5py's low-level API, which is much faster."""

    def __init__(self) -> None:
        self._options = h5p.create(h5p.DATASET_CREATE)
        self._options.set_alloc_time(h5d.ALLOC_TIME_LATE)
        self._options.set_fill_time(h5d.FILL_TIME_NEVER)
        self._options.set_obj_track_times(False)
        self._links = h5p.create(h5p.LINK_CREATE)
        self._links.set_char_encoding(h5py.h5t.CSET_UTF8)
        self._group_options = h5p.create(h5p.GROUP_CREATE)
        self._group_options.set_obj_track_times(False)
        self._spaces: dict[tuple[int, ...], Any] = {(): h5s.create(h5s.SCALAR)}

    def group(self, parent: Any, name: str) -> Any:
        return h5g.create(parent, name.encode(), lcpl=self._links, gcpl=self._group_options)

    def create(self, parent: Any, name: str, dtype: str, shape: tuple[int, ...]) -> Any:
        """An empty dataset."""
        if shape not in self._spaces:
            self._spaces[shape] = h5s.create_simple(shape)
        kind, space = layout.hdf5_type(dtype), self._spaces[shape]
        dataset = h5d.create(parent, name.encode(), kind, space, self._options, self._links)
        if layout.is_tagged(dtype):
            h5py.Dataset(dataset).attrs[layout.DTYPE_ATTRIBUTE] = np.bytes_(dtype)
        return dataset

    def root(self, parent: Any, name: str, version: int, manifest: bytes) -> Any:
        root = self.group(parent, name)
        attributes = h5py.Group(root).attrs
        attributes[layout.VERSION_ATTRIBUTE] = np.int64(version)
        attributes[layout.MANIFEST_CHECKSUM_ATTRIBUTE] = np.uint64(layout.checksum(manifest))
        return root

    def tensors(self, top: Any, tensors: dict[str, TensorInfo]) -> Iterator[tuple[str, Any]]:
        made: set[str] = set()

        # An open group takes memory, and most are not needed again.
        @functools.lru_cache(_OPEN_GROUPS)
        def group_at(path: str) -> Any:
            if not path:
                return top
            parent, _, name = path.rpartition("/")
            if path in made:
                return h5g.open(group_at(parent), name.encode())
            made.add(path)
            return self.group(group_at(parent), name)

        for path, info in tensors.items():
            parent, _, name = path.rpartition("/")
            shape = layout.dataset_shape(info)
            yield path, self.create(group_at(parent), name, info.dtype, shape)
        # The function refers to itself, so its groups would stay open until a collection.
        group_at.cache_clear()
