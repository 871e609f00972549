"""A save on several workers: all give what they have, and the chief alone writes."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.distributed import merge
from kerchive.distributed.group import WorkerGroup
from kerchive.distributed.merge import Answer, WorkerSummary, WorkerTensors
from kerchive.errors import UsageError
from kerchive.snapshot import Tensors, part_of
from kerchive.snapshot.regions import Region
from kerchive.state.snapshot import LiveSnapshot

Result = TypeVar("Result")

# The chief's orders, beside the index of a sharded tensor that all are to gather.
_WORKING, _DONE = "working", "done"


def merge_workers(workers: WorkerGroup, snapshot: LiveSnapshot) -> dict[str, str]:
    """Add to the chief's snapshot what differs on the other workers and devices.

    Returns the chief's path for each of this worker's variables that it calls otherwise.
    """
    tensors = snapshot.tensors
    merger = merge.Merger(snapshot.manifest, tensors)
    if workers.size == 1:
        if tensors.sharded:
            raise UsageError(
                f"{printable(tensors.sharded[0])} is spread over several processes, so one of "
                "them cannot save it. Make the call on every worker, without cluster=False."
            )
        merger.add([merge.tensors_to_send(tensors, [])])
        return {}
    summary = merge.summarise(snapshot.manifest, tensors)
    answers = workers.exchange(summary, merger.compare, sends=WorkerSummary, returns=list[Answer])
    own: Answer = answers[workers.rank]
    workers.exchange(merge.tensors_to_send(tensors, own.wanted), merger.add, sends=WorkerTensors)
    return own.renamed


class GatherCoordinator(Tensors):
    """The chief's source of tensors, which has all workers gather a sharded one before it reads."""

    def __init__(self, workers: WorkerGroup, live: LiveSnapshot | None) -> None:
        self._workers, self._live = workers, live
        sharded = [] if live is None else live.tensors.sharded
        self._sharded = {path: index for index, path in enumerate(sharded)}
        self._last_order = time.monotonic()

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        assert self._live is not None
        if not self._sharded and all(box is None for _, box in wanted):
            return self._live.tensors.read_regions(wanted)
        arrays = []
        for path, box in wanted:
            if path in self._sharded:
                self.send(self._sharded[path])
            arrays.append(part_of(self._live.tensor(path), box))
        return arrays

    def still_working(self) -> None:
        """Keep the other workers from timing out on a long write."""
        if time.monotonic() - self._last_order > self._workers.heartbeat_seconds:
            self.send(_WORKING)

    def send(self, order: int | str) -> None:
        self._workers.exchange(None, lambda _: order)
        self._last_order = time.monotonic()


def on_chief(
    workers: WorkerGroup, live: LiveSnapshot | None, work: Callable[[GatherCoordinator], Result]
) -> Result | None:
    """Run `work` on the chief, which alone gets the result. The others help it to gather."""
    if workers.is_chief:
        coordinator = GatherCoordinator(workers, live)
        result = work(coordinator)
        coordinator.send(_DONE)
        return result
    while (order := workers.exchange()) != _DONE:
        if order != _WORKING:
            assert live is not None
            live.tensor(live.tensors.sharded[order])
    return None
