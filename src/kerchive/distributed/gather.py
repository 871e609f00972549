"""A save on several workers: all give what they have, and the chief alone writes."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
from numpy.typing import NDArray

from kerchive.capture.save.snapshot import LiveSnapshot
from kerchive.display import printable
from kerchive.distributed import merge
from kerchive.distributed.group import WorkerGroup
from kerchive.distributed.merge import WorkerSummary, WorkerTensors
from kerchive.errors import UsageError
from kerchive.snapshot import Snapshot

Result = TypeVar("Result")


class _Gather(msgspec.Struct, tag=True):
    """The chief's order to take part in gathering a tensor, by its index among the sharded."""

    index: int


class _Working(msgspec.Struct, tag=True):
    """The chief's word that it is still at work."""


class _Done(msgspec.Struct, tag=True):
    """The chief's result."""

    result: Any


def merge_workers(workers: WorkerGroup, snapshot: LiveSnapshot) -> None:
    """Add to the chief's snapshot what differs on the other workers and devices."""
    tensors = snapshot.tensors
    merger = merge.Merger(snapshot.manifest, tensors)
    if workers.size == 1:
        if tensors.sharded:
            raise UsageError(
                f"{printable(tensors.sharded[0])} is spread over several processes, so one of "
                "them cannot save it. Make the call on every worker, without cluster=False."
            )
        merger.add([merge.tensors_to_send(tensors, [])])
        return
    summary = merge.summarise(snapshot.manifest, tensors)
    wanted = workers.exchange(summary, merger.compare, sends=WorkerSummary)[workers.rank]
    workers.exchange(merge.tensors_to_send(tensors, wanted), merger.add, sends=WorkerTensors)


class GatherCoordinator:
    """The chief's source of tensors, which has all workers gather a sharded one before it reads."""

    def __init__(self, workers: WorkerGroup, live: LiveSnapshot | None) -> None:
        self._workers, self._live = workers, live
        sharded = [] if live is None else live.tensors.sharded
        self._sharded = {path: index for index, path in enumerate(sharded)}
        self._last_order = time.monotonic()

    def snapshot(self) -> Snapshot:
        """The live snapshot, with its tensors read through this coordinator."""
        assert self._live is not None
        return self._live.with_tensors(self)

    def read(self, paths: Sequence[str]) -> list[NDArray[Any]]:
        assert self._live is not None
        arrays = []
        for path in paths:
            if path in self._sharded:
                self.send(_Gather(self._sharded[path]))
            arrays.append(self._live.tensor(path))
        return arrays

    def still_working(self) -> None:
        """Keep the other workers from timing out on a long write."""
        if time.monotonic() - self._last_order > min(self._workers.timeout / 10, 5):
            self.send(_Working())

    def send(self, order: _Gather | _Working | _Done) -> None:
        self._workers.exchange(None, lambda _: order)
        self._last_order = time.monotonic()


def on_chief(
    workers: WorkerGroup,
    live: LiveSnapshot | None,
    work: Callable[[GatherCoordinator], Result],
    returns: Any,
) -> Result:
    """Run `work` on the chief while the others serve it. All get its result, of type `returns`."""
    if workers.is_chief:
        coordinator = GatherCoordinator(workers, live)
        result = work(coordinator)
        coordinator.send(_Done(result))
        return result
    while True:
        match workers.exchange(returns=_Gather | _Working | _Done):
            case _Gather(index):
                assert live is not None
                live.tensor(live.tensors.sharded[index])
            case _Done(sent):
                received: Result = msgspec.convert(sent, returns)
                return received
