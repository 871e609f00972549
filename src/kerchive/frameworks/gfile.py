"""TensorFlow's file systems, such as `ram://`, through which stock Keras reaches a URL."""

import contextlib
import importlib
import importlib.util
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from kerchive.display import on_one_line, printable
from kerchive.errors import NotFoundError, StoreError


def _files() -> Any:
    return importlib.import_module("tensorflow").io.gfile


def serves(url: str) -> bool:
    """Whether TensorFlow is installed, and has a file system for the URL."""
    if importlib.util.find_spec("tensorflow") is None:
        return False
    return url.partition("://")[0] in _files().get_registered_schemes()


@contextlib.contextmanager
def _explaining(verb: str, url: str) -> Iterator[None]:
    errors = importlib.import_module("tensorflow").errors
    try:
        yield
    except errors.OpError as error:
        kind = NotFoundError if isinstance(error, errors.NotFoundError) else StoreError
        cause = printable(on_one_line(error), 300)
        raise kind(f"TensorFlow could not {verb} {printable(url, 400)}: {cause}") from error


def exists(url: str) -> bool:
    with _explaining("find", url):
        return bool(_files().exists(url))


@contextlib.contextmanager
def local_copy(url: str) -> Iterator[str]:
    """The path of a temporary copy of a file or a folder, which has the same name."""
    with tempfile.TemporaryDirectory(prefix="kerchive-") as folder:
        path = os.path.join(folder, url.rstrip("/").rpartition("/")[2])
        with _explaining("read", url):
            _fetch(url.rstrip("/"), path)
        yield path


def _fetch(url: str, path: str) -> None:
    files = _files()
    if not files.isdir(url):
        files.copy(url, path)
        return
    os.mkdir(path)
    # A bucket's listing ends a folder's name in a slash, and may hold any name.
    for name in {name.rstrip("/") for name in files.listdir(url)} - {"", ".", ".."}:
        if name == os.path.basename(name):
            _fetch(f"{url}/{name}", os.path.join(path, name))


@contextlib.contextmanager
def staged(url: str) -> Iterator[str]:
    """A temporary path with the same name. What the block writes there is copied to the URL."""
    with tempfile.TemporaryDirectory(prefix="kerchive-") as folder:
        yield (path := os.path.join(folder, url.rpartition("/")[2]))
        with _explaining("write", url):
            _files().copy(path, url, overwrite=True)
