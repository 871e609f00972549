"""Find the layers that the sub-models in one of Keras's files share.

Its config describes such a layer once for each use, and may not mark the first. A `.keras` file
stores the weights for that one alone.
"""

import collections
import copy
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from kerchive.legacy.readers import summary
from kerchive.legacy.readers.stored import KerasContent, WeightTree
from kerchive.snapshot.tensors import AnyArray

_ID = "shared_object_id"


def _is_entry(value: Any) -> bool:
    return isinstance(value, dict) and {"class_name", "config"} <= value.keys()


def _layers(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """The entries of a model's layers. Empty for any other entry."""
    config = entry["config"]
    layers = config.get("layers") if isinstance(config, dict) else config
    # A class of the user's may mean anything by this key.
    return layers if isinstance(layers, list) and all(map(_is_entry, layers)) else []


def _entries(entry: dict[str, Any], tree: WeightTree) -> Iterator[tuple[dict[str, Any], bool]]:
    """Each layer in a config, at any depth, and whether the tree has weights for it."""
    yield entry, next(tree.arrays(), None) is not None
    for inner, path in summary.members(entry) if _layers(entry) else ():
        yield from _entries(inner, tree.find(path))
    for key in ("layer", "cell") if isinstance(entry["config"], dict) else ():
        if _is_entry(entry["config"].get(key)):
            yield from _entries(entry["config"][key], tree.find(key))


def _text(entry: dict[str, Any]) -> str:
    """A text that is the same for each use of a layer."""
    return re.sub(rf', "{_ID}": \d+', "", json.dumps([entry["class_name"], entry["config"]]))


def with_shared_layers(stored: KerasContent, weights: KerasContent | None) -> tuple[Any, list[str]]:
    """The file's config, with a `shared_object_id` on each use of a shared layer.

    Also the names of the layers that may be shared, and are left as copies.
    """
    has_sub_models = any(map(_layers, _layers(stored.config)))
    if stored.tree is None and not has_sub_models and _ID not in repr(stored.config):
        return stored.config, []
    config = copy.deepcopy(stored.config)
    found = _entries(config, stored.tree or WeightTree())
    entries = [(entry, _text(entry), has_weights) for entry, has_weights in found]
    if stored.tree is None:
        # HDF5 has the weights for each use, so a shared layer looks like a clone unless marked.
        marks = {text: entry[_ID] for entry, text, _ in entries if _ID in entry}
        for entry, text, _ in entries:
            if text in marks:
                entry.setdefault(_ID, marks[text])
        return config, _mark_by_weights(config, weights) if weights and weights.groups else []
    owners: dict[str, dict[str, Any]] = {}
    for entry, text, has_weights in entries:
        if has_weights:
            owners[text] = entry
        elif text in owners:
            entry[_ID] = owners[text].setdefault(_ID, entry.get(_ID, id(entry)))
    return config, []


def _mark_by_weights(config: dict[str, Any], weights: KerasContent) -> list[str]:
    """Mark the layers that training has left equal in each use, as it would not leave clones.

    Returns the names of those that are equal in a file which shows no training.
    """
    in_doubt = []
    for name, uses in _repeated(config).items():
        arrays = [_arrays(weights, group, name[0]) for group in uses]
        if not (arrays[0] and all(_are_equal(arrays[0], other) for other in arrays[1:])):
            continue
        if _has_trained(weights):
            for entry in uses.values():
                entry[_ID] = f"{_ID} {name}"
        else:
            in_doubt.append(name[0])
    return in_doubt


def _repeated(config: dict[str, Any]) -> dict[tuple[str, str], dict[str, dict[str, Any]]]:
    """The unmarked, trainable layers that are in several of a model's own layers, by name and text.

    Each has its entries by the names of those, which are also the file's groups.
    """
    found = collections.defaultdict[tuple[str, str], dict[str, dict[str, Any]]](dict)
    for top in _layers(config):
        for entry, _ in _entries(top, WeightTree()):
            is_layer = isinstance(entry["config"], dict) and not _layers(entry)
            if is_layer and _ID not in entry and entry["config"].get("trainable", True):
                found[_name(entry), _text(entry)][_name(top)] = entry
    return {key: uses for key, uses in found.items() if len(uses) > 1}


def _name(entry: dict[str, Any]) -> str:
    own = entry["config"].get("name") if isinstance(entry["config"], dict) else None
    return str(entry.get("name") or own)


def _arrays(weights: KerasContent, group: str, layer: str) -> list[AnyArray]:
    listed = (weights.groups or {}).get(group, [])
    return [array for name, array in listed if group == layer or f"/{layer}/" in f"/{name}"]


def _are_equal(ours: list[AnyArray], theirs: list[AnyArray]) -> bool:
    return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))


def _has_trained(weights: KerasContent) -> bool:
    """Whether the file's optimizer has counted a step. Its first array is that count, if any is."""
    firsts = (found[0].array for found in weights.optimizers.values() if found)
    return any(array.ndim or np.asarray(array) > 0 for array in firsts)
