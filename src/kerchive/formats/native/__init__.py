"""kerchive's own format: a Snapshot in HDF5, with checksums. `docs/format.md` describes it."""

from kerchive.errors import ForeignError
from kerchive.formats.base import NATIVE, Format, RawFile
from kerchive.formats.native.reader import ArchiveFile
from kerchive.formats.native.writer import ArchiveWriter
from kerchive.snapshot import Snapshot
from kerchive.stores.streams import HDF5_SIGNATURE

__all__ = ["ArchiveFile", "Native"]


class Native(Format):
    """The only format that holds all of a model's state. Any name that no other claims gets it."""

    name = NATIVE

    def open(self, file: RawFile) -> ArchiveFile | None:
        # A file that ends within the signature is taken for one of ours that was cut short.
        if not HDF5_SIGNATURE.startswith(file.head[: len(HDF5_SIGNATURE)]):
            return None
        try:
            return ArchiveFile(file)
        except ForeignError:
            return None

    def payload(self, snapshot: Snapshot) -> ArchiveWriter:
        return ArchiveWriter(snapshot)
