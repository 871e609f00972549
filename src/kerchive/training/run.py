"""A folder of checkpoints."""

import builtins
import contextlib
import math
import operator
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from datetime import UTC, datetime
from typing import Any, TypeVar

from kerchive import frameworks
from kerchive.api import (
    RestoreReport,
    Saved,
    SaveReport,
    background,
    exporting,
    loading,
    places,
    sharing,
    sources,
    templates,
)
from kerchive.api.publishing import Cargo, Delivery, publish
from kerchive.api.shelf import Entry, Shelf
from kerchive.archive import ArchiveFile, Contents
from kerchive.cluster import ALONE, TIMEOUT_SECONDS, ClusterChoice, Team, team_for
from kerchive.errors import (
    CheckpointWarning,
    CorruptError,
    ExistsError,
    KerchiveError,
    NotFoundError,
    UsageError,
    printable,
    table,
)
from kerchive.snapshot.manifest import Mark
from kerchive.training.keep import Keep, Mode, ranked

Result = TypeVar("Result")

DEFAULT_KEEP = Keep(last=3)


class Run:
    """The checkpoints of one training run, in a folder on any store.

    Args:
        url: The folder's path or URL. It is made by the first save.
        keep: Which checkpoints stay after each save. None keeps all.
        filename: A template with `{step}`, `{epoch}` and any metric, or one fixed name.
        storage_options: Options for the driver of a URL's store.
        cluster: As for `save`. On several workers, all call each method.
        timeout: Seconds to wait for another worker.
    """

    def __init__(
        self,
        url: Any,
        *,
        keep: Keep | None = DEFAULT_KEEP,
        filename: str = templates.DEFAULT,
        storage_options: Mapping[str, Any] | None = None,
        cluster: ClusterChoice = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        if keep is not None and not isinstance(keep, Keep):
            raise UsageError(f"keep= takes a Keep, such as Keep(last=3), but got {keep!r}.")
        self.keep = keep
        self.folder = places.Folder(url, storage_options)
        self.template = templates.Template(filename)
        if filename.lower().endswith(tuple(exporting.ENDINGS.values())):
            raise UsageError(
                f"A file named {printable(filename)} stands for a format that cannot resume "
                "training. End the name in .h5."
            )
        if keep and (keep.best or keep.every) and not self.template.fields:
            raise UsageError(
                f"One file named {printable(filename)} holds the latest checkpoint alone. To keep "
                'others too, put the step in the name, as in "checkpoint-{step}.h5".'
            )
        self._cluster, self._timeout = cluster, timeout
        # For pruning, which would otherwise open every file after every save.
        self._known: dict[str, Entry] = {}
        self._damaged: set[str] = set()

    def __repr__(self) -> str:
        return f"<Run {self.folder.name}>"

    def team(self) -> Team:
        return team_for(self._cluster, self._timeout)

    def _shelf(self) -> Shelf:
        return Shelf(self.folder.at, self.template)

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
        epoch = None if epoch is None else _count("epoch", epoch)
        return Mark(_count("step", step), time.time(), self.template.text, epoch, numbers)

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

        def check() -> None:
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

    def describe(self, entry: Entry) -> Saved:
        mark = entry.mark
        assert mark is not None
        url = f"{places.text_of(self.folder.url).rstrip('/')}/{entry.name}"
        when = datetime.fromtimestamp(mark.time, UTC)
        facts = mark.step, mark.epoch, mark.numbers(), when, entry.nbytes
        return Saved(*facts, entry.name, url, self.folder.options)

    def wait(self) -> None:
        """Wait for a save in the background, and raise its failure."""
        background.finish()

    def _ask_chief(self, what: str, action: Callable[[], Result], kind: Any) -> Result:
        team = self.team()
        with team.together(f"{what} {self.folder.name}"):
            background.settle()
            return team.from_chief(action, kind)

    def list(self) -> list[Saved]:
        """The checkpoints, oldest first. It reads their headers, and warns of any it cannot."""
        entries = self._ask_chief("list", lambda: list(self._shelf().entries()), list[Entry])
        if problems := {e.name: e.problem for e in entries if not (e.mark or e.is_foreign)}:
            message = f"Some checkpoints in {self.folder.name} are damaged.\n{table(problems)}"
            warnings.warn(message, CheckpointWarning, stacklevel=2)
        found = (self.describe(entry) for entry in entries if entry.mark)
        return sorted(found, key=lambda saved: (saved.step, saved.time))

    def __iter__(self) -> Iterator[Saved]:
        return iter(self.list())

    def steps(self) -> builtins.list[int]:
        return [saved.step for saved in self.list()]

    def latest(self) -> Saved | None:
        """The newest whole checkpoint, which it reads to find out. None if there is none."""

        def check(file: Contents) -> Entry:
            with contextlib.closing(file):
                file.verify()
                return Entry("", file.manifest.mark, file.size)

        def find() -> Entry | None:
            found = self.use_newest(ALONE, check)
            return found and found[0]._replace(name=found[1])

        entry = self._ask_chief("find the latest of", find, Entry | None)
        return entry and self.describe(entry)

    def best(self, monitor: str | None = None, mode: Mode | None = None) -> Saved | None:
        """The best checkpoint that is whole, by `keep`'s metric unless another is named."""
        keep = self.keep or DEFAULT_KEEP
        mode = mode or (keep.mode if monitor in (None, keep.monitor) else "auto")
        order = ranked(self.list(), monitor or keep.monitor, mode)

        def find() -> int | None:
            damaged = {}
            for index, saved in enumerate(order):
                try:
                    with contextlib.closing(ArchiveFile(self.folder.at.child(saved.name))) as file:
                        file.verify()
                except CorruptError as error:
                    damaged[saved.name] = " ".join(str(error).split())
                    continue
                if damaged:
                    message = f"Passed over better checkpoints that are damaged.\n{table(damaged)}"
                    warnings.warn(message, CheckpointWarning, stacklevel=5)
                return index
            if damaged:
                raise CorruptError(
                    f"Every rated checkpoint is damaged.\n{table(damaged)}", [*damaged]
                )
            return None

        index = self._ask_chief("find the best of", find, int | None)
        return None if index is None else order[index]

    def use_newest(
        self, team: Team, action: Callable[[Contents], Result]
    ) -> tuple[Result, str, dict[str, str]] | None:
        background.settle()
        found = sources.use_newest(team, self.folder, self.template, action)
        self._damaged.update(found[2] if found else ())
        return found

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
        step, listed = _count("step", step), self.list()
        if not (found := [saved for saved in listed if saved.step == step]):
            steps = printable(", ".join(str(saved.step) for saved in listed) or "none")
            raise NotFoundError(f"{self.folder.name} has no step {step}. Its steps: {steps}.")
        return found

    def delete(self, step: int | Saved) -> None:
        """Remove one checkpoint, even if it is damaged or the last."""
        number = _count("step", getattr(step, "step", step))

        def remove() -> None:
            doomed = [
                entry.name
                for entry in self._shelf().entries()
                if not entry.is_foreign
                and (entry.mark.step if entry.mark else self.template.step_in(entry.name)) == number
            ]
            if not doomed:
                raise NotFoundError(f"{self.folder.name} has no step {number}.")
            for name in doomed:
                self.folder.at.child(name).delete()
                self._known.pop(name, None)

        self._ask_chief(f"delete step {number} of", remove, None)


def _count(name: str, value: Any) -> int:
    """Counters are often variables or tensors."""
    with contextlib.suppress(TypeError):
        found = operator.index(frameworks.as_numpy(value))
        if 0 <= found < 2**63 and not isinstance(value, bool):
            return found
    raise UsageError(f"The {name} must be a whole number from 0 up, but got {printable(value)}.")


def as_number(value: Any) -> float | None:
    found = frameworks.as_numpy(value)
    if isinstance(found, str | bytes) or getattr(found, "size", 1) != 1:
        return None
    try:
        return float(found.item() if hasattr(found, "item") else found)
    except (TypeError, ValueError):
        return None
