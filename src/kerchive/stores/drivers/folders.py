"""Stores that show unfinished files: write under another name, and then move."""

import contextlib
import io
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from kerchive.stores import remote_temp
from kerchive.stores.base import Writer
from kerchive.stores.drivers.base import Driver, join, split
from kerchive.stores.timeouts import TimedCalls

CHUNK_BYTES = 8 << 20


class FolderDriver(Driver):
    """The base of drivers for stores with folders and a rename."""

    def __init__(self, calls: TimedCalls) -> None:
        self.calls = calls

    @abstractmethod
    def make_folder(self, folder: str) -> None:
        """Make a folder and its parents."""

    @abstractmethod
    def create(self, path: str, size: int, *, durable: bool) -> AbstractContextManager[Writer]:
        """Write a new file, which others may see before it is complete."""

    @abstractmethod
    def move(self, source: str, target: str, *, replace: bool) -> None:
        """Rename a file. `replace` is asked only of a driver that `replaces_atomically`."""

    @contextlib.contextmanager
    def upload(self, path: str, size: int, *, overwrite: bool, durable: bool) -> Iterator[Writer]:
        folder = split(path)[0]
        entries = self.check_target(path, overwrite=overwrite)
        if not entries:
            self.make_folder(folder)
        for abandoned in filter(remote_temp.is_abandoned, entries):
            self._discard(join(folder, abandoned))
        staged = join(folder, remote_temp.unfinished_name())
        try:
            with self.create(staged, size, durable=durable) as sink:
                yield sink
            self._commit(staged, path, overwrite)
        except BaseException:
            self._discard(staged)
            raise

    def check_target(self, path: str, *, overwrite: bool) -> dict[str, bool]:
        """Raise if `path` may not be written, and return its folder's entries."""
        folder, name = split(path)
        entries = self.entries(folder)
        if entries.get(name):
            raise IsADirectoryError(path)
        if not overwrite and name in remote_temp.visible(entries):
            raise FileExistsError(path)
        return entries

    def _discard(self, path: str) -> None:
        self.calls.tidy(lambda: self.delete(path))

    def _commit(self, staged: str, path: str, overwrite: bool) -> None:
        if self.replaces_atomically:
            self.move(staged, path, replace=overwrite)
            return
        folder, name = split(path)
        entries = self.check_target(path, overwrite=overwrite)
        earlier = [join(folder, found) for found in remote_temp.earlier(name, entries)]
        if name in entries:
            earlier.append(join(folder, remote_temp.aside_name(name)))
            self.move(path, earlier[-1], replace=False)
        try:
            self.move(staged, path, replace=False)
        except BaseException as error:
            if isinstance(error, FileExistsError) and overwrite:
                raise OSError("another writer replaced it at the same moment") from None
            if name in entries:
                self.calls.tidy(lambda: self.move(earlier[-1], path, replace=False))
            raise
        for old in earlier:
            self._discard(old)


class ChunkedWriter:
    """Gathers small writes, since each call to the driver costs a thread."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self._send = send
        self._buffer = io.BytesIO()

    def write(self, data: memoryview | bytes) -> None:
        self._buffer.write(data)
        if self._buffer.tell() >= CHUNK_BYTES:
            self.flush()

    def flush(self) -> None:
        full, self._buffer = self._buffer, io.BytesIO()
        if full.tell():
            self._send(full.getvalue())
