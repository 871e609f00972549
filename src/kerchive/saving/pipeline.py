"""The steps of every save: take a snapshot, merge the workers', copy it if need be, and write."""

import concurrent.futures
import contextlib
import logging
import sys
import time
from pathlib import Path

from kerchive import frameworks, stores
from kerchive.capture.save.snapshot import LiveSnapshot
from kerchive.display import size
from kerchive.distributed import WorkerGroup, calls, gather
from kerchive.distributed.gather import GatherCoordinator
from kerchive.errors import UsageError
from kerchive.formats.base import NATIVE
from kerchive.formats.native import embedded
from kerchive.frameworks import interruptions
from kerchive.interop.exporting import Export
from kerchive.reports import SaveReport
from kerchive.saving import background, collector
from kerchive.saving.background import BackgroundWriter, Write
from kerchive.saving.request import SaveRequest, explaining_walk_failures
from kerchive.saving.staging import StagedCopy
from kerchive.saving.target import Destination, SaveTarget, publish_local
from kerchive.snapshot import Snapshot, tensors
from kerchive.snapshot.manifest import StockSupport
from kerchive.stores.upload import Uploader

_log = logging.getLogger(__name__)


def publish(
    workers: WorkerGroup,
    request: SaveRequest,
    target: SaveTarget,
    writer: BackgroundWriter,
    *,
    in_background: bool,
) -> Write[SaveReport]:
    """Save, once `writer`'s last write has ended. The result is ready unless `in_background`."""
    if not in_background:
        return _publish(workers, request, target, writer, in_background=False)
    with writer.turn:
        write = _publish(workers, request, target, writer, in_background=True)
    if (3, 12) <= sys.version_info < (3, 12, 3) and "://" in target.label:
        # Drivers need threads, and these Pythons start none once the script has ended.
        concurrent.futures.wait([write])
    return write


@collector.pausing
def _publish(
    workers: WorkerGroup,
    request: SaveRequest,
    target: SaveTarget,
    writer: BackgroundWriter,
    *,
    in_background: bool,
) -> Write[SaveReport]:
    """The steps of a save. Every worker takes them, and they fail on all if they fail on one."""
    what = f"save to {target.label}"
    with contextlib.ExitStack() as cleanup, calls.on_all_workers(workers, what):
        interruptions.require_whole_state()
        writer.finish()
        frameworks.of(frameworks.unwrapped(request.obj))
        save = _Save(request, target, is_chief=workers.is_chief)
        cleanup.callback(save.close)
        # Before the snapshot, which may gather tensors and would wait for ever for the absent.
        workers.exchange()
        live = save.prepare(workers)
        later = workers.branch() if in_background else None
        if later is None:
            return background.finished(gather.on_chief(workers, live, save.write, SaveReport))
        # A hook of the user's may have started a write while the snapshot was taken.
        writer.finish()
        save.is_in_background = True
        if live is not None:
            gather.on_chief(workers, live, save.copy, None)
        workers.exchange()
        later_cleanup = cleanup.pop_all()

    def write_later() -> SaveReport:
        with later_cleanup, later.together(what):
            return gather.on_chief(later, None, save.write, SaveReport)

    return writer.start(write_later, target.on_failure)


class _Save:
    """One save. Every worker calls `prepare`, and only the chief `copy` and `write`."""

    def __init__(self, request: SaveRequest, target: SaveTarget, *, is_chief: bool) -> None:
        self._request, self._target = request, target
        self._destination = _find(target) if is_chief else None
        self._started = time.perf_counter()
        self._notes = interruptions.notes()
        self._export: Export | None = None
        # Where Keras has written the model, if the format is one of its own.
        self._exported: Path | None = None
        self._copy: StagedCopy | None = None
        self.is_in_background = False

    def prepare(self, workers: WorkerGroup) -> LiveSnapshot | None:
        """The snapshot to write. None if Keras has written a local file instead."""
        request, format = self._request, self._target.format
        if format.name != NATIVE:
            with explaining_walk_failures():
                self._export = Export(
                    request.obj,
                    format,
                    left_out=request.extras(),
                    include_optimizer=request.include_optimizer,
                )
            if workers.is_chief:
                self._export.warn()
            if format.is_written_by_keras:
                self._exported = self._export.write_with_keras()
                return None
            request = SaveRequest(request.obj, architecture=False)
        live = request.snapshot()
        gather.merge_workers(workers, live)
        return live

    def copy(self, coordinator: GatherCoordinator) -> None:
        """Copy the tensors, so that training can go on while they are written."""
        self._copy = StagedCopy(coordinator.snapshot())

    def write(self, coordinator: GatherCoordinator) -> SaveReport:
        """Write the file and commit it."""
        destination, export = self._destination, self._export
        assert destination is not None
        uploader = Uploader(
            overwrite=self._target.overwrite,
            durable=self._target.durable,
            quiet=self.is_in_background,
            on_progress=coordinator.still_working,
            before_commit=self._target.before_commit,
        )
        if export is None:
            snapshot = self._snapshot(coordinator)
            nbytes, stock_view = self._write_native(snapshot, destination, uploader)
            count, notes = len(snapshot.manifest.tensors), snapshot.notes
            exact = snapshot.is_exact and not self._notes
        else:
            nbytes = self._write_export(export, coordinator, uploader)
            count, notes, stock_view = len(export.weights), export.notes, export.stock_view
            exact = False
        seconds = time.perf_counter() - self._started
        _log.info("Saved %s (%s) in %.2f s.", destination.name, size(nbytes), seconds)
        self._target.after()
        notes = [*notes, *self._notes]
        return SaveReport(destination.name, count, nbytes, seconds, stock_view, tuple(notes), exact)

    def close(self) -> None:
        if self._copy is not None:
            self._copy.release()
            self._copy = None
        if self._export is not None:
            self._export.close()

    def _snapshot(self, coordinator: GatherCoordinator) -> Snapshot:
        return coordinator.snapshot() if self._copy is None else self._copy.snapshot

    def _write_native(
        self, snapshot: Snapshot, destination: Destination, uploader: Uploader
    ) -> tuple[int, StockSupport]:
        """Returns the size, and how much of the file stock Keras can open."""
        target = self._target
        target.before(snapshot)
        if isinstance(destination, embedded.Group):
            nbytes = embedded.write(
                snapshot, destination, overwrite=target.overwrite, durable=target.durable
            )
            return nbytes, None
        nbytes = uploader.send(target.format.payload(snapshot), destination)
        if snapshot.stock_view is None:
            return nbytes, None
        return nbytes, "weights" if snapshot.stock_view.model_config is None else "model"

    def _write_export(
        self, export: Export, coordinator: GatherCoordinator, uploader: Uploader
    ) -> int:
        location = self._destination
        assert location is not None and not isinstance(location, embedded.Group)
        if self._exported is not None:
            return publish_local(self._exported, location, uploader)
        weights = tensors.numeric_subset(self._snapshot(coordinator), export.weights)
        return uploader.send(self._target.format.payload(weights), location)


def _find(target: SaveTarget) -> Destination:
    """The target's destination, if its format can go there."""
    destination, format = target.find(), target.format
    if isinstance(destination, embedded.Group):
        fits = format.name == NATIVE
    else:
        fits = not format.is_folder or isinstance(destination, stores.Address)
    if not fits:
        raise UsageError(f'The format "{format.name}" cannot go into {destination.name}.')
    return destination
