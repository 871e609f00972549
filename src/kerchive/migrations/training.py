"""Upgrades of what a checkpoint before format version 3 holds of its `fit`.

They work on that entry's plain data. Version 2 had a tuple of keys for each path. Version 1 had no
paths: it stored the attributes of each callback, and of each part of a data source.
"""

import urllib.parse
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec
import numpy as np

from kerchive.migrations import digests
from kerchive.snapshot import paths
from kerchive.snapshot.manifest import State
from kerchive.snapshot.values import Value

_RENAMED = {"__self__": "self", "__func__": "func"}
# The last part of a path that has an object's whole state, and not some of its attributes.
_GETTERS = ("@get_state", "@numpy_generator", "@python_generator")


def upgrade(
    fit: dict[str, Any], stored: State, decode: Callable[[Value], Any], sources: Mapping[str, Any]
) -> None:
    """Bring a checkpoint's entry to today's form. `sources` is the live data, by `fit`'s names."""
    random = fit["random"]
    fit["random"] = {
        "torch cpu" if name == "torch" else name: _generator(state, msgspec.msgpack.decode)
        for name, state in random.items()
        if name != "keras"
    } | random["keras"]
    fit["model"] = _object_state(fit.get("model", {}))
    for name, traced in fit.get("traced", {}).items():
        fit["traced"][name] = {_path(keys): value for keys, value in traced.items()}
    for shared in fit.get("shared") or ():
        shared["paths"] = list(map(_path, shared["paths"]))
        shared["first"] = shared["first"] and _path(shared["first"])
    for number, record in enumerate(fit["callbacks"]):
        state = record.get("state") or {"is_complete": False}
        _add_entry(state, paths.of_entry(f"kerchive.callback.{number}"), stored, decode)
        state["digests"] = state.get("digests", {}) | {
            (n,): "unknown" for n in record.get("lost", ())
        }
        record["state"] = _object_state(state)
    data = fit["position"].get("data", {})
    passes = data.get("source") or {}
    for owner in data.get("sequence"), passes, passes.get("opened"), passes.get("begun"):
        _upgrade_source(owner or {}, "own", sources.get("x"))
    _upgrade_source(data, "validation", sources.get("val_x"))


def setting_key(key: str) -> str:
    """Today's key for one of the script's settings."""
    return "/".join(_RENAMED.get(part, part) for part in key.split("/"))


def live_path(path: str, live: Collection[str]) -> str:
    """A path with the name of the class before a class attribute, which it used to lack."""
    above, script, rest = path.rpartition(f"{paths.SCRIPT}/")
    if not script or f"{above}{script}{rest.partition('/')[0]}" in live:
        return path
    found = (other for other in live if other.startswith(above + script))
    return next((p for p in found if p[len(above + script) :].partition("/")[2] == rest), path)


def _path(keys: tuple[Any, ...]) -> str:
    names = (_RENAMED.get(key, str(key)) for key in keys)
    return "/".join(name if name.startswith(("#", "@")) else paths.escape(name) for name in names)


def _object_state(old: dict[str, Any]) -> dict[str, Any]:
    values, in_place = dict(old.get("values", {})), old.get("in_place", ())
    is_complete, accessors = old.get("is_complete", True), old.get("cells", ())
    for keys in old.get("lists", ()):
        values[keys] = values[keys].tolist()
    replaced = [keys for keys in values if is_complete and keys not in (*in_place, *accessors)]
    moved = dict(old.get("moved", {}))
    # Data was stored whole, with a list of the containers inside it that others may share.
    for keys in in_place:
        if keys not in values and keys[:-1] in values:
            values[keys], moved[keys] = values[keys[:-1]][keys[-1]], keys
    found = old.get("digests", {})
    return {
        "values": {_path(keys): value for keys, value in values.items()},
        "digests": {
            _path(keys): text
            if text.startswith(digests.OF_FIRST_RELEASE)
            else digests.OF_SECOND_RELEASE + text
            for keys, text in found.items()
            if text != "gone"
        },
        "accessors": list(map(_path, accessors)),
        "added": {_path(k): k[-1] for k in old.get("added", () if is_complete else values) if k},
        "removed": [_path(keys) for keys, text in found.items() if text == "gone"],
        "replaced": list(map(_path, replaced)),
        "moved": {_path(keys): _path(home) for keys, home in moved.items()},
        "is_complete": is_complete,
    }


def _add_entry(
    state: dict[str, Any], entry: str, stored: State, decode: Callable[[Value], Any]
) -> None:
    """Move a callback's values out of its entry of `state=`, and into its `state`."""
    values = state["values"] = {}
    walked = {*stored.layers, *stored.metrics, *stored.optimizers}
    for path in [path for path in stored.values if path.startswith(f"{entry}/")]:
        *parts, name = path.removeprefix(f"{entry}/").split("/")
        # Only the first release gave each helper object a value of its own.
        is_helpers = not state.get("is_complete", True) and name != "@state_dict"
        if parts and not (is_helpers and walked.isdisjoint(paths.lineage(path))):
            continue
        owner, content = tuple(map(urllib.parse.unquote, parts)), decode(stored.values.pop(path))
        if name in _GETTERS:
            values[owner] = content
            state.setdefault("cells", []).append(owner)
        elif isinstance(content, dict):
            for key, value in content.items():
                values[owner + (key if isinstance(key, tuple) else (key,))] = value


def _upgrade_source(owner: dict[str, Any], field: str, source: Any) -> None:
    if isinstance(old := owner.get(field), list):
        old = _from_parts(old, source)
    if old is not None:
        owner[field] = _object_state(old)


def _from_parts(stored: list[dict[str, Any]], source: Any) -> dict[str, Any]:
    """Version 2's form of a data source's state, from version 1's dict for each of its parts."""
    parts: dict[tuple[str, ...], Any] = {(): source}
    if hasattr(source, "batch_sampler"):
        inner = getattr(source.batch_sampler, "sampler", None)
        parts |= {("sampler",): source.sampler, ("batch_sampler",): source.batch_sampler}
        parts |= {("batch_sampler", "sampler"): inner, ("dataset",): source.dataset}
    parts = {keys: part for keys, part in parts.items() if hasattr(part, "__dict__")}
    state: dict[str, Any] = {"values": {}, "digests": {}, "cells": [], "is_complete": False}
    for (keys, part), old in zip(parts.items(), stored, strict=False):
        if keys[1:] and part is source.sampler:
            continue
        if "own" in old:
            state["values"][keys] = old["own"]
            state["cells"].append(keys)
        else:
            _add_attributes(state, keys, part, old)
    return state


def _add_attributes(
    state: dict[str, Any], keys: tuple[str, ...], part: Any, old: dict[str, Any]
) -> None:
    found = old["numbers"] | {
        name: _generator(raw, msgspec.json.decode) for name, raw in old["generators"].items()
    }
    for name, order in old["orders"].items():
        found[name] = order.tolist() if isinstance(vars(part).get(name), list) else order
    state["cells"] += ((*keys, name) for name in old["generators"])
    proofs = {name: digests.OF_FIRST_RELEASE + text for name, text in old["digests"].items()}
    is_pytorchs = type(part).__module__.startswith("torch.")
    for section, items in ("values", found), ("digests", proofs):
        public = (name for name in items if not (is_pytorchs and name.startswith("_")))
        state[section] |= {(*keys, name): items[name] for name in public}


def _generator(raw: Any, decode: Callable[[bytes], Any]) -> Any:
    """A generator's state. Python's and NumPy's were encoded, and PyTorch's was its own bytes."""
    if not isinstance(raw, bytes):
        return raw
    try:
        state = decode(raw)
    except (msgspec.DecodeError, UnicodeError):
        return np.frombuffer(raw, np.uint8)
    return (state[0], tuple(state[1]), state[2]) if isinstance(state, list) else state
