"""A save on several workers: all give what they have, and the chief alone writes."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, cast

import msgspec
from numpy.typing import NDArray

from kerchive.capture.state.live_codec import LiveTensors
from kerchive.display import printable
from kerchive.distributed import WorkerGroup
from kerchive.distributed import merge as ranks
from kerchive.errors import UsageError
from kerchive.frameworks import interruptions
from kerchive.frameworks.backends.base import gathering
from kerchive.snapshot import Snapshot

_GATHER, _WORKING, _DONE = "gather", "working", "done"
_WORKING_PACKAGES = tuple(
    f"kerchive.{name}."
    for name in ("api", "capture", "distributed", "formats", "interop", "runs", "saving", "stores")
)
# These wait for a write in the background, and leave all other work to the packages above.
_WAITING_MODULES = ("kerchive.saving.background", "kerchive.api.run", "kerchive.runs.catalogue")


def merge(workers: WorkerGroup, snapshot: Snapshot) -> None:
    """Add to the chief's snapshot what differs on the other workers and devices."""
    tensors = cast(LiveTensors, snapshot.tensors)
    merger = ranks.Merger(snapshot.manifest, tensors)
    if workers.size == 1:
        if tensors.sharded:
            raise UsageError(
                f"{printable(tensors.sharded[0])} is spread over several processes, so one of "
                "them cannot save it. Make the call on every worker, without cluster=False."
            )
        merger.add([({}, tensors.replicas)])
        return

    def compare(outlines: list[Any]) -> list[list[str]]:
        return merger.compare(msgspec.convert(outlines, list[ranks.WorkerSummary]))

    def add(sent: list[Any]) -> None:
        merger.add([(_each(ranks.unpack, own), _each(ranks.unpack, rest)) for own, rest in sent])

    wanted = workers.exchange(ranks.outline(snapshot.manifest, tensors), compare)[workers.rank]
    own = dict(zip(wanted, tensors.read(wanted), strict=True))
    workers.exchange([_each(ranks.pack, own), _each(ranks.pack, tensors.replicas)], add)


def _each(convert: Callable[[Any], Any], items: dict[str, Any]) -> dict[str, Any]:
    return {path: convert(item) for path, item in items.items()}


class GatherCoordinator:
    """The chief at work. It calls on the others for each sharded tensor, and keeps them posted."""

    def __init__(self, workers: WorkerGroup, live: Snapshot | None = None) -> None:
        self._workers = workers
        self._live = live
        self._sharded = {path: number for number, path in enumerate(_sharded(live))}
        self._heard_from = time.monotonic()

    @property
    def snapshot(self) -> Snapshot:
        return dataclasses.replace(cast(Snapshot, self._live), tensors=self)

    def _tell(self, *order: Any) -> None:
        self._workers.exchange(None, lambda _: order)
        self._heard_from = time.monotonic()

    def read(self, paths: Sequence[str]) -> list[NDArray[Any]]:
        arrays = []
        for path in paths:
            if path in self._sharded:
                self._tell(_GATHER, self._sharded[path])
            arrays += cast(Snapshot, self._live).tensors.read([path])
        return arrays

    def still_working(self) -> None:
        """Keeps the others from timing out on a long write."""
        if time.monotonic() - self._heard_from > min(self._workers.timeout / 10, 5):
            self._tell(_WORKING, None)


def led(
    workers: WorkerGroup, live: Snapshot | None, work: Callable[[GatherCoordinator], Any]
) -> Any:
    """Run `work` on the chief while the others serve it. Its result is plain data for all."""
    if workers.is_chief:
        result = work(GatherCoordinator(workers, live))
        return workers.exchange(None, lambda _: (_DONE, result))[1]
    while (order := workers.exchange())[0] != _DONE:
        if order[0] == _GATHER:
            cast(Snapshot, live).tensors.read([_sharded(live)[order[1]]])
    return order[1]


def _sharded(live: Snapshot | None) -> list[str]:
    return [] if live is None else cast(LiveTensors, live.tensors).sharded


@contextlib.contextmanager
def task(workers: WorkerGroup, what: str) -> Iterator[None]:
    """One call on all workers, during which tensors that span them may be gathered."""
    # Before a word to the other workers, as the interrupted call may be in the middle of a round.
    if interruptions.has_interrupted(_is_at_work):
        raise interruptions.refusal(
            f"A signal's handler that set out to {what} has interrupted another call of kerchive"
        )
    interruptions.require_threads()
    with workers.together(what), gathering(workers.size > 1):
        yield


def _is_at_work(frame: FrameType) -> bool:
    """Whether a frame is part of a save, a load or a read. A bare wait for a write is not."""
    module = interruptions.module_of(frame)
    return module.startswith(_WORKING_PACKAGES) and module not in _WAITING_MODULES
