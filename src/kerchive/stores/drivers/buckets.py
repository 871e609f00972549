"""Object stores: an upload goes in parts, and is invisible until one last request commits it."""

import asyncio
import collections
import contextlib
import functools
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from kerchive.errors import UsageError
from kerchive.stores.base import Writer
from kerchive.stores.drivers.base import Driver
from kerchive.stores.timeouts import NoAnswer, TimedCalls
from kerchive.stores.urls import Url

Result = TypeVar("Result")

_PART_BYTES = 8 << 20
TAG = "kerchiveupload"
_MOST_PARTS = 10_000
# The drivers copy each part once more on its way out.
_BYTES_IN_FLIGHT = 64 << 20


class Upload(ABC):
    """One store's requests for one file."""

    in_order = False

    @abstractmethod
    async def whole(self, data: bytes) -> None:
        """Store a small file in one request."""

    async def begin(self) -> None:
        """Prepare for the first part."""

    @abstractmethod
    async def send(self, number: int, offset: int, data: bytes) -> Any:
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

    def __init__(self, fs: Any, bucket: str, calls: TimedCalls) -> None:
        self.fs = fs
        self.bucket = bucket
        self.calls = calls
        self._has_answered = False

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

    @contextlib.contextmanager
    def upload(self, path: str, size: int, *, overwrite: bool, durable: bool) -> Iterator[Writer]:
        # Some servers make a bucket that a write names, so a write is never the first request.
        if not (overwrite and self._has_answered) and self._exists(path) and not overwrite:
            raise FileExistsError(path)
        parts = _PartWriter(self, upload := self.new_upload(path, size, overwrite=overwrite), size)
        try:
            yield parts
            try:
                parts.commit()
            except Exception as error:
                # A client that repeats a commit whose answer was lost meets its own object.
                if not isinstance(error, NoAnswer | PermissionError) and self._has_stored(upload):
                    return
                # Each store has its own way to tell the loser of a race.
                if not overwrite and not isinstance(error, NoAnswer) and self._exists(path):
                    raise FileExistsError(path) from None
                raise
        except BaseException:
            parts.abort()
            raise


class _PartWriter:
    """Cuts what is written into parts, and keeps a few of them in flight."""

    def __init__(self, driver: BucketDriver, upload: Upload, size: int) -> None:
        self._driver = driver
        self._upload = upload
        # Parts that go one at a time are larger, to spend less time between them.
        fewest = 2 if upload.in_order else 1
        self._part_bytes = _PART_BYTES * max(fewest, -(-size // (_PART_BYTES * _MOST_PARTS)))
        self._at_once = 1 if upload.in_order else max(1, _BYTES_IN_FLIGHT // self._part_bytes)
        self._buffer = io.BytesIO()
        self._in_flight: collections.deque[Future[Any]] = collections.deque()
        self._receipts: list[Any] = []
        self._started = 0

    def write(self, data: memoryview | bytes) -> None:
        rest = memoryview(data)
        while rest:
            # The last part is held back, because on some stores it commits the file.
            if self._buffer.tell() == self._part_bytes:
                self._send()
            rest = rest[self._buffer.write(rest[: self._part_bytes - self._buffer.tell()]) :]

    def _send(self) -> None:
        if not self._started:
            self._driver.run(self._upload.begin())
        self._settle(self._at_once - 1)
        number, data = self._started, self._buffer.getvalue()
        self._started, self._buffer = number + 1, io.BytesIO()
        sending = self._upload.send(number, number * self._part_bytes, data)
        self._in_flight.append(self._driver.start(sending))

    def _settle(self, allowed: int) -> None:
        while len(self._in_flight) > allowed:
            self._receipts.append(self._driver.calls.result(self._in_flight.popleft()))

    def commit(self) -> None:
        if not self._started:
            self._driver.run(self._upload.whole(self._buffer.getvalue()))
            return
        self._send()
        self._settle(0)
        self._driver.run(self._upload.commit(self._receipts))

    def abort(self) -> None:
        for future in self._in_flight:
            future.cancel()
        if self._started:
            self._driver.calls.tidy(lambda: self._driver.run(self._upload.abort()))


def bucket_and_key(url: Url) -> tuple[str, str]:
    if not url.authority or ":" in url.authority:
        raise UsageError(
            f"Write the URL as {url.scheme}://bucket/name. Credentials and endpoints go in "
            "storage_options."
        )
    return url.authority, url.path.lstrip("/")


def prefix_of(folder: str) -> str:
    return f"{folder.rstrip('/')}/".lstrip("/")
