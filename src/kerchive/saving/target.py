"""Where a save goes, and how."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import h5py

from kerchive import stores
from kerchive.formats import saved_model
from kerchive.formats.base import Format
from kerchive.formats.native import Native, embedded
from kerchive.locations import PathOrFile, StorageOptions
from kerchive.saving.delta import Bases
from kerchive.snapshot import Snapshot
from kerchive.stores.upload import FilePayload, Uploader

# A file on some store, or a group in an HDF5 file that the user has open.
Destination: TypeAlias = stores.Location | embedded.Group


def destination_of(target: PathOrFile, storage_options: StorageOptions) -> Destination:
    if isinstance(target, h5py.Group):
        return embedded.Group(target, storage_options)
    return stores.locate(target, storage_options)


@dataclass(frozen=True)
class SaveTarget:
    """Where a save goes. Other workers than the chief call only `find`, and may fail to."""

    # The same on every worker, so that they can tell that they make the same call.
    label: str
    find: Callable[[], Destination]
    overwrite: bool = True
    durable: bool = True
    format: Format = Native()  # noqa: RUF009 - A format has no state.
    # Sees the snapshot before it is laid out, and may add to its manifest.
    before: Callable[[Snapshot], None] = lambda snapshot: None
    # May still call the save off, by raising, once all its bytes are written.
    before_commit: Callable[[], None] = lambda: None
    after: Callable[[], None] = lambda: None
    # If given, it is told on every worker when a write in the background fails, and no later
    # call raises that failure.
    on_failure: Callable[[BaseException], None] | None = None
    # If given, the tensors that are found there are stored as references.
    bases: Bases | None = None

    def uploader(self, on_progress: Callable[[], None], *, quiet: bool) -> Uploader:
        return Uploader(self.overwrite, self.durable, quiet, on_progress, self.before_commit)


def publish_local(source: Path, location: stores.Location, uploader: Uploader) -> int:
    """Publish a file or a SavedModel that was written to a local disk, and return its size."""
    if source.is_file():
        return uploader.send(FilePayload(source), location)
    assert isinstance(location, stores.Address)
    return saved_model.publish(source, location, uploader)
