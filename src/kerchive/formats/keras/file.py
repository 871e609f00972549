"""Open a file whatever wrote it, by its content and never by its name."""

import contextlib
import errno
import io
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import xxhash
from numpy.typing import NDArray

from kerchive import stores
from kerchive.errors import ForeignError, FormatError, NotFoundError, StoreError, VersionError
from kerchive.formats import detect
from kerchive.formats.keras import files, summary
from kerchive.formats.keras.stored import KerasContent
from kerchive.formats.native import ArchiveFile, ModelFile
from kerchive.snapshot import tensors
from kerchive.snapshot.manifest import WriterInfo
from kerchive.snapshot.summary import LayerSummary
from kerchive.stores import Address, Location, Reader, progress_bar
from kerchive.stores.local import FileReader

_CHUNK_BYTES = 16 << 20
SAVED_MODEL = "saved_model.pb"


class SavedModelFound(FormatError):
    def __init__(self, folder: Address) -> None:
        super().__init__(
            f"{folder.name} is a TensorFlow SavedModel, whose graph can run anything. If Keras 2 "
            "wrote it and you trust it, install kerchive[tf-keras] and pass run_code=True to load."
        )
        self.folder = folder


class KerasFile(ModelFile):
    """It is read whole when it is opened, and has no checksums of ours."""

    def __init__(self, stored: KerasContent, reader: Reader | None) -> None:
        self.name, self.stored, self._reader = stored.name, stored, reader
        self.format = stored.format
        if not stored.is_checked:
            self.unchecked = (f"the values of its tensors, as {self.format} has no checksums",)
        framework: Any = "keras3" if stored.version >= (3,) else "keras2"
        writer = WriterInfo("", framework, stored.keras, stored.backend, "")
        self._held = tensors.snapshot(self.name, writer, stored.arrays())
        self.manifest = self._held.manifest
        self.manifest.format_version = 0
        self.size = reader.size if reader else self.manifest.tensor_bytes()

    def read(self, paths: Sequence[str]) -> list[NDArray[Any]]:
        return self._held.tensors.read(paths)

    def verify(self) -> None:
        """Opening it has checked all that its format allows."""

    def outline(self) -> list[LayerSummary]:
        return summary.of(self.stored, list(self.manifest.tensors))

    def stock_view(self) -> tuple[bool, bool]:
        return self.stored.flat is None, self.stored.config is not None

    def raw(self, offset: int, count: int) -> bytearray:
        if self._reader is None:
            return super().raw(offset, count)
        self._reader.read_into(offset, [memoryview(content := bytearray(count))])
        return content

    @property
    def identity(self) -> int:
        digest = xxhash.xxh3_64(repr(self.stored.config).encode())
        for array in self.stored.arrays().values():
            digest.update(
                repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            )
        return digest.intdigest()

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()


class _Stream(io.RawIOBase):
    def __init__(self, reader: Reader) -> None:
        self._reader, self._position = reader, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._reader.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._reader.size - self._position)
        return super().read(left if size < 0 else min(size, left)) or b""

    def readinto(self, buffer: Any) -> int:
        count = self._reader.read_into(self._position, [memoryview(buffer).cast("B")])
        self._position += count
        return count


def download(reader: Reader, name: str, into: IO[bytes]) -> None:
    with progress_bar.bar(f"Reading {name}", reader.size) as advance:
        stream = _Stream(reader)
        while chunk := stream.read(_CHUNK_BYTES):
            advance(into.write(chunk))
    reader.check_unchanged()


@contextlib.contextmanager
def _local(reader: Reader, name: str) -> Iterator[IO[bytes]]:
    """These formats scatter their small parts, so ranges would take thousands of requests."""
    if isinstance(reader, FileReader):
        yield _Stream(reader)  # type: ignore[misc]
        reader.check_unchanged()
        return
    with tempfile.TemporaryFile() as copy:
        download(reader, name, copy)
        copy.seek(0)
        yield copy


@contextlib.contextmanager
def _opened_locally(location: Location) -> Iterator[IO[bytes]]:
    with contextlib.closing(location.open()) as reader, _local(reader, location.name) as stream:
        yield stream


def contents(location: Location, beside: Callable[[str], Address] | None = None) -> ModelFile:
    """`beside` finds a file in the same folder."""
    # Opened once, as a pipe can be read only once.
    reader = location.open()
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(reader.close)
        try:
            found: ModelFile = ArchiveFile(location, reader)
        except VersionError:
            raise
        except FormatError as error:
            found = _old_file(reader, location.name, error, beside)
        on_failure.pop_all()
    return found


def _old_file(
    reader: Reader, name: str, failure: FormatError, beside: Callable[[str], Address] | None
) -> KerasFile:
    head = _Stream(reader).read(detect.HEAD_BYTES)
    kind = detect.kind_of(head, name)
    is_ours = kind == "hdf5" and head.startswith(b"\x89") and not isinstance(failure, ForeignError)
    if kind is None or is_ours:
        raise failure

    def sibling(member: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        if beside is None:
            raise FormatError(f"{name} lists shards. Give its path, so that they can be found.")
        return _opened_locally(beside(member))

    with _local(reader, name) as stream:
        return KerasFile(files.read(kind, stream, name, sibling), reader)


def is_no_file(error: StoreError) -> bool:
    return isinstance(error, NotFoundError) or error.errno == errno.EISDIR


def at(url: str, options: Any, location: Location) -> ModelFile:
    """A file, or one of the folders that Keras and TensorFlow write."""
    folder, _, _ = url.rpartition("/" if "://" in url else os.sep)
    try:
        return contents(location, lambda name: stores.address(f"{folder or '.'}/{name}", options))
    except StoreError as error:
        if not is_no_file(error):
            raise
        names, is_prefix = [], False
        with contextlib.suppress(StoreError):
            names = (found := stores.address(url, options)).names()
        with contextlib.suppress(StoreError):
            if not (names or re.search(r"\?|\.(h5|hdf5|keras)$", url)):
                stores.address(f"{url}.index", options).open().close()
                is_prefix = True
        if is_prefix:
            raise FormatError(detect.TF_CHECKPOINT.format(location.name)) from None
        if SAVED_MODEL in names:
            raise SavedModelFound(found) from None
        if not {"config.json", "model.weights.h5"} <= set(names):
            raise
    return KerasFile(
        files.unpacked(lambda n: _opened_locally(found.child(n)), names, found.name), None
    )


@contextlib.contextmanager
def saved_model_copy(folder: Address) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="kerchive-") as copy:
        for part in ("", "variables", "assets"):
            inner = folder.child(part) if part else folder
            os.makedirs(os.path.join(copy, part), exist_ok=True)
            for name in inner.names():
                with (
                    contextlib.closing(inner.child(name).open()) as reader,
                    open(os.path.join(copy, part, name), "wb") as target,
                ):
                    download(reader, name, target)
        yield copy
