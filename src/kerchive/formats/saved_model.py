"""Publish what was written to a local disk first: a file, or a SavedModel's folder."""

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from kerchive.errors import StoreError
from kerchive.formats import safetensors
from kerchive.formats.keras import file
from kerchive.stores import Address
from kerchive.stores.base import exists_error


def publish_staged(
    source: Path, target: Address, send: Callable[..., int], *, overwrite: bool
) -> int:
    """`send` is `places.send`, with the caller's terms."""
    if source.is_file():
        return send(safetensors.Copy(source), target, overwrite=overwrite)
    return _publish_folder(
        source,
        target,
        lambda path, where: send(safetensors.Copy(path), where, overwrite=True),
        overwrite=overwrite,
    )


def _publish_folder(
    source: Path, target: Address, send: Callable[[Path, Address], int], *, overwrite: bool
) -> int:
    """Readers go by `saved_model.pb`, so it is removed first and comes last."""
    names = target.names()
    if file.SAVED_MODEL in names and not overwrite:
        raise exists_error(target.name)
    if any(not name.endswith((".pb", ".pbtxt")) for name in names):
        raise StoreError(f"{target.name} holds other files than a SavedModel. Use another folder.")
    local = getattr(target, "path", None)
    if local is not None:
        return _swap_in(source, local, target, send)
    target.child(file.SAVED_MODEL).delete()
    for part in ("variables", "assets"):
        for name in target.child(part).names():
            target.child(part).child(name).delete()
    return _send_all(source, target, send)


def _send_all(source: Path, target: Address, send: Callable[[Path, Address], int]) -> int:
    found = [path for path in source.rglob("*") if path.is_file()]
    total = 0
    for path in sorted(found, key=lambda path: path.name == file.SAVED_MODEL):
        where = target
        for name in path.relative_to(source).parts:
            where = where.child(name)
        total += send(path, where)
    return total


def _swap_in(
    source: Path, local: Path, target: Address, send: Callable[[Path, Address], int]
) -> int:
    """On a disk, the new folder is complete before the old one moves."""
    staged, aside = (
        local.with_name(f".{local.name}.{os.urandom(6).hex()}.{end}") for end in ("new", "old")
    )
    if local.is_dir() and any(
        p.is_dir() and not p.name.startswith(("variables", "assets")) for p in local.iterdir()
    ):
        raise StoreError(f"{target.name} holds other folders than a SavedModel's. Use another.")
    try:
        total = _send_all(source, type(target)(str(staged)), send)  # type: ignore[call-arg]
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
