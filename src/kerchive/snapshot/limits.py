"""What a file may ask of its reader. Each limit lies far above real use."""

import json
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.errors import LimitError

JSON_BYTES = 128 << 20
JSON_DEPTH = 512
JSON_CONTAINERS = 5_000_000
TENSORS = 500_000
RANK = 32
_GROWTH = 50
_PADDED_GROWTH = 1000
_VALUES_PER_BYTE = 8
# Room for what a file does not store, such as the confusion matrix of MeanIoU(8000).
_UNSTORED_VALUES = 1 << 26
UNPACKS_TOO_FAR = f"unpack to more than {_GROWTH} times the file's size"

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_CHUNK_BYTES = 1 << 16


def unpacked_bytes(file_bytes: int) -> int:
    """What a compressed file of another format may grow to."""
    return _GROWTH * file_bytes + (64 << 20)


def built_elements(stored_bytes: int) -> int:
    """What a model's variables may add up to. A quantised layer is first built at full size."""
    return _VALUES_PER_BYTE * stored_bytes + _UNSTORED_VALUES


def bytes_to_build(values: int) -> int:
    """The fewest stored bytes from which a load builds variables with this many values."""
    return max(0, -((_UNSTORED_VALUES - values) // _VALUES_PER_BYTE))


def _marks(text: bytes) -> NDArray[np.uint8]:
    """The quotes and brackets of JSON, without the quotes that are escaped."""
    plain = re.sub(rb"(?s)\\.", b"", text) if b"\\" in text else text
    return np.frombuffer(plain.translate(None, _NOT_STRUCTURE), np.uint8)


def _excess_of_structure(text: bytes) -> str | None:
    """Whether JSON nests too deeply or has too many containers, by the brackets outside strings."""
    marks = _marks(text)
    depth = quotes = containers = 0
    for start in range(0, len(marks), _CHUNK_BYTES):
        chunk = marks[start : start + _CHUNK_BYTES]
        counted = np.cumsum(chunk == ord('"'), dtype=np.int32) + quotes
        opens, closes = ((chunk == a) | (chunk == b) for a, b in (b"[{", b"]}"))
        steps = (opens.astype(np.int8) - closes) * (counted % 2 == 0)
        depths = np.cumsum(steps, dtype=np.int32) + depth
        if depths.max() > JSON_DEPTH:
            return f"nests deeper than the limit of {JSON_DEPTH} levels"
        if (containers := containers + int(np.count_nonzero(steps > 0))) > JSON_CONTAINERS:
            return f"has more lists and dicts than the limit of {JSON_CONTAINERS:,}"
        depth, quotes = int(depths[-1]), int(counted[-1]) % 2
    return None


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
    return _excess_of_structure(text)


def excess_of_values(text: bytes, file_bytes: int) -> str | None:
    """How JSON that was compressed into a file of this size has too many values, if it has."""
    count, most = text.count(b",") + text.count(b"[") + text.count(b"{"), file_bytes + 100_000
    return f"has about {count:,} values, and the limit is {most:,}" if count > most else None


def excess_of_padding(strings: NDArray[Any]) -> str | None:
    """How padding each text to the longest would grow a string tensor too far, if it would."""
    lengths = list(map(len, strings.flat))
    padded = len(lengths) * max(lengths, default=0)
    is_within = padded <= max(1 << 28, _PADDED_GROWTH * (sum(lengths) + 8 * len(lengths)))
    return None if is_within else f"takes {padded:,} bytes once its texts are padded"


def parse_json(text: bytes, name: str, part: str) -> Any:
    """Parse the JSON of a `part` of the file `name`, unless it passes a limit."""
    refuse(name, part, excess(text))
    return json.loads(text)
