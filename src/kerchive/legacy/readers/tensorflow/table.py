"""A checkpoint's `.index` file, which is a sorted table in LevelDB's format."""

import io
from collections.abc import Iterator
from typing import IO

import google_crc32c

from kerchive.snapshot import limits

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_MASK_OFFSET = 0xA282EAD8


def masked(crc: int) -> int:
    """A CRC32C in the form in which LevelDB and TensorFlow store it."""
    return ((crc >> 15 | crc << 17) + _MASK_OFFSET) & 0xFFFFFFFF


def varint(stream: IO[bytes]) -> int:
    """The next number in a stream, which has 7 bits in each byte."""
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("a number in its index has no end")


def _block(data: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values in a block, which is followed by its kind of compression and its CRC."""
    end = offset + size + 1
    checksum = int.from_bytes(data[end : end + 4], "little")
    if end + 4 > len(data) or masked(google_crc32c.value(data[offset:end])) != checksum:
        raise ValueError("a checksum in its index does not match")
    if data[end - 1]:
        raise ValueError("its index is compressed, which TensorFlow has not done since 1.1")
    # It ends with a list of places to start a search from, and the length of that list.
    restarts = int.from_bytes(data[end - 5 : end - 1], "little")
    length = size - 4 * (restarts + 1)
    stream, key = io.BytesIO(data[offset : offset + max(0, length)]), b""
    room = limits.unpacked_bytes(size)
    while stream.tell() < length:
        shared, own, value_bytes = varint(stream), varint(stream), varint(stream)
        key = key[:shared] + stream.read(own)
        room -= len(key)
        if room < 0:
            raise ValueError("the names in its index are too long")
        yield key, stream.read(value_bytes)


def entries(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """A table's keys and values, in the order of the keys."""
    if not data.endswith(_MAGIC):
        raise ValueError("its index has no end mark")
    footer = io.BytesIO(data[-_FOOTER_BYTES:])
    _, _, offset, size = (varint(footer) for _ in range(4))
    done = 0
    for _, value in _block(data, offset, size):
        place = io.BytesIO(value)
        start, length = varint(place), varint(place)
        if start < done:
            raise ValueError("the blocks of its index overlap")
        done = start + length + 1
        yield from _block(data, start, length)
