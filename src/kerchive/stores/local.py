"""Files on a local or mounted disk."""

import collections
import contextlib
import ctypes
import errno
import io
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kerchive.errors import ExistsError, NotFoundError, StoreError, printable
from kerchive.stores import temporary
from kerchive.stores.base import Appetite

_WRITE_BACK_BYTES = 8 << 20
_SYNC_FILE_RANGE_WRITE = 2
# What file systems answer when they do not have an operation at all.
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EACCES}


def _find_write_back() -> Callable[[int, int, int, int], int] | None:
    if sys.platform != "linux":
        return None
    function = getattr(ctypes.CDLL(None), "sync_file_range", None)
    if function is not None:
        function.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    return function


_start_write_back = _find_write_back()


class _FileWriter:
    def __init__(self, file: io.BufferedWriter, durable: bool) -> None:
        self._file = file
        self._write_back = _start_write_back if durable else None
        self._written = self._handed_over = 0

    def write(self, data: memoryview | bytes) -> None:
        self._written += self._file.write(data)
        waiting = self._written - self._handed_over
        if self._write_back is not None and waiting >= _WRITE_BACK_BYTES:
            # Only a hint, which lets the disk work while we copy; fsync reports any failure.
            self._write_back(
                self._file.fileno(), self._handed_over, waiting, _SYNC_FILE_RANGE_WRITE
            )
            self._handed_over = self._written


class _FileReader:
    appetite = Appetite(16 << 10, 32 << 20, min(8, os.cpu_count() or 1))

    def __init__(self, path: Path, name: str) -> None:
        self._file = io.FileIO(path)
        self._name = name
        self._seek_lock = threading.Lock()
        self.size = os.fstat(self._file.fileno()).st_size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        rest, position = collections.deque(buffers), offset
        try:
            while rest and position < self.size and (count := self._read_some(position, rest)):
                position += count
                while rest and count >= len(rest[0]):
                    count -= len(rest.popleft())
                if count:
                    rest[0] = rest[0][count:]
        except OSError as error:
            raise StoreError(f"Could not read {self._name}: {error.strerror}.") from error
        return position - offset

    def _read_some(self, offset: int, buffers: Sequence[memoryview]) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), list(buffers), offset)
        with self._seek_lock:
            self._file.seek(offset)
            return self._file.readinto(buffers[0])

    def close(self) -> None:
        self._file.close()


class LocalFile:
    def __init__(self, path: str) -> None:
        self.name = printable(path, 400)
        self._names_a_folder = path.endswith((os.sep, "/"))
        # Resolving links makes a save write through them, and not replace them.
        self._path = Path(os.path.realpath(os.path.expanduser(path)))

    def open(self) -> _FileReader:
        try:
            self._require_regular(self._path.stat())
            return _FileReader(self._path, self.name)
        except StoreError:
            raise
        except (FileNotFoundError, NotADirectoryError) as error:
            raise NotFoundError(f"There is no file at {self.name}.") from error
        except OSError as error:
            raise StoreError(f"Could not open {self.name}: {error.strerror}.") from error

    @contextlib.contextmanager
    def publish(self, *, overwrite: bool, durable: bool) -> Iterator[_FileWriter]:
        committed = False
        try:
            existing = self._existing(overwrite)
            new_folders = [folder for folder in self._path.parents if not folder.exists()]
            self._path.parent.mkdir(parents=True, exist_ok=True)
            temporary.clear_abandoned(self._path.parent)
            with temporary.claim(self._path) as (file, staged):
                if existing is not None:
                    with _if_supported():
                        staged.chmod(stat.S_IMODE(existing.st_mode))
                yield _FileWriter(file, durable)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
                # Network file systems report a failed write as late as this.
                file.close()
                self._commit(staged, overwrite)
                committed = True
            if durable:
                for entry in (self._path, *new_folders):
                    _sync_folder(entry.parent)
        except StoreError:
            raise
        except OSError as error:
            outcome = (
                "The new file is in place, but may not survive a power cut."
                if committed
                else "Whatever was there before is unchanged."
            )
            failure = StoreError(f"Could not write {self.name}: {error.strerror}. {outcome}")
            failure.errno = error.errno
            raise failure from error

    def _existing(self, overwrite: bool) -> os.stat_result | None:
        if self._names_a_folder:
            raise StoreError(f"{self.name} names a folder. Add a file name to it.")
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        self._require_regular(status)
        if not overwrite:
            raise self._exists()
        return status

    def _require_regular(self, status: os.stat_result) -> None:
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a device, pipe or socket"
            raise StoreError(f"{self.name} is {kind}. Give the path of a file.")

    def _exists(self) -> ExistsError:
        return ExistsError(f"{self.name} exists. Pass overwrite=True to replace it.")

    def _commit(self, staged: Path, overwrite: bool) -> None:
        if not overwrite:
            try:
                with _if_supported():
                    # Unlike a rename, a link fails if another writer got there first.
                    os.link(staged, self._path)
                    return
            except FileExistsError:
                raise self._exists() from None
            self._existing(overwrite)
        os.replace(staged, self._path)


@contextlib.contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _sync_folder(folder: Path) -> None:
    with _if_supported():
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
