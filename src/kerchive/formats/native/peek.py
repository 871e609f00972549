"""Find out quickly whether a file has references, without decoding its manifest."""

import re

from kerchive.formats.base import RawFile
from kerchive.formats.native import layout
from kerchive.formats.native.reader import ArchiveFile
from kerchive.stores.streams import declared_size

_FIRST_PAGE_BYTES = 64 << 10
# JSON has no zero byte, so the manifest has ended before one.
_WHOLE_MANIFEST = re.compile(rb'\{"format_version":\d+,"writer":\{"kerchive":[^\0]*\0')
_REFERENCES = b'"references"'


class _ManifestText(ArchiveFile):
    """A file that is opened only as far as its manifest's bytes, which is up to 25 times faster."""

    def _open(self) -> None:
        with self._part("the manifest"):
            self.text = self._read_whole(layout.MANIFEST).tobytes()

    def close(self) -> None:
        self._resources.close()


def may_have_references(raw: RawFile) -> bool:
    """False only if the file has none. It raises `FormatError` for HDF5 that is not ours."""
    # Stock Keras's files have no checksums, so HDF5 is not shown them. One of ours that was
    # repacked starts like those, and has its group's name just behind the superblock.
    if declared_size(raw.head) is None and layout.GROUP.encode() not in raw.head:
        return False
    # A small model's manifest lies in the first page, which has been read already.
    page = bytearray(_FIRST_PAGE_BYTES)
    del page[raw.pages.read_at(0, memoryview(page)) :]
    if _WHOLE_MANIFEST.search(page):
        return _REFERENCES in page
    file = _ManifestText(raw)
    file.close()
    return _REFERENCES in file.text
