"""A list of the offsets of tensors and chunks, which spares a reader asking HDF5 for each.

It holds only while HDF5's records are as they were written, so it carries their checksum. A file
that another tool has repacked or edited is read through HDF5 alone.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kerchive.formats.native import layout
from kerchive.snapshot.manifest import Manifest


def _counts(manifest: Manifest) -> dict[str, int]:
    stored, chunks = manifest.stored(), manifest.chunks
    return {path: layout.pieces(info, chunks.get(path))[0] for path, info in stored.items()}


def length(manifest: Manifest) -> int:
    """The number of entries: the offsets, and two checksums."""
    return sum(_counts(manifest).values()) + 2


def encode(manifest: Manifest, offsets: Mapping[str, Sequence[int]], records: bytearray) -> bytes:
    listed = itertools.chain.from_iterable(offsets.get(path, (0,)) for path in manifest.stored())
    body = np.array([*listed, layout.checksum(records)], "<u8").tobytes()
    return body + layout.checksum(body).to_bytes(8, "little")


class Index(NamedTuple):
    """The offsets by path, and the checksum of the bytes before the manifest."""

    offsets: dict[str, list[int]]
    records_checksum: int


def decode(raw: memoryview, manifest: Manifest) -> Index:
    numbers: list[int] = np.frombuffer(raw, "<u8").tolist()
    counts = _counts(manifest)
    if len(numbers) != sum(counts.values()) + 2 or numbers[-1] != layout.checksum(raw[:-8]):
        raise ValueError("its own checksum does not match")
    rest = iter(numbers)
    offsets = {path: list(itertools.islice(rest, count)) for path, count in counts.items()}
    return Index(offsets, numbers[-2])
