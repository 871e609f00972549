"""Snapshots of arrays that are in memory, or that stand for tensors of another source."""

import collections
import dataclasses
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from kerchive.snapshot import Snapshot, Tensors, dtypes, part_of
from kerchive.snapshot.manifest import FORMAT_VERSION, Manifest, State, TensorInfo, WriterInfo
from kerchive.snapshot.regions import Region


class LazyArray:
    """A tensor that has not been read. It has an array's shape and dtype, and NumPy can read it."""

    def __init__(self, source: Tensors, path: str, info: TensorInfo) -> None:
        self.source, self.path, self.info = source, path, info
        self.shape, self.nbytes = info.shape, info.nbytes
        self.ndim, self.size = len(info.shape), math.prod(info.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        is_text = self.info.dtype == dtypes.STRING
        return np.dtype(object) if is_text else dtypes.NUMERIC[self.info.dtype]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.source.read([self.path])[0], dtype)


AnyArray: TypeAlias = NDArray[Any] | LazyArray


class ArrayTensors(Tensors):
    """The `Tensors` of arrays by path. Lazy ones of one source are read together."""

    def __init__(self, arrays: Mapping[str, AnyArray]) -> None:
        self._arrays = arrays

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        found: dict[int, NDArray[Any]] = {}
        unread = collections.defaultdict[Tensors, dict[int, Region]](dict)
        for number, (path, box) in enumerate(wanted):
            if isinstance(array := self._arrays[path], LazyArray):
                unread[array.source][number] = Region(array.path, box)
            else:
                found[number] = part_of(np.asarray(array, order="C"), box)
        for source, parts in unread.items():
            found.update(zip(parts, source.read_regions(list(parts.values())), strict=True))
        return [found[number] for number in range(len(wanted))]

    @property
    def is_remote(self) -> bool:
        sources = {a.source for a in self._arrays.values() if isinstance(a, LazyArray)}
        return any(source.is_remote for source in sources)


def info_of(array: AnyArray) -> TensorInfo:
    if isinstance(array, LazyArray):
        return array.info
    if array.dtype == object:
        return TensorInfo(dtypes.STRING, array.shape, dtypes.string_bytes(array))
    return TensorInfo(array.dtype.name, array.shape, array.nbytes)


def snapshot(
    name: str, writer: WriterInfo, arrays: Mapping[str, AnyArray], state: State | None = None
) -> Snapshot:
    """A snapshot of these arrays, with no architecture."""
    infos = {path: info_of(array) for path, array in arrays.items()}
    manifest = Manifest(FORMAT_VERSION, writer, "model", infos, state or State())
    return Snapshot(manifest, ArrayTensors(arrays), name)


def numeric_subset(whole: Snapshot, paths: Container[str]) -> Snapshot:
    """A snapshot that lists only those of the tensors at `paths` that are not text."""
    infos = whole.manifest.tensors
    kept = {p: info for p, info in infos.items() if p in paths and info.dtype != dtypes.STRING}
    return dataclasses.replace(
        whole, manifest=msgspec.structs.replace(whole.manifest, tensors=kept)
    )
