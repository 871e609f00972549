"""The two changes to HDF5's own records that its library has no call for.

Both follow the HDF5 File Format Specification 3.0, for files with addresses of 8 bytes.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerchive.formats.native.sparse_file import SparseFile

_EXTENSION_ADDRESS_OFFSET = 20
# The flags of an object header.
_HAS_TIMES, _HAS_ATTRIBUTE_LIMITS, _HAS_CREATION_ORDER, _SIZE_WIDTH = 0x20, 0x10, 0x04, 0x03
_LAYOUT_MESSAGE, _CONTINUATION_MESSAGE = 0x08, 0x10
# A fixed array lists a dataset's chunks, in pages of 2 ** _PAGE_BITS if there are more than that.
_FIXED_ARRAY, _PAGE_BITS = 3, 10
_FIXED_ARRAY_HEADER_BYTES = 28
_NO_ADDRESS = b"\xff" * 8


class _HeaderBlock(NamedTuple):
    """A part of an object header: where it starts, where its messages do, and its checksum."""

    start: int
    messages: int
    checksum: int


def _number(image: SparseFile, start: int, size: int) -> int:
    return int.from_bytes(image.between(start, start + size), "little")


def _first_block(image: SparseFile, start: int) -> _HeaderBlock:
    # The header: signature, version, flags, four times, the messages' size, messages, checksum.
    flags = _number(image, start + 5, 1)
    size_at = start + 6 + (16 if flags & _HAS_TIMES else 0)
    size_at += 4 if flags & _HAS_ATTRIBUTE_LIMITS else 0
    width = 1 << (flags & _SIZE_WIDTH)
    return _HeaderBlock(start, size_at + width, size_at + width + _number(image, size_at, width))


def _messages(image: SparseFile, header: int) -> Iterator[tuple[_HeaderBlock, int, int]]:
    """Each message of an object header: its block, its type, and where it ends."""
    prefix = 6 if _number(image, header + 5, 1) & _HAS_CREATION_ORDER else 4
    pending = [_first_block(image, header)]
    for block in pending:
        at = block.messages
        while at + prefix <= block.checksum:
            kind, body = _number(image, at, 1), at + prefix
            at = body + _number(image, at + 1, 2)
            if kind == _CONTINUATION_MESSAGE:
                start, size = _number(image, body, 8), _number(image, body + 8, 8)
                pending.append(_HeaderBlock(start, start + 4, start + size - 4))
            yield block, kind, at


def _change(image: SparseFile, block: _HeaderBlock, at: int, content: bytes) -> None:
    image.seek(at)
    image.write(content + image.between(at + len(content), block.checksum + 4))
    image.seek(block.start)
    image.write(_sealed(image.between(block.start, block.checksum)))


def clear_times(image: SparseFile) -> None:
    """Zero the file's only timestamps, so that the same state gives the same bytes.

    They are in the object header of the superblock's extension, which holds the file space
    strategy.
    """
    start = _number(image, _EXTENSION_ADDRESS_OFFSET, 8)
    if image.between(start, start + 5) == b"OHDR\x02" and _number(image, start + 5, 1) & _HAS_TIMES:
        _change(image, _first_block(image, start), start + 6, bytes(16))


def chunk_list_bytes(count: int) -> int:
    """At least as many bytes as `list_chunks` writes for so many chunks."""
    return _FIXED_ARRAY_HEADER_BYTES + 24 + 8 * count + 5 * (count >> _PAGE_BITS)


def list_chunks(image: SparseFile, header: int, at: int, offsets: NDArray[np.int64]) -> None:
    """Give a dataset that has no chunks yet those at `offsets`, by a list that is written `at`.

    HDF5 would choose their places itself, and take seconds for a few hundred thousand.
    """
    block, end = next(
        (b, end) for b, kind, end in _messages(image, header) if kind == _LAYOUT_MESSAGE
    )
    expected = bytes([_FIXED_ARRAY, _PAGE_BITS]) + _NO_ADDRESS
    if (found := image.between(block.messages, end).rfind(expected)) < 0:
        raise AssertionError("HDF5 has chosen another index for a dataset's chunks")
    _change(image, block, block.messages + found + 2, struct.pack("<Q", at))

    count, addresses, page_bytes = len(offsets), offsets.astype("<u8").tobytes(), 8 << _PAGE_BITS
    head = struct.pack(
        "<4s4B2Q", b"FAHD", 0, 0, 8, _PAGE_BITS, count, at + _FIXED_ARRAY_HEADER_BYTES
    )
    prefix = struct.pack("<4s2BQ", b"FADB", 0, 0, at)
    if len(addresses) <= page_bytes:
        records = [head, prefix + addresses]
    else:
        pages = [addresses[n : n + page_bytes] for n in range(0, len(addresses), page_bytes)]
        # A bit for each page says that it has been written.
        records = [head, prefix + np.packbits(np.ones(len(pages), bool)).tobytes(), *pages]
    image.seek(at)
    image.write(b"".join(map(_sealed, records)))


def _sealed(record: bytes) -> bytes:
    return record + _lookup3(record).to_bytes(4, "little")


def _lookup3(data: bytes) -> int:
    """Bob Jenkins's lookup3 hash, which is the checksum of HDF5's records."""
    mask = 0xFFFFFFFF

    def rotated(word: int, bits: int) -> int:
        return (word << bits | word >> (32 - bits)) & mask

    a = b = c = (0xDEADBEEF + len(data)) & mask
    blocks = list(struct.iter_unpack("<3I", data + bytes(-len(data) % 12)))
    for done, (x, y, z) in enumerate(blocks, 1):
        a, b, c = (a + x) & mask, (b + y) & mask, (c + z) & mask
        if done == len(blocks):
            break
        # In each round, the three words also move up one place.
        for bits in 4, 6, 8, 16, 19, 4:
            a, b, c = b, (c + b) & mask, ((a - c) & mask) ^ rotated(c, bits)
    for bits in 14, 11, 25, 16, 4, 14, 24:
        a, b, c = b, ((c ^ b) - rotated(b, bits)) & mask, a
    return b
