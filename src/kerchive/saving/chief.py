"""The chief writes a file alone, and the other workers help it to gather each sharded tensor."""

import contextlib

from kerchive.distributed import WorkerGroup, gather
from kerchive.distributed.gather import GatherCoordinator
from kerchive.saving import staging
from kerchive.saving.target import Content, SaveTarget, Written
from kerchive.snapshot import Snapshot
from kerchive.state.snapshot import LiveSnapshot


class ChiefWrite:
    """The write of one file. Every worker calls each method."""

    def __init__(self, live: LiveSnapshot | None, content: Content, target: SaveTarget) -> None:
        """`live` has the tensors of `content`. It is None if that has its own bytes."""
        self._live, self._content, self._target = live, content, target

    def copy(self, workers: WorkerGroup, cleanup: contextlib.ExitStack) -> None:
        """Copy the tensors, so that training can go on while they are written."""

        def stage(coordinator: GatherCoordinator) -> None:
            assert isinstance(self._content, Snapshot) and self._live is not None
            copied = self._live.tensors.copies_from_gpus(self._content.manifest.stored())
            self._content = staging.copy(self._content.with_tensors(coordinator), cleanup, copied)

        if self._live is not None:
            gather.on_chief(workers, self._live, stage)
        self._live = None

    def write(self, workers: WorkerGroup, *, quiet: bool) -> Written | None:
        """Write the file and commit it. Only the chief gets a result."""

        def send(coordinator: GatherCoordinator) -> Written:
            content = self._content
            if self._live is not None and isinstance(content, Snapshot):
                content = content.with_tensors(coordinator)
            return self._target.send(content, coordinator.still_working, quiet=quiet)

        return gather.on_chief(workers, self._live, send)
