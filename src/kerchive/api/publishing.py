"""The one way from live objects to a committed file, alone or together, now or later."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from kerchive import frameworks
from kerchive.api import background, collector, copying, sharing
from kerchive.api.places import Destination
from kerchive.api.reports import SaveReport, StockSupport
from kerchive.capture.take import take
from kerchive.cluster import Team
from kerchive.errors import UnsavableError
from kerchive.snapshot import Snapshot
from kerchive.snapshot.manifest import Mark

__version__ = "0.1.0"


@dataclass(frozen=True)
class Cargo:
    obj: Any
    state: Mapping[str, Any] | None = None
    metadata: Any = None
    code: bool = False
    architecture: bool = True
    mark: Mark | None = None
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
        try:
            snapshot = take(
                frameworks.of(obj),
                obj,
                state=self.state,
                metadata=self.metadata,
                code=self.code,
                architecture=architecture,
                version=__version__,
            )
        except RecursionError:
            raise UnsavableError(
                "The model or its state nests too deeply to record. Flatten it, or pass "
                "architecture=False if the nesting is in the model's attributes."
            ) from None
        snapshot.manifest.mark = self.mark
        return snapshot


@dataclass(frozen=True)
class Delivery:
    """Its functions run on the chief alone, as no other worker needs to see the store."""

    label: str
    find: Callable[[], Destination]
    overwrite: bool = True
    durable: bool = True
    before: Callable[[], None] = lambda: None
    after: Callable[[], None] = lambda: None


def publish(
    team: Team, cargo: Cargo, delivery: Delivery, *, in_background: bool
) -> background.Write[SaveReport]:
    if not in_background:
        return _publish(team, cargo, delivery, in_background=False)
    with background.turn():
        return _publish(team, cargo, delivery, in_background=True)


@collector.paused()
def _publish(
    team: Team, cargo: Cargo, delivery: Delivery, *, in_background: bool
) -> background.Write[SaveReport]:
    what = f"save to {delivery.label}"
    with sharing.task(team, what):
        background.finish()
        started = time.perf_counter()
        frameworks.of(frameworks.unwrapped(cargo.obj))
        destination = delivery.find() if team.is_chief else None
        # Before the snapshot, which may gather tensors and would wait for ever for the absent.
        team.meet()
        live = cargo.snapshot()
        sharing.merge(team, live)
        later = team.branch() if in_background else None
        held: list[Snapshot] = []

        def write(lead: sharing.Lead) -> SaveReport:
            assert destination is not None
            snapshot = held.pop() if held else lead.snapshot
            delivery.before()
            nbytes = destination.write(
                snapshot,
                overwrite=delivery.overwrite,
                durable=delivery.durable,
                quiet=later is not None,
                on_progress=lead.still_working,
            )
            report = _report(destination, snapshot, nbytes, time.perf_counter() - started)
            delivery.after()
            return report

        if later is None:
            return background.finished(_as_report(sharing.led(team, live, write)))
        sharing.led(team, live, lambda lead: held.append(copying.copied(lead.snapshot)))

    def write_later() -> SaveReport:
        with later.together(what):
            return _as_report(sharing.led(later, None, write))

    return background.start(write_later)


def _as_report(sent: Any) -> SaveReport:
    return sent if isinstance(sent, SaveReport) else msgspec.convert(sent, SaveReport)


def _report(destination: Destination, snapshot: Snapshot, size: int, seconds: float) -> SaveReport:
    view = None if destination.is_group else snapshot.stock_view
    support: StockSupport = None
    if view is not None:
        support = "weights" if view.model_config is None else "model"
    tensors = len(snapshot.manifest.tensors)
    return SaveReport(destination.name, tensors, size, seconds, support, tuple(snapshot.notes))
