"""The formats that other tools need."""

import contextlib
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kerchive import frameworks
from kerchive.api import old_files
from kerchive.api.formats import ENDINGS
from kerchive.archive import Contents
from kerchive.archive.writer import bytes_of
from kerchive.capture import losses, take
from kerchive.capture.walk import Walk
from kerchive.errors import FormatWarning, StoreError, UnsavableError, UsageError, printable
from kerchive.frameworks import exporting
from kerchive.frameworks.kinds import Role
from kerchive.legacy.files import SAFETENSORS_TYPES
from kerchive.snapshot import Snapshot
from kerchive.stores import Address, Writer
from kerchive.stores.base import exists_error

_CHUNK_BYTES = 4 << 20


class Export:
    """A model on its way to another format. Stock Keras writes its own to a temporary folder."""

    def __init__(self, obj: Any, format: str, left_out: list[str]) -> None:
        self._model = model = frameworks.unwrapped(obj)
        self._fw = fw = frameworks.of(model)
        if not (fw.objects.is_model(model) and model.built):
            raise UsageError(
                f'The format "{format}" takes a model that is built. Save anything else to a .h5.'
            )
        self.format = format
        self._walk = Walk(fw, enter=take.synchronising(fw)).visit({"": model})
        self.weights = losses.weights_of(self._walk, model)
        self.notes = []
        if lost := [*losses.lost(self._walk, model, format), *left_out]:
            self.notes.append(f'The format "{format}" does not hold: {", ".join(lost)}.')
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def run(self) -> Path:
        self._folder = tempfile.TemporaryDirectory(prefix="kerchive-")
        path = Path(self._folder.name, f"model{ENDINGS.get(self.format, '')}")
        variables = [place.obj for place in self._walk.having(Role.VARIABLE)]
        try:
            exporting.write(self._fw, self._model, variables, self.format, str(path))
        except OSError as error:
            raise StoreError(f"Could not stage the file in TMPDIR: {printable(error)}.") from error
        except Exception as error:
            raise UnsavableError(
                f'Keras could not write the model as "{self.format}": {type(error).__name__}: '
                f"{printable(error, 600)}\nSave it to a .h5 instead."
            ) from error
        return path

    def warn(self) -> None:
        if self.notes:
            advice = "A kerchive file, such as model.h5, holds it all."
            warnings.warn(f"{self.notes[0]} {advice}", FormatWarning, stacklevel=7)

    def close(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()


class Copy:
    def __init__(self, path: Path) -> None:
        self._path, self.size = path, path.stat().st_size

    def write(self, sink: Writer, advance: Callable[[int], None]) -> None:
        with self._path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                sink.write(chunk)
                advance(len(chunk))


class Raw:
    def __init__(self, file: Contents) -> None:
        self._file, self.size = file, file.size

    def write(self, sink: Writer, advance: Callable[[int], None]) -> None:
        for start in range(0, self.size, _CHUNK_BYTES):
            chunk = self._file.raw(start, min(_CHUNK_BYTES, self.size - start))
            sink.write(memoryview(chunk))
            advance(len(chunk))


class Safetensors:
    """Streamed here, since the library wants every tensor in memory at once."""

    def __init__(self, snapshot: Snapshot, weights: set[str]) -> None:
        types = {ours: theirs for theirs, ours in SAFETENSORS_TYPES.items()}
        infos = {
            p: i
            for p, i in snapshot.manifest.tensors.items()
            if p in weights and i.dtype != "string"
        }
        links = json.dumps(snapshot.manifest.state.links)
        header: dict[str, Any] = {"__metadata__": {"kerchive.links": links}}
        # The widest types first keeps each tensor aligned.
        self._paths = sorted(
            infos, key=lambda p: -int("".join(filter(str.isdigit, infos[p].dtype[:9])) or 8)
        )
        self._snapshot, end = snapshot, 0
        for path in self._paths:
            if (info := infos[path]).dtype not in types:
                raise UnsavableError(f"safetensors has no {info.dtype} for {printable(path)}.")
            span = [end, end := end + info.nbytes]
            header[path] = {"dtype": types[info.dtype], "shape": info.shape, "data_offsets": span}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._head = len(text).to_bytes(8, "little") + text
        self.size = len(self._head) + end

    def write(self, sink: Writer, advance: Callable[[int], None]) -> None:
        sink.write(self._head)
        for path in self._paths:
            data = bytes_of(self._snapshot, path)
            for start in range(0, len(data), _CHUNK_BYTES):
                sink.write(chunk := data[start : start + _CHUNK_BYTES])
                advance(len(chunk))


def publish_folder(
    source: Path, target: Address, send: Callable[[Path, Address], int], *, overwrite: bool
) -> int:
    """Readers go by `saved_model.pb`, so it is removed first and comes last."""
    names = target.names()
    if names and old_files.SAVED_MODEL in names and not overwrite:
        raise exists_error(target.name)
    if any(not name.endswith((".pb", ".pbtxt")) for name in names):
        raise StoreError(f"{target.name} holds other files than a SavedModel. Use another folder.")
    local = getattr(target, "path", None)
    if local is not None:
        return _swap_in(source, local, target, send)
    target.child(old_files.SAVED_MODEL).delete()
    for part in ("variables", "assets"):
        for name in target.child(part).names():
            target.child(part).child(name).delete()
    return _send_all(source, target, send)


def _send_all(source: Path, target: Address, send: Callable[[Path, Address], int]) -> int:
    found = [path for path in source.rglob("*") if path.is_file()]
    total = 0
    for path in sorted(found, key=lambda path: path.name == old_files.SAVED_MODEL):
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
