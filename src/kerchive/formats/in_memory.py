"""The `ModelFile` of another tool's format: arrays by name, which may not have been read yet."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash
from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.errors import FormatError
from kerchive.formats.base import ModelFile
from kerchive.formats.native import layout
from kerchive.snapshot import dtypes, paths, tensors
from kerchive.snapshot.manifest import State, WriterInfo
from kerchive.snapshot.regions import Region
from kerchive.snapshot.tensors import AnyArray, LazyArray
from kerchive.stores import Reader

_UNKNOWN_WRITER = WriterInfo("", "keras3", "3", "", "")


class InMemoryFile(ModelFile):
    """Arrays by name. `restore` takes each name as the path of a weight, such as "dense/kernel"."""

    def __init__(
        self,
        name: str,
        reader: Reader | None,
        format: str,
        arrays: Mapping[str, AnyArray],
        *,
        links: Mapping[str, str] | None = None,
        has_checksums: bool = False,
        writer: WriterInfo = _UNKNOWN_WRITER,
    ) -> None:
        """`reader` is None for a folder. `links` are the manifest's, if the file has kept them."""
        self.name, self.format, self.reader = name, format, reader
        self._arrays = arrays = {
            path: _checked(array, path, name) for path, array in arrays.items()
        }
        if not has_checksums:
            self.unchecked = (f"the values of its tensors, as {format} has no checksums",)
        self._snapshot = tensors.snapshot(name, writer, arrays, State(links=dict(links or {})))
        self.manifest = self._snapshot.manifest
        self.manifest.format_version = 0
        self.size = reader.size if reader else self.manifest.tensor_bytes()

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        return self._snapshot.tensors.read_regions(wanted)

    @property
    def is_remote(self) -> bool:
        return self._snapshot.tensors.is_remote

    def verify(self) -> None:
        for _ in self.snapshot().stream(map(Region, self._arrays)):
            pass

    @functools.cached_property
    def identity(self) -> int:
        digest = xxhash.xxh3_64(repr(self.manifest.tensors).encode())
        for _, array in self.snapshot().stream(map(Region, self._arrays)):
            digest.update(layout.to_bytes(array))
        return digest.intdigest()

    def optimizers(self) -> dict[str, str]:
        if any(path.partition("/")[0] == paths.OPTIMIZER for path in self._arrays):
            return {paths.OPTIMIZER: "unnamed"}
        return {}

    def close(self) -> None:
        if self.reader is not None:
            self.reader.close()


def _checked(array: AnyArray, path: str, name: str) -> AnyArray:
    """An array in this machine's byte order, if a tensor can have its type."""
    if isinstance(array, LazyArray):
        return array
    if array.dtype != object and array.dtype.name not in dtypes.NUMERIC:
        raise FormatError(
            f"In {name}, {printable(path)} is of type {array.dtype}, as no weight is."
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
