"""The `Binder`, which each layout of old files fills."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from kerchive.capture.state.walk import Walk, synchronising
from kerchive.formats.keras.stored import KerasContent, NamedArray
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import Snapshot, paths, tensors
from kerchive.snapshot.codec import Encoder
from kerchive.snapshot.manifest import State, WriterInfo


class Binder(Encoder):
    """Collects stored arrays under the paths of live objects, and makes a snapshot of them."""

    def __init__(
        self, fw: Framework, stored: KerasContent, roots: dict[str, Any], *, is_loading: bool
    ) -> None:
        super().__init__()
        self.fw, self.stored, self.roots, self.is_loading = fw, stored, roots, is_loading
        self.walk = Walk(fw, enter=synchronising(fw)).visit(roots)
        self.state = State(links={path: place.path for path, place in self.walk.links.items()})
        self.arrays: dict[str, NDArray[Any]] = {}
        # Live paths that the file need not have.
        self.unstored: set[str] = set()
        self.expects_weights = True

    def store(self, array: NDArray[Any], where: str, origin: object) -> str:
        self.arrays[path := f"{paths.CONSTANTS}/#{len(self.arrays)}"] = array
        return path

    def path_of(self, obj: Any) -> str:
        place = self.walk.find(obj)
        return "" if place is None else place.path

    def variables_of(self, objects: Iterable[Any]) -> list[Any]:
        """The variables among `objects`. Keras 2 lists other things as weights too."""
        found = {self.path_of(v): v for v in objects if self.fw.objects.role(v) is Role.VARIABLE}
        return [variable for path, variable in found.items() if path]

    def put(self, variable: Any, array: NDArray[Any]) -> None:
        self.put_at(self.path_of(variable), array, self.fw.variables.is_trainable(variable))

    def put_at(self, path: str, array: NDArray[Any], is_trainable: bool = False) -> None:
        self.arrays[path], self.state.variables[path] = array, is_trainable

    def put_value(self, path: str, value: Any) -> None:
        self.state.values[path] = self.encode(value, path)

    def add_unmatched(self, where: str, weights: Iterable[NamedArray]) -> None:
        """Add weights under paths that no variable has, so that a restore reports them."""
        for name, array in weights:
            self.put_at(paths.join(where, f"{paths.escape(name)}~{len(self.arrays)}"), array, True)

    def snapshot(self) -> Snapshot:
        model = self.roots.get("") if self.expects_weights else None
        weights = set(map(self.path_of, model.weights if model is not None else ()))
        self.unstored.update(
            place.path
            for place in self.walk
            if (place.role is Role.VARIABLE or place.is_accessor)
            and place.path not in weights
            and self.state.optimizers.keys().isdisjoint(paths.lineage(place.path))
            and not place.path.startswith(paths.STATE)
        )
        writer = WriterInfo("", self.fw.name, self.stored.keras, self.stored.backend, "")
        found = tensors.snapshot(self.stored.name, writer, self.arrays, self.state)
        return dataclasses.replace(found, unstored=frozenset(self.unstored))
