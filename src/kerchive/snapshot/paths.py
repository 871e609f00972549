"""Paths: readable, unique names for places in the object graph."""

import functools
import re
from collections.abc import Iterator

import xxhash

# `escape` never yields a part that starts with "@" or "#", or holds "~", so these cannot collide.
STATE = "@state"
# How the paths of the entries that a Checkpoint adds to `state=` begin.
OWN_STATE = f"{STATE}/kerchive."
METADATA = "@metadata"
CONSTANTS = "@constants"
CAPTURED = "@captured"
# Under a network, and under an object whose arrays a restore can only compare.
GRAPH_CONSTANTS = f"{CAPTURED}/constants"
FINGERPRINTS = f"{CAPTURED}/fingerprints"
RANDOM = "@random"
# Above what the user's code reaches through globals and class attributes.
SCRIPT = "@script"
RANKS = "@ranks"
GRADIENTS = "@gradients"
METRICS = "@metrics"
LOSS = "@loss"
ATTRIBUTES = "@attributes"
OPTIMIZER = "optimizer"

_SPECIAL = re.compile(r"[/%~\x00-\x1f\x7f-\x9f\ud800-\udfff]|^[@#]|^\.(?=\.?$)")
_LONGEST_PART = 120
_NUMBER = re.compile(r"_\d+$")


def _percent(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode("utf-8", "surrogatepass"))


def escape(name: str) -> str:
    """Turn any name into one part of a path."""
    if type(name) is str and name.isidentifier() and len(name) <= _LONGEST_PART:
        return name
    part = _SPECIAL.sub(_percent, name) or "%"
    if len(part) > _LONGEST_PART:
        return f"{part[: _LONGEST_PART - 20]}%~{xxhash.xxh3_64_hexdigest(part.encode())}"
    return part


def unique(part: str, taken: set[str]) -> str:
    """Add `part` to `taken`, with a suffix if it is already there."""
    chosen, count = part, 0
    while chosen in taken:
        count += 1
        chosen = f"{part}~{count}"
    taken.add(chosen)
    return chosen


def join(parent: str, part: str) -> str:
    return f"{parent}/{part}" if parent else part


def of_entry(key: str) -> str:
    """Where an entry of `state=` is stored."""
    return join(STATE, escape(key))


def is_within(path: str, prefix: str) -> bool:
    return not prefix or path == prefix or path.startswith(f"{prefix}/")


def is_unnamed(path: str) -> bool:
    """Whether the path ends in a position, because no attribute holds what is there."""
    return path.rpartition("/")[2].startswith("#")


def is_counted(path: str) -> bool:
    """Whether reports list the path. They leave out those that mostly hold an object's settings."""
    return not path.endswith((ATTRIBUTES, FINGERPRINTS))


def lineage(path: str) -> Iterator[str]:
    """Yield a path and then its ancestors, without the root."""
    while path:
        yield path
        path = path.rpartition("/")[0]


@functools.lru_cache(4096)
def is_generated(name: str, cls: str, is_model: bool) -> bool:
    """Whether a layer's name is one that Keras makes up for its class, such as `dense_7`."""
    stem = cls.replace("_", "").lower()
    stems = (stem, f"private{stem}", *(("model", "functional") if is_model else ()))
    return any(each.replace("_", "").lower() in stems for each in (_NUMBER.sub("", name), name))


def alias(cls: str, position: int) -> str:
    """What stands in a path for a generated name: the layer's class and place among its like."""
    return f"#{escape(cls)}.{position}"
