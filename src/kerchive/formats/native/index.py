"""A list of the tensors' offsets, which spares a reader asking HDF5 for each of them.

It holds only while HDF5's records are as they were written, so it carries their checksum. A file
that another tool has repacked or edited is read through HDF5 alone.
"""

import numpy as np

from kerchive.formats.native import layout


def length(tensors: int) -> int:
    """The number of entries: an offset for each tensor, and two checksums."""
    return tensors + 2


def encode(offsets: list[int], records: bytes) -> bytes:
    body = np.array([*offsets, layout.checksum(records)], "<u8").tobytes()
    return body + layout.checksum(body).to_bytes(8, "little")


def decode(raw: memoryview, tensors: int, records: memoryview) -> list[int] | None:
    """The offsets, or None if the records have changed since."""
    numbers: list[int] = np.frombuffer(raw, "<u8").tolist()
    if len(numbers) != length(tensors) or numbers[-1] != layout.checksum(raw[:-8]):
        raise ValueError("its own checksum does not match")
    return numbers[:-2] if numbers[-2] == layout.checksum(records) else None
