"""What a target or a source stands for: a file on some store, or a group in an open HDF5 file."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import IO, Any, TypeAlias

import h5py

from kerchive import stores
from kerchive.api.reports import Saved
from kerchive.archive import ArchiveFile, Contents, Outgoing, embedded
from kerchive.errors import UsageError, printable
from kerchive.snapshot import Snapshot
from kerchive.stores import progress, secrets

Place: TypeAlias = "str | os.PathLike[str] | IO[bytes] | h5py.Group | Saved"
Options: TypeAlias = Mapping[str, Any] | None

# Other tools go by these endings, and would misread a kerchive file that had one.
OTHER_FORMATS = (".keras", ".weights.h5", ".safetensors")


def check_format(format: str | None, name: str) -> None:
    if format not in (None, "kerchive"):
        raise UsageError(f'This release writes only format="kerchive", not {printable(format)!r}.')
    if format is None and (ending := next(filter(name.lower().endswith, OTHER_FORMATS), None)):
        raise UsageError(
            f"The ending {ending} stands for another format, which this release does not write. "
            'End the name in .h5, or pass format="kerchive" to use it all the same.'
        )


def has_path(place: Place) -> bool:
    return isinstance(place, str | os.PathLike)


def text_of(place: Any) -> str:
    """A path object for the cloud would give a local cache as its __fspath__."""
    return str(place) if hasattr(place, "joinpath") else os.fsdecode(place)


def label(place: Place) -> str:
    """A name that is the same on every worker that was given the same place."""
    if isinstance(place, Saved):
        place = place.url
    return secrets.public_name(text_of(place)) if has_path(place) else "an open file"


class Folder:
    """Its store is reached when it is first needed, which on most workers is never."""

    def __init__(self, url: Any, storage_options: Options) -> None:
        if not has_path(url):
            raise UsageError(f"Expected a folder's path or URL, but got a {type(url).__name__}.")
        self.url = url
        self.options = storage_options
        self.name = label(url)

    @functools.cached_property
    def at(self) -> stores.Address:
        return stores.address(self.url, self.options)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "at"}


def _is_group(place: Place, storage_options: Options) -> bool:
    if isinstance(place, h5py.Group) and storage_options:
        raise UsageError("An open HDF5 file takes no storage_options. Leave them out.")
    return isinstance(place, h5py.Group)


def opened(source: Place, storage_options: Options) -> Contents:
    if isinstance(source, Saved):
        return opened(source.url, storage_options or source.storage_options)
    if _is_group(source, storage_options):
        return embedded.EmbeddedArchive(source)
    return ArchiveFile(stores.locate(source, storage_options))


class Destination:
    def __init__(
        self, target: Place, storage_options: Options, location: stores.Location | None = None
    ) -> None:
        self._target = target
        self.is_group = _is_group(target, storage_options)
        self._location = location
        if location is None and not self.is_group:
            self._location = stores.locate(target, storage_options)
        self.name = embedded.name_of(target) if self._location is None else self._location.name

    def write(
        self,
        snapshot: Snapshot,
        *,
        overwrite: bool,
        durable: bool,
        quiet: bool,
        on_progress: Callable[[], None],
    ) -> int:
        """Returns the size of what was written."""
        if self._location is None:
            return embedded.write(snapshot, self._target, overwrite=overwrite, durable=durable)
        outgoing = Outgoing(snapshot)
        with (
            progress.bar(f"Saving {self.name}", outgoing.size, quiet=quiet) as advance,
            self._location.publish(outgoing.size, overwrite=overwrite, durable=durable) as sink,
        ):

            def count(nbytes: int) -> None:
                advance(nbytes)
                on_progress()

            outgoing.write(sink, count)
        return outgoing.size
