"""Amazon S3 and its like, through s3fs."""

import asyncio
import io
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

import botocore
import s3fs

from kerchive.errors import UsageError
from kerchive.stores import timeouts
from kerchive.stores.base import Filler, SharedUpload
from kerchive.stores.drivers.base import NoBucket, Stat
from kerchive.stores.drivers.buckets import (
    BucketDriver,
    SharedParts,
    Upload,
    bucket_and_key,
)
from kerchive.stores.timeouts import TimedCalls, retried
from kerchive.stores.urls import Url
from kerchive.stores.window import WIDEST

_VERSION = "?versionId="
_ACCESS_POINT = re.compile(r"(arn:[^/]*(?:outpost/[^/]+/)?accesspoint[/:][^/]+)/*(.*)", re.DOTALL)
# The store is busy, or has met another's write. botocore retries those for only a few seconds.
_TRY_LATER = re.compile(
    r"SlowDown|Throttl|TooManyRequests|RequestLimitExceeded|ServiceUnavailable|^(429|503)$"
    r"|ConditionalRequestConflict|OperationAborted"
)
_LONGEST_PAUSE_SECONDS = 20
_CHUNK_BYTES = 256 << 10


class _FileSystem(s3fs.S3FileSystem):  # type: ignore[misc]
    """s3fs without its own retries."""

    # botocore retries by itself, and s3fs would repeat each such series five times.
    retries = 1


class _BrokenOff(ConnectionError):
    """An answer ended early, which botocore does not retry."""


def connect(url: Url, options: dict[str, Any], calls: TimedCalls) -> tuple["_S3Driver", str]:
    arn = _ACCESS_POINT.fullmatch(url.authority + url.path)
    bucket, key = arn.groups() if arn else bucket_and_key(url)
    # botocore's own default is 10 connections.
    config = {"max_pool_connections": WIDEST} | (options.get("config_kwargs") or {})
    return _S3Driver(_FileSystem(**options | {"config_kwargs": config}), bucket, calls), key


def _code(error: BaseException) -> str:
    response = getattr(error.__cause__ or error, "response", None)
    return str(response.get("Error", {}).get("Code")) if isinstance(response, dict) else ""


def _object(path: str) -> dict[str, str]:
    key, _, version = path.partition(_VERSION)
    return {"Key": key, "VersionId": version} if version else {"Key": key}


class _S3Driver(BucketDriver):
    """One bucket."""

    async def call(self, method: str, **arguments: Any) -> Any:
        """Make a request, and again while the store is busy, until the deadline is near."""
        pause, end = timeouts.FIRST_PAUSE_SECONDS, time.monotonic() + self.calls.deadline
        while True:
            started = time.monotonic()
            if "Body" in arguments:
                arguments["Body"].seek(0)
            try:
                answer = await self.fs._call_s3(
                    method, self.fs.req_kw, Bucket=self.bucket, **arguments
                )
            except OSError as error:
                now = time.monotonic()
                if not _TRY_LATER.search(_code(error)) or now + pause + (now - started) > end:
                    raise
            else:
                if answer.get("ResponseMetadata", {}).get("RetryAttempts"):
                    self.window.narrow()
                return answer
            self.window.narrow()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def translate(self, error: Exception) -> Exception:
        code = _code(error)
        if code == "NoSuchBucket":
            return NoBucket(self.bucket)
        if code == "InvalidRange":
            return EOFError("it is shorter than it was")
        if code == "PreconditionFailed":
            return FileExistsError()
        # Ceph sends a code and no message, which s3fs gives as None.
        return type(error)(code) if code and error.args[-1:] == (None,) else error

    async def _get(self, path: str, start: int, stop: int, filler: Filler) -> Any:
        span = f"bytes={min(start + filler.count, stop - 1)}-{stop - 1}"
        answer = await self.call("get_object", **_object(path), Range=span)
        try:
            while chunk := await answer["Body"].read(_CHUNK_BYTES):
                filler.add(chunk)
        except Exception as error:
            raise _BrokenOff(str(error)) from None
        finally:
            answer["Body"].close()
        return answer

    def _range(self, key: str, start: int, stop: int, filler: Filler) -> Any:
        return retried(
            lambda: self.run(self._get(key, start, stop, filler)),
            lambda error: isinstance(error, _BrokenOff),
        )

    def stat(self, path: str) -> Stat:
        if not path or path.endswith("/"):
            raise IsADirectoryError(path)
        # Unlike HEAD, a GET says whether it is the key or the bucket that is missing.
        try:
            answer = self._range(path, 0, 1, Filler(()))
        except EOFError:
            return Stat(0, None)
        size = answer.get("ContentRange", "").rpartition("/")[2] or answer["ContentLength"]
        # Only on request, since reading by version takes a right of its own.
        version = answer.get("VersionId") if self.fs.version_aware else None
        pinned = f"{_object(path)['Key']}{_VERSION}{version}" if version else None
        return Stat(int(size), answer.get("ETag"), pinned)

    def read_into(self, path: str, start: int, stop: int, filler: Filler) -> None:
        self._range(path, start, stop, filler)

    def objects(self, prefix: str) -> Iterator[tuple[str, object]]:
        where = {"Prefix": prefix, "Delimiter": "/"}
        while True:
            page = self.run(self.call("list_objects_v2", **where))
            yield from ((item["Key"], item.get("ETag")) for item in page.get("Contents", ()))
            yield from ((item["Prefix"], None) for item in page.get("CommonPrefixes", ()))
            if not page.get("IsTruncated"):
                return
            where["ContinuationToken"] = page["NextContinuationToken"]

    def delete(self, path: str) -> None:
        self.run(self.call("delete_object", **_object(path)))

    def new_upload(self, key: str, size: int, *, overwrite: bool) -> Upload:
        if _VERSION in key:
            raise UsageError("A version cannot be written to. Leave ?versionId= out of the URL.")
        if not overwrite and tuple(map(int, botocore.__version__.split(".")[:3])) < (1, 35, 2):
            # s3fs would drop the condition without a word.
            raise UsageError("overwrite=False on S3 needs botocore 1.35.2 or later. Upgrade s3fs.")
        return _MultipartUpload(self, key, overwrite)

    def shared_upload(self, path: str, *, overwrite: bool) -> SharedUpload:
        return _SharedMultipart(self, path, overwrite=overwrite)


class _SharedMultipart(SharedParts):
    """One multipart upload, whose id all processes know."""

    smallest_part = 5 << 20
    has_numbered_parts = True
    upload: "_MultipartUpload"

    def begin(self) -> str:
        self.start()
        return self.upload.where["UploadId"]

    def join(self, ticket: str, rank: int) -> None:
        self.upload.where["UploadId"] = ticket
        # The file's own first part replaces it. Ceph refuses a commit that leaves a part out.
        self.driver.run(self.upload.send(0, 0, io.BytesIO(b"\0")))

    def sees_probes(self, ranks: range) -> bool:
        """True, as only the store that began an upload takes a part of it."""
        return True


class _MultipartUpload(Upload):
    """S3's multipart upload. Unless it may overwrite, the commit is conditional."""

    def __init__(self, s3: _S3Driver, key: str, overwrite: bool) -> None:
        self._call = s3.call
        self.where = {"Key": key}
        self._checksum = f"Checksum{s3.fs.s3_additional_kwargs.get('ChecksumAlgorithm')}"
        self._metadata = s3.fs.s3_additional_kwargs.get("Metadata", {}) | self.tag
        self._condition = {} if overwrite else {"IfNoneMatch": "*"}

    async def whole(self, data: io.BytesIO) -> None:
        await self._call(
            "put_object", Body=data, Metadata=self._metadata, **self.where, **self._condition
        )

    async def begin(self) -> None:
        answer = await self._call("create_multipart_upload", Metadata=self._metadata, **self.where)
        self.where["UploadId"] = answer["UploadId"]

    async def send(self, number: int, offset: int, data: io.BytesIO) -> Any:
        answer = await self._call("upload_part", PartNumber=number + 1, Body=data, **self.where)
        proofs = {name: answer[name] for name in ("ETag", self._checksum) if name in answer}
        return {"PartNumber": number + 1, **proofs}

    async def commit(self, receipts: list[Any]) -> None:
        arguments = {"MultipartUpload": {"Parts": receipts}, **self.where, **self._condition}
        await self._call("complete_multipart_upload", **arguments)

    async def abort(self) -> None:
        await self._call("abort_multipart_upload", **self.where)

    async def stored_metadata(self) -> Mapping[str, str]:
        return dict((await self._call("head_object", Key=self.where["Key"]))["Metadata"])
