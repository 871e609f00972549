"""What a file may ask of its reader. Each limit lies far above real use."""

import json
import re
from typing import Any

import numpy as np

from kerchive.errors import LimitError

JSON_BYTES = 128 << 20
JSON_DEPTH = 512
TENSORS = 500_000
RANK = 32
_GROWTH = 50
UNPACKS_TOO_FAR = f"unpack to more than {_GROWTH} times the file's size"

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_CHUNK_BYTES = 1 << 20


def unpacked_bytes(file_bytes: int) -> int:
    """What a compressed file of another format may grow to."""
    return _GROWTH * file_bytes + (64 << 20)


def built_elements(stored_bytes: int) -> int:
    """What a model's variables may add up to. A quantised layer is first built at full size."""
    return 8 * stored_bytes + (1 << 24)


def _is_too_deep(text: bytes) -> bool:
    """Whether JSON nests past the limit, by a count of the brackets outside its strings."""
    plain = re.sub(rb"(?s)\\.", b"", text) if b"\\" in text else text
    marks = np.frombuffer(plain.translate(None, _NOT_STRUCTURE), np.uint8)
    depth = quotes = 0
    for start in range(0, len(marks), _CHUNK_BYTES):
        chunk = marks[start : start + _CHUNK_BYTES]
        counted = np.cumsum(chunk == ord('"'), dtype=np.int32) + quotes
        opens, closes = ((chunk == a) | (chunk == b) for a, b in (b"[{", b"]}"))
        steps = (opens.astype(np.int8) - closes) * (counted % 2 == 0)
        depths = np.cumsum(steps, dtype=np.int32) + depth
        if depths.max() > JSON_DEPTH:
            return True
        depth, quotes = int(depths[-1]), int(counted[-1]) % 2
    return False


def refuse(name: str, part: str, found: str | None) -> None:
    """Raise a `LimitError` if an excess was `found` in a `part` of the file `name`."""
    if found is not None:
        raise LimitError(
            f"In {name}, {part} {found}. No real model needs that; do not use the file."
        )


def excess_of_size(nbytes: int) -> str | None:
    return f"has {nbytes:,} bytes, and the limit is {JSON_BYTES:,}" if nbytes > JSON_BYTES else None


def excess(text: bytes) -> str | None:
    """How JSON passes a limit, in words, or None. It does not parse the JSON."""
    if found := excess_of_size(len(text)):
        return found
    if (count := text.count(b'"nbytes"') + text.count(b'"data_offsets"')) > TENSORS:
        return f"lists {count:,} tensors, and the limit is {TENSORS:,}"
    return f"nests deeper than the limit of {JSON_DEPTH} levels" if _is_too_deep(text) else None


def parse_json(text: bytes, name: str, part: str) -> Any:
    """Parse the JSON of a `part` of the file `name`, unless it passes a limit."""
    refuse(name, part, excess(text))
    return json.loads(text)
