"""Google Cloud Storage, through gcsfs."""

import contextlib
import functools
import io
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gcsfs import core

from kerchive.stores import remote_temp
from kerchive.stores.base import SharedUpload, Writer
from kerchive.stores.drivers.base import NoBucket, Stat, split
from kerchive.stores.drivers.buckets import BucketDriver, Upload, bucket_and_key
from kerchive.stores.timeouts import ATTEMPTS, TimedCalls
from kerchive.stores.urls import Url

_CONTENT_TYPE = {"Content-Type": "application/octet-stream"}
_MOST_COMPOSED = 32


def connect(url: Url, options: dict[str, Any], calls: TimedCalls) -> tuple["_GcsDriver", str]:
    bucket, key = bucket_and_key(url)
    # Not gcsfs's default class, whose uploads may take a gRPC route that ours cannot follow.
    return _GcsDriver(core.GCSFileSystem(**options), bucket, calls), key


def _version(item: Any) -> object:
    return item.get("generation"), item.get("crc32c")


class _GcsDriver(BucketDriver):
    """One bucket, through the JSON API."""

    def translate(self, error: Exception) -> Exception:
        is_denied = str(error).startswith("Forbidden") or getattr(error, "code", None) == 401
        return PermissionError(str(error)) if is_denied else error

    def _get(self, path: str, *arguments: str, **query: Any) -> Any:
        return json.loads(self.run(self.fs._call("GET", path, self.bucket, *arguments, **query))[1])

    def _page(self, **query: Any) -> Any:
        try:
            return self._get("b/{}/o", delimiter="/", **query)
        except FileNotFoundError:
            raise NoBucket(self.bucket) from None

    def stat(self, path: str) -> Stat:
        if not path or path.endswith("/"):
            raise IsADirectoryError(path)
        try:
            found = self._get("b/{}/o/{}", path)
        except FileNotFoundError as missing:
            try:
                self._page(prefix=path, maxResults=1)
            except PermissionError:
                raise missing from None
            raise
        return Stat(int(found["size"]), _version(found))

    def read(self, path: str, start: int, stop: int) -> bytes:
        # gcsfs's own functions would take a "#" in the name for a generation.
        url, span = f"{self.fs._location}/download/storage/v1/b/{{}}/o/{{}}", f"{start}-{stop - 1}"
        headers = {"Range": f"bytes={span}"}
        request = self.fs._call("GET", url, self.bucket, path, alt="media", headers=headers)
        return bytes(self.run(request)[1])

    def objects(self, prefix: str) -> Iterator[tuple[str, object]]:
        token = None
        while True:
            page = self._page(prefix=prefix, pageToken=token)
            yield from ((item["name"], _version(item)) for item in page.get("items", ()))
            yield from ((folder, None) for folder in page.get("prefixes", ()))
            if not (token := page.get("nextPageToken")):
                return

    def delete(self, path: str) -> None:
        self.run(self.fs._call("DELETE", "b/{}/o/{}", self.bucket, path))

    def new_upload(self, key: str, size: int, *, overwrite: bool) -> Upload:
        return _ResumableUpload(self, key, size, overwrite)

    def shared_upload(self, path: str, *, overwrite: bool) -> SharedUpload:
        return _ComposedUpload(self, path, overwrite=overwrite)


class _ComposedUpload(SharedUpload):
    """A hidden object for each range, beside the file, which the store then composes."""

    def __init__(self, gcs: _GcsDriver, key: str, *, overwrite: bool) -> None:
        self._gcs, self._key, self._overwrite = gcs, key, overwrite
        self._folder, self._ticket = split(key)[0], ""

    def begin(self) -> str:
        self._gcs.check_target(self._key, overwrite=self._overwrite)
        self._ticket = remote_temp.unfinished_name()
        return self._ticket

    def _hidden(self, name: str) -> str:
        return f"{self._folder}{self._ticket}.{name}"

    def _store(self, name: str, size: int, fill: Callable[[Writer], object]) -> str:
        with self._gcs.upload(
            key := self._hidden(name), size, overwrite=True, durable=True
        ) as sink:
            fill(sink)
        return key

    def join(self, ticket: str, rank: int) -> None:
        self._ticket = ticket
        self._store(f"probe-{rank}", 1, lambda sink: sink.write(b"\0"))

    def sees_probes(self, ranks: range) -> bool:
        """Deleting them also proves that the ranges' objects can be removed afterwards."""
        for rank in ranks:
            self._gcs.delete(self._hidden(f"probe-{rank}"))
        return True

    def write(self, span: range, size: int, part: int, fill: Callable[[Writer], None]) -> list[Any]:
        return [self._store(f"range-{span.start}", len(span), fill)]

    def _compose(self, key: str, sources: list[str], metadata: Any, **condition: str) -> None:
        body = {
            "sourceObjects": [{"name": source} for source in sources],
            # Objects that are deleted in any other way are kept, and billed, under soft delete.
            "deleteSourceObjects": True,
            "destination": {"contentType": _CONTENT_TYPE["Content-Type"], "metadata": metadata},
        }
        gcs = self._gcs
        gcs.run(gcs.fs._call("POST", "b/{}/o/{}/compose", gcs.bucket, key, json=body, **condition))

    def _joined(self, key: str, sources: list[str]) -> str:
        try:
            self._compose(key, sources, {})
        except FileNotFoundError:
            # The client repeats a request whose answer was lost, and by then the sources are gone.
            self._gcs.stat(key)
        return key

    def commit(self, receipts: list[Any]) -> None:
        while (count := len(receipts)) > _MOST_COMPOSED:
            receipts = [
                self._joined(self._hidden(f"{n}-of-{count}"), receipts[n : n + _MOST_COMPOSED])
                for n in range(0, count, _MOST_COMPOSED)
            ]
        upload = self._gcs.new_upload(self._key, 0, overwrite=self._overwrite)
        condition = {} if self._overwrite else {"ifGenerationMatch": "0"}
        send = functools.partial(self._compose, self._key, receipts, upload.tag, **condition)
        self._gcs.commit(self._key, upload, send, overwrite=self._overwrite)

    def close(self) -> None:
        def remove() -> None:
            for name in self._gcs.entries(self._folder):
                if name.startswith(self._ticket) or remote_temp.is_abandoned(name):
                    with contextlib.suppress(FileNotFoundError):
                        self._gcs.delete(self._folder + name)

        if self._ticket:
            remote_temp.remove_or_warn(remove, "the bucket")


class _ResumableUpload(Upload):
    """An upload whose parts go in order. Composing is quicker, but a kill leaves its parts."""

    in_order = True

    def __init__(self, gcs: _GcsDriver, key: str, size: int, overwrite: bool) -> None:
        self._fs = gcs.fs
        self._where = gcs.bucket, key
        self._size = size
        self._mode = "overwrite" if overwrite else "create"

    async def whole(self, data: io.BytesIO) -> None:
        await core.simple_upload(self._fs, *self._where, data.getvalue(), self.tag, mode=self._mode)

    async def begin(self) -> None:
        self._session = await core.initiate_upload(
            self._fs, *self._where, metadata=self.tag, mode=self._mode
        )

    async def send(self, number: int, offset: int, data: io.BytesIO) -> Any:
        """Send a part until the store has it all. gcsfs takes "nothing stored" for a success."""
        content = data.getvalue()
        stored, stop, fruitless = offset, offset + len(content), 0
        while fruitless < ATTEMPTS:
            span = {"Content-Range": f"bytes {stored}-{stop - 1}/{self._size}"}
            headers, text = await self._fs._call(
                "POST", self._session, headers=span | _CONTENT_TYPE, data=content[stored - offset :]
            )
            if text and "Range" not in headers:
                return json.loads(text)
            before, stored = stored, int(headers.get("Range", "").rpartition("-")[2] or -1) + 1
            if stored >= stop:
                return None
            if stored < offset:
                break
            fruitless += stored <= before
        raise OSError(f"the store kept {stored:,} of the first {stop:,} bytes of the upload")

    async def stored_metadata(self) -> Mapping[str, str]:
        _, text = await self._fs._call("GET", "b/{}/o/{}", *self._where)
        return dict(json.loads(text).get("metadata") or {})

    async def commit(self, receipts: list[Any]) -> None:
        # The last part commits. gcsfs takes the answer "cancelled" for a success, so look.
        if int((receipts[-1] or {}).get("size", -1)) != self._size:
            raise OSError("the store did not confirm the upload")

    async def abort(self) -> None:
        # Once, without gcsfs's retries: a session that is left expires by itself.
        async with self._fs.session.delete(self._session):
            pass
