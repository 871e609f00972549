"""Find the layers that the sub-models in one of Keras's files share.

Its config describes such a layer once for each use, and may not mark the first. A `.keras` file
stores the weights for that one alone.
"""

import copy
import json
import re
from collections.abc import Iterator
from typing import Any

from kerchive.legacy.readers import summary
from kerchive.legacy.readers.stored import KerasContent, WeightTree

_ID = "shared_object_id"


def _is_entry(value: Any) -> bool:
    return isinstance(value, dict) and {"class_name", "config"} <= value.keys()


def _entries(entry: dict[str, Any], tree: WeightTree) -> Iterator[tuple[dict[str, Any], bool]]:
    """Each layer in a config, at any depth, and whether the tree has weights for it."""
    yield entry, next(tree.arrays(), None) is not None
    config = entry["config"] if isinstance(entry["config"], dict) else {"layers": entry["config"]}
    # A class of the user's may mean anything by these keys.
    if isinstance(config.get("layers"), list) and all(map(_is_entry, config["layers"])):
        for inner, path in summary.members(entry):
            yield from _entries(inner, tree.find(path))
    for key in ("layer", "cell"):
        if _is_entry(config.get(key)):
            yield from _entries(config[key], tree.find(key))


def _text(entry: dict[str, Any]) -> str:
    """A text that is the same for each use of a layer."""
    return re.sub(rf', "{_ID}": \d+', "", json.dumps([entry["class_name"], entry["config"]]))


def with_shared_layers(stored: KerasContent) -> Any:
    """The file's config, with a `shared_object_id` on each use of a shared layer."""
    if stored.tree is None and _ID not in repr(stored.config):
        return stored.config
    config = copy.deepcopy(stored.config)
    found = _entries(config, stored.tree or WeightTree())
    entries = [(entry, _text(entry), has_weights) for entry, has_weights in found]
    if stored.tree is None:
        # HDF5 has the weights for each use, so only a mark tells a shared layer from a clone.
        marks = {text: entry[_ID] for entry, text, _ in entries if _ID in entry}
        for entry, text, _ in entries:
            if text in marks:
                entry.setdefault(_ID, marks[text])
        return config
    owners: dict[str, dict[str, Any]] = {}
    for entry, text, has_weights in entries:
        if has_weights:
            owners[text] = entry
        elif text in owners:
            entry[_ID] = owners[text].setdefault(_ID, entry.get(_ID, id(entry)))
    return config
