"""The `Binder`, which each layout of old files fills."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.legacy.binding import orders
from kerchive.legacy.readers.stored import KerasContent, NamedArray, StoredTensor
from kerchive.snapshot import Snapshot, paths, tensors
from kerchive.snapshot.codec import Encoder
from kerchive.snapshot.manifest import State, WriterInfo
from kerchive.snapshot.tensors import AnyArray
from kerchive.snapshot.values import Array, Value
from kerchive.state.walk import Walk, synchronising


class Binder(Encoder):
    """Collects stored arrays under the paths of live objects, and makes a snapshot of them."""

    def __init__(
        self, fw: Framework, stored: KerasContent, roots: dict[str, Any], *, is_loading: bool
    ) -> None:
        super().__init__()
        self.fw, self.stored, self.roots, self.is_loading = fw, stored, roots, is_loading
        self.walk = Walk(fw, enter=synchronising(fw)).visit(roots)
        self.state = State(links={path: node.path for path, node in self.walk.links.items()})
        self.arrays: dict[str, AnyArray] = {}
        # Live paths that the file need not have.
        self.unstored: set[str] = set()
        self.expects_weights = True
        self.may_follow_keras2 = orders.may_follow_keras2(stored)
        # Whether a Keras before 3 wrote the file. None until the layout of a `.weights.h5` tells.
        is_known = bool(stored.keras) or stored.tree is None
        self.is_keras2 = stored.version < (3,) if is_known else None

    def store(self, array: NDArray[Any], where: str, origin: object) -> str:
        self.arrays[path := f"{paths.CONSTANTS}/#{len(self.arrays)}"] = array
        return path

    def other(self, value: Any, where: str) -> Value:
        if isinstance(value, StoredTensor):
            return Array(self.store(value.array, where, value), "tensor")
        return super().other(value, where)

    def path_of(self, obj: Any) -> str:
        node = self.walk.find(obj)
        return "" if node is None else node.path

    def layers_of(self, layer: Any, *, is_keras2: bool) -> list[Any]:
        """The layers under a layer, in the order of a file that Keras 2, or else Keras 3, wrote."""
        if self.fw.graphs.is_network(layer):
            # Rewriting its graph may have changed the order.
            return list((self.may_follow_keras2 and orders.of(layer)) or layer.layers)
        if is_keras2 == (self.fw.name == "keras2"):
            return self.fw.layers.children(layer)
        return orders.in_other_keras(self.fw, layer)

    def variables_of(self, objects: Iterable[Any]) -> list[Any]:
        """The variables among `objects`. Keras 2 lists other things as weights too."""
        found = {self.path_of(v): v for v in objects if self.fw.objects.role(v) is Role.VARIABLE}
        return [variable for path, variable in found.items() if path]

    def put(self, variable: Any, array: AnyArray) -> None:
        self.put_at(self.path_of(variable), array, self.fw.variables.is_trainable(variable))

    def put_at(self, path: str, array: AnyArray, is_trainable: bool = False) -> None:
        self.arrays[path], self.state.variables[path] = array, is_trainable

    def put_value(self, path: str, value: Any) -> None:
        self.state.values[path] = self.encode(value, path)

    def add_unmatched(self, where: str, weights: Iterable[NamedArray]) -> None:
        """Add weights under paths that no variable has, so that a restore reports them."""
        for name, array in weights:
            self.put_at(paths.join(where, f"{paths.escape(name)}~{len(self.arrays)}"), array, True)

    def _sort_slots(self, model: Any) -> None:
        """Put the optimizers' variables into the model's order, as JAX and `.keras` need them."""
        places = {self.path_of(v): n for n, v in enumerate(model.trainable_variables)}
        for info in self.state.optimizers.values():
            if (listed := info.variables) and all(path in places for path in listed):
                order = sorted(
                    range(len(listed)), key=[places[p or ""] for p in listed].__getitem__
                )
                info.variables = [listed[n] for n in order]
                info.slots = {name: [slot[n] for n in order] for name, slot in info.slots.items()}

    def snapshot(self) -> Snapshot:
        if "" in self.roots:
            self._sort_slots(self.roots[""])
        model = self.roots.get("") if self.expects_weights else None
        weights = set(map(self.path_of, model.weights if model is not None else ()))
        self.unstored.update(
            node.path
            for node in self.walk
            if (node.role is Role.VARIABLE or node.is_accessor)
            and node.path not in weights
            and self.state.optimizers.keys().isdisjoint(paths.lineage(node.path))
            and not node.path.startswith(paths.STATE)
        )
        writer = WriterInfo("", self.fw.name, self.stored.keras, self.stored.backend, "")
        found = tensors.snapshot(self.stored.name, writer, self.arrays, self.state)
        return dataclasses.replace(found, unstored=frozenset(self.unstored))
