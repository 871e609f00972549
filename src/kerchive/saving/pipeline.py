"""The one way from live objects to a committed file, alone or together, now or later."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from kerchive import frameworks, locations
from kerchive.capture.save.snapshot import take
from kerchive.distributed import WorkerGroup, gather
from kerchive.errors import UnsavableError, UsageError
from kerchive.formats import safetensors
from kerchive.formats.native import ArchiveWriter
from kerchive.formats.saved_model import publish_staged
from kerchive.frameworks import interruptions
from kerchive.interop import exporting
from kerchive.locations import Destination
from kerchive.reports import SaveReport, StockSupport
from kerchive.saving import background, collector
from kerchive.saving import staging as copying
from kerchive.snapshot import Snapshot
from kerchive.snapshot.manifest import CheckpointInfo
from kerchive.version import __version__


@dataclass(frozen=True)
class SaveRequest:
    obj: Any
    state: Mapping[str, Any] | None = None
    metadata: Any = None
    code: bool = False
    architecture: bool = True
    mark: CheckpointInfo | None = None
    # If given, it is told why the architecture cannot be recorded, and the state goes alone.
    without_architecture: Callable[[UnsavableError], None] | None = None

    def snapshot(self) -> Snapshot:
        try:
            return self._take(self.architecture)
        except UnsavableError as error:
            if self.without_architecture is None or not self.architecture:
                raise
            snapshot = self._take(architecture=False)
            self.without_architecture(error)
            return snapshot

    def _take(self, architecture: bool) -> Snapshot:
        obj = frameworks.unwrapped(self.obj)
        with _explaining_walks():
            snapshot = take(
                frameworks.of(obj),
                obj,
                state=self.state,
                metadata=self.metadata,
                code=self.code,
                architecture=architecture,
                version=__version__,
            )
        snapshot.manifest.mark = self.mark
        return snapshot


@contextlib.contextmanager
def _explaining_walks() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise UnsavableError(
            "The model or its state nests too deeply to record. Flatten it, or pass "
            "architecture=False if the nesting is in the model's attributes."
        ) from None
    except RuntimeError as error:
        # Python's dicts, sets and deques all say so, and have no error type for it.
        if not str(error).endswith("during iteration"):
            raise
        raise UsageError(
            f"A container in the model or its state changed while it was being saved ({error}). "
            "Hold the thread that changes it for the time of the call, or save a copy."
        ) from error


@dataclass(frozen=True)
class SaveTarget:
    """Its functions run on the chief alone, as no other worker needs to see the store."""

    label: str
    find: Callable[[], Destination]
    overwrite: bool = True
    durable: bool = True
    format: str = "kerchive"
    # Sees the snapshot before it is laid out, and may add to its manifest.
    before: Callable[[Snapshot], None] = lambda snapshot: None
    # May still call the save off, once all its bytes are written.
    before_commit: Callable[[], None] = lambda: None
    after: Callable[[], None] = lambda: None
    # If given, it is told on every worker when a write in the background fails, and no later
    # call raises that failure.
    on_failure: Callable[[BaseException], None] | None = None


def publish(
    workers: WorkerGroup, cargo: SaveRequest, delivery: SaveTarget, *, in_background: bool
) -> background.Write[SaveReport]:
    if not in_background:
        return _publish(workers, cargo, delivery, in_background=False)
    with background.turn():
        return _publish(workers, cargo, delivery, in_background=True)


@collector.pausing
def _publish(
    workers: WorkerGroup, cargo: SaveRequest, delivery: SaveTarget, *, in_background: bool
) -> background.Write[SaveReport]:
    what = f"save to {delivery.label}"
    with contextlib.ExitStack() as staging, gather.task(workers, what):
        interruptions.require_whole_state()
        background.finish()
        frameworks.of(frameworks.unwrapped(cargo.obj))
        job = _Save(cargo, delivery, delivery.find() if workers.is_chief else None)
        staging.callback(job.close)
        # Before the snapshot, which may gather tensors and would wait for ever for the absent.
        workers.exchange()
        live = job.prepare(workers)
        job.later = later = workers.branch() if in_background else None
        if later is None:
            return background.finished(_as_report(gather.led(workers, live, job.write)))
        if live is not None:
            gather.led(workers, live, job.copy)
        workers.exchange()
        staged = staging.pop_all()

    def write_later() -> SaveReport:
        with staged, later.together(what):
            return _as_report(gather.led(later, None, job.write))

    return background.start(write_later, delivery.on_failure)


def _as_report(sent: Any) -> SaveReport:
    return sent if isinstance(sent, SaveReport) else msgspec.convert(sent, SaveReport)


class _Save:
    """One save. Only the chief has a destination, and only it copies and writes."""

    def __init__(
        self, cargo: SaveRequest, delivery: SaveTarget, destination: Destination | None
    ) -> None:
        self._cargo, self._delivery, self._destination = cargo, delivery, destination
        self._started = time.perf_counter()
        self._notes = interruptions.notes()
        self._export: exporting.Export | None = None
        self._exported: Path | None = None
        self._copy: Snapshot | None = None
        self.later: WorkerGroup | None = None
        if destination is not None and delivery.format != "kerchive":
            is_folder = delivery.format == "saved_model"
            if not hasattr(destination.location, "child" if is_folder else "publish"):
                raise UsageError(
                    f'The format "{delivery.format}" cannot go into {destination.name}.'
                )

    def prepare(self, workers: WorkerGroup) -> Snapshot | None:
        cargo, format = self._cargo, self._delivery.format
        if format != "kerchive":
            given = {
                "state=": cargo.state,
                "metadata=": cargo.metadata is not None,
                "code=": cargo.code,
            }
            with _explaining_walks():
                self._export = exporting.Export(cargo.obj, format, [n for n in given if given[n]])
            if workers.is_chief:
                self._export.warn()
            if format != "safetensors":
                self._exported = self._export.run()
                return None
            cargo = SaveRequest(cargo.obj, architecture=False)
        live = cargo.snapshot()
        gather.merge(workers, live)
        return live

    def copy(self, lead: gather.GatherCoordinator) -> None:
        # A hook of the user's may have started a write while the snapshot was taken.
        background.settle()
        self._copy = copying.copied(lead.snapshot)

    def close(self) -> None:
        self._copy = None
        if self._export is not None:
            self._export.close()

    def write(self, lead: gather.GatherCoordinator) -> SaveReport:
        delivery, destination, export = self._delivery, self._destination, self._export
        assert destination is not None
        if export is not None:
            size = self._write_export(export, lead)
            support: StockSupport = {"keras": "model", "weights": "weights"}.get(export.format)  # type: ignore[assignment]
            count, notes = len(export.weights), export.notes
        else:
            snapshot, support = self._copy or lead.snapshot, None
            delivery.before(snapshot)
            if destination.location is None:
                size = destination.embed(
                    snapshot, overwrite=delivery.overwrite, durable=delivery.durable
                )
            else:
                size = self._sender(lead)(ArchiveWriter(snapshot), destination.location)
                if (view := snapshot.stock_view) is not None:
                    support = "weights" if view.model_config is None else "model"
            count, notes = len(snapshot.manifest.tensors), snapshot.notes
        seconds = time.perf_counter() - self._started
        delivery.after()
        return SaveReport(destination.name, count, size, seconds, support, (*notes, *self._notes))

    def _sender(self, lead: gather.GatherCoordinator) -> Callable[..., int]:
        return functools.partial(
            locations.send,
            overwrite=self._delivery.overwrite,
            durable=self._delivery.durable,
            quiet=self.later is not None,
            on_progress=lead.still_working,
            before_commit=self._delivery.before_commit,
        )

    def _write_export(self, export: exporting.Export, lead: gather.GatherCoordinator) -> int:
        send, location = self._sender(lead), getattr(self._destination, "location", None)
        if self._exported is None:
            return send(
                safetensors.Safetensors(self._copy or lead.snapshot, export.weights), location
            )
        return publish_staged(self._exported, location, send, overwrite=self._delivery.overwrite)  # type: ignore[arg-type]
