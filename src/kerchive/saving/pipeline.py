"""The steps of every save: take a snapshot, merge the workers', copy it if need be, and write."""

import concurrent.futures
import contextlib
import dataclasses
import logging
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from kerchive import background, collector, frameworks, stores
from kerchive.background import BackgroundWriter, Write
from kerchive.display import size
from kerchive.distributed import WorkerGroup, calls, gather, require_one_writer
from kerchive.errors import UsageError
from kerchive.formats.base import NATIVE
from kerchive.formats.native import embedded
from kerchive.formats.native.writer import ArchiveWriter
from kerchive.frameworks import interruptions
from kerchive.reports import SaveReport
from kerchive.runs import dependents
from kerchive.saving.native import NativeSave
from kerchive.saving.request import SaveRequest, explaining_walk_failures
from kerchive.saving.target import Destination, SaveTarget, publish_local
from kerchive.saving.writes import ChiefWrite, FileWrite, Written
from kerchive.snapshot import Snapshot, rounding, tensors
from kerchive.snapshot.manifest import StockSupport
from kerchive.state import narrowing
from kerchive.state.snapshot import LiveSnapshot

if TYPE_CHECKING:
    from kerchive.saving.export.exporting import Export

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
    # The workers compare this, so it has the arguments that decide what each of them writes.
    given = {"only": request.only, "dtype": request.dtype, "references": target.bases and True}
    what = f"save to {target.label}" + "".join(f", {n}={v}" for n, v in given.items() if v)
    with contextlib.ExitStack() as cleanup, calls.on_all_workers(workers, what):
        interruptions.require_whole_state()
        writer.finish()
        frameworks.of(frameworks.unwrapped(request.obj))
        require_one_writer(workers)
        save = _Save(
            request,
            target,
            cleanup.enter_context(contextlib.ExitStack()),
            is_chief=workers.is_chief,
        )
        # Before the snapshot, which may gather tensors and would wait for ever for the absent.
        workers.exchange()
        save.take_snapshot(workers)
        later = workers.branch() if in_background else None
        if later is not None:
            # A hook of the user's may have started a write while the snapshot was taken.
            writer.finish()
        writes = save.plan(workers)
        if later is None:
            return background.finished(save.write(workers, quiet=False))
        for write in writes:
            write.copy(workers)
        workers.exchange()
        later_cleanup = cleanup.pop_all()

    def write_later() -> SaveReport:
        with later_cleanup, later.together(what):
            return save.write(later, quiet=True)

    return writer.start(write_later, target.on_failure)


class _Save:
    """One save. Every worker calls `take_snapshot`, `plan` and `write`, in that order."""

    def __init__(
        self,
        request: SaveRequest,
        target: SaveTarget,
        cleanup: contextlib.ExitStack,
        *,
        is_chief: bool,
    ) -> None:
        self._request, self._cleanup = request, cleanup
        self._destination = _find(target) if is_chief else None
        self._target = _sparing_bases(target, self._destination)
        self._started = time.perf_counter()
        self._notes = interruptions.notes()
        self._export: Export | None = None
        # Where Keras has written the model, if the format is one of its own.
        self._exported: Path | None = None
        self._live: LiveSnapshot | None = None
        self._change: rounding.Change | None = None

    def take_snapshot(self, workers: WorkerGroup) -> None:
        """Take and merge the snapshots, unless it is Keras that writes a local file."""
        request, format = self._request, self._target.format
        if format.name != NATIVE:
            from kerchive.saving.export.exporting import Export

            with explaining_walk_failures():
                self._export = Export(
                    request.obj,
                    format,
                    left_out=request.extras(),
                    include_optimizer=request.include_optimizer,
                )
            self._cleanup.callback(self._export.close)
            if workers.is_chief:
                self._export.warn()
            if format.is_written_by_keras:
                self._exported = self._export.write_with_keras()
                return
            request = SaveRequest(
                request.obj,
                architecture=False,
                include_optimizer=False,
                only=request.only,
                dtype=request.dtype,
            )
        self._live = request.snapshot()
        if request.dtype is not None:
            change = narrowing.round_variables(self._live, request.dtype)
            self._change = workers.exchange(
                change, max, sends=rounding.Change, returns=rounding.Change
            )
        self._renamed = gather.merge_workers(workers, self._live)

    def plan(self, workers: WorkerGroup) -> list[FileWrite]:
        """Decide what goes into which file, and who writes it."""
        self._plan: NativeSave | FileWrite
        if self._export is None:
            assert self._live is not None
            self._plan = NativeSave(
                workers, self._live, self._renamed, self._target, self._destination, self._cleanup
            )
            return self._plan.writes
        weights = self._live and tensors.numeric_subset(self._live, self._export.weights)
        self._count = len(weights.manifest.tensors if weights else self._export.weights)
        self._plan = ChiefWrite(self._live, weights, self._send_export)
        self._cleanup.callback(self._plan.close)
        return [self._plan]

    def write(self, workers: WorkerGroup, *, quiet: bool) -> SaveReport:
        """Write the file and commit it."""
        written = self._plan.write(workers, quiet=quiet)
        return workers.from_chief(lambda: self._finish(written), SaveReport)

    def _finish(self, written: Written | None) -> SaveReport:
        destination, export = self._destination, self._export
        assert destination is not None and written is not None
        stock_view: StockSupport = None
        if isinstance(self._plan, NativeSave):
            snapshot = self._plan.snapshot
            count, notes = len(snapshot.manifest.tensors), [*snapshot.notes, *self._plan.notes]
            exact = (
                snapshot.is_exact and not self._notes and not (self._change and self._change.path)
            )
            if snapshot.stock_view is not None and not isinstance(destination, embedded.Group):
                stock_view = "weights" if snapshot.stock_view.model_config is None else "model"
        else:
            assert export is not None
            count, notes, stock_view, exact = self._count, [*export.notes], export.stock_view, False
        if self._change is not None:
            notes.append(self._change.note(self._request.dtype or ""))
        seconds = time.perf_counter() - self._started
        _log.info("Saved %s (%s) in %.2f s.", destination.name, size(written.nbytes), seconds)
        self._target.after()
        return SaveReport(
            destination.name,
            count,
            written.nbytes,
            seconds,
            stock_view,
            (*notes, *self._notes),
            exact,
            written.writers,
            self._change and self._change.size,
        )

    def _send_export(
        self, weights: Snapshot | None, on_progress: Callable[[], None], quiet: bool
    ) -> Written:
        location, uploader = (
            self._destination,
            self._target.uploader(on_progress, None, quiet=quiet),
        )
        assert location is not None and not isinstance(location, embedded.Group)
        if self._exported is not None:
            return Written(publish_local(self._exported, location, uploader))
        assert weights is not None
        return Written(uploader.send(self._target.format.payload(weights), location))


def _sparing_bases(target: SaveTarget, destination: Destination | None) -> SaveTarget:
    """The target, with a commit that refuses to replace the base of another file."""

    def before_commit(archive: ArchiveWriter | None) -> None:
        target.before_commit(archive)
        if (
            isinstance(destination, stores.Address)
            and target.overwrite
            and not target.format.is_folder
        ):
            dependents.check_replacing(destination, archive)

    return dataclasses.replace(target, before_commit=before_commit)


def _find(target: SaveTarget) -> Destination:
    """The target's destination, if its format can go there."""
    destination, format = target.find(), target.format
    if isinstance(destination, embedded.Group):
        fits = format.name == NATIVE
        if target.bases is not None:
            raise UsageError(f"base= needs a file of its own, and not {destination.name}.")
    else:
        fits = not format.is_folder or isinstance(destination, stores.Address)
    if not fits:
        raise UsageError(f'The format "{format.name}" cannot go into {destination.name}.')
    return destination
