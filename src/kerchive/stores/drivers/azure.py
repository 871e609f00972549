"""Azure Blob Storage and Data Lake Gen2, through the client that adlfs sets up."""

import io
import os
import re
from collections.abc import Mapping
from typing import Any

import adlfs

from kerchive.stores.base import SharedUpload
from kerchive.stores.drivers.base import NoBucket, Stat
from kerchive.stores.drivers.buckets import BucketDriver, SharedParts, Upload, bucket_and_key
from kerchive.stores.timeouts import TimedCalls
from kerchive.stores.urls import Url


def connect(url: Url, options: dict[str, Any], calls: TimedCalls) -> tuple["_AzureDriver", str]:
    authority, key = bucket_and_key(url)
    container, _, host = authority.partition("@")
    if not host and re.search(r"\.(dfs|blob)\.", authority):
        # As in abfs://account.dfs.core.windows.net/container/name.
        host, (container, _, key) = authority, key.partition("/")
    if host:
        options = {"account_name": host.partition(".")[0]} | options
    if "." in host:
        # adlfs would otherwise assume the public cloud.
        options = {"account_host": host.replace(".dfs.", ".blob.", 1)} | options
    return _AzureDriver(adlfs.AzureBlobFileSystem(**options), container, calls), key


class _AzureDriver(BucketDriver):
    """One container."""

    def blob(self, key: str) -> Any:
        return self.fs.service_client.get_blob_client(self.bucket, key)

    def translate(self, error: Exception) -> Exception:
        code, status = getattr(error, "error_code", None), getattr(error, "status_code", None)
        if code == "ContainerNotFound":
            return NoBucket(self.bucket, "container")
        if code == "InvalidBlockList":
            return OSError("another writer replaced it during this upload")
        if code == "BlobAlreadyExists":
            return FileExistsError()
        if status in (401, 403):
            return PermissionError(getattr(code, "value", code))
        return FileNotFoundError() if status == 404 else error

    def stat(self, path: str) -> Stat:
        if not path or path.endswith("/"):
            raise IsADirectoryError(path)
        found = self.run(self.blob(path).get_blob_properties())
        if _is_folder(found):
            raise IsADirectoryError(path)
        return Stat(found.size, found.etag)

    def read(self, path: str, start: int, stop: int) -> bytes:
        async def download() -> bytes:
            return bytes(await (await self.blob(path).download_blob(start, stop - start)).readall())

        return self.run(download())

    def objects(self, prefix: str) -> list[tuple[str, object]]:
        async def walk() -> list[tuple[str, object]]:
            container = self.fs.service_client.get_container_client(self.bucket)
            return [
                (f"{item.name}/", None) if _is_folder(item) else (item.name, item.etag)
                async for item in container.walk_blobs(prefix, include=["metadata"])
            ]

        return self.run(walk())

    def delete(self, path: str) -> None:
        self.run(self.blob(path).delete_blob())

    def new_upload(self, key: str, size: int, *, overwrite: bool) -> Upload:
        return _BlockUpload(self.blob(key), overwrite)

    def shared_upload(self, path: str, *, overwrite: bool) -> SharedUpload:
        return _SharedBlocks(self, path, overwrite=overwrite)


class _SharedBlocks(SharedParts):
    """Blocks of one blob, which any process may stage."""

    driver: _AzureDriver

    def begin(self) -> str:
        self.start()
        self._ticket = os.urandom(12).hex()
        return self._ticket

    def join(self, ticket: str, rank: int) -> None:
        # All of a blob's ids must be of one length.
        self.driver.run(self.driver.blob(self.key).stage_block(f"{ticket}{rank:08}", b"\0"))

    def sees_probes(self, ranks: range) -> bool:
        _, staged = self.driver.run(self.driver.blob(self.key).get_block_list("uncommitted"))
        return {f"{self._ticket}{rank:08}" for rank in ranks} <= {block.id for block in staged}


def _is_folder(item: Any) -> bool:
    metadata = getattr(item, "metadata", None) or {}
    # Data Lake, blobfuse and adlfs each mark a folder in their own way.
    marks = {name.lower() for name, value in metadata.items() if str(value).lower() == "true"}
    return bool(item.name.endswith("/") or marks & {"hdi_isfolder", "is_directory"})


class _BlockUpload(Upload):
    """An upload in blocks. Those that are never committed expire by themselves."""

    def __init__(self, blob: Any, overwrite: bool) -> None:
        self._blob = blob
        self._overwrite = overwrite

    async def whole(self, data: io.BytesIO) -> None:
        await self._blob.upload_blob(data.getvalue(), overwrite=self._overwrite, metadata=self.tag)

    async def send(self, number: int, offset: int, data: io.BytesIO) -> Any:
        # Writers of one blob share its blocks, so numbered ids would mix their files.
        await self._blob.stage_block(block := os.urandom(16).hex(), data.getvalue())
        return block

    async def commit(self, receipts: list[Any]) -> None:
        condition = {} if self._overwrite else {"if_none_match": "*"}
        await self._blob.commit_block_list(receipts, metadata=self.tag, **condition)

    async def stored_metadata(self) -> Mapping[str, str]:
        return dict((await self._blob.get_blob_properties()).metadata)
