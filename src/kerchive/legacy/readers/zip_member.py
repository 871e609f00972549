"""The weights inside a `.keras` archive, as a file of their own."""

import contextlib
import struct
import tempfile
import threading
import zipfile
from collections.abc import Sequence

from kerchive.formats.base import RawFile, reporting_damage
from kerchive.stores import Reader, download, progress_bar
from kerchive.stores.local import FileReader
from kerchive.stores.ranges import Slice, is_on_disk

_CHUNK_BYTES = 8 << 20
# From the zip specification: a member's header ends in the lengths of the two texts behind it.
_HEADER = struct.Struct("<26xHH")


class ZipMember:
    """The `Reader` of a member. That of a remote archive is read by range until it is checked."""

    def __init__(self, file: RawFile, info: zipfile.ZipInfo) -> None:
        self._archive, self._info, self._is_checked = file, info, False
        self._lock = threading.Lock()
        file.pages.read_at(info.header_offset, header := memoryview(bytearray(_HEADER.size)))
        start = info.header_offset + _HEADER.size + sum(_HEADER.unpack(header))
        self.size, self.read_policy = info.file_size, file.reader.read_policy
        self._reader: Reader = Slice(file.reader, start, self.size)
        self._is_stored = info.compress_type == zipfile.ZIP_STORED
        if not (self._is_stored and self.read_policy.is_remote and self.size > _CHUNK_BYTES):
            self.check()

    def check(self) -> None:
        """Check the archive's checksum of it, once. That leaves a copy, unless it is on a disk."""
        with self._lock:
            if not self._is_checked:
                self._check()

    def _check(self) -> None:
        source, name = self._archive.reader, self._archive.name
        with contextlib.ExitStack() as stack, reporting_damage(name):
            stack.callback(source.check_unchanged)
            copy = None
            if not (self._is_stored and is_on_disk(source)):
                copy = stack.enter_context(tempfile.TemporaryFile())
            archive = stack.enter_context(zipfile.ZipFile(download.as_stream(source)))
            member = stack.enter_context(archive.open(self._info))
            advance = stack.enter_context(progress_bar.bar(f"Reading {name}", self.size))
            while chunk := member.read(
                download.CHUNK_BYTES if source.read_policy.is_remote else _CHUNK_BYTES
            ):
                advance(len(chunk) if copy is None else copy.write(chunk))
            if copy is not None:
                self._reader = FileReader.of_temporary(copy, name)
        self.read_policy, self._is_checked = self._reader.read_policy, True

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        return self._reader.read_into(offset, buffers)

    def check_unchanged(self) -> None:
        self._reader.check_unchanged()

    def close(self) -> None:
        self._reader.close()
