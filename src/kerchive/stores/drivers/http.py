"""Reading from a web server, in ranges where it allows."""

import asyncio
import contextlib
import email.utils
import io
import re
import tempfile
import time
import urllib.request
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any, NoReturn, TypeVar
from urllib.parse import quote, unquote

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem

from kerchive.stores import progress_bar, timeouts
from kerchive.stores.base import Filler, Reader, Writer
from kerchive.stores.drivers.base import OVER_MANY_CONNECTIONS, Driver, Stat, join
from kerchive.stores.local import FileReader
from kerchive.stores.streams import HEAD_BYTES, declared_size
from kerchive.stores.timeouts import DEADLINE_OPTION, TimedCalls, retried
from kerchive.stores.urls import Url
from kerchive.stores.window import Busy

Result = TypeVar("Result")

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_BUSY_STATUSES = (429, 503)
_CHUNK_BYTES = 4 << 20
_MOST_REDIRECTS = 10
# The headers that do not follow a redirect to another server.
_CREDENTIALS = ("authorization", "cookie", "proxy-authorization")
_ESCAPED = re.compile(r"(?:[\w/.~:@!$&'()*+,;=?-]|%[0-9A-Fa-f]{2})*", re.ASCII)


def connect(url: Url, options: dict[str, Any], calls: TimedCalls) -> tuple["_HttpDriver", str]:
    return _HttpDriver(HTTPFileSystem(**options), calls), url.text


def _proxy_for(url: yarl.URL) -> str | None:
    """The proxy that the environment names. aiohttp's own look also sends .netrc's passwords."""
    is_direct = urllib.request.proxy_bypass(url.host or "")
    proxy = None if is_direct else urllib.request.getproxies().get(url.scheme)
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, aiohttp.ClientSSLError):
        return False
    kinds = ConnectionError | aiohttp.ClientConnectionError | aiohttp.ClientPayloadError
    return isinstance(error, kinds)


def _asked_pause(answer: Any) -> float | None:
    """The seconds after which a busy server wants the request again, if it says."""
    text = answer.headers.get("Retry-After", "").strip()
    if answer.status not in _TRANSIENT_STATUSES or not text:
        return None
    if text.isdecimal():
        return max(int(text), timeouts.FIRST_PAUSE_SECONDS)
    moment = email.utils.parsedate_tz(text)
    if moment is None:
        return None
    return max(email.utils.mktime_tz(moment) - time.time(), timeouts.FIRST_PAUSE_SECONDS)


def _first_byte(answer: Any) -> int | None:
    """Where in the file an answer starts. None if it is no range, or one of an encoded form."""
    found = re.match(r"bytes (\d+)-", answer.headers.get("Content-Range", ""))
    is_plain = answer.headers.get("Content-Encoding", "identity") == "identity"
    return int(found[1]) if found and answer.status == 206 and is_plain else None


class _HttpDriver(Driver):
    """A read-only driver, whose paths are whole URLs."""

    read_policy = OVER_MANY_CONNECTIONS

    def __init__(self, fs: Any, calls: TimedCalls) -> None:
        self._fs = fs
        self._calls = calls

    def _run(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return self._calls.run_on(self._fs.loop, coroutine)

    def _retried(self, attempt: Callable[[float | None], Result]) -> Result:
        # A connection may stall, so the first try bears only a short silence. The others have the
        # whole deadline, in case the server is only slow.
        silences = iter([self._calls.deadline / 10])
        return retried(lambda: attempt(next(silences, None)), _is_transient)

    async def _follow(self, text: str, headers: dict[str, str], options: dict[str, Any]) -> Any:
        """The answer at the end of a URL's redirects. aiohttp would respell each of them."""
        session, options = await self._fs.set_session(), dict(options)
        follows = options.pop("allow_redirects", True)
        # A URL that needs no escaping goes as it is, since a signature may cover its spelling.
        url = yarl.URL(text, encoded=self._fs.encoded or bool(_ESCAPED.fullmatch(text)))
        for _ in range(_MOST_REDIRECTS):
            given = {"proxy": proxy} | options if (proxy := _proxy_for(url)) else options
            answer = await session.get(url, headers=headers, allow_redirects=False, **given)
            if not (
                follows and 300 < answer.status < 400 and (to := answer.headers.get("Location"))
            ):
                return answer
            answer.close()
            before, url = url, url.join(yarl.URL(to, encoded=bool(_ESCAPED.fullmatch(to))))
            if url.origin() != before.origin():
                headers = {n: v for n, v in headers.items() if n.lower() not in _CREDENTIALS}
                options = {n: v for n, v in options.items() if n not in ("auth", "cookies")}
            elif before.user and not url.user:
                url = url.with_user(before.user).with_password(before.password)
            options.pop("params", None)
        raise OSError("it redirects without end")

    async def _get(self, url: str, span: str | None, silence: float | None) -> Any:
        """`silence` is for how many seconds the server may send nothing, if there is a limit."""
        # Our deadline is for each request; aiohttp's would cut a long download short.
        options = {"timeout": aiohttp.ClientTimeout(sock_read=silence), **self._fs.kwargs}
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        if span is not None:
            headers["Range"] = f"bytes={span}"
        end = time.monotonic() + self._calls.deadline
        answer = await self._follow(url, headers, options)
        while (pause := _asked_pause(answer)) is not None and time.monotonic() + pause < end:
            answer.close()
            self.window.narrow()
            await asyncio.sleep(pause)
            answer = await self._follow(url, headers, options)
        if answer.status < 400 or answer.status == 416:
            return answer
        answer.close()
        if pause is not None:
            raise OSError(
                f"HTTP {answer.status}, and it asks to be left alone past {DEADLINE_OPTION}"
            )
        if answer.status in _BUSY_STATUSES:
            self.window.narrow()
        kinds: dict[int, type[OSError]] = {
            **dict.fromkeys(_TRANSIENT_STATUSES, ConnectionError),
            **dict.fromkeys(_BUSY_STATUSES, Busy),
            **dict.fromkeys((401, 403), PermissionError),
            **dict.fromkeys((404, 410), FileNotFoundError),
        }
        raise kinds.get(answer.status, OSError)(f"HTTP {answer.status} {answer.reason}")

    def _probe(self, url: str) -> Stat | None:
        """A file's size, or None if the server has no ranges. A signed URL allows GET alone."""

        async def probe(silence: float | None) -> Stat | None:
            async with await self._get(url, "0-0", silence) as answer:
                size = answer.headers.get("Content-Range", "").rpartition("/")[2]
                if _first_byte(answer) is None or not size.isdigit():
                    return None
                await answer.read()
                marks = map(answer.headers.get, ("ETag", "Last-Modified"))
                return Stat(int(size), list(filter(None, marks)))

        return self._retried(lambda silence: self._run(probe(silence)))

    def stat(self, path: str) -> Stat:
        return self._probe(path) or Stat(0, None)

    def fetch(self, path: str, name: str) -> Stat | Reader:
        found = self._probe(path)
        # Without a version, only checksums would show that two ranges are of different files.
        if found and (found.version or self._has_checksums(path, found)):
            return found
        return self._retried(lambda silence: self._download(path, name, silence))

    def _has_checksums(self, path: str, found: Stat) -> bool:
        head = bytearray(min(HEAD_BYTES, found.size))
        self.read_into(path, 0, len(head), Filler([memoryview(head)]))
        return declared_size(head) is not None

    def _download(self, url: str, name: str, silence: float | None) -> Reader:
        answer = self._run(self._get(url, None, silence))
        with contextlib.ExitStack() as resources:
            resources.callback(self._fs.loop.call_soon_threadsafe, answer.close)
            spool = resources.enter_context(tempfile.TemporaryFile())
            advance = resources.enter_context(
                progress_bar.bar(f"Fetching {name}", answer.content_length)
            )
            while chunk := self._run(answer.content.read(_CHUNK_BYTES)):
                advance(spool.write(chunk))
            return FileReader.of_temporary(spool, name)

    def read_into(self, path: str, start: int, stop: int, filler: Filler) -> None:
        async def read(silence: float | None) -> None:
            if (first := start + filler.count) >= stop:
                return
            async with await self._get(path, f"{first}-{stop - 1}", silence) as answer:
                if _first_byte(answer) == first:
                    async for chunk, _ in answer.content.iter_chunks():
                        filler.add(chunk)

        # A server may send less than was asked for, or break off. Go on while bytes still come.
        before = -1
        while before < filler.count < stop - start:
            before = filler.count
            try:
                self._retried(lambda silence: self._run(read(silence)))
            except Exception as error:
                if filler.count == before or not _is_transient(error):
                    raise

    def may_mean_changed(self, error: Exception) -> bool:
        return super().may_mean_changed(error) and not _is_transient(error)

    def child(self, folder: str, name: str) -> str:
        base, mark, query = folder.partition("?")
        return join(base, quote(name)) + mark + query

    def split(self, path: str) -> tuple[str, str]:
        base, mark, query = path.partition("?")
        folder, name = super().split(base)
        return folder + mark + query, unquote(name)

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
