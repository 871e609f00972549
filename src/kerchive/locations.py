"""What a target or a source stands for: a file on some store, or a group in an open HDF5 file."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import IO, Any, Protocol, TypeAlias

import h5py

from kerchive import stores
from kerchive.errors import UsageError
from kerchive.formats.keras import file
from kerchive.formats.native import ModelFile, embedded
from kerchive.reports import Saved
from kerchive.snapshot import Snapshot
from kerchive.stores import progress_bar, redaction

PathOrFile: TypeAlias = "str | os.PathLike[str] | IO[bytes] | h5py.Group | Saved"
StorageOptions: TypeAlias = Mapping[str, Any] | None


def has_path(place: PathOrFile) -> bool:
    return isinstance(place, str | os.PathLike)


def text_of(place: Any) -> str:
    """A path object for the cloud would give a local cache as its __fspath__."""
    return str(place) if hasattr(place, "joinpath") else os.fsdecode(place)


def label(place: PathOrFile) -> str:
    """A name that is the same on every worker that was given the same place."""
    if isinstance(place, Saved):
        place = place.url
    return redaction.public_name(text_of(place)) if has_path(place) else "an open file"


class Folder:
    """Its store is reached when it is first needed, which on most workers is never."""

    def __init__(self, url: Any, storage_options: StorageOptions) -> None:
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


def _is_group(place: PathOrFile, storage_options: StorageOptions) -> bool:
    if isinstance(place, h5py.Group) and storage_options:
        raise UsageError("An open HDF5 file takes no storage_options. Leave them out.")
    return isinstance(place, h5py.Group)


def opened(source: PathOrFile, storage_options: StorageOptions) -> ModelFile:
    if isinstance(source, Saved):
        return opened(source.url, storage_options or source.storage_options)
    if _is_group(source, storage_options):
        return embedded.EmbeddedArchive(source)
    location = stores.locate(source, storage_options)
    if not has_path(source):
        return file.contents(location)
    return file.at(
        text_of(source), storage_options or getattr(source, "storage_options", None), location
    )


class Payload(Protocol):
    size: int

    def write(self, sink: stores.Writer, advance: Callable[[int], None]) -> None: ...


class Destination:
    def __init__(
        self,
        target: PathOrFile,
        storage_options: StorageOptions,
        location: stores.Location | None = None,
    ) -> None:
        self._target = target
        self.location = location
        if location is None and not _is_group(target, storage_options):
            self.location = stores.locate(target, storage_options)
        self.name = embedded.name_of(target) if self.location is None else self.location.name

    def embed(self, snapshot: Snapshot, *, overwrite: bool, durable: bool) -> int:
        return embedded.write(snapshot, self._target, overwrite=overwrite, durable=durable)


def send(
    content: Payload,
    location: stores.Location,
    *,
    overwrite: bool,
    durable: bool,
    quiet: bool,
    on_progress: Callable[[], None],
    before_commit: Callable[[], None] = lambda: None,
) -> int:
    with (
        progress_bar.bar(f"Saving {location.name}", content.size, quiet=quiet) as advance,
        location.publish(content.size, overwrite=overwrite, durable=durable) as sink,
    ):

        def count(nbytes: int) -> None:
            advance(nbytes)
            on_progress()

        content.write(sink, count)
        before_commit()
    return content.size
