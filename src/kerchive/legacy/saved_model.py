"""Copy a SavedModel between a store and the local folder that TensorFlow writes or loads."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kerchive.errors import ExistsError, StoreError
from kerchive.formats.base import Format, RawFile
from kerchive.legacy.readers.formats import GRAPH_FILE
from kerchive.stores import Address, download
from kerchive.stores.base import exists_error
from kerchive.stores.local import LocalFile
from kerchive.stores.upload import FilePayload, Uploader

_SUBFOLDERS = ("variables", "assets")
# What a save replaces. Any other file in its folder stays, such as warm-up data for a server.
_OWN = (GRAPH_FILE, "saved_model.pbtxt", "keras_metadata.pb", "fingerprint.pb", "variables")


class SavedModel(Format):
    """The format for TensorFlow Serving."""

    name = "saved_model"
    is_written_by_keras = True
    is_folder = True
    is_for_serving = True

    def open(self, file: RawFile) -> None:
        """No single file is a SavedModel."""


@contextlib.contextmanager
def local_copy(folder: Address) -> Iterator[str]:
    """The path of a temporary copy of a SavedModel."""
    with tempfile.TemporaryDirectory(prefix="kerchive-") as copy:
        for part in ("", *_SUBFOLDERS):
            inner = folder.child(part) if part else folder
            os.makedirs(os.path.join(copy, part), exist_ok=True)
            for name in inner.names():
                with (
                    contextlib.closing(inner.child(name).open()) as reader,
                    open(os.path.join(copy, part, name), "wb") as target,
                ):
                    download.copy(reader, name, target)
        yield copy


def publish(source: Path, target: Address, uploader: Uploader, *, in_place: bool) -> int:
    """Put a local SavedModel at `target`, and return its size.

    Only a disk replaces one in one step. `in_place` writes over a remote one, as Keras does.
    """
    if in_place and not isinstance(target, LocalFile):
        return _send_all(source, target, uploader)
    names = target.names()
    if GRAPH_FILE in names and not uploader.overwrite and isinstance(target, LocalFile):
        raise exists_error(target.name)
    if any(not name.endswith((".pb", ".pbtxt")) for name in names):
        raise StoreError(f"{target.name} holds other files than a SavedModel. Use another folder.")
    uploader = dataclasses.replace(uploader, overwrite=True)
    if isinstance(target, LocalFile):
        return _replace_local(source, target, uploader)
    if GRAPH_FILE in names:
        raise ExistsError(
            f"{target.name} holds a SavedModel, and this store cannot replace a folder in one "
            "step, so a failure would lose both. Save to a new folder, such as that of the next "
            "version, or delete the old one first."
        )
    # Readers go by the graph, which comes last. Without it, these are left from a failed save.
    variables = target.child("variables")
    for name in variables.names():
        variables.child(name).delete()
    return _send_all(source, target, uploader)


def _send_all(source: Path, target: Address, uploader: Uploader) -> int:
    found = [path for path in source.rglob("*") if path.is_file()]
    total = 0
    for path in sorted(found, key=lambda path: path.name == GRAPH_FILE):
        where = target
        for name in path.relative_to(source).parts:
            where = where.child(name)
        total += uploader.send(FilePayload(path), where)
    return total


def _replace_local(source: Path, target: LocalFile, uploader: Uploader) -> int:
    """Replace a folder on a disk, where the new one can be complete before the old one moves."""
    local = target.path
    staged, aside = (
        local.with_name(f".{local.name}.{os.urandom(6).hex()}.{end}") for end in ("new", "old")
    )
    if local.is_dir() and any(
        p.is_dir() and not p.name.startswith(_SUBFOLDERS) for p in local.iterdir()
    ):
        raise StoreError(f"{target.name} holds other folders than a SavedModel's. Use another.")
    try:
        if local.is_dir():
            own = shutil.ignore_patterns(*_OWN)
            shutil.copytree(local, staged, ignore=own, ignore_dangling_symlinks=True)
        total = _send_all(source, LocalFile(str(staged)), uploader)
        with contextlib.suppress(FileNotFoundError):
            local.rename(aside)
        staged.rename(local)
    except BaseException:
        if aside.exists():
            aside.rename(local)
        raise
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    shutil.rmtree(aside, ignore_errors=True)
    return total
