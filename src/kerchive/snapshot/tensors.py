"""Snapshots whose tensors are in memory."""

import dataclasses
from collections.abc import Container, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kerchive.snapshot import Snapshot, dtypes
from kerchive.snapshot.manifest import FORMAT_VERSION, Manifest, State, TensorInfo, WriterInfo


class InMemoryTensors:
    """The `Tensors` of arrays that are in memory."""

    def __init__(self, arrays: dict[str, NDArray[Any]]) -> None:
        self._arrays = arrays

    def read(self, paths: Sequence[str]) -> list[NDArray[Any]]:
        return [np.asarray(self._arrays[path], order="C") for path in paths]


def info_of(array: NDArray[Any]) -> TensorInfo:
    if array.dtype == object:
        return TensorInfo(dtypes.STRING, array.shape, dtypes.string_bytes(array))
    return TensorInfo(array.dtype.name, array.shape, array.nbytes)


def snapshot(
    name: str, writer: WriterInfo, arrays: dict[str, NDArray[Any]], state: State | None = None
) -> Snapshot:
    """A snapshot of these arrays, with no architecture."""
    infos = {path: info_of(array) for path, array in arrays.items()}
    manifest = Manifest(FORMAT_VERSION, writer, "model", infos, state or State())
    return Snapshot(manifest, InMemoryTensors(arrays), name)


def numeric_subset(whole: Snapshot, paths: Container[str]) -> Snapshot:
    """A snapshot that lists only those of the tensors at `paths` that are not text."""
    infos = whole.manifest.tensors
    kept = {p: info for p, info in infos.items() if p in paths and info.dtype != dtypes.STRING}
    return dataclasses.replace(
        whole, manifest=msgspec.structs.replace(whole.manifest, tensors=kept)
    )
