"""The files of a model that is stored as several."""

import contextlib
import re
from collections.abc import Callable

from kerchive.display import printable
from kerchive.errors import CorruptError, FormatError, NotFoundError
from kerchive.formats.base import RawFile, reporting_damage
from kerchive.legacy.readers.file import KerasFile
from kerchive.legacy.readers.stored import KerasContent
from kerchive.stores import Address, Reader, download

LFS_POINTER = rb"version https?://git-lfs"
LFS_ADVICE = "a git-LFS pointer. Run `git lfs pull` to fetch the file itself"
_POINTER_BYTES = 200


def whole(reader: Reader) -> bytes:
    """All the bytes of a file."""
    return download.as_stream(reader).read()


class Parts:
    """Opens a model's files by their paths in its folder, and closes them all in the end."""

    def __init__(self, name: str, opener: Callable[[str], Reader] | None) -> None:
        """`opener` raises `NotFoundError` for a missing file. It is None if there is no folder."""
        self.name, self._opener = name, opener
        self.opened = contextlib.ExitStack()
        # The sum of the files' sizes.
        self.size = 0

    @classmethod
    def in_folder(cls, name: str, child: Callable[[str], Address] | None) -> "Parts":
        """The files that `child` finds by name, and those in the folders that it finds."""
        if child is None:
            return cls(name, None)

        def opener(path: str) -> Reader:
            first, *rest = path.split("/")
            found = child(first)
            for part in rest:
                found = found.child(part)
            return found.open()

        return cls(name, opener)

    @classmethod
    def beside(cls, file: RawFile) -> "Parts":
        return cls.in_folder(file.name, file.sibling)

    def find(self, path: str) -> Reader | None:
        """The file at a path. None if there is none."""
        if re.search(r"\\|:|(^|/)\.{0,2}(/|$)", path):
            raise FormatError(f"{self.name} names the file {printable(path)}, outside its folder.")
        if self._opener is None:
            raise FormatError(
                f"{self.name} lists shards. Give its path, so that they can be found."
            )
        try:
            reader = self.opened.enter_context(contextlib.closing(self._opener(path)))
        except NotFoundError:
            return None
        if reader.size < _POINTER_BYTES and re.match(LFS_POINTER, whole(reader)):
            raise FormatError(f"{printable(path)} of {self.name} is {LFS_ADVICE}.")
        self.size += reader.size
        return reader

    def open(self, path: str) -> Reader:
        reader = self.find(path)
        if reader is None:
            raise CorruptError(
                f"{self.name} is incomplete: {printable(path)} is missing. Put that file in its "
                "place, or use another copy."
            )
        return reader

    def read(self, path: str) -> bytes:
        return whole(self.open(path))

    def as_file(self, reader: Reader | None, read: Callable[[], KerasContent]) -> KerasFile:
        """The file that `read` parses. It closes these parts, and its own `reader`."""
        with self.opened, reporting_damage(self.name):
            try:
                stored = read()
            finally:
                if reader is not None:
                    reader.check_unchanged()
            # Only a model in one file can be sent to another worker as its reader's bytes.
            file = KerasFile(stored, None if self.size else reader)
            if reader is not None:
                self.opened.callback(reader.close)
            file.size = self.size + (reader.size if reader else 0)
            file.parts = self.opened.pop_all()
        return file
