"""What a target or a source stands for: a file on some store, or a group in an open HDF5 file."""

import os
from collections.abc import Mapping
from typing import IO, Any, TypeAlias

import h5py

from kerchive import stores
from kerchive.archive import ArchiveFile, Contents, Outgoing, embedded
from kerchive.errors import UsageError
from kerchive.snapshot import Snapshot
from kerchive.stores import progress

Place: TypeAlias = "str | os.PathLike[str] | IO[bytes] | h5py.Group"
Options: TypeAlias = Mapping[str, Any] | None


def _is_group(place: Place, storage_options: Options) -> bool:
    if isinstance(place, h5py.Group) and storage_options:
        raise UsageError("An open HDF5 file takes no storage_options. Leave them out.")
    return isinstance(place, h5py.Group)


def opened(source: Place, storage_options: Options) -> Contents:
    if _is_group(source, storage_options):
        return embedded.EmbeddedArchive(source)
    return ArchiveFile(stores.locate(source, storage_options))


class Destination:
    def __init__(self, target: Place, storage_options: Options) -> None:
        self._target = target
        self.is_group = _is_group(target, storage_options)
        self._location = None if self.is_group else stores.locate(target, storage_options)
        self.name = embedded.name_of(target) if self._location is None else self._location.name

    def write(self, snapshot: Snapshot, *, overwrite: bool, durable: bool) -> int:
        """Returns the size of what was written."""
        if self._location is None:
            return embedded.write(snapshot, self._target, overwrite=overwrite, durable=durable)
        outgoing = Outgoing(snapshot)
        with (
            progress.bar(f"Saving {self.name}", outgoing.size) as advance,
            self._location.publish(outgoing.size, overwrite=overwrite, durable=durable) as sink,
        ):
            outgoing.write(sink, advance)
        return outgoing.size
