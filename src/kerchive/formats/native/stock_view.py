"""Keras's classic HDF5 layout, as hard links to the tensors that are already in the file."""

import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np
import xxhash

from kerchive.formats.native import layout
from kerchive.snapshot import StockView

WEIGHTS, OPTIMIZER = "model_weights", "optimizer_weights"
TOP_LEVEL = "top_level_model_weights"
MODEL_CONFIG, TRAINING_CONFIG = "model_config", "training_config"
ROOT_ATTRIBUTES = re.compile(r"(model|training)_config|keras_version|backend|layer_names\d*")
# Keras splits a list of names that is larger than this over several attributes.
_ATTRIBUTE_BYTES = 64512
# What HDF5 keeps in an attribute for each text.
_REFERENCE_BYTES = 16


@dataclass(eq=False)
class Tree:
    """A group that has yet to be written. Its members are trees and datasets."""

    members: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)

    def at(self, path: str) -> "Tree":
        """The group at a path, which is made if it is not there."""
        group = self
        for name in filter(None, path.split("/")):
            if name not in group.members:
                group.members[name] = Tree()
            group = group.members[name]
        return group

    def put(self, path: str, dataset: Any) -> None:
        parent, _, name = path.rpartition("/")
        self.at(parent).members[name] = dataset


def tree(view: StockView, dataset_at: Callable[[str], Any]) -> Tree:
    """The root group of the file that Keras would write, with its types of attribute."""
    root = Tree(attributes={"keras_version": view.keras_version, "backend": view.backend})
    weights = root.at(WEIGHTS)
    weights.attributes = {name: text.encode() for name, text in root.attributes.items()}
    weights.attributes |= _listing("layer_names", [name for name, _ in view.layers])
    groups = [(weights.at(name), members) for name, members in view.layers]
    groups.append((weights.at(TOP_LEVEL), view.top_level))
    if view.optimizer:
        groups.append((root.at(OPTIMIZER), view.optimizer))
    for group, members in groups:
        group.attributes = _listing("weight_names", [name for name, _ in members])
        for name, path in members:
            group.put(name, dataset_at(path))
    for name, text in (MODEL_CONFIG, view.model_config), (TRAINING_CONFIG, view.training_config):
        if text is not None:
            root.attributes[name] = text.encode()
    if view.model_config is None and weights.members.keys().isdisjoint((layout.GROUP, WEIGHTS)):
        # Keras's `save_weights` has the layers at the root.
        return Tree(root.members | weights.members, weights.attributes)
    return root


def _listing(attribute: str, names: list[str]) -> dict[str, Any]:
    """The attributes that hold a list of names."""
    if not names:
        return {attribute: np.empty(0)}
    encoded = [name.encode() for name in names]
    step = _ATTRIBUTE_BYTES // max(_REFERENCE_BYTES, *map(len, encoded)) or 1
    if len(encoded) <= step:
        return {attribute: encoded}
    starts = range(0, len(encoded), step)
    return {f"{attribute}{n}": encoded[start : start + step] for n, start in enumerate(starts)}


def own_attributes(view: StockView) -> dict[str, Any]:
    """What kerchive's group says about the view."""
    attributes = {layout.VIEW_CHECKSUM_ATTRIBUTE: np.uint64(checksum(view))}
    return attributes if view.builds else attributes | {layout.UNBUILDABLE_ATTRIBUTE: np.uint64(1)}


def checksum(view: StockView) -> int:
    """A checksum of the view's texts, each list padded with zeros to its longest name."""
    lists = [[view.model_config or ""], *([view.keras_version], [view.backend]) * 2]
    lists.append([name for name, _ in view.layers])
    groups = (*(members for _, members in view.layers), view.top_level, view.optimizer)
    lists += ([name for name, _ in members] for members in groups)
    lists.append([view.training_config or ""])
    digest = xxhash.xxh3_64()
    for texts in lists:
        encoded = [text.encode() for text in texts]
        width = max(map(len, encoded), default=0)
        digest.update(b"".join(text.ljust(width, b"\0") for text in encoded))
    return digest.intdigest()


def read(
    file: Any, child: Callable[[Any, str], Any], paths: Mapping[Any, str], *, builds: bool
) -> StockView:
    """The view in a file.

    `child` opens a member if it is a hard link, and `paths` gives the path of each dataset.
    """

    def at(group: Any, path: str) -> Any:
        for name in path.split("/"):
            group = child(group, name)
        return group

    def members(group: Any) -> list[tuple[str, str]]:
        return [(name, paths[at(group, name)]) for name in texts(group, "weight_names")]

    weights = child(file, WEIGHTS)
    has_optimizer = file.links.exists(OPTIMIZER.encode())
    return StockView(
        "".join(texts(file, "keras_version")),
        "".join(texts(file, "backend")),
        [(name, members(at(weights, name))) for name in texts(weights, "layer_names")],
        members(child(weights, TOP_LEVEL)),
        "".join(texts(file, MODEL_CONFIG)) or None,
        "".join(texts(file, TRAINING_CONFIG)) or None,
        members(child(file, OPTIMIZER)) if has_optimizer else [],
        builds,
    )


def texts(group: Any, name: str) -> list[str]:
    """The texts in an attribute of a low-level group, or in the numbered parts of a long one."""
    attributes = h5py.Group(group).attrs
    parts = itertools.takewhile(attributes.__contains__, (f"{name}{n}" for n in itertools.count()))
    found = (np.ravel(attributes[part]) for part in ([name] if name in attributes else parts))
    return [t.decode() if isinstance(t, bytes) else str(t) for part in found for t in part]
