"""The steps of every save: take a snapshot, merge the workers', copy it if need be, and write.

Each step imports its own modules, so that a process's first save is already writing meanwhile.
"""

import concurrent.futures
import contextlib
import logging
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from kerchive import background, collector, frameworks
from kerchive.background import BackgroundWriter, Write
from kerchive.display import size
from kerchive.distributed import Apart, WorkerGroup, calls, require_one_writer
from kerchive.formats.base import NATIVE
from kerchive.formats.native import embedded
from kerchive.frameworks import interruptions
from kerchive.reports import SaveReport
from kerchive.saving import head_start
from kerchive.saving.request import SaveRequest, explaining_walk_failures
from kerchive.saving.target import Content, SaveTarget, Written
from kerchive.snapshot import Snapshot, rounding, tensors
from kerchive.snapshot.manifest import StockSupport
from kerchive.stores.local import LocalFile

if TYPE_CHECKING:
    from kerchive.saving.export.exporting import Export
    from kerchive.saving.plan import Plan
    from kerchive.state.snapshot import LiveSnapshot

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
        save = _Save(workers, request, target, cleanup.enter_context(contextlib.ExitStack()))
        # Before the snapshot, which may gather tensors and would wait for ever for the absent.
        workers.exchange()
        if not in_background:
            save.get_head_start()
        save.take_snapshot()
        if isinstance(workers, Apart):
            return background.finished(save.write_in_turn(workers))
        later = workers.branch() if in_background else None
        if later is not None:
            # A hook of the user's may have started a write while the snapshot was taken.
            writer.finish()
        plan = save.plan()
        if later is None:
            return background.finished(save.write(workers, plan, quiet=False))
        plan.copy()
        workers.exchange()
        later_cleanup = cleanup.pop_all()

    def write_later() -> SaveReport:
        with later_cleanup, later.together(what):
            return save.write(later, plan, quiet=True)

    return writer.start(write_later, target.on_failure)


class _Save:
    """One save. Every worker calls `take_snapshot`, `plan` and `write`, in that order."""

    def __init__(
        self,
        workers: WorkerGroup,
        request: SaveRequest,
        target: SaveTarget,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._workers, self._request = workers, request
        self._target, self._cleanup = target, cleanup
        # Looked up now, so that a bad target fails before any work is done.
        self._name = target.destination.name if workers.is_chief else ""
        self._started = time.perf_counter()
        self._notes = interruptions.notes()
        self._export: Export | None = None
        self._live: LiveSnapshot | None = None
        self._renamed: dict[str, str] = {}
        self._change: rounding.Change | None = None
        self._head_start: head_start.HeadStart | None = None

    def get_head_start(self) -> None:
        """Begin to write the variables, if this is a plain save of all of them to a disk."""
        request, target = self._request, self._target
        is_whole = request.include_optimizer and not (request.only or request.dtype or target.bases)
        is_plain = request.mark is None and target.format.name == NATIVE
        is_alone = self._workers.seat == (0, 1)
        if is_whole and is_plain and is_alone and isinstance(target.destination, LocalFile):
            model = frameworks.unwrapped(request.obj)
            self._head_start = head_start.begin(
                frameworks.of(model),
                model,
                target.destination,
                self._cleanup,
                overwrite=target.overwrite,
                durable=target.durable,
            )

    def take_snapshot(self) -> None:
        """Take and merge the snapshots, unless it is Keras that writes a local file."""
        from kerchive.distributed import gather
        from kerchive.state import narrowing

        workers, request, format = self._workers, self._request, self._target.format
        if format.name != NATIVE:
            from kerchive.saving.export.exporting import Export

            with explaining_walk_failures():
                self._export = Export(request, format)
            if workers.is_chief:
                self._export.warn()
            if format.is_written_by_keras:
                self._content: Content = self._export.write_with_keras(self._cleanup)
                return
            request = request.weights_alone()
        self._content = self._live = live = request.snapshot()
        if request.dtype is not None:
            change = narrowing.round_variables(live, request.dtype)
            self._change = workers.exchange(
                change, max, sends=rounding.Change, returns=rounding.Change
            )
        if self._export is not None or not isinstance(workers, Apart):
            self._renamed = gather.merge_workers(workers, live)
        if self._export is not None:
            self._content = tensors.numeric_subset(live, self._export.weights)

    def plan(self) -> "Plan":
        """Decide what goes into which file, and who writes it."""
        from kerchive.saving.plan import Plan

        return Plan(
            self._workers, self._live, self._renamed, self._content, self._target, self._cleanup
        )

    def write(self, workers: WorkerGroup, plan: "Plan", *, quiet: bool) -> SaveReport:
        """Write the file and commit it."""
        begun, live = self._head_start, self._live
        if begun and live and (archive := begun.archive(live)):
            return self._finish(plan, self._target.complete(archive, begun))
        written = plan.write(workers, quiet=quiet)
        return workers.from_chief(lambda: self._finish(plan, written), SaveReport)

    def write_in_turn(self, workers: Apart) -> SaveReport:
        """Write the file as a worker that is apart from the others, in place of `write`."""
        from kerchive.saving.turns import Turn

        turn, plan = Turn(workers, self._target), self.plan()

        def write() -> Written:
            written = plan.write(self._workers, quiet=False)
            assert written is not None
            return written

        if self._export is not None:
            return self._finish(plan, turn.write_own(write))
        assert self._live is not None
        return self._finish(plan, turn.write_merged(self._live, write))

    def _finish(self, plan: "Plan", written: Written | None) -> SaveReport:
        assert written is not None
        content, export, change = plan.content, self._export, self._change
        stock_view: StockSupport = None
        if export is None:
            assert isinstance(content, Snapshot)
            count, notes = len(content.manifest.tensors), [*content.notes, *plan.notes]
            exact = content.is_exact and not self._notes and not (change and change.path)
            place = self._target.destination
            is_shown = not isinstance(place, embedded.Group) or embedded.has_stock_view(place)
            if content.stock_view is not None and is_shown:
                stock_view = content.stock_view.support()
        else:
            count = len(export.weights if isinstance(content, Path) else content.manifest.tensors)
            notes, stock_view, exact = [*export.notes], export.stock_view, False
        if change is not None:
            notes.append(change.note(self._request.dtype or ""))
        seconds = time.perf_counter() - self._started
        _log.info("Saved %s (%s) in %.2f s.", self._name, size(written.nbytes), seconds)
        self._target.after()
        return SaveReport(
            self._name,
            count,
            written.nbytes,
            seconds,
            stock_view,
            (*notes, *self._notes),
            exact,
            written.writers,
            change and change.size,
        )
