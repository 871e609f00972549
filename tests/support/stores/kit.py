"""What the tests of stores share, with each other and with the processes that they start."""

import contextlib
import dataclasses
import os
import sys
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np

import kerchive
import servers
from kerchive import stores
from kerchive.stores import progress_bar

MB = 1 << 20
# Several parts of an upload, and a break that falls after the first has gone.
LARGE, MIDWAY = 24 * MB, 20 * MB


@dataclasses.dataclass
class Store:
    """An empty folder on some store."""

    kind: str
    folder: str
    options: dict | None = None

    def url(self, name="model.h5"):
        return f"{self.folder}/{name}"

    @property
    def address(self):
        return stores.address(self.folder, self.options)

    def save(self, number, name="model.h5", size=8, **options):
        return save(self.url(name), number, size, storage_options=self.options, **options)

    def number(self, name="model.h5"):
        return number_in(self.url(name), storage_options=self.options)


def empty_model():
    # Imported late, as the unit tests use this module and have no Keras.
    from zoo.base import keras

    return keras.Sequential(name="empty")


def save(target, number, size=8, **options):
    """Save a version that every one of its bytes tells from the others."""
    state = {"number": number, "filler": np.full(size // 8, number)}
    return kerchive.save(empty_model(), target, state=state, **options)


def number_in(source, **options):
    with kerchive.open(source, **options) as archive:
        state = archive.state
    assert (state["filler"] == state["number"]).all()
    return state["number"]


@contextlib.contextmanager
def midway(action, after=MIDWAY):
    """Call `action` once, when a transfer has moved `after` bytes."""
    moved = 0

    def advance(count):
        nonlocal moved
        moved += count
        if moved - count <= after < moved:
            action()

    with mock.patch.object(progress_bar, "bar", lambda *_, **__: contextlib.nullcontext(advance)):
        yield


def tool_store(move="move", **options):
    tool = [sys.executable, "-IS", Path(servers.__file__).with_name("tool.py")]
    return kerchive.CommandStore(
        get=[*tool, "get", "{url}", "{local}"],
        put=[*tool, "put", "{local}", "{url}"],
        move=[*tool, move, "{url}", "{target}"],
        delete=[*tool, "delete", "{url}"],
        list=[*tool, "list", "{url}"],
        make_folder=[*tool, "mkdir", "{url}"],
        **options,
    )


class PlainFileSystem(fsspec.AbstractFileSystem):
    """The least that a user's own driver has: it can neither move nor copy."""

    protocol = "plain"
    root_marker = "/"

    def ls(self, path, detail=True, **options):
        return fsspec.filesystem("file").ls(self._strip_protocol(path), detail)

    def _open(self, path, mode="rb", **options):
        return open(path, mode)

    def cat_file(self, path, start=0, end=None, **options):
        with self.open(path) as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def _rm(self, path):
        os.unlink(path)

    def makedirs(self, path, exist_ok=False):
        os.makedirs(path, exist_ok=exist_ok)


def register():
    kerchive.register_store("tool", tool_store())
    fsspec.register_implementation("plain", PlainFileSystem)


def everything_in(store):
    return sorted(os.listdir(store.folder.removeprefix("tool://")))


def whole_number(path):
    kerchive.verify(path)
    state = kerchive.open(path).state
    assert (state["filler"] == state["number"]).all()
    return state["number"]
