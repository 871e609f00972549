"""HDFS, through hdfs-native, whose rename can both replace and refuse in one step."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import hdfs_native

from kerchive.display import printable
from kerchive.errors import UsageError
from kerchive.stores.base import Writer
from kerchive.stores.drivers import hadoop_settings
from kerchive.stores.drivers.base import Stat
from kerchive.stores.drivers.folders import ChunkedWriter, FolderDriver
from kerchive.stores.timeouts import TimedCalls
from kerchive.stores.urls import Url

_CLIENT_OPTIONS = ("config_dir", "kerberos_principal", "kerberos_keytab", "kerberos_cache")
# How long hdfs-native keeps an idle connection to a DataNode, and a margin.
_IDLE_SECONDS = 3.25
_last_read_by_process: dict[int, float] = {}


@contextlib.contextmanager
def _own_connections() -> Iterator[None]:
    """Wait until connections that came through a fork have expired, as they never answer."""
    process = os.getpid()
    for other, moment in tuple(_last_read_by_process.items()):
        if other != process:
            time.sleep(max(0, moment + _IDLE_SECONDS - time.monotonic()))
    try:
        yield
    finally:
        _last_read_by_process[process] = time.monotonic()


@functools.lru_cache(16)
def _client(url: str, settings: tuple[tuple[str, str], ...], surroundings: object) -> Any:
    """A client for these settings. `surroundings` are the process and Hadoop's variables."""
    config = dict(settings)
    named = {name: config.pop(name) for name in _CLIENT_OPTIONS if name in config}
    if unknown := [name for name in config if "." not in name]:
        raise UsageError(
            f"HDFS has no option {printable(unknown[0])}. Give Hadoop settings such as "
            f"dfs.replication, or host, port, {', '.join(_CLIENT_OPTIONS)}. "
            "The user comes from HADOOP_USER_NAME."
        )
    return hdfs_native.Client(url, config, **named)


def connect(url: Url, options: dict[str, Any], calls: TimedCalls) -> tuple["_HdfsDriver", str]:
    """Connect to HDFS. `options` are Hadoop settings, or `host` and `port` as for fsspec."""
    del options["use_listings_cache"]
    given = ":".join(str(options.pop(name)) for name in ("host", "port") if name in options)
    settings = tuple(sorted((name, str(value)) for name, value in options.items()))
    variables = frozenset(item for item in os.environ.items() if item[0].startswith("HADOOP_"))
    client = _client(f"{url.scheme}://{url.authority or given}", settings, (os.getpid(), variables))
    return _HdfsDriver(client, hadoop_settings.read(dict(settings)), calls), url.path or "/"


class _HdfsDriver(FolderDriver):
    """One HDFS cluster."""

    may_hide_failures = False

    def __init__(self, client: Any, new_files: hadoop_settings.NewFiles, calls: TimedCalls) -> None:
        super().__init__(calls)
        self._new_files = new_files
        self._client = client

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return self.calls.run(function, *args)
        except Exception as error:
            said = str(error).partition("\n")[0]
            if "AccessControlException" in said or "Permission denied" in said:
                raise PermissionError(said) from None
            if "FileAlreadyExistsException" in said:
                raise FileExistsError(said) from None
            raise

    def stat(self, path: str) -> Stat:
        found = self._run(self._client.get_file_info, path)
        if found.isdir:
            raise IsADirectoryError(path)
        return Stat(found.length, found.modification_time)

    def read(self, path: str, start: int, stop: int) -> bytes:
        def read() -> bytes:
            file = self._client.read(path)
            # It panics on a range past the end, which a replaced file may bring.
            return bytes(file.read_range(start, stop - start)) if stop <= len(file) else b""

        with _own_connections():
            return bytes(self._run(read))

    def listing(self, folder: str) -> dict[str, bool]:
        folder = folder.rstrip("/") or "/"
        found = self._run(lambda: list(self._client.list_status(folder, False)))
        if [item.path for item in found] == [folder]:
            raise NotADirectoryError(f"{folder} is a file")
        return {item.path.rpartition("/")[2]: item.isdir for item in found}

    def delete(self, path: str) -> None:
        self._run(self._client.delete, path, False)

    def make_folder(self, folder: str) -> None:
        self._run(
            self._client.mkdirs, folder.rstrip("/") or "/", 0o777 & ~self._new_files.umask, True
        )

    @contextlib.contextmanager
    def create(self, path: str, size: int, *, durable: bool) -> Iterator[Writer]:
        replication, block_bytes, umask = self._new_files
        options = hdfs_native.WriteOptions(block_bytes, replication, 0o666 & ~umask)
        file = self._run(self._client.create, path, options)
        try:
            yield (chunks := ChunkedWriter(lambda data: self._run(file.write, data)))
            chunks.flush()
            if durable:
                self._run(file.hsync)
        except BaseException:
            self.calls.tidy(file.close)
            raise
        self._run(file.close)

    def move(self, source: str, target: str, *, replace: bool) -> None:
        if replace:
            with contextlib.suppress(FileNotFoundError):
                mode = self._run(self._client.get_file_info, target).permission
                self._run(self._client.set_permission, source, mode)
        self._run(self._client.rename, source, target, replace)
