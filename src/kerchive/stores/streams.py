"""Open binary files, in memory or not, seekable or not. They stay open, and the caller's."""

import contextlib
import io
import os
import select
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from kerchive.display import printable
from kerchive.errors import KerchiveError, StoreError, UsageError
from kerchive.stores.base import Reader, ReadPolicy, Writer, exists_error
from kerchive.stores.local import FileReader, sync_if_supported

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# kerchive's header starts with this, right behind the superblock. So does its footer.
MARK = b"kerchive"
FOOTER_BYTES = 16
HEAD_BYTES = 112
_CHUNK_BYTES = 4 << 20


def hdf5_end(head: bytes | bytearray) -> int:
    """Where an HDF5 file ends, as its superblock says."""
    start = 40 if head[8:9] == b"\0" else 28
    return int.from_bytes(head[start : start + 8], "little")


def declared_size(head: bytes | bytearray) -> int | None:
    """The size of an archive by its first bytes. None for other files, such as Keras's own."""
    if len(head) < HEAD_BYTES or not head.startswith(HDF5_SIGNATURE):
        return None
    end = hdf5_end(head)
    if head[96:104] == MARK:
        # An edit that has moved the end has also cut the footer off.
        has_footer = int.from_bytes(head[104:112], "little") == end
        return max(HEAD_BYTES, end + FOOTER_BYTES * has_footer)
    # Formats 1 and 2 have a later superblock than Keras's files.
    return max(HEAD_BYTES, end) if head[8] >= 2 else None


class Stream:
    """The `Location` of a file object that the user has open."""

    def __init__(self, file: Any) -> None:
        self._file = file
        label = getattr(file, "name", None)
        is_path = isinstance(label, str) and "://" not in label
        self.name = f"the open file {printable(label)}" if is_path else f"the {type(file).__name__}"
        if isinstance(file, io.TextIOBase) or getattr(file, "encoding", None):
            raise UsageError(f'Open {self.name} in binary mode, "wb" or "rb".')
        if getattr(file, "closed", False):
            raise UsageError(f"Cannot use {self.name}: it is closed.")

    def _can(self, ability: str, default: bool) -> bool:
        return bool(getattr(self._file, ability, lambda: default)())

    def open(self) -> Reader:
        if not self._can("readable", hasattr(self._file, "read")):
            raise UsageError(f'Cannot read {self.name}. Open it with mode "rb".')
        with _explaining(f"read {self.name}"):
            if self._can("seekable", False):
                return _SeekingReader(self._file, self.name)
            return self._spool()

    def _spool(self) -> Reader:
        """Copy one file off a pipe, and no more, as the other end may keep the pipe open."""
        with tempfile.TemporaryFile() as spool:
            spool.write(head := _read(self._file, HEAD_BYTES))
            size = declared_size(head)
            while size is None or spool.tell() < size:
                wanted = _CHUNK_BYTES if size is None else min(_CHUNK_BYTES, size - spool.tell())
                if not spool.write(_read(self._file, wanted)):
                    break
            return FileReader.of_temporary(spool, self.name)

    @contextlib.contextmanager
    def publish(self, size: int, *, overwrite: bool, durable: bool) -> Iterator[Writer]:
        if not self._can("writable", hasattr(self._file, "write")):
            raise UsageError(f'Cannot write to {self.name}. Open it with mode "wb".')
        with _explaining(f"write to {self.name}"):
            start, end = self._extent()
            if end > start and not overwrite:
                raise exists_error(f"Data in {self.name}")
            with self._replacing() if end > start else self._appending(start) as sink:
                yield sink
            _flush(self._file)
            if durable and (descriptor := self._regular_file()) is not None:
                sync_if_supported(descriptor)

    def _extent(self) -> tuple[int, int]:
        """Where writing starts, and where the file ends. Compressors seek, but not to the end."""
        with contextlib.suppress(OSError, ValueError):
            if self._can("seekable", False):
                start = self._file.tell()
                self._file.seek(0, io.SEEK_END)
                end = self._file.tell()
                self._file.seek(start)
                return start, end
        return -1, -1

    def _regular_file(self) -> int | None:
        try:
            descriptor: int = self._file.fileno()
            return descriptor if stat.S_ISREG(os.fstat(descriptor).st_mode) else None
        except (AttributeError, OSError):
            return None

    @contextlib.contextmanager
    def _appending(self, start: int) -> Iterator[Writer]:
        try:
            yield _StreamWriter(self._file)
        except BaseException:
            if start >= 0:
                with contextlib.suppress(Exception):
                    self._file.seek(start)
                    self._file.truncate()
            raise

    @contextlib.contextmanager
    def _replacing(self) -> Iterator[Writer]:
        """Write over what the file holds, but only once the new content is complete."""
        with tempfile.TemporaryFile() as spool:
            yield _StreamWriter(spool)
            spool.seek(0)
            shutil.copyfileobj(spool, _StreamWriter(self._file), _CHUNK_BYTES)
        self._file.truncate()


@contextlib.contextmanager
def _explaining(action: str) -> Iterator[None]:
    try:
        yield
    except KerchiveError:
        raise
    except (OSError, ValueError, EOFError) as error:
        raise StoreError(f"Could not {action}: {printable(error, 300)}.") from error


def _read(file: Any, count: int) -> bytes:
    pieces = []
    while count and (piece := file.read(count)) != b"":
        if piece is None:  # It does not block, and has nothing yet.
            select.select([file], [], [])
            continue
        pieces.append(piece)
        count -= len(piece)
    return b"".join(pieces)


def _flush(file: Any) -> None:
    while hasattr(file, "flush"):
        try:
            file.flush()
            return
        except BlockingIOError:
            select.select([], [file], [])


class _StreamWriter:
    """Writes all that it is given to a file object, which may take less or not block."""

    def __init__(self, file: Any) -> None:
        self._file = file
        # Other writers may want real bytes, or keep what they are given.
        self._takes_views = type(file).__module__ == "_io"

    def write(self, data: memoryview | bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                count = self._file.write(rest if self._takes_views else bytes(rest))
            except BlockingIOError as full:
                rest = rest[getattr(full, "characters_written", 0) :]
                select.select([], [self._file], [])
                continue
            if count is None and isinstance(self._file, io.FileIO):
                select.select([], [self._file], [])
            elif count is None:
                return
            elif count == 0:
                raise OSError("it takes no more bytes")
            else:
                rest = rest[count:]


class _SeekingReader:
    """The `Reader` of a seekable file object, in which an archive may start anywhere."""

    read_policy = ReadPolicy(gap_bytes=64 << 10, request_bytes=16 << 20, requests_at_once=1)

    def __init__(self, file: Any, name: str) -> None:
        self._file = file
        self._name = name
        self._lock = threading.Lock()
        position = file.tell()
        file.seek(0, io.SEEK_END)
        end = file.tell()
        self._start = position if self._size_at(position) else self._start_before(position)
        self.size = end - self._start
        file.seek(min(end, self._start + (self._size_at(self._start) or self.size)))

    def _size_at(self, offset: int) -> int | None:
        self._file.seek(offset)
        return declared_size(_read(self._file, HEAD_BYTES))

    def _start_before(self, position: int) -> int:
        """The file that was just written, for a caller who did not rewind."""
        start = 0
        while (size := self._size_at(start)) and start + size < position:
            if not self._size_at(start + size):
                break
            start += size
        return start

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        with self._lock, _explaining(f"read {self._name}"):
            if offset >= self.size:
                return 0
            position, filled = self._file.tell(), 0
            self._file.seek(self._start + offset)
            for buffer in buffers:
                data = _read(self._file, len(buffer))
                buffer[: len(data)] = data
                filled += len(data)
            self._file.seek(position)
            return filled

    def check_unchanged(self) -> None:
        pass

    def close(self) -> None:
        # Waits for a read that is under way, so that the position is the caller's again.
        with self._lock:
            self.size = 0
