"""Where a save goes, and the one way in which a file is sent there and committed."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

import h5py

from kerchive import background, stores
from kerchive.errors import UsageError
from kerchive.formats.base import NATIVE, Format, RawFile
from kerchive.formats.native import ArchiveFile, Native, embedded
from kerchive.formats.native.delta import Bases
from kerchive.formats.native.writer import ArchiveWriter
from kerchive.frameworks import exporting
from kerchive.legacy import saved_model
from kerchive.locations import PathOrFile, StorageOptions
from kerchive.runs import dependents
from kerchive.snapshot import Snapshot
from kerchive.stores.digests import digest_of
from kerchive.stores.upload import FilePayload, Uploader

# A file on some store, or a group in an HDF5 file that the user has open.
Destination: TypeAlias = stores.Location | embedded.Group
# What is saved: a snapshot, or a local file or SavedModel that has the target's format already.
Content: TypeAlias = Snapshot | Path


class Written(NamedTuple):
    """What the chief knows of a file that has been committed."""

    nbytes: int
    writers: int = 1
    # None unless it is a whole file of our own format.
    archive: ArchiveWriter | None = None


def destination_of(target: PathOrFile, storage_options: StorageOptions) -> Destination:
    """The place that a user has named, once no write in the background is replacing it."""
    background.settle_before_using(target, storage_options)
    if isinstance(target, h5py.Group):
        return embedded.Group(target, storage_options)
    return stores.locate(target, storage_options)


@dataclass
class SaveTarget:
    """Where one save goes. Only the chief is sure to reach the `destination`."""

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
    # If given, it is told the file's `digest` before the commit.
    on_digest: Callable[[str], None] | None = None
    after: Callable[[], None] = lambda: None
    # If given, it is told on every worker when a write in the background fails, and no later
    # call raises that failure.
    on_failure: Callable[[BaseException], None] | None = None
    # If given, the tensors that are found there are stored as references.
    bases: Bases | None = None
    _found: Destination | None = field(default=None, init=False)

    @property
    def destination(self) -> Destination:
        """What `find` gave when it was first needed. It raises if the format cannot go there."""
        if self._found is None:
            self._found = self._checked(self.find())
        return self._found

    def _checked(self, found: Destination) -> Destination:
        format = self.format
        if isinstance(found, embedded.Group):
            fits = format.name == NATIVE
            if self.bases is not None:
                raise UsageError(f"base= needs a file of its own, and not {found.name}.")
        else:
            fits = not format.is_folder or isinstance(found, stores.Address)
        if not fits:
            raise UsageError(f'The format "{format.name}" cannot go into {found.name}.')
        return found

    def send(
        self,
        content: Content,
        on_progress: Callable[[], None] = lambda: None,
        *,
        quiet: bool = False,
    ) -> Written:
        """Write the file from this process alone, and commit it."""
        where, overwrite, durable = self.destination, self.overwrite, self.durable
        if isinstance(content, Snapshot):
            self.before(content)
        if isinstance(where, embedded.Group):
            assert isinstance(content, Snapshot)
            return Written(embedded.write(content, where, overwrite=overwrite, durable=durable))
        payload = (
            FilePayload(content) if isinstance(content, Path) else self.format.payload(content)
        )
        archive = payload if isinstance(payload, ArchiveWriter) else None
        committing = functools.partial(self.committing, archive)
        # A file of our own format holds its digest, so its bytes need not be hashed again.
        on_digest = self.on_digest if archive is None else None
        uploader = Uploader(overwrite, durable, quiet, on_progress, committing, on_digest)
        if isinstance(content, Path) and content.is_dir():
            assert isinstance(where, stores.Address)
            in_place = exporting.has_writer()
            return Written(saved_model.publish(content, where, uploader, in_place=in_place))
        return Written(uploader.send(payload, where), archive=archive)

    def complete(self, archive: ArchiveWriter, begun: stores.Location) -> Written:
        """Write what a file that has had a head start lacks, and commit it."""
        committing = functools.partial(self.committing, archive)
        uploader = Uploader(self.overwrite, self.durable, before_commit=committing)
        return Written(uploader.send(archive, begun), archive=archive)

    def committing(self, archive: ArchiveWriter | None) -> None:
        """The last checks before a commit. `archive` is None unless it has written the file."""
        self.before_commit()
        is_replacing = self.overwrite and not self.format.is_folder
        if is_replacing and isinstance(self.destination, stores.Address):
            dependents.check_replacing(self.destination, archive)
        if archive is not None and self.on_digest is not None:
            self.on_digest(f"{archive.identity:016x}")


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
