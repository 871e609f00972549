"""One file's write, which all workers take part in, and how the chief does it alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from kerchive.distributed import WorkerGroup, gather
from kerchive.distributed.gather import GatherCoordinator
from kerchive.saving.staging import StagedCopy
from kerchive.snapshot import Snapshot
from kerchive.state.snapshot import LiveSnapshot


@dataclass(frozen=True)
class Written:
    """What the chief knows of a file that has been committed."""

    nbytes: int
    writers: int = 1
    # Gives each tensor's checksums, for a file of our own format.
    checksums: Callable[[], dict[str, list[int]]] = dict


class FileWrite(ABC):
    """The write of one file. Every worker calls each method."""

    @abstractmethod
    def copy(self, workers: WorkerGroup) -> None:
        """Copy the tensors, so that training can go on while they are written."""

    @abstractmethod
    def write(self, workers: WorkerGroup, *, quiet: bool) -> Written | None:
        """Write the file and commit it. Only the chief gets a result."""

    @abstractmethod
    def close(self) -> None:
        """Give up the copy, and whatever was written and not committed."""


# Writes a snapshot. It gets a function to call now and then, and whether to show no progress bar.
Send = Callable[[Snapshot | None, Callable[[], None], bool], Written]


class ChiefWrite(FileWrite):
    """The chief writes, and the other workers help it to gather each sharded tensor."""

    def __init__(self, live: LiveSnapshot | None, snapshot: Snapshot | None, send: Send) -> None:
        """`snapshot` says what the chief writes of `live`. Both are None if Keras wrote it."""
        self._live, self._snapshot, self._send = live, snapshot, send
        self._copy: StagedCopy | None = None

    def copy(self, workers: WorkerGroup) -> None:
        def stage(coordinator: GatherCoordinator) -> None:
            assert self._snapshot is not None
            self._copy = StagedCopy(self._snapshot.with_tensors(coordinator))

        if self._live is not None:
            gather.on_chief(workers, self._live, stage, None)
        self._live = self._snapshot = None

    def write(self, workers: WorkerGroup, *, quiet: bool) -> Written | None:
        results = []

        def send(coordinator: GatherCoordinator) -> None:
            snapshot = self._snapshot and self._snapshot.with_tensors(coordinator)
            if self._copy is not None:
                snapshot = self._copy.snapshot
            results.append(self._send(snapshot, coordinator.still_working, quiet))

        gather.on_chief(workers, self._live, send, None)
        return results[0] if results else None

    def close(self) -> None:
        if self._copy is not None:
            self._copy.release()
            self._copy = None
