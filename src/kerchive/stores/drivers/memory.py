"""fsspec's `memory://`, which lasts as long as the process."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import fsspec
from fsspec.implementations.memory import MemoryFile

from kerchive.stores.base import Writer
from kerchive.stores.drivers.generic import Generic
from kerchive.stores.timeouts import Calls
from kerchive.stores.urls import Url

_committing = threading.Lock()


def connect(url: Url, options: dict[str, Any], calls: Calls) -> tuple["_Memory", str]:
    return _Memory(fsspec.filesystem("memory"), calls), "/" + (url.authority + url.path).lstrip("/")


class _Memory(Generic):
    @contextlib.contextmanager
    def upload(self, path: str, size: int, *, overwrite: bool, durable: bool) -> Iterator[Writer]:
        self.look_before_writing(path, overwrite)
        yield (file := MemoryFile(self.fs, path))
        with _committing:
            self.look_before_writing(path, overwrite)
            file.commit()
