"""One worker's view of a snapshot that several workers took together."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from numpy.typing import NDArray

from kerchive.snapshot import Snapshot, Tensors


class _Redirected:
    """Tensors of which some are read from other paths."""

    def __init__(self, tensors: Tensors, moved: Mapping[str, str]) -> None:
        self._tensors = tensors
        self._moved = moved

    def read(self, paths: Sequence[str]) -> list[NDArray[Any]]:
        return self._tensors.read([self._moved.get(path, path) for path in paths])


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
