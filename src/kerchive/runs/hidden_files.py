"""The small files that a run keeps beside its checkpoints, and loses nothing without.

Each is JSON, compressed with zlib for the sake of its checksum.
"""

import contextlib
import zlib
from typing import Any

import msgspec

from kerchive.errors import ChangedError, NotFoundError
from kerchive.stores import Address, timeouts, upload

_MOST_BYTES = 64 << 20


def read(file: Address, kind: Any) -> Any:
    """The file's content as a `kind`. None if it is missing or damaged."""

    def fetch() -> memoryview:
        with contextlib.closing(file.open()) as reader:
            reader.read_into(0, [content := memoryview(bytearray(min(reader.size, _MOST_BYTES)))])
        return content

    try:
        content = timeouts.retried(fetch, lambda error: isinstance(error, ChangedError))
        return unpack(content, kind)
    except (NotFoundError, ChangedError, zlib.error, msgspec.DecodeError):
        return None


def write(file: Address, content: Any, *, durable: bool = False) -> None:
    upload.write_bytes(file, pack(content), durable=durable)


def pack(content: Any) -> bytes:
    return zlib.compress(msgspec.json.encode(content), 1)


def unpack(packed: memoryview | bytes, kind: Any) -> Any:
    return msgspec.json.decode(zlib.decompressobj().decompress(packed, _MOST_BYTES), type=kind)
