"""Object stores: an upload goes in parts, and is invisible until one last request commits it."""

import asyncio
import collections
import contextlib
import functools
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from kerchive.errors import UsageError
from kerchive.stores.base import SharedUpload, Writer
from kerchive.stores.drivers.base import OVER_MANY_CONNECTIONS, Driver, split
from kerchive.stores.timeouts import NoAnswer, TimedCalls
from kerchive.stores.urls import Url

Result = TypeVar("Result")

# The smallest that S3 takes, so that the memory is spread over the most connections.
_PART_BYTES = 5 << 20
# Parts that go one at a time are larger, to spend less time between them.
_LONE_PART_BYTES = 16 << 20
TAG = "kerchiveupload"
MOST_PARTS = 10_000
# A save may add 256 MB, of which a store's client and its own buffers take up to 110.
_BYTES_IN_FLIGHT = 110 << 20


class Upload(ABC):
    """One store's requests for one file."""

    in_order = False

    @abstractmethod
    async def whole(self, data: io.BytesIO) -> None:
        """Store a small file in one request."""

    async def begin(self) -> None:
        """Prepare for the first part."""

    @abstractmethod
    async def send(self, number: int, offset: int, data: io.BytesIO) -> Any:
        """Send a part, and return what `commit` needs to know of it."""

    @abstractmethod
    async def commit(self, receipts: list[Any]) -> None:
        """Make the parts the file."""

    async def abort(self) -> None:
        """Discard the parts."""

    @functools.cached_property
    def tag(self) -> dict[str, str]:
        """Metadata for the object, which no other upload gives one."""
        return {TAG: os.urandom(16).hex()}

    @abstractmethod
    async def stored_metadata(self) -> Mapping[str, str]:
        """The metadata of the object that is under the key now."""


class BucketDriver(Driver):
    """The base of drivers for object stores. Its paths are keys within one bucket."""

    read_policy = OVER_MANY_CONNECTIONS

    def __init__(self, fs: Any, bucket: str, calls: TimedCalls) -> None:
        self.fs = fs
        self.bucket = bucket
        self.calls = calls
        self._has_answered = False
        # Whether the latest upload found its target to exist. Empty if it did not look.
        self._seen: dict[str, bool] = {}
        self._latest_listing: dict[str, dict[str, bool]] = {}

    def run(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        result = self.calls.result(self.start(coroutine))
        self._has_answered = True
        return result

    def start(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        async def translated() -> Result:
            try:
                return await coroutine
            except Exception as error:
                raise self.translate(error) from None

        return asyncio.run_coroutine_threadsafe(translated(), self.fs.loop)

    def translate(self, error: Exception) -> Exception:
        """The error of Python's own that one of the store's stands for."""
        return error

    @abstractmethod
    def new_upload(self, key: str, size: int, *, overwrite: bool) -> Upload:
        """The requests that will store one file."""

    @abstractmethod
    def objects(self, prefix: str) -> Iterable[tuple[str, object]]:
        """The key and the version of each object in a folder. A folder's key ends in a slash."""

    def _listed(self, folder: str) -> dict[str, object]:
        prefix = f"{folder.rstrip('/')}/".lstrip("/")
        return {key.removeprefix(prefix): version for key, version in self.objects(prefix)}

    def entries(self, folder: str) -> dict[str, bool]:
        names = self._listed(folder)
        # An emulator may list the objects of a folder in place of the folder.
        found = {name.partition("/")[0]: True for name in names if "/" in name}
        found.update((name, False) for name in names if "/" not in name)
        found.pop("", None)
        return found

    def versions(self, folder: str) -> dict[str, object]:
        return {name: tag for name, tag in self._listed(folder).items() if name and "/" not in name}

    def _exists(self, key: str) -> bool:
        try:
            self.stat(key)
        except (FileNotFoundError, IsADirectoryError, PermissionError):
            # The right to write does not bring the right to read.
            return False
        return True

    def _has_stored(self, upload: Upload) -> bool:
        found: list[Mapping[str, str]] = []
        self.calls.tidy(lambda: found.append(self.run(upload.stored_metadata())))
        return any(
            name.lower() == TAG and tag == upload.tag[TAG] for m in found for name, tag in m.items()
        )

    def check_target(self, path: str, *, overwrite: bool) -> None:
        # Some servers make a bucket that a write names, so a write is never the first request.
        self._seen = seen = {} if overwrite and self._has_answered else {path: self._exists(path)}
        if not overwrite and seen[path]:
            raise FileExistsError(path)

    def was_seen(self, path: str) -> bool:
        if (found := self._seen.get(path)) is not None:
            return found
        folder, name = split(path)
        listed = self._latest_listing.get(folder.rstrip("/"))
        return self._exists(path) if listed is None else name in listed

    def checked_entries(self, folder: str) -> dict[str, bool]:
        self._latest_listing = {folder.rstrip("/"): (found := self.entries(folder))}
        return found

    def commit(
        self, path: str, upload: Upload, send: Callable[[], object], *, overwrite: bool
    ) -> None:
        """Have `send` make the last request of an upload, and find out what its failure means."""
        try:
            send()
        except Exception as error:
            # A client that repeats a commit whose answer was lost meets its own object.
            if not isinstance(error, NoAnswer | PermissionError) and self._has_stored(upload):
                return
            # Each store has its own error for a writer that lost a race, so look at the file.
            if not overwrite and not isinstance(error, NoAnswer) and self._exists(path):
                raise FileExistsError(path) from None
            raise

    @contextlib.contextmanager
    def upload(self, path: str, size: int, *, overwrite: bool, durable: bool) -> Iterator[Writer]:
        self.check_target(path, overwrite=overwrite)
        upload = self.new_upload(path, size, overwrite=overwrite)
        parts = _PartWriter(self, upload, _part_bytes(upload, size))
        try:
            yield parts
            self.commit(path, upload, parts.commit, overwrite=overwrite)
        except BaseException:
            parts.abort()
            raise


def _part_bytes(upload: Upload, size: int) -> int:
    unit = _LONE_PART_BYTES if upload.in_order else _PART_BYTES
    return unit * max(1, -(-size // (unit * MOST_PARTS)))


class SharedParts(SharedUpload):
    """The base of uploads whose parts may come from any process."""

    # If False, a part may have any size, and start anywhere.
    has_numbered_parts = False

    def __init__(self, driver: BucketDriver, key: str, *, overwrite: bool) -> None:
        self.driver, self.key, self._overwrite = driver, key, overwrite
        self.upload = driver.new_upload(key, 0, overwrite=overwrite)
        self._is_open = False

    def start(self) -> None:
        """The part of `begin` that all such stores share."""
        self.driver.check_target(self.key, overwrite=self._overwrite)
        self.driver.run(self.upload.begin())
        self._is_open = True

    def write(self, span: range, size: int, part: int, fill: Callable[[Writer], None]) -> list[Any]:
        if not self.has_numbered_parts:
            part = _part_bytes(self.upload, size)
        parts = _PartWriter(self.driver, self.upload, part, first=span.start // part)
        try:
            fill(parts)
            return parts.flush()
        finally:
            parts.cancel()

    def commit(self, receipts: list[Any]) -> None:
        def send() -> None:
            self.driver.run(self.upload.commit(receipts))

        self.driver.commit(self.key, self.upload, send, overwrite=self._overwrite)
        self._is_open = False

    def close(self) -> None:
        if self._is_open:
            self.driver.calls.tidy(lambda: self.driver.run(self.upload.abort()))


class _PartWriter:
    """Cuts what is written into parts, and keeps many of them in flight."""

    def __init__(
        self, driver: BucketDriver, upload: Upload, part_bytes: int, first: int | None = None
    ) -> None:
        """`first` is the number of its first part, in an upload that has begun already."""
        self._driver = driver
        self._upload = upload
        self._part_bytes = part_bytes
        self._at_once = 1 if upload.in_order else max(1, _BYTES_IN_FLIGHT // self._part_bytes)
        self._buffer = io.BytesIO()
        self._in_flight: collections.deque[Future[Any]] = collections.deque()
        self._receipts: list[Any] = []
        self._has_begun, self._number = first is not None, first or 0

    def write(self, data: memoryview | bytes) -> None:
        rest = memoryview(data)
        while rest:
            # The last part is held back, because on some stores it commits the file.
            if self._buffer.tell() == self._part_bytes:
                self._send()
            rest = rest[self._buffer.write(rest[: self._part_bytes - self._buffer.tell()]) :]

    def _send(self) -> None:
        if not self._has_begun:
            self._driver.run(self._upload.begin())
            self._has_begun = True
        self._settle(min(self._at_once, self._driver.window.width) - 1)
        # As a stream, of which the client makes no copy.
        number, data = self._number, self._buffer
        self._number, self._buffer = number + 1, io.BytesIO()
        sending = self._upload.send(number, number * self._part_bytes, data)
        self._in_flight.append(self._driver.start(sending))

    def _settle(self, allowed: int) -> None:
        while len(self._in_flight) > allowed:
            self._receipts.append(self._driver.calls.result(self._in_flight.popleft()))
            self._driver.window.widen()

    def flush(self) -> list[Any]:
        """Send the last part, and return the receipts of all."""
        self._send()
        self._settle(0)
        return self._receipts

    def commit(self) -> None:
        if self._has_begun:
            self._driver.run(self._upload.commit(self.flush()))
        else:
            self._driver.run(self._upload.whole(self._buffer))

    def cancel(self) -> None:
        for future in self._in_flight:
            future.cancel()

    def abort(self) -> None:
        self.cancel()
        if self._has_begun:
            self._driver.calls.tidy(lambda: self._driver.run(self._upload.abort()))


def bucket_and_key(url: Url) -> tuple[str, str]:
    if not url.authority or ":" in url.authority:
        raise UsageError(
            f"Write the URL as {url.scheme}://bucket/name. Credentials and endpoints go in "
            "storage_options."
        )
    return url.authority, url.path.lstrip("/")
