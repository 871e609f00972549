"""Find out what a source is, by its content. A name counts only among the files of one model."""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import h5py

from kerchive import busy, registry, stores
from kerchive.errors import FormatError, NotFoundError, StoreError
from kerchive.formats.base import ModelFile, RawFile
from kerchive.formats.native import ArchiveFile, embedded
from kerchive.formats.native.reader import no_signature_error
from kerchive.legacy.readers import folders, keras_files
from kerchive.legacy.readers.parts import LFS_ADVICE, LFS_POINTER
from kerchive.stores import Address, Reader, resolve
from kerchive.stores.local import LocalFile

# Files that people mistake for a model, by their first bytes.
_NOT_MODELS = {
    LFS_POINTER: LFS_ADVICE,
    rb"(?is)(\xef\xbb\xbf)?\s*(<!doctype html|<html|<head|<body|<!--)": (
        "an HTML page. Download the raw file, and not the page that shows it"
    ),
    rb"\s*<\?xml": "XML, perhaps a server's error message. Download the file again",
    rb"\x04\x22\x4d\x18": "compressed with LZ4. Unpack it first",
    rb"\x1f\x8b": "compressed with gzip. Unpack it first",
    rb"(?s)....TFL3": "a TensorFlow Lite model, which cannot become a Keras model again",
    rb"\x93NUMPY": "a NumPy array. Use numpy.load",
    rb"(?s)model_checkpoint_path|.*(_CHECKPOINTABLE_OBJECT_GRAPH|\.ATTRIBUTES/VARIABLE_VALUE)": (
        "one file of a TensorFlow checkpoint. Give its path, with the names that TensorFlow wrote"
    ),
}


@dataclass(frozen=True)
class NotAFile:
    """A path where there is nothing, or a folder of no format's. It may still be a run."""

    # What opening it as a file gave.
    error: StoreError | FormatError
    # None for a signed URL, which is good for no other file.
    address: Address | None
    # The files in the folder. None if the store cannot list it.
    names: list[str] | None

    def other_model(self) -> ModelFile:
        """The TensorFlow checkpoint or TensorFlow.js model that it stands for. Else it raises."""
        found = self.address and folders.by_prefix_or_folder(self.address, self.names)
        if self.address is None or found is None:
            raise self.error
        if isinstance(found, ModelFile):
            return found
        return open_file(found.name, found.open(), self.address.child)


def detect(source: Any, storage_options: Mapping[str, Any] | None) -> ModelFile | NotAFile:
    """What a path, a URL, an open file or an h5py group is. A file comes back open.

    It raises only for a store that fails, and for a file that no format can read.
    """
    if isinstance(source, h5py.Group):
        return embedded.EmbeddedArchive(embedded.Group(source, storage_options))
    location = stores.locate(source, storage_options)
    if not resolve.has_path(source):
        return open_file(location.name, location.open())
    url = resolve.text_of(source)
    options = storage_options or getattr(source, "storage_options", None)
    # On Windows, a file:// URL may have backslashes too.
    is_remote = "://" in url and not url.startswith("file:")
    folder = url.rpartition("/")[0] if is_remote else os.path.dirname(url) or "."
    if isinstance(location, LocalFile):
        # Now, as the working folder may change before a sibling is needed.
        folder = os.path.dirname(location.given)

    def sibling(name: str) -> Address:
        found = stores.address(f"{folder}/{name}", options)
        if isinstance(location, LocalFile) and not os.path.lexists(f"{folder}/{name}"):
            # What a link leads to may have it beside itself.
            return LocalFile(str(location.path.parent)).child(name)
        return found

    try:
        return open_file(location.name, location.open(), sibling)
    except FormatError as error:
        # Only their names tie TensorFlow's files together.
        address = stores.address(url, options)
        if (found := folders.by_member(address)) is not None:
            return found
        if url.startswith(("http://", "https://")) and "?" not in url:
            # A web server may answer for a folder with a page that lists it.
            return NotAFile(error, address, None).other_model()
        raise
    except StoreError as error:
        if not (isinstance(error, NotFoundError) or error.errno == errno.EISDIR):
            raise
        failure = error
    address, names = stores.address(url, options), None
    with contextlib.suppress(StoreError):
        names = address.names()
    not_a_file = NotAFile(failure, None if is_remote and "?" in url else address, names)
    return folders.as_whole_folder(address, names or ()) or not_a_file


def open_file(
    name: str, reader: Reader, sibling: Callable[[str], Address] | None = None
) -> ModelFile:
    """Open one file in whichever format it has. `sibling` finds a file in the same folder."""
    with busy.flag(), contextlib.ExitStack() as on_failure:
        on_failure.callback(reader.close)
        # All formats share the reader, as a pipe can be read only once.
        raw = RawFile(name, reader, sibling)
        for format in registry.FORMATS:
            if (file := format.open(raw)) is not None:
                if isinstance(file, ArchiveFile) and sibling is not None:
                    file.bases.opener = functools.partial(_open_base, sibling)
                on_failure.pop_all()
                return file
        # Only now, so that a command starts quickly.
        from kerchive.legacy.readers import pickles

        if (file := pickles.open_file(raw)) is not None:
            on_failure.pop_all()
            return file
    for pattern, what in _NOT_MODELS.items():
        if re.match(pattern, raw.head):
            raise FormatError(f"{raw.name} is {what}.")
    raise no_signature_error(raw.name)


def open_archive(folder: Address, name: str) -> ArchiveFile:
    """Open a file of our own format, whose bases are in the same folder."""
    file = ArchiveFile(folder.child(name))
    file.bases.opener = functools.partial(_open_base, folder.child)
    return file


def _open_base(sibling: Callable[[str], Address], name: str) -> ModelFile:
    """Open the base that a file names, in the folder where `sibling` looks."""
    if not name:
        raise NotFoundError("That was an open file, with no name.")
    address = sibling(name)
    try:
        return open_file(address.name, address.open(), sibling)
    except StoreError as error:
        is_no_file = isinstance(error, NotFoundError) or error.errno == errno.EISDIR
        if not is_no_file or (found := keras_files.open_folder(address, address.names())) is None:
            raise
        return found
