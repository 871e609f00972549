"""Functional and Sequential models, node by node.

A graph is rebuilt by connecting nodes whose output shapes are stored, not by calling the layers:
that is faster, runs none of the user's code, and takes any argument that a value can hold.
"""

import contextlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from kerchive.frameworks.base.objects import Objects
from kerchive.frameworks.kinds import LiveCall, LiveGraph
from kerchive.snapshot import paths


class Graphs(ABC):
    """Reads the graph of a Functional or Sequential model, and makes such a model from one."""

    functional: Any

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._keras = objects.keras

    def is_network(self, obj: Any) -> bool:
        """Whether it is a Functional or a Sequential model."""
        return isinstance(obj, (self.functional, self._keras.Sequential))

    def base_of(self, model: Any) -> type:
        is_sequential = isinstance(model, self._keras.Sequential)
        return self._keras.Sequential if is_sequential else self.functional  # type: ignore[no-any-return]

    def signature(self, model: Any) -> list[list[tuple[str, str, Any]]]:
        """The name, dtype and shape of the inputs and outputs of a subclass of Functional."""
        if not isinstance(model, self.functional) or type(model) is self.base_of(model):
            return []

        def port(tensor: Any) -> tuple[str, str, Any]:
            history = getattr(tensor, "_keras_history", None)
            has_rank = getattr(tensor.shape, "rank", 0) is not None
            sizes = (n if isinstance(n, int) else None for n in (tensor.shape if has_rank else ()))
            dtype = str(getattr(tensor.dtype, "name", tensor.dtype))
            return history[0].name if history else "", dtype, tuple(sizes) if has_rank else None

        sides = (getattr(model, side, None) or () for side in ("inputs", "outputs"))
        return [list(map(port, side)) for side in sides]

    @abstractmethod
    def arguments(self, model: Any) -> list[Any]:
        """Everything that the model's graph passes to its layers and operations."""

    @abstractmethod
    def replace_arguments(self, model: Any, replacements: Mapping[int, Any]) -> None:
        """Have the model's graph pass other constants, in place of those with these ids."""

    def has_generated_name(self, layer: Any) -> bool:
        """Whether the name is one that Keras makes up, and so depends on what was built before."""
        return paths.is_generated(layer.name, type(layer).__name__, self._objects.is_model(layer))

    @abstractmethod
    def graph(self, model: Any) -> LiveGraph | None:
        """The model's calls, inputs and outputs. None for a Sequential that has no graph yet."""

    @abstractmethod
    def internals(self, model: Any) -> dict[str, Any]:
        """What `initialise` needs beside the graph, such as the model's name."""

    @abstractmethod
    def connect(self, operation: Any, args: Any, kwargs: Any, output_specs: Any) -> LiveCall:
        """Add a node whose outputs have the given specs, without calling the operation."""

    def call(self, operation: Any, args: Any, kwargs: Any) -> LiveCall:
        """Add a node by calling the operation, where its outputs' shapes are not known."""
        operation(*args, **kwargs)
        node = operation._inbound_nodes[-1]
        return LiveCall(node, operation, args, kwargs, self._outputs_of(node), None)

    def _outputs_of(self, node: Any) -> list[Any]:
        return list(node.outputs)

    @abstractmethod
    def make_functional(self, cls: type) -> None:
        """Swap Model for Functional among a class's bases, as Keras does on its first instance."""

    @abstractmethod
    def initialise(self, model: Any, graph: LiveGraph | None, internals: dict[str, Any]) -> None:
        """Run Keras's constructor on an allocated model, from `graph` and `internals`' results."""

    def _in_order(self, nodes_by_depth: dict[int, list[Any]]) -> list[Any]:
        """A graph's nodes, each after those that feed it."""
        return [
            node for depth in sorted(nodes_by_depth, reverse=True) for node in nodes_by_depth[depth]
        ]


@contextlib.contextmanager
def room_for(nodes: int) -> Iterator[None]:
    """Raise the recursion limit for a large graph, as Keras takes a frame for each layer."""
    limit = sys.getrecursionlimit()
    if nodes < limit // 2:
        yield
        return
    sys.setrecursionlimit(limit + 2 * nodes)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
