"""A file on a store that a driver reaches: its name, its errors, and reading it in ranges."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kerchive import busy
from kerchive.errors import KerchiveError, NotFoundError, StoreError
from kerchive.stores import remote_temp, timeouts
from kerchive.stores.base import (
    Address,
    Filler,
    Reader,
    SharedUpload,
    Writer,
    changed_error,
    exists_error,
    folder_error,
)
from kerchive.stores.drivers.base import Driver, NoBucket, Stat, join, split
from kerchive.stores.redaction import public_name
from kerchive.stores.upload import write_bytes
from kerchive.stores.window import Busy

_UNCHANGED = "Whatever was there before is unchanged."
_OLD_OR_NEW = "It holds what it held before, or else the whole new file."


def described(error: Exception) -> str:
    """A driver's error in words, with its type, which is often all that it says."""
    kind = type(error)
    is_plain = kind in (OSError, PermissionError) or kind.__module__.startswith("kerchive.")
    text = str(error) if is_plain and str(error) else f"{kind.__name__}: {error}"
    return text.rstrip(".: ")


class Connection:
    """A driver for each process, since a fork inherits none of a driver's threads."""

    def __init__(self, driver: Driver, connect: Callable[[], Driver]) -> None:
        self._drivers = {os.getpid(): driver}
        self._connect = connect

    def driver(self) -> Driver:
        if os.getpid() not in self._drivers:
            self._drivers[os.getpid()] = self._connect()
        return self._drivers[os.getpid()]


class RemoteFile:
    """The `Address` of a URL."""

    def __init__(
        self, connection: Connection, path: str, name: str, redact: Callable[[str], str]
    ) -> None:
        self.name = name
        self._connection = connection
        self._path = path
        self._redact = redact

    @property
    def driver(self) -> Driver:
        return self._connection.driver()

    def child(self, name: str) -> "RemoteFile":
        shown = join(self.name, public_name(name))
        return RemoteFile(
            self._connection, self.driver.child(self._path, name), shown, self._redact
        )

    @property
    def reads_in_ranges(self) -> bool:
        return self.driver.reads_in_ranges

    def places(self) -> list[tuple[Address, str]]:
        (folder, name), shown = self.driver.split(self._path), split(self.name)[0]
        return [(RemoteFile(self._connection, folder, shown, self._redact), name)]

    def open(self) -> Reader:
        with self.explaining("read"):
            # Twice, as a file that was set aside goes once its successor is in place.
            for _ in range(2):
                if reader := self._open(self._path):
                    return reader
                if self.driver.replaces_atomically:
                    break
                earlier = self._set_aside()
                if earlier and (reader := self._open(earlier[-1])):
                    return reader
        raise NotFoundError(f"There is no file at {self.name}.")

    def _open(self, path: str) -> Reader | None:
        try:
            found = self.driver.fetch(path, self.name)
        except FileNotFoundError:
            return None
        return _RangeReader(self, found.pinned or path, found) if isinstance(found, Stat) else found

    def _set_aside(self) -> list[str]:
        """The paths of this file's old versions that a save has moved aside, oldest first."""
        folder, name = split(self._path)
        return [join(folder, n) for n in remote_temp.earlier(name, self.driver.entries(folder))]

    @contextlib.contextmanager
    def publish(self, size: int, *, overwrite: bool, durable: bool) -> Iterator[Writer]:
        if self._path.endswith("/") or not self._path:
            raise StoreError(f"{self.name} names a folder. Add a file name to it.")
        # The caller's block is outside `explaining`, so that its own errors stay as they are.
        with contextlib.ExitStack() as upload:
            with self.explaining("write", _UNCHANGED):
                sink = upload.enter_context(
                    self.driver.upload(self._path, size, overwrite=overwrite, durable=durable)
                )
            yield _ExplainingWriter(self, sink)
            with self.explaining("write", _OLD_OR_NEW):
                upload.close()

    def shared(self, *, overwrite: bool, durable: bool) -> SharedUpload | None:
        if self._path.endswith("/") or not self._path:
            return None
        upload = self.driver.shared_upload(self._path, overwrite=overwrite)
        return upload and _ExplainingUpload(self, upload)

    def names(self) -> list[str]:
        with self.explaining("list"):
            entries = self.driver.checked_entries(self._path)
        return remote_temp.visible(name for name, is_folder in entries.items() if not is_folder)

    def was_seen(self) -> bool:
        with self.explaining("read"):
            return self.driver.was_seen(self._path)

    def versions(self, is_wanted: Callable[[str], bool]) -> dict[str, object]:
        with self.explaining("list"):
            found = self.driver.versions(self._path)
        return {name: found.get(name) for name in remote_temp.visible(found) if is_wanted(name)}

    @contextlib.contextmanager
    def flag(self, label: str) -> Iterator[None]:
        file = self.child(remote_temp.flag_name(label))
        try:
            with contextlib.suppress(StoreError):
                write_bytes(file, b"\n", durable=False)
            yield
        finally:
            with contextlib.suppress(StoreError):
                file.delete()

    def flags(self) -> set[str]:
        with self.explaining("list"):
            names = self.driver.entries(self._path)
        found = set()
        for name in names:
            if (label := remote_temp.label_of_flag(name)) is None:
                continue
            if remote_temp.is_abandoned(name):
                with contextlib.suppress(StoreError):
                    self.child(name).delete()
            else:
                found.add(label)
        return found

    def folders(self) -> list[str]:
        with self.explaining("list"):
            entries = self.driver.checked_entries(self._path)
        return [name for name, is_folder in entries.items() if is_folder]

    def delete(self) -> None:
        with self.explaining("delete"):
            earlier = [] if self.driver.replaces_atomically else self._set_aside()
            for path in (*earlier, self._path):
                with contextlib.suppress(FileNotFoundError):
                    self.driver.delete(path)

    @contextlib.contextmanager
    def explaining(self, verb: str, outcome: str = "") -> Iterator[None]:
        """Turn a driver's error into ours. It is not chained, as it may hold a key."""
        try:
            with busy.flag():
                yield
        except KerchiveError:
            raise
        except Exception as error:
            if isinstance(error, FileExistsError) and verb == "write":
                raise exists_error(self.name) from None
            if isinstance(error, IsADirectoryError):
                raise folder_error(self.name) from None
            said = self._redact(described(error))
            if isinstance(error, NoBucket):
                reason = f"{error}. Create it, or correct the URL"
            elif isinstance(error, PermissionError):
                reason = f"access is denied ({said}). Check the credentials and their rights"
            elif isinstance(error, TypeError) and "keyword argument" in said:
                reason = f"{said}. Check storage_options"
            else:
                reason = said
            raise StoreError(f"Could not {verb} {self.name}: {reason}. {outcome}".strip()) from None


class _ExplainingWriter:
    """A driver's writer, with its errors turned into ours."""

    def __init__(self, file: RemoteFile, sink: Writer) -> None:
        self._file = file
        self._sink = sink

    def write(self, data: memoryview | bytes) -> None:
        with self._file.explaining("write", _UNCHANGED):
            self._sink.write(data)


class _ExplainingUpload(SharedUpload):
    """A driver's shared upload, with its errors turned into ours."""

    def __init__(self, file: RemoteFile, upload: SharedUpload) -> None:
        self._file, self._upload, self.smallest_part = file, upload, upload.smallest_part

    def begin(self) -> str:
        with self._file.explaining("write", _UNCHANGED):
            return self._upload.begin()

    def join(self, ticket: str, rank: int) -> None:
        with self._file.explaining("write", _UNCHANGED):
            self._upload.join(ticket, rank)

    def sees_probes(self, ranks: range) -> bool:
        with self._file.explaining("write", _UNCHANGED):
            return self._upload.sees_probes(ranks)

    def write(self, span: range, size: int, part: int, fill: Callable[[Writer], None]) -> list[Any]:
        with self._file.explaining("write", _UNCHANGED):
            return self._upload.write(span, size, part, fill)

    def commit(self, receipts: list[Any]) -> None:
        with self._file.explaining("write", _OLD_OR_NEW):
            self._upload.commit(receipts)

    def close(self) -> None:
        self._upload.close()


class _RangeReader:
    """The `Reader` of a remote file, with one request for each range."""

    def __init__(self, file: RemoteFile, path: str, stat: Stat) -> None:
        self._file = file
        self._path = path
        self._stat = stat
        self._is_closed = False
        self.size, self.read_policy = stat.size, file.driver.read_policy
        self.version = f"{file.name} {stat.version}"

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        stop = min(offset + sum(map(len, buffers)), self.size)
        self._require_open()
        if offset >= stop:
            return 0
        # Reads end with the file. A stalled one would hold up Ctrl-C, and Python's exit.
        with self._file.explaining("read"), timeouts.checking(self._require_open):
            try:
                self._request(offset, stop, filler := Filler(buffers))
                if filler.count != stop - offset:
                    raise OSError(
                        f"it sent {filler.count:,} bytes for a range of {stop - offset:,}"
                    )
            except Exception as error:
                if self._file.driver.may_mean_changed(error):
                    self.check_unchanged()
                raise
        return filler.count

    def _require_open(self) -> None:
        if self._is_closed:
            raise StoreError(f"{self._file.name} is closed.")

    def _request(self, start: int, stop: int, filler: Filler) -> None:
        """Read a range. If the store was busy with our other requests, ask again among fewer."""
        driver, width = self._file.driver, 1
        while True:
            try:
                with driver.window.place() as width:
                    self._require_open()
                    return driver.read_into(self._path, start, stop, filler)
            except Busy:
                if width == 1:
                    raise

    def check_unchanged(self) -> None:
        with self._file.explaining("read"):
            try:
                is_same = self._file.driver.stat(self._path) == self._stat
            except FileNotFoundError:
                is_same = False
        if not is_same:
            raise changed_error(self._file.name)

    def close(self) -> None:
        self._is_closed = True
