"""The `Snapshot`, which is all that passes between live objects and file formats."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.snapshot import read_ahead, regions
from kerchive.snapshot.manifest import Manifest, StockView
from kerchive.snapshot.regions import Region

__all__ = ["Snapshot", "StockView", "Tensors"]


class Tensors(ABC):
    """Where a snapshot's arrays come from: live variables, or a file."""

    @abstractmethod
    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        """Return the arrays in these regions. String tensors are object arrays of bytes."""

    def read(self, paths: Sequence[str]) -> list[NDArray[Any]]:
        """Return the whole arrays at `paths`."""
        return self.read_regions([Region(path) for path in paths])

    @property
    def is_remote(self) -> bool:
        """Whether reading goes over a network, and so may fail where it has just worked.

        Such a source is read from several threads at once.
        """
        return False


def part_of(array: NDArray[Any], box: regions.Box | None) -> NDArray[Any]:
    """A copy of what is in a box, which does not keep the rest alive. With no box, the array."""
    return array if box is None else np.array(array[regions.index(box)], order="C")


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
    # Whether all its tensors have been read once, and found whole.
    is_verified: bool = False
    # The checksums of the tensors that are references into other files.
    referenced: dict[str, Sequence[int]] = field(default_factory=dict)
    # The variables that show training to have diverged, if they have been looked for already.
    non_finite: frozenset[str] | None = None

    def tensor(self, path: str) -> NDArray[Any]:
        return self.tensors.read([path])[0]

    def stream(self, wanted: Iterable[Region]) -> Iterator[tuple[Region, NDArray[Any]]]:
        """Yield the arrays in these regions. They are read in batches, and none is kept."""
        infos = self.manifest.tensors

        def nbytes_of(region: Region) -> int:
            return regions.info_of(region, infos).nbytes

        def read(batch: list[Region]) -> deque[tuple[Region, NDArray[Any]]]:
            return deque(zip(batch, self.tensors.read_regions(batch), strict=True))

        if self.tensors.is_remote:
            batches = read_ahead.batches(wanted, nbytes_of, read)
        else:
            batches = map(read, regions.batches(wanted, nbytes_of))
        for pairs in batches:
            while pairs:
                yield pairs.popleft()

    def with_tensors(self, tensors: Tensors) -> "Snapshot":
        """The same snapshot, with its arrays from another source."""
        fields: dict[str, Any] = {**vars(self), "tensors": tensors}
        return Snapshot(**fields)
