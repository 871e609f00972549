"""A folder of checkpoints, to save to and to restore from."""

import builtins
import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from concurrent.futures import Future
from typing import Any

from kerchive import frameworks
from kerchive.api import background, loading, places, sharing, sources
from kerchive.api.publishing import Cargo, Delivery, publish
from kerchive.api.reports import RestoreReport, Saved, SaveReport
from kerchive.api.shelf import Entry
from kerchive.errors import (
    CheckpointWarning,
    ExistsError,
    KerchiveError,
    NotFoundError,
    UsageError,
    printable,
)
from kerchive.snapshot.manifest import Mark
from kerchive.training.catalogue import Catalogue, whole_number


class Run(Catalogue):
    """The checkpoints of one training run, in a folder on any store.

    Args:
        url: The folder's path or URL. It is made by the first save.
        keep: Which checkpoints stay after each save. None keeps all.
        filename: A template with `{step}`, `{epoch}` and any metric, or one fixed name.
        storage_options: Options for the driver of a URL's store.
        cluster: As for `save`. On several workers, all call each method.
        timeout: Seconds to wait for another worker.
    """

    def save(
        self,
        step: int,
        obj: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        epoch: int | None = None,
        state: Mapping[str, Any] | None = None,
        metadata: Any = None,
        code: bool = False,
        architecture: bool = True,
        background: bool = False,
        durable: bool = True,
    ) -> SaveReport | Future[SaveReport]:
        """Save a checkpoint, and then prune. With `background`, return a future, as `save_async`.

        `metrics` are numbers by name. The other arguments are those of `kerchive.save`.
        """
        mark = self.mark(step, epoch, metrics or {})
        cargo = Cargo(obj, state, metadata, code, architecture, mark)
        write = self.publish(cargo, in_background=background, durable=durable)
        return write if background else write.result()

    def mark(self, step: int, epoch: int | None, metrics: Mapping[str, Any]) -> Mark:
        if not isinstance(metrics, Mapping):
            raise UsageError('metrics= takes a dict of numbers, such as {"val_loss": 0.3}.')
        numbers: dict[str, Any] = {}
        for name, value in metrics.items():
            if not isinstance(name, str) or (number := as_number(value)) is None:
                raise UsageError(f"The metric {printable(repr(name))} is not a named number.")
            numbers[name] = number if math.isfinite(number) else repr(number)
        epoch = None if epoch is None else whole_number("epoch", epoch)
        best_by = (self.keep.monitor, self.keep.mode) if self.keep and self.keep.best else None
        return Mark(
            whole_number("step", step), time.time(), self.template.text, epoch, numbers, best_by
        )

    def publish(
        self,
        cargo: Cargo,
        *,
        in_background: bool,
        durable: bool = True,
        prunes: bool = True,
        after: Callable[[], None] = lambda: None,
    ) -> background.Write[SaveReport]:
        assert cargo.mark is not None
        name = self.template.name(cargo.mark.step, cargo.mark.epoch, cargo.mark.numbers())

        def check(snapshot: Any) -> None:
            if (found := self._shelf().entry(name)) is not None and found.is_foreign:
                raise ExistsError(
                    f"{printable(name)} in {self.folder.name} {found.problem}, so it is not this "
                    "run's to replace. Move it, or use another URL or filename."
                )

        def tidy() -> None:
            self._known[name] = Entry(name, cargo.mark)
            self._damaged.discard(name)
            try:
                after()
                if prunes:
                    self._prune(name)
            except KerchiveError as error:
                message = f"{name} is saved, but older checkpoints were not removed. {error}"
                warnings.warn(message, CheckpointWarning, stacklevel=1)

        def find() -> places.Destination:
            return places.Destination(name, None, self.folder.at.child(name))

        label = f"step {cargo.mark.step} of {self.folder.name}"
        delivery = Delivery(label, find, durable=durable, before=check, after=tidy)
        return publish(self.team(), cargo, delivery, in_background=in_background)

    def _prune(self, newest: str) -> None:
        if self.keep is None or not self.template.fields:
            return
        shelf = self._shelf()
        names = [name for name in shelf.names() if name not in self._damaged]
        found = (self._known.get(name) or shelf.entry(name) for name in names)
        self._known = {entry.name: entry for entry in found if entry and entry.mark}
        kept = self.keep.select(map(self.describe, self._known.values()))
        for name in self._known.keys() - {newest, *(saved.name for saved in kept)}:
            # Read again, in case something else has taken the name since.
            if (entry := shelf.entry(name)) and entry.mark == self._known[name].mark:
                self.folder.at.child(name).delete()
            del self._known[name]

    def wait(self) -> None:
        """Wait for a save in the background, and raise its failure."""
        background.finish()

    def restore(
        self,
        obj: Any,
        step: int | None = None,
        *,
        state: MutableMapping[str, Any] | None = None,
        only: str | Iterable[str] | None = None,
        rename: Mapping[str, str] | None = None,
        strict: bool = True,
    ) -> RestoreReport | None:
        """Restore the latest whole checkpoint, or that of `step`. None if the run has not begun.

        The report has the `step`. The other arguments are those of `kerchive.restore`.
        """
        source, team = None if step is None else self._at(step)[-1], self.team()
        with sharing.task(team, f"restore from {self.folder.name}"):
            action = loading.restorer(
                team, obj, state=state, only=only, rename=rename, strict=strict
            )
            if source is not None:
                return sources.use(team, source, None, action)
            found = self.use_newest(team, action)
            return found and found[0]

    def _at(self, step: int) -> builtins.list[Saved]:
        step, listed = whole_number("step", step), self.list()
        if not (found := [saved for saved in listed if saved.step == step]):
            steps = printable(", ".join(str(saved.step) for saved in listed) or "none")
            raise NotFoundError(f"{self.folder.name} has no step {step}. Its steps: {steps}.")
        return found


def as_number(value: Any) -> float | None:
    found = frameworks.as_numpy(value)
    if isinstance(found, str | bytes) or getattr(found, "size", 1) != 1:
        return None
    try:
        return float(found.item() if hasattr(found, "item") else found)
    except (TypeError, ValueError):
        return None
