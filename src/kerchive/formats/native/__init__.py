"""Snapshots to and from HDF5. `docs/format.md` describes the file."""

from kerchive.formats.native.contents import ModelFile
from kerchive.formats.native.reader import ArchiveFile
from kerchive.formats.native.writer import ArchiveWriter

__all__ = ["ArchiveFile", "ArchiveWriter", "ModelFile"]
