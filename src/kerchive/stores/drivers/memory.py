"""fsspec's `memory://`, which lasts as long as the process."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import fsspec
from fsspec.implementations.memory import MemoryFile

from kerchive.stores.base import Writer
from kerchive.stores.drivers.generic import FsspecDriver
from kerchive.stores.timeouts import TimedCalls
from kerchive.stores.urls import Url

_committing = threading.Lock()


def connect(url: Url, options: dict[str, Any], calls: TimedCalls) -> tuple["_MemoryDriver", str]:
    path = "/" + (url.authority + url.path).lstrip("/")
    return _MemoryDriver(fsspec.filesystem("memory"), calls), path


class _MemoryDriver(FsspecDriver):
    """A driver that commits a file in one step, under a lock."""

    may_hide_failures = False

    @contextlib.contextmanager
    def upload(self, path: str, size: int, *, overwrite: bool, durable: bool) -> Iterator[Writer]:
        self.check_target(path, overwrite=overwrite)
        yield (file := MemoryFile(self.fs, path))
        with _committing:
            self.check_target(path, overwrite=overwrite)
            file.commit()
