"""Stores that show unfinished files: write under another name, and then move."""

import contextlib
import functools
import io
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from kerchive.stores import remote_temp
from kerchive.stores.base import Writer
from kerchive.stores.drivers.base import Driver, join, split
from kerchive.stores.timeouts import TimedCalls

CHUNK_BYTES = 8 << 20
_READ_ONLY = re.compile(r"(?i)denied|read.?only|privilege|permission|open for .*writing")


class FolderDriver(Driver):
    """The base of drivers for stores with folders and a rename."""

    # Whether a failed listing can look like a folder that is empty or missing.
    may_hide_failures = True

    def __init__(self, calls: TimedCalls) -> None:
        self.calls = calls
        self._latest_listing: dict[str, dict[str, bool]] = {}

    @abstractmethod
    def listing(self, folder: str) -> dict[str, bool]:
        """The names in a folder, and whether each is a folder, or else a `FileNotFoundError`."""

    def entries(self, folder: str) -> dict[str, bool]:
        try:
            found = self.listing(folder)
        except FileNotFoundError:
            found = {}
        self._latest_listing = {folder.rstrip("/"): found}
        return found

    def was_seen(self, path: str) -> bool:
        folder, name = split(path)
        found = self._latest_listing.get(folder.rstrip("/"))
        return name in remote_temp.visible(self.entries(folder) if found is None else found)

    def checked_entries(self, folder: str) -> dict[str, bool]:
        found, own = self.entries(folder), split(folder.rstrip("/"))[1]
        # A tool that lists by prefix shows the folder itself, and not what is in it.
        has_content = any(
            not (is_folder and own and n.startswith(own)) for n, is_folder in found.items()
        )
        return found if has_content or not self.may_hide_failures else self._confirmed(folder)

    def _confirmed(self, folder: str) -> dict[str, bool]:
        """The entries of a folder that seems to be missing or empty."""
        above, name = split(folder.rstrip("/"))
        is_reachable = False
        if above.endswith("://"):
            # Not checked, as a probe there would be in no bucket.
            with contextlib.suppress(Exception):
                if (buckets := self.listing(above)) and name not in buckets:
                    return {}
        elif name and not folder.endswith(":///"):
            try:
                if name not in self.checked_entries(above):
                    return {}
            except Exception as error:
                # The right to list may start lower down.
                is_reachable = isinstance(error, PermissionError)
        return self._entries_beside_probe(folder, may_be_missing=is_reachable)

    def _entries_beside_probe(
        self, folder: str, *, may_be_missing: bool = False
    ) -> dict[str, bool]:
        """A folder's entries, from a listing that shows a file which was just written there."""
        probe = join(folder, name := remote_temp.unfinished_name())
        try:
            try:
                with self.create(probe, 1, durable=False) as sink:
                    sink.write(b" ")
            except Exception as error:
                is_refusal = isinstance(error, PermissionError | NotImplementedError)
                is_refusal |= may_be_missing and isinstance(error, FileNotFoundError)
                if not is_refusal and not _READ_ONLY.search(str(error)):
                    raise
                return self.entries(folder)  # A store that is read-only can only be asked again.
            if (entries := self.listing(folder)).pop(name, None) is None:
                raise OSError("its listing does not show a file that was just written there")
        except FileNotFoundError as error:
            raise OSError(f"it finds neither this folder nor one above it ({error})") from None
        finally:
            self._discard(probe)
        return entries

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
        entries = self.entries(folder) if overwrite else self.checked_entries(folder)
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
            remote_temp.remove_or_warn(functools.partial(self.delete, old), "the store")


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
