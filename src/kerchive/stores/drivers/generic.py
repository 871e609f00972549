"""Any other fsspec file system. Each step is checked, as such drivers may fail silently."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import fsspec
from fsspec.implementations.cached import CachingFileSystem

from kerchive.display import printable
from kerchive.errors import StoreError
from kerchive.stores import remote_temp
from kerchive.stores.base import Writer
from kerchive.stores.drivers.base import Stat, split
from kerchive.stores.drivers.folders import CHUNK_BYTES, ChunkedWriter, FolderDriver
from kerchive.stores.timeouts import TimedCalls, retried
from kerchive.stores.urls import Url

_REPLACING_MOVES = ("sftp", "ssh")
# The fields of `info()` that change when a file is only read, or with each request.
_VOLATILE = re.compile(r"(?i)access|atime|expir|url$|link$|request|^date$")


def connect(url: Url, options: dict[str, Any], calls: TimedCalls) -> tuple["FsspecDriver", str]:
    # Some drivers hand what they do not know on to their client.
    del options["use_listings_cache"]
    try:
        fs, path = calls.run(fsspec.url_to_fs, url.text, **options)
    except ImportError as error:
        raise StoreError(f"{url.scheme}:// needs a driver: {printable(error, 300)}") from None
    driver = FsspecDriver(fs, calls)
    driver.replaces_atomically = url.scheme in _REPLACING_MOVES and not url.is_chained
    return driver, f"{path}/" if url.text.endswith("/") else path


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, ConnectionError | TimeoutError)


def _version(info: Any) -> Any:
    """All that a driver says of a file, as each shows a replacement in a field of its own."""
    if not isinstance(info, dict):
        # An object's address, and a signed link, differ with each request.
        return re.sub(r" at 0x\w+|https?://\S+", "", repr(info))
    # Beside "mtime", SFTP's "time" is that of the last access.
    kept = (
        n for n in info if not _VOLATILE.search(str(n)) and (n != "time" or "mtime" not in info)
    )
    return {name: _version(info[name]) for name in kept}


class FsspecDriver(FolderDriver):
    """A driver over fsspec's common interface alone."""

    def __init__(self, fs: Any, calls: TimedCalls) -> None:
        super().__init__(calls)
        self.fs = fs
        # Many drivers have one connection, which threads cannot share.
        self._turn = contextlib.nullcontext() if fs.async_impl else threading.Lock()

    def _once(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._turn:
            self.fs.invalidate_cache()
            return self.calls.run(function, *args, **kwargs)

    def _repeatable(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return retried(lambda: self._once(function, *args, **kwargs), _is_transient)

    def stat(self, path: str) -> Stat:
        found = self._repeatable(self.fs.info, path)
        if found["type"] == "directory":
            raise IsADirectoryError(path)
        return Stat(found["size"], _version(found))

    def _exists(self, path: str) -> bool:
        """Whether a file exists. fsspec's own `exists` takes any failure for a no."""
        try:
            self.stat(path)
        except FileNotFoundError:
            return False
        return True

    def read(self, path: str, start: int, stop: int) -> bytes:
        return bytes(self._repeatable(self.fs.cat_file, path, start=start, end=stop))

    def listing(self, folder: str) -> dict[str, bool]:
        folder = folder.rstrip("/") or folder
        found = self._repeatable(self.fs.ls, folder, detail=True)
        if [(item["name"], item["type"]) for item in found] == [(folder, "file")]:
            raise NotADirectoryError(f"{folder} is a file")
        return {i["name"].rstrip("/").rpartition("/")[2]: i["type"] == "directory" for i in found}

    def delete(self, path: str) -> None:
        try:
            self._repeatable(self.fs.rm_file, path)
        except NotImplementedError:
            # Databricks's driver has only this.
            self._repeatable(self.fs.rm, path)
        self._uncache(path)

    def _uncache(self, path: str) -> None:
        """Drop a file from fsspec's cache, which would go on serving it once it is replaced."""
        if isinstance(self.fs, CachingFileSystem) and (cached := self.fs._check_file(path)):
            with contextlib.suppress(OSError):
                os.unlink(cached if isinstance(cached, str) else cached[1])

    def make_folder(self, folder: str) -> None:
        with contextlib.suppress(FileExistsError):
            self._repeatable(self.fs.makedirs, folder.rstrip("/") or folder, exist_ok=True)

    @contextlib.contextmanager
    def create(self, path: str, size: int, *, durable: bool) -> Iterator[Writer]:
        file = self._repeatable(self.fs.open, path, "wb")
        try:
            yield (chunks := ChunkedWriter(lambda data: self._once(file.write, data)))
            chunks.flush()
        except BaseException:
            self.calls.tidy(file.close)
            raise
        self._once(file.close)
        if (stored := self.stat(path).size) != size:
            raise OSError(f"the store kept {stored:,} of {size:,} bytes")

    def _copy(self, source: str, target: str) -> None:
        try:
            try:
                self._repeatable(self.fs.cp_file, source, target)
            except NotImplementedError:
                size = self.stat(source).size
                with self.create(target, size, durable=False) as sink:
                    for start in range(0, size, CHUNK_BYTES):
                        sink.write(self.read(source, start, min(start + CHUNK_BYTES, size)))
        except BaseException:
            self._discard(target)
            raise

    def move(self, source: str, target: str, *, replace: bool) -> None:
        if not replace and self._exists(target):
            raise FileExistsError(target)
        self._uncache(target)
        if type(self.fs).mv is fsspec.AbstractFileSystem.mv:
            # That one reads names as patterns.
            self._copy(source, target)
            if remote_temp.is_unfinished(split(source)[1]):
                remote_temp.remove_or_warn(lambda: self.delete(source), "the store")
            else:
                self.delete(source)
            return
        self._once(self.fs.mv, source, target)
        # WebHDFS says nothing when it does not move.
        if self._exists(source):
            raise FileExistsError(target) if self._exists(target) else OSError("the move failed")
