"""Google Cloud Storage, through gcsfs."""

import json
from collections.abc import Mapping
from typing import Any

from gcsfs import core

from kerchive.stores.drivers.base import NoBucket, Stat
from kerchive.stores.drivers.buckets import BucketDriver, Upload, bucket_and_key, prefix_of
from kerchive.stores.timeouts import ATTEMPTS, TimedCalls
from kerchive.stores.urls import Url

_CONTENT_TYPE = {"Content-Type": "application/octet-stream"}


def connect(url: Url, options: dict[str, Any], calls: TimedCalls) -> tuple["_GcsDriver", str]:
    bucket, key = bucket_and_key(url)
    # Not gcsfs's default class, whose uploads may take a gRPC route that ours cannot follow.
    return _GcsDriver(core.GCSFileSystem(**options), bucket, calls), key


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
        return Stat(int(found["size"]), (found.get("generation"), found.get("crc32c")))

    def read(self, path: str, start: int, stop: int) -> bytes:
        # gcsfs's own functions would take a "#" in the name for a generation.
        url, span = f"{self.fs._location}/download/storage/v1/b/{{}}/o/{{}}", f"{start}-{stop - 1}"
        headers = {"Range": f"bytes={span}"}
        request = self.fs._call("GET", url, self.bucket, path, alt="media", headers=headers)
        return bytes(self.run(request)[1])

    def entries(self, folder: str) -> dict[str, bool]:
        prefix, names, token = prefix_of(folder), [], None
        while True:
            page = self._page(prefix=prefix, pageToken=token)
            names += [item["name"].removeprefix(prefix) for item in page.get("items", ())]
            if not (token := page.get("nextPageToken")):
                return {name: False for name in names if name and "/" not in name}

    def delete(self, path: str) -> None:
        self.run(self.fs._call("DELETE", "b/{}/o/{}", self.bucket, path))

    def new_upload(self, key: str, size: int, *, overwrite: bool) -> Upload:
        return _ResumableUpload(self, key, size, overwrite)


class _ResumableUpload(Upload):
    """An upload whose parts go in order. Composing is quicker, but a kill leaves its parts."""

    in_order = True

    def __init__(self, gcs: _GcsDriver, key: str, size: int, overwrite: bool) -> None:
        self._fs = gcs.fs
        self._where = gcs.bucket, key
        self._size = size
        self._mode = "overwrite" if overwrite else "create"

    async def whole(self, data: bytes) -> None:
        await core.simple_upload(self._fs, *self._where, data, self.tag, mode=self._mode)

    async def begin(self) -> None:
        self._session = await core.initiate_upload(
            self._fs, *self._where, metadata=self.tag, mode=self._mode
        )

    async def send(self, number: int, offset: int, data: bytes) -> Any:
        """Send a part until the store has it all. gcsfs takes "nothing stored" for a success."""
        stored, stop, fruitless = offset, offset + len(data), 0
        while fruitless < ATTEMPTS:
            span = {"Content-Range": f"bytes {stored}-{stop - 1}/{self._size}"}
            headers, text = await self._fs._call(
                "POST", self._session, headers=span | _CONTENT_TYPE, data=data[stored - offset :]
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
