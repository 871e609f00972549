"""Where a save goes, and how."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import h5py

from kerchive import stores
from kerchive.formats.base import NATIVE, Format, RawFile
from kerchive.formats.native import ArchiveFile, Native, embedded
from kerchive.formats.native.delta import Bases
from kerchive.formats.native.writer import ArchiveWriter
from kerchive.legacy import saved_model
from kerchive.locations import PathOrFile, StorageOptions
from kerchive.snapshot import Snapshot
from kerchive.stores.digests import digest_of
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
    # May still call the save off, by raising, once all its bytes are written. It gets the file's
    # writer if the format is ours.
    before_commit: Callable[[ArchiveWriter | None], None] = lambda archive: None
    # If given, it is told the file's `digest` before the commit.
    on_digest: Callable[[str], None] | None = None
    after: Callable[[], None] = lambda: None
    # If given, it is told on every worker when a write in the background fails, and no later
    # call raises that failure.
    on_failure: Callable[[BaseException], None] | None = None
    # If given, the tensors that are found there are stored as references.
    bases: Bases | None = None

    def committing(self, archive: ArchiveWriter) -> None:
        """Run the hooks that precede the commit of a file in our own format."""
        self.before_commit(archive)
        if self.on_digest is not None:
            self.on_digest(f"{archive.identity:016x}")

    def uploader(
        self, on_progress: Callable[[], None], archive: ArchiveWriter | None, *, quiet: bool
    ) -> Uploader:
        """What sends the file, and runs the hooks. `archive` is None for another format."""
        uploader = Uploader(self.overwrite, self.durable, quiet, on_progress)
        if archive is not None:
            return replace(uploader, before_commit=lambda: self.committing(archive))
        return replace(
            uploader, before_commit=lambda: self.before_commit(None), on_digest=self.on_digest
        )


def digest(location: stores.Location, format: Format) -> str:
    """What tells a stored file from any other. Empty for a file with no bytes.

    Our own files hold theirs, and the others are read whole.
    """
    with contextlib.closing(location.open()) as reader:
        if not reader.size:
            return ""
        if format.name != NATIVE:
            return digest_of(reader, range(reader.size))
        with contextlib.closing(ArchiveFile(RawFile(location.name, reader))) as file:
            return f"{file.identity:016x}"


def publish_local(source: Path, location: stores.Location, uploader: Uploader) -> int:
    """Publish a file or a SavedModel that was written to a local disk, and return its size."""
    if source.is_file():
        return uploader.send(FilePayload(source), location)
    assert isinstance(location, stores.Address)
    return saved_model.publish(source, location, uploader)
