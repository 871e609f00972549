"""Digests of bytes as they are written and as they are stored, which are equal if the bytes are."""

import xxhash

from kerchive.stores.base import Reader, Writer


class DigestingWriter:
    """A `Writer` that digests what it passes on."""

    def __init__(self, sink: Writer) -> None:
        self._sink, self._hash = sink, xxhash.xxh3_64()

    def write(self, data: memoryview | bytes) -> None:
        self._sink.write(data)
        self._hash.update(data)

    def digest(self) -> str:
        return self._hash.hexdigest()


def digest_of(reader: Reader, span: range) -> str:
    """The digest of a range of a file, as far as the file reaches."""
    # From a disk, in pieces that stay in the processor's cache.
    step = reader.read_policy.request_bytes if reader.read_policy.is_remote else 1 << 20
    found, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(step, len(span))))
    for start in span[::step]:
        count = reader.read_into(start, [buffer[: span.stop - start]])
        found.update(buffer[:count])
    return found.hexdigest()
