"""Reading from a web server, in ranges where it allows."""

import contextlib
import io
import re
import tempfile
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any, NoReturn, TypeVar
from urllib.parse import quote

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem

from kerchive.stores import progress_bar
from kerchive.stores.base import Reader, Writer
from kerchive.stores.drivers.base import Driver, Stat, join
from kerchive.stores.local import FileReader
from kerchive.stores.timeouts import TimedCalls, retried
from kerchive.stores.urls import Url

Result = TypeVar("Result")

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_CHUNK_BYTES = 4 << 20
_ESCAPED = re.compile(r"(?:[\w/.~:@!$&'()*+,;=?-]|%[0-9A-Fa-f]{2})*", re.ASCII)


def connect(url: Url, options: dict[str, Any], calls: TimedCalls) -> tuple["_HttpDriver", str]:
    return _HttpDriver(HTTPFileSystem(**options), calls), url.text


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, aiohttp.ClientSSLError):
        return False
    kinds = ConnectionError | aiohttp.ClientConnectionError | aiohttp.ClientPayloadError
    return isinstance(error, kinds)


class _HttpDriver(Driver):
    """A read-only driver, whose paths are whole URLs."""

    def __init__(self, fs: Any, calls: TimedCalls) -> None:
        self._fs = fs
        self._calls = calls

    def _run(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return self._calls.run_on(self._fs.loop, coroutine)

    def _retried(self, request: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        return retried(lambda: self._run(request()), _is_transient)

    async def _get(self, url: str, span: str | None) -> Any:
        # Our deadline is for each request; aiohttp's would cut a long download short.
        options = {"timeout": aiohttp.ClientTimeout(), **self._fs.kwargs}
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        if span is not None:
            headers["Range"] = f"bytes={span}"
        session = await self._fs.set_session()
        # A URL that needs no escaping goes as it is, since a signature may cover its spelling.
        spelt = yarl.URL(url, encoded=self._fs.encoded or bool(_ESCAPED.fullmatch(url)))
        answer = await session.get(spelt, headers=headers, **options)
        if answer.status < 400 or answer.status == 416:
            return answer
        answer.close()
        kinds: dict[int, type[OSError]] = {
            **dict.fromkeys(_TRANSIENT_STATUSES, ConnectionError),
            **dict.fromkeys((401, 403), PermissionError),
            **dict.fromkeys((404, 410), FileNotFoundError),
        }
        raise kinds.get(answer.status, OSError)(f"HTTP {answer.status} {answer.reason}")

    def _probe(self, url: str) -> Stat | None:
        """A file's size, or None if the server has no ranges. A signed URL allows GET alone."""

        async def probe() -> Stat | None:
            async with await self._get(url, "0-0") as answer:
                size = answer.headers.get("Content-Range", "").rpartition("/")[2]
                if answer.status != 206 or not size.isdigit():
                    return None
                await answer.read()
                return Stat(int(size), [answer.headers.get(h) for h in ("ETag", "Last-Modified")])

        return self._retried(probe)

    def stat(self, path: str) -> Stat:
        return self._probe(path) or Stat(0, None)

    def fetch(self, path: str, name: str) -> Stat | Reader:
        return self._probe(path) or retried(lambda: self._download(path, name), _is_transient)

    def _download(self, url: str, name: str) -> Reader:
        answer = self._run(self._get(url, None))
        with contextlib.ExitStack() as resources:
            resources.callback(self._fs.loop.call_soon_threadsafe, answer.close)
            spool = resources.enter_context(tempfile.TemporaryFile())
            advance = resources.enter_context(
                progress_bar.bar(f"Fetching {name}", answer.content_length)
            )
            while chunk := self._run(answer.content.read(_CHUNK_BYTES)):
                advance(spool.write(chunk))
            return FileReader.of_temporary(spool, name)

    def read(self, path: str, start: int, stop: int) -> bytes:
        async def read() -> bytes:
            async with await self._get(path, f"{start}-{stop - 1}") as answer:
                return bytes(await answer.read()) if answer.status == 206 else b""

        return self._retried(read)

    def may_mean_changed(self, error: Exception) -> bool:
        return super().may_mean_changed(error) and not _is_transient(error)

    def child(self, folder: str, name: str) -> str:
        base, mark, query = folder.partition("?")
        return join(base, quote(name)) + mark + query

    def _refuse(self) -> NoReturn:
        raise io.UnsupportedOperation("http(s) URLs are read-only, and name single files")

    def entries(self, folder: str) -> dict[str, bool]:
        self._refuse()

    def delete(self, path: str) -> None:
        self._refuse()

    def upload(
        self, path: str, size: int, *, overwrite: bool, durable: bool
    ) -> AbstractContextManager[Writer]:
        self._refuse()
