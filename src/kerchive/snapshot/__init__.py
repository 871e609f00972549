"""The `Snapshot`, which is all that passes between live objects and file formats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.typing import NDArray

from kerchive.snapshot.manifest import Manifest


class Tensors(Protocol):
    """Where a snapshot's arrays come from: live variables, or a file."""

    def read(self, paths: Sequence[str]) -> list[NDArray[Any]]:
        """Return the arrays at `paths`. String tensors are object arrays of bytes."""


@dataclass(frozen=True)
class StockView:
    """What stock Keras needs in order to open the file."""

    keras_version: str
    backend: str
    # Each layer's name, with the name and tensor path of each weight, in Keras's order.
    layers: list[tuple[str, list[tuple[str, str]]]]
    top_level: list[tuple[str, str]]
    model_config: str | None = None


@dataclass(frozen=True)
class Snapshot:
    """A manifest, which is plain data, and a source of the arrays that it lists."""

    manifest: Manifest
    tensors: Tensors
    # What errors call it: the source it was read from.
    name: str = "the snapshot"
    stock_view: StockView | None = None
    notes: list[str] = field(default_factory=list)
    # For a variable that differs between devices, the tensor that stacks its values on them.
    replicas: Mapping[str, str] = field(default_factory=dict)
    # Live paths whose state the file's format does not hold, and so may lack.
    unstored: frozenset[str] = frozenset()
    # The paths of the live model's settings that differ from the config in one of Keras's files.
    other_settings: tuple[str, ...] = ()
    # Whether training would go on bit for bit from it. If not, a note says why.
    is_exact: bool = True
    # Whether its tensors are copies that nothing else can change.
    is_private: bool = False

    def tensor(self, path: str) -> NDArray[Any]:
        return self.tensors.read([path])[0]

    def with_tensors(self, tensors: Tensors, *, is_private: bool = False) -> "Snapshot":
        """The same snapshot, with its arrays from another source."""
        fields: dict[str, Any] = {**vars(self), "tensors": tensors, "is_private": is_private}
        return Snapshot(**fields)
