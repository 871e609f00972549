"""Restore a data source from the form that the first release stored: one dict for each part."""

from typing import Any

import msgspec
import numpy as np
import xxhash

from kerchive.frameworks import generators

_SAMPLED = 64


def put(source: Any, stored: list[dict[str, Any]]) -> list[str]:
    """Restore a source, and return the attributes that it could not, as `Class.name`."""
    parts = [source]
    if not hasattr(source, "on_epoch_end"):
        inner = getattr(source.batch_sampler, "sampler", None)
        parts += (source.sampler, source.batch_sampler, inner, source.dataset)
    differing: list[str] = []
    for part, state in zip((p for p in parts if hasattr(p, "__dict__")), stored, strict=False):
        if "own" not in state:
            names = _put_attributes(part, state)
        elif callable(getattr(part, "set_state", None)):
            part.set_state(state["own"])
            names = []
        else:
            names = ["set_state"]
        differing += (f"{type(part).__name__}.{name}" for name in names)
    return differing


def _put_attributes(part: Any, state: dict[str, Any]) -> list[str]:
    """Restore one part's attributes, and return the names of those that still differ."""
    fields, differing = vars(part), []
    for name, number in state["numbers"].items():
        if not callable(getattr(part, name, None)) and not name.startswith("__"):
            fields[name] = number
    for name, raw in state["generators"].items():
        if generators.accessors(fields.get(name)):
            generators.unpack(fields[name], raw, decode=msgspec.json.decode)
        else:
            differing.append(name)
    for name, order in state["orders"].items():
        if name not in fields or callable(fields[name]):
            differing.append(name)
        else:
            fields[name] = order.tolist() if isinstance(fields[name], list) else order.copy()
    for name, digest in state["digests"].items():
        if xxhash.xxh3_64_hexdigest(_sample(fields.get(name))) != digest:
            differing.append(name)
    return differing


def _sample(value: Any, depth: int = 2) -> bytes:
    """The bytes of a value that the first release made its digest from."""
    if isinstance(value, str | bytes | int | float | np.generic):
        return repr(value).encode()
    if type(value).__module__.startswith("pandas") and hasattr(value, "index"):
        value = np.asarray(value.index)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return bytes(value.flat[:: value.size // (16 * _SAMPLED) or 1].tobytes())
    if depth and isinstance(value, list | tuple | np.ndarray) and getattr(value, "ndim", 1):
        return b",".join(_sample(v, depth - 1) for v in value[:: len(value) // _SAMPLED or 1])
    return b""
