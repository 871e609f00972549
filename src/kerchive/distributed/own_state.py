"""A worker's own state, packed before it knows what the other workers have, and merging such."""

import msgspec
import xxhash

from kerchive.distributed import merge
from kerchive.distributed.merge import WorkerSummary, WorkerTensors
from kerchive.formats.native import layout
from kerchive.snapshot import paths
from kerchive.state.snapshot import LiveSnapshot

# The most that a worker packs. Frozen weights pass for own state too, and may fill a device.
MOST_BYTES = 4 << 20


class OwnState(msgspec.Struct):
    """All that may differ between one worker and the others."""

    summary: WorkerSummary
    # The smallest of the summary's tensors.
    tensors: WorkerTensors

    def rest(self) -> list[int]:
        """The digests of the tensors that were too large to pack."""
        return [n for path, n in self.summary.digests.items() if path not in self.tensors.own]


def of(live: LiveSnapshot) -> OwnState:
    summary, infos = merge.summarise(live.manifest, live.tensors), live.tensors.infos
    packed, room = [], MOST_BYTES
    for path in sorted(summary.digests, key=lambda path: infos[path].nbytes):
        if (room := room - infos[path].nbytes) >= 0:
            packed.append(path)
    return OwnState(summary, merge.tensors_to_send(live.tensors, packed))


def shared_digest(live: LiveSnapshot) -> str:
    """A digest of the trainable weights, without their names, as made-up ones differ."""
    state, digest = live.manifest.state, xxhash.xxh3_128()
    for path, is_trainable in state.variables.items():
        if is_trainable and state.optimizers.keys().isdisjoint(paths.lineage(path)):
            digest.update(layout.to_bytes(live.tensor(path)))
    return digest.hexdigest()


def fits(own: OwnState, other: OwnState) -> bool:
    """Whether a snapshot with `own` can take all that `other` has in its place."""
    return merge.obstacle(own.summary, other.summary) is None and own.rest() == other.rest()


def add(live: LiveSnapshot, states: dict[int, OwnState], rank: int, size: int) -> None:
    """Give the snapshot of worker `rank` the states of the workers, which include its own.

    The first of them stands in for the absent. Its variables are what other readers see,
    whichever worker writes.
    """
    own, first = states[rank].summary, states[min(states)]
    digests, names = dict(own.digests), merge.chiefs_names(own, first.summary)
    for variable in first.summary.variables:
        if (array := first.tensors.own.get(variable.path)) is not None:
            path = names.get(variable.path, variable.path)
            live.tensors.add_array(path, array.unpack())
            digests[path] = first.summary.digests[variable.path]
    absent = OwnState(first.summary, WorkerTensors(first.tensors.own, {}))
    every = [states.get(number, absent) for number in range(size)]
    merger = merge.Merger(live.manifest, live.tensors)
    base = msgspec.structs.replace(own, digests=digests)
    answers = merger.compare([state.summary for state in every], base)
    sent = []
    for state, answer in zip(every, answers, strict=True):
        # What was not packed is the same on all, though a worker may call it otherwise.
        packed = state.tensors.own
        wanted = {path: packed[path] for path in answer.wanted if path in packed}
        sent.append(WorkerTensors(wanted, state.tensors.replicas))
    merger.add(sent)
