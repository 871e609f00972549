"""The checkpoints in a folder: finding, checking and removing them, with no model at hand."""

import builtins
import contextlib
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar

from kerchive.api import background, formats, notebook, places, sources, templates
from kerchive.api.reports import Saved, metric_names, size
from kerchive.api.shelf import Entry, Shelf
from kerchive.archive import ArchiveFile, Contents
from kerchive.cluster import ALONE, TIMEOUT_SECONDS, ClusterChoice, Team, team_for
from kerchive.errors import (
    CheckpointWarning,
    CorruptError,
    NotFoundError,
    UsageError,
    on_one_line,
    printable,
    table,
)
from kerchive.training.keep import Keep, Mode, ranked

Result = TypeVar("Result")

DEFAULT_KEEP = Keep(last=3)


class Catalogue:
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
        if filename.lower().endswith(tuple(formats.ENDINGS.values())):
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

    def _repr_html_(self) -> str:
        # Not `list`, for which the other workers would have to show the run too.
        found = [self.describe(entry) for entry in self._shelf().entries() if entry.mark]
        names = metric_names(found)
        rows = (
            (s.step, f"{s.time:%Y-%m-%d %H:%M} UTC", size(s.nbytes), *(_shown(s, n) for n in names))
            for s in sorted(found, key=lambda saved: -saved.step)
        )
        caption = f"{self.folder.name}: {len(found)} checkpoints"
        return notebook.table(caption, ("Step", "Saved", "Size", *names), rows)

    def team(self) -> Team:
        return team_for(self._cluster, self._timeout)

    def _shelf(self) -> Shelf:
        return Shelf(self.folder.at, self.template)

    def prune(self, keep: Keep | None = None, *, dry_run: bool = False) -> builtins.list[Saved]:
        """Remove what `keep`, or the run's own rule, does not keep, and return those.

        It first reads those that stay. A damaged one is left alone, and another takes its place.
        """
        rule, listed = keep or self.keep, self.list()
        if rule is None or not listed:
            return []
        if rule.best and not ranked(listed, rule.monitor, rule.mode):
            raise UsageError(f"No checkpoint has a value for {printable(rule.monitor)}.")

        def remove() -> builtins.list[str]:
            whole, damaged = set(), {}
            while unread := [
                saved.name
                for saved in rule.select(s for s in listed if s.name not in damaged)
                if saved.name not in whole
            ]:
                for name in unread:
                    if problem := self._damage_in(name):
                        damaged[name] = problem
                    else:
                        whole.add(name)
            if damaged:
                message = f"Left damaged checkpoints as they are.\n{table(damaged)}"
                warnings.warn(message, CheckpointWarning, stacklevel=5)
            doomed = [s.name for s in listed if s.name not in whole and s.name not in damaged]
            for name in () if dry_run else doomed:
                self.folder.at.child(name).delete()
                self._known.pop(name, None)
            return doomed

        removed = self._ask_chief("prune", remove, list[str])
        return [saved for saved in listed if saved.name in removed]

    def _damage_in(self, name: str) -> str:
        try:
            with contextlib.closing(ArchiveFile(self.folder.at.child(name))) as file:
                file.verify()
        except CorruptError as error:
            return on_one_line(error)
        return ""

    def describe(self, entry: Entry) -> Saved:
        mark = entry.mark
        assert mark is not None
        url = f"{places.text_of(self.folder.url).rstrip('/')}/{entry.name}"
        when = datetime.fromtimestamp(mark.time, UTC)
        facts = mark.step, mark.epoch, mark.numbers(), when, entry.nbytes
        return Saved(*facts, entry.name, url, self.folder.options, mark.best_by)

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
                if problem := self._damage_in(saved.name):
                    damaged[saved.name] = problem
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

    def delete(self, step: int | Saved) -> None:
        """Remove one checkpoint, even if it is damaged or the last."""
        number = whole_number("step", getattr(step, "step", step))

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


def _shown(saved: Saved, metric: str) -> str:
    return f"{saved.metrics[metric]:.4g}" if metric in saved.metrics else ""


def whole_number(name: str, value: Any) -> int:
    """Counters are often variables or tensors."""
    from kerchive import frameworks

    with contextlib.suppress(TypeError):
        found = operator.index(frameworks.as_numpy(value))
        if 0 <= found < 2**63 and not isinstance(value, bool):
            return found
    raise UsageError(f"The {name} must be a whole number from 0 up, but got {printable(value)}.")
