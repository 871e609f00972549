"""One worker's view of a snapshot that several workers took together."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from numpy.typing import NDArray

from kerchive.snapshot import Snapshot, Tensors
from kerchive.snapshot.regions import Region


class _Redirected(Tensors):
    """Tensors of which some are read from other paths."""

    def __init__(self, tensors: Tensors, moved: Mapping[str, str]) -> None:
        self._tensors = tensors
        self._moved = moved

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        moved = [Region(self._moved.get(path, path), box) for path, box in wanted]
        return self._tensors.read_regions(moved)

    @property
    def is_remote(self) -> bool:
        return self._tensors.is_remote


def view(snapshot: Snapshot, rank: int, size: int) -> Snapshot:
    """The snapshot with one worker's own state. A worker that the file lacks gets the chief's."""
    manifest = snapshot.manifest
    if rank >= len(manifest.ranks):
        return snapshot
    own, state = manifest.ranks[rank], manifest.state
    values = {p: v for p, v in state.values.items() if p not in own.absent} | own.values
    entries = state.entries if own.entries is None else own.entries
    tensors = manifest.tensors | {path: manifest.tensors[at] for path, at in own.tensors.items()}
    state = msgspec.structs.replace(state, values=values, entries=entries)
    return dataclasses.replace(
        snapshot,
        manifest=msgspec.structs.replace(manifest, tensors=tensors, state=state),
        tensors=_Redirected(snapshot.tensors, own.tensors),
        replicas=own.replicas if size == len(manifest.ranks) else {},
    )
