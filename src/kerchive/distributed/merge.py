"""Merge the snapshots of several workers: the chief's, and whatever differs from it."""

from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.errors import MismatchError
from kerchive.formats.native import layout
from kerchive.snapshot import dtypes, paths
from kerchive.snapshot.manifest import Manifest, Rank
from kerchive.snapshot.values import Value, array_paths
from kerchive.state.live_codec import LiveTensors


class VariableSummary(NamedTuple):
    """A variable, without its values."""

    path: str
    dtype: str
    shape: tuple[int, ...]


class WorkerSummary(msgspec.Struct):
    """What a worker's snapshot holds, without the bytes."""

    variables: list[VariableSummary]
    values: dict[str, Value]
    entries: list[str]
    # Of the tensors that training does not keep equal on all workers.
    digests: dict[str, int]


class Answer(msgspec.Struct):
    """The chief's answer to one worker's summary."""

    # The tensors that the worker has to send.
    wanted: list[str] = []
    # The chief's path for each of the worker's that differs.
    renamed: dict[str, str] = {}


class PackedArray(msgspec.Struct, array_like=True):
    """An array in a message."""

    dtype: str
    shape: tuple[int, ...]
    content: bytes | list[bytes]

    @classmethod
    def of(cls, array: NDArray[Any]) -> Self:
        if array.dtype == object:
            return cls(dtypes.STRING, array.shape, list(array.flat))
        return cls(array.dtype.name, array.shape, array.tobytes())

    def unpack(self) -> NDArray[Any]:
        if isinstance(self.content, list):
            return dtypes.strings(self.content, self.shape)
        return np.frombuffer(self.content, dtypes.NUMERIC[self.dtype]).reshape(self.shape)


class WorkerTensors(msgspec.Struct):
    """What a worker gives to the chief, by path."""

    # The tensors that differ from the chief's.
    own: dict[str, PackedArray]
    # The values on each of its devices, stacked, of the variables that differ between them.
    replicas: dict[str, PackedArray]


def tensors_to_send(tensors: LiveTensors, wanted: list[str]) -> WorkerTensors:
    own = dict(zip(wanted, map(PackedArray.of, tensors.read(wanted)), strict=True))
    return WorkerTensors(own, {p: PackedArray.of(stack) for p, stack in tensors.replicas.items()})


def summarise(manifest: Manifest, tensors: LiveTensors) -> WorkerSummary:
    state = manifest.state
    own = [
        path
        for path, is_trainable in state.variables.items()
        if not is_trainable and state.optimizers.keys().isdisjoint(paths.lineage(path))
    ]
    own += (p for v in state.values.values() for p in array_paths(v) if p not in state.variables)
    digests = {
        path: xxhash.xxh3_64_intdigest(
            layout.to_bytes(tensors.read([path])[0]),
            layout.checksum(repr(tensors.infos[path]).encode()),
        )
        for path in own
        if path not in tensors.sharded and path not in tensors.replicas
    }
    variables = [
        VariableSummary(p, manifest.tensors[p].dtype, manifest.tensors[p].shape)
        for p in state.variables
    ]
    return WorkerSummary(variables, state.values, state.entries, digests)


def obstacle(chief: WorkerSummary, other: WorkerSummary) -> str | None:
    """Why another worker's snapshot cannot be merged into the chief's. It follows "Worker 1"."""
    ours, theirs = ([v for v in o.variables if not _is_extra(v.path)] for o in (chief, other))
    if [(v.dtype, v.shape) for v in ours] != [(v.dtype, v.shape) for v in theirs]:
        return (
            f"has another model than worker 0, with {len(theirs)} variables against "
            f"{len(ours)}, or other shapes. Build and compile the same model on every worker."
        )
    for variable in other.variables:
        if _is_extra(variable.path) and variable not in chief.variables:
            return (
                f"has the variable {printable(variable.path)}, and worker 0 does not. Pass the "
                "same models, optimizers and metrics in state= on every worker."
            )
    return None


def chiefs_names(chief: WorkerSummary, other: WorkerSummary) -> dict[str, str]:
    """The chief's path for each of another worker's, by position, as made-up names differ."""
    ours, theirs = ([v for v in o.variables if not _is_extra(v.path)] for o in (chief, other))
    names = {mine.path: chiefs.path for mine, chiefs in zip(theirs, ours, strict=True)}
    value_paths = [[path for path in o.values if not _is_extra(path)] for o in (other, chief)]
    if len(value_paths[0]) == len(value_paths[1]):
        names.update(zip(*value_paths, strict=True))
    return names


def _is_extra(path: str) -> bool:
    """Whether a path is of state beside the model, whose names are the same on every worker."""
    return path.startswith((paths.STATE, paths.RANDOM))


class Merger:
    """Adds what the other workers have to the chief's manifest and tensors."""

    def __init__(self, manifest: Manifest, tensors: LiveTensors) -> None:
        self._manifest = manifest
        self._tensors = tensors
        self._names: list[dict[str, str]] = [{}]
        self._ranks = [Rank()]

    def compare(
        self, summaries: list[WorkerSummary], base: WorkerSummary | None = None
    ) -> list[Answer]:
        """Note what differs on each worker, and ask for its tensors that do.

        `base` is the summary of the manifest, if that is not worker 0's.
        """
        chief, answers = base or summaries[0], []
        self._names, self._ranks = [], []
        for rank, other in enumerate(summaries):
            if (reason := obstacle(chief, other)) is not None:
                raise MismatchError(f"Worker {rank} {reason}")
            self._names.append(names := chiefs_names(chief, other))
            values = {names.get(path, path): value for path, value in other.values.items()}
            # In lists, a NaN equals itself.
            differing = {p: v for p, v in values.items() if [chief.values.get(p, ...)] != [v]}
            absent = [path for path in chief.values if path not in values]
            entries = None if other.entries == chief.entries else other.entries
            self._ranks.append(Rank(values=differing, absent=absent, entries=entries))
            wanted = [
                p for p, n in other.digests.items() if chief.digests.get(names.get(p, p)) != n
            ]
            answers.append(Answer(wanted, {p: to for p, to in names.items() if p != to}))
        return answers

    def add(self, sent: list[WorkerTensors]) -> None:
        """Take each worker's own tensors, and its variables' values on each of its devices."""
        stacks: dict[str, list[NDArray[Any]]] = {}
        for rank, given in enumerate(sent):
            arrays, replicas = given.own, given.replicas
            names, own = self._names[rank], self._ranks[rank]
            for kind, table, found in ("own", own.tensors, arrays), ("all", own.replicas, replicas):
                for number, (path, array) in enumerate(found.items()):
                    table[names.get(path, path)] = at = f"{paths.RANKS}/{rank}/{kind}/#{number}"
                    self._tensors.add_array(at, array.unpack())
            for path, stack in replicas.items():
                stacks.setdefault(names.get(path, path), []).append(stack.unpack())
        for path, parts in stacks.items():
            self._tensors.combine(path, np.concatenate(parts))
        if len(sent) > 1 or stacks:
            self._manifest.ranks = self._ranks
