"""A local path for any source, as Keras's own readers need."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

import h5py

from kerchive import stores
from kerchive.formats.base import ModelFile
from kerchive.integrations import stock_checks
from kerchive.stores import download
from kerchive.stores.local import LocalFile
from kerchive.stores.upload import CHUNK_BYTES


@contextlib.contextmanager
def temporary(filename: str) -> Iterator[str]:
    """A path in a folder that lasts for the block. Keras tells a format by the file's name."""
    with tempfile.TemporaryDirectory(prefix="kerchive-") as folder:
        yield os.path.join(folder, filename)


@contextlib.contextmanager
def of_address(address: stores.Address, filename: str) -> Iterator[str]:
    """The path of a local file, or of a temporary copy of a remote one."""
    if isinstance(address, LocalFile):
        yield str(address.path)
        return
    with temporary(filename) as path:
        with contextlib.closing(address.open()) as reader, open(path, "wb") as copy:
            download.copy(reader, address.name, copy)
        yield path


@contextlib.contextmanager
def of_archive(file: ModelFile) -> Iterator[str]:
    """The path of a copy of a kerchive file. Keras ignores its checksums, so it is verified."""
    stock_checks.verify_for_keras(file)
    with temporary("model.h5") as path:
        with open(path, "wb") as copy:
            for start in range(0, file.size, CHUNK_BYTES):
                copy.write(file.raw(start, min(CHUNK_BYTES, file.size - start)))
        yield path


@contextlib.contextmanager
def of_open_file(file: h5py.File) -> Iterator[str]:
    """The path of a copy of a file that h5py has open, perhaps in memory alone."""
    file.flush()
    with temporary("model.h5") as path:
        with open(path, "wb") as copy:
            copy.write(file.id.get_file_image())
        yield path
