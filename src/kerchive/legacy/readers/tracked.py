"""The weights of a TensorFlow checkpoint, which follow the attributes that TensorFlow tracks."""

import collections
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from kerchive.legacy.readers.stored import NamedArray
from kerchive.snapshot import paths
from kerchive.snapshot.tensors import AnyArray

# A functional or sequential model has an edge to each layer, and another to each that has weights.
_TO_LAYER = re.compile(r"layer(_with_weights)?-(\d{1,9})")
_DEEPEST = 200


@dataclass(eq=False)
class Trackable:
    """An object in a checkpoint: a model, a layer, a list, an optimizer, a variable or a table."""

    children: dict[str, "Trackable"] = field(default_factory=dict)
    variable: NamedArray | None = None
    # A lookup table's keys and values.
    table: tuple[NDArray[Any], NDArray[Any]] | None = None
    # For an optimizer of the old kind: each slot's variables, by the weight that they belong to.
    slots: dict[str, dict["Trackable", "Trackable"]] = field(default_factory=dict)
    # A layer's name, which only a SavedModel has.
    name: str = ""
    # Whether it is, or leads to, a variable or a table.
    has_weights: bool = False
    has_tables: bool = False

    @property
    def is_optimizer(self) -> bool:
        return bool(self.slots) or not self.children.keys().isdisjoint(("iter", "_iterations"))

    def attributes(self) -> dict[str, "Trackable"]:
        """The children that it has by name, and not by their place in a model."""
        return {name: c for name, c in self.children.items() if not _TO_LAYER.fullmatch(name)}

    def layers(self) -> dict[str, "Trackable"]:
        """A functional or sequential model's layers that have state, in order, by their names."""
        edges = ((_TO_LAYER.fullmatch(name), child) for name, child in self.children.items())
        numbered = {int(edge[2]): child for edge, child in edges if edge and not edge[1]}
        taken: set[str] = set()
        return {
            paths.unique(layer.name or layer._name_in_weights() or f"layer-{number}", taken): layer
            for number, layer in sorted(numbered.items())
        }

    def _name_in_weights(self) -> str:
        """A layer's name, if a variable's has it: `lstm/lstm_cell/kernel` lies two edges down."""
        node = self
        for depth in range(_DEEPEST):
            if node.variable is not None:
                steps = node.variable.name.split("/")
                return steps[-depth - 1] if depth < len(steps) else ""
            node = next(iter(node.children.values()), node)
        return ""

    def paths(self) -> dict["Trackable", str]:
        """This object and all under it, each with its shortest path from here."""
        found, pending = {self: ""}, collections.deque([(self, 0)])
        while pending:
            node, depth = pending.popleft()
            if depth > _DEEPEST:
                raise ValueError("its objects are nested too deeply")
            taken: set[str] = set()
            for name, child in (*node.layers().items(), *node.attributes().items()):
                if child not in found:
                    found[child] = paths.join(found[node], paths.unique(paths.escape(name), taken))
                    pending.append((child, depth + 1))
        return found

    def named_weights(self) -> list[NamedArray]:
        """Its slots and the variables under it that have a full name, such as `Adam/iter`."""
        slots = (slot for by_variable in self.slots.values() for slot in by_variable.values())
        found = (node.variable for node in (*slots, *self.paths()))
        return [weight for weight in found if weight and "/" in weight.name]

    def weights(self) -> list[NamedArray]:
        """The variables under it, by their paths from here."""
        found = self.paths().items()
        return [NamedArray(path, node.variable.array) for node, path in found if node.variable]


class TrackedWeights(NamedTuple):
    """A checkpoint's first object, and all its tensors by path."""

    root: Trackable
    arrays: dict[str, AnyArray]
