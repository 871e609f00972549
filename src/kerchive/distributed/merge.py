"""Merge the snapshots of several workers: the chief's, and whatever differs from it."""

from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from kerchive.capture.state.live_codec import LiveTensors
from kerchive.display import printable
from kerchive.errors import MismatchError
from kerchive.snapshot import dtypes, paths
from kerchive.snapshot.manifest import Manifest, Rank
from kerchive.snapshot.values import Value, array_paths


class WorkerSummary(msgspec.Struct):
    """What a worker has, without the bytes."""

    variables: list[tuple[str, str, tuple[int, ...]]]
    values: dict[str, Value]
    entries: list[str]
    # Of the tensors that training does not keep equal on all workers.
    digests: dict[str, int]


def pack(array: NDArray[Any]) -> list[Any]:
    if array.dtype == object:
        return [dtypes.STRING, array.shape, list(array.flat)]
    return [array.dtype.name, array.shape, array.tobytes()]


def unpack(packed: list[Any]) -> NDArray[Any]:
    dtype, shape, content = packed
    if dtype == dtypes.STRING:
        return dtypes.strings(content, shape)
    return np.frombuffer(content, dtypes.NUMERIC[dtype]).reshape(shape)


def outline(manifest: Manifest, tensors: LiveTensors) -> WorkerSummary:
    state = manifest.state
    own = [
        path
        for path, is_trainable in state.variables.items()
        if not is_trainable and state.optimizers.keys().isdisjoint(paths.lineage(path))
    ]
    own += (p for v in state.values.values() for p in array_paths(v) if p not in state.variables)
    digests = {
        path: xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(pack(tensors.read([path])[0])))
        for path in own
        if path not in tensors.sharded and path not in tensors.replicas
    }
    variables = [(p, manifest.tensors[p].dtype, manifest.tensors[p].shape) for p in state.variables]
    return WorkerSummary(variables, state.values, state.entries, digests)


def _chiefs_names(chief: WorkerSummary, other: WorkerSummary, rank: int) -> dict[str, str]:
    """Made-up layer names can differ between workers, so their variables go by position."""
    ours, theirs = ([v for v in o.variables if not _is_extra(v[0])] for o in (chief, other))
    if [v[1:] for v in ours] != [v[1:] for v in theirs]:
        raise MismatchError(
            f"Worker {rank} has another model than worker 0, with {len(theirs)} variables against "
            f"{len(ours)}, or other shapes. Build and compile the same model on every worker."
        )
    for variable in other.variables:
        if _is_extra(variable[0]) and variable not in chief.variables:
            raise MismatchError(
                f"Worker {rank} has the variable {printable(variable[0])}, and worker 0 does not. "
                "Pass the same models, optimizers and metrics in state= on every worker."
            )
    names = {mine[0]: chiefs[0] for mine, chiefs in zip(theirs, ours, strict=True)}
    cells = [[path for path in o.values if not _is_extra(path)] for o in (other, chief)]
    return names | (dict(zip(*cells, strict=True)) if len(cells[0]) == len(cells[1]) else {})


def _is_extra(path: str) -> bool:
    return path.startswith((paths.STATE, paths.RANDOM))


class Merger:
    """Runs on the chief, and adds to its manifest and tensors."""

    def __init__(self, manifest: Manifest, tensors: LiveTensors) -> None:
        self._manifest = manifest
        self._tensors = tensors
        self._names: list[dict[str, str]] = [{}]
        self._ranks = [Rank()]

    def compare(self, outlines: list[WorkerSummary]) -> list[list[str]]:
        """The tensors that each worker has to send."""
        chief, wanted = outlines[0], list[list[str]]([[]])
        for rank, other in enumerate(outlines[1:], 1):
            self._names.append(names := _chiefs_names(chief, other, rank))
            values = {names.get(path, path): value for path, value in other.values.items()}
            differing = {p: v for p, v in values.items() if chief.values.get(p, ...) != v}
            absent = [path for path in chief.values if path not in values]
            entries = None if other.entries == chief.entries else other.entries
            self._ranks.append(Rank(values=differing, absent=absent, entries=entries))
            wanted.append(
                [p for p, n in other.digests.items() if chief.digests.get(names.get(p, p)) != n]
            )
        return wanted

    def add(self, sent: list[tuple[dict[str, NDArray[Any]], dict[str, NDArray[Any]]]]) -> None:
        """Take each worker's own tensors, and its variables' values on each of its devices."""
        stacks: dict[str, list[NDArray[Any]]] = {}
        for rank, (arrays, replicas) in enumerate(sent):
            names, own = self._names[rank], self._ranks[rank]
            for kind, table, found in ("own", own.tensors, arrays), ("all", own.replicas, replicas):
                for number, (path, array) in enumerate(found.items()):
                    table[names.get(path, path)] = at = f"{paths.RANKS}/{rank}/{kind}/#{number}"
                    self._tensors.add_array(at, array)
            for path, stack in replicas.items():
                stacks.setdefault(names.get(path, path), []).append(stack)
        for path, parts in stacks.items():
            self._tensors.combine(path, np.concatenate(parts))
        if len(sent) > 1 or stacks:
            self._manifest.ranks = self._ranks
