"""Snapshots to and from HDF5. `docs/format.md` describes the file."""

from kerchive.archive.contents import Contents
from kerchive.archive.reader import ArchiveFile
from kerchive.archive.writer import Outgoing

__all__ = ["ArchiveFile", "Contents", "Outgoing"]
