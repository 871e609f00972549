"""kerchive's header and footer, by which it reads a file without HDF5.

HDF5's earliest structures have no checksums, and a flipped bit in them can hang its library. So the
header says where kerchive's own parts are. The footer lies behind what HDF5 takes for the end, and
its library cuts that off when it edits a file. A file that still has it is as kerchive wrote it.
"""

import struct
from typing import NamedTuple

from kerchive.formats.base import RawFile
from kerchive.formats.native import layout
from kerchive.formats.native.hdf5_records import SUPERBLOCK_BYTES
from kerchive.stores.streams import FOOTER_BYTES, MARK, hdf5_end

_FIELDS = struct.Struct("<8s7Q")
HEADER_BYTES = _FIELDS.size + 8


class Seal(NamedTuple):
    """What the header says."""

    # Where HDF5's part of the file ends, and the footer starts.
    end: int
    version: int
    manifest_offset: int
    manifest_bytes: int
    manifest_checksum: int
    index_offset: int
    checksums_offset: int

    def header(self) -> bytes:
        fields = _FIELDS.pack(MARK, *self)
        return fields + layout.checksum(fields).to_bytes(8, "little")

    def footer(self) -> bytes:
        return MARK + self.header()[-8:]


def read(file: RawFile) -> Seal | None:
    """The file's seal. None if it never had one, or HDF5 has edited it. Damage is a ValueError."""
    header = file.head[SUPERBLOCK_BYTES:][:HEADER_BYTES].ljust(HEADER_BYTES, b"\0")
    end, size = hdf5_end(file.head), file.reader.size
    if not header.startswith(MARK):
        if size == end + FOOTER_BYTES and _footer_at(file, end).startswith(MARK):
            raise ValueError("it has kerchive's footer, and not its header")
        return None
    seal = Seal(*_FIELDS.unpack_from(header)[1:])
    if seal.header() != header:
        raise ValueError("its checksum does not match")
    if size == end:
        return None
    if _footer_at(file, seal.end) == seal.footer():
        return seal
    # An open file may go on behind an archive that was edited.
    if end != seal.end and size > end:
        return None
    raise ValueError("the footer does not match it")


def _footer_at(file: RawFile, offset: int) -> bytes:
    footer = memoryview(bytearray(FOOTER_BYTES))
    return footer[: file.pages.read_at(offset, footer)].tobytes()
