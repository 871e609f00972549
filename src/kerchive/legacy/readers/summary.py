"""The layers that a Keras config describes, read without Keras."""

import collections
import re
from collections.abc import Iterator
from typing import Any

from kerchive.legacy.readers.stored import KerasContent
from kerchive.snapshot import paths
from kerchive.snapshot.settings import shortened
from kerchive.snapshot.summary import COMPILE_SETTINGS, LayerSummary, listed

_SHOWN_ELSEWHERE = ("name", "trainable", "layers", "input_layers", "output_layers")


def _spelled(value: Any) -> str:
    match value:
        # Other objects' names say nothing, but a policy's is its dtype.
        case {"class_name": str(cls), "config": {"name": name}} if cls.endswith("Policy"):
            if name != "float32":
                return shortened(f"{cls}({name})")
    if isinstance(value, dict) and {"class_name", "config"} <= value.keys():
        return shortened(f"{value['class_name']}{_spelled(value['config'])}")
    if isinstance(value, dict):
        return listed(f"{key}={_spelled(item)}" for key, item in value.items() if key != "name")
    return listed(map(_spelled, value)) if isinstance(value, list) else shortened(str(value))


def _snake(name: str) -> str:
    return re.sub("([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", name)).lower()


def members(entry: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """The entries of a model's layers, each with the path of its weights in a `.keras` file."""
    config = entry["config"]
    counts: collections.Counter[str] = collections.Counter()
    for inner in config if isinstance(config, list) else config.get("layers") or ():
        kind = _snake(inner["class_name"])
        yield inner, f"layers/{kind}_{counts[kind]}" if counts[kind] else f"layers/{kind}"
        counts[kind] += 1


def _layers(
    entry: dict[str, Any], path: str, in_tree: str, previous: str = ""
) -> Iterator[tuple[LayerSummary, str]]:
    """Each layer, and where a `.keras` has its weights. `previous` feeds it in a Sequential."""
    config = {"layers": entry["config"]} if isinstance(entry["config"], list) else entry["config"]
    settings = {k: _spelled(v) for k, v in config.items() if k not in _SHOWN_ELSEWHERE}
    for key, found in (
        ("inputs", entry.get("inbound_nodes", previous)),
        ("input layers", config.get("input_layers")),
        ("outputs", config.get("output_layers")),
    ):
        if found:
            settings[key] = _spelled(found)
    name, cls = str(config.get("name") or ""), str(entry["class_name"])
    yield LayerSummary(path, name, cls, bool(config.get("trainable", True)), settings), in_tree
    taken: set[str] = set()
    part = ""
    for inner, at in members(entry):
        member = at.rpartition("/")[2]
        own = inner["config"].get("name") if isinstance(inner["config"], dict) else None
        before, part = part, paths.unique(paths.escape(inner.get("name") or own or member), taken)
        yield from _layers(inner, paths.join(path, part), paths.join(in_tree, at), before)


def of(stored: KerasContent, tensors: list[str]) -> list[LayerSummary]:
    """The layers, each with its tensors. Empty if the file has no config that Keras writes."""
    try:
        found = list(_layers(stored.config, "", ""))
        training = stored.training or stored.config.get("compile_config") or {}
        found[0][0].settings.update(
            (key, _spelled(value))
            for key, value in training.items()
            if value and key.removesuffix("_config") in COMPILE_SETTINGS
        )
    except (LookupError, TypeError, AttributeError, RecursionError):
        return []
    owners = {layer.path if stored.tree is None else at: layer for layer, at in found}
    for path in tensors:
        if owner := next((step for step in paths.lineage(path) if step in owners), None):
            owners[owner].tensors.append(path)
    return [layer for layer, _ in found]
