"""The checkpoints in a folder: finding, checking and removing them, with no model at hand."""

import builtins
import contextlib
import dataclasses
import functools
import operator
import typing
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from kerchive import background, busy, locations, registry
from kerchive.display import printable, table
from kerchive.distributed import ALONE, TIMEOUT_SECONDS, ClusterChoice, WorkerGroup, worker_group
from kerchive.errors import (
    CheckpointWarning,
    CorruptError,
    KerchiveError,
    NotFoundError,
    UsageError,
)
from kerchive.formats.base import NATIVE, ModelFile
from kerchive.reports import Saved
from kerchive.runs import (
    comparison,
    dependents,
    direction,
    history,
    naming,
    newest,
    notebook,
    retention,
)
from kerchive.runs.commit import WentBack
from kerchive.runs.direction import Mode
from kerchive.runs.directory import ATTEMPTS, Entry, HiddenFile, RunDirectory, without_abandoned
from kerchive.runs.history import Course
from kerchive.runs.incremental import RunBases
from kerchive.runs.keep import Keep, ranked

Result = TypeVar("Result")

DEFAULT_KEEP = Keep(last=3)


class Catalogue:
    """The part of a run that needs no model. `Run` explains the arguments."""

    def __init__(
        self,
        url: Any,
        *,
        keep: Keep | None = DEFAULT_KEEP,
        filename: str = naming.DEFAULT,
        incremental: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        cluster: ClusterChoice = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        if keep is not None and not isinstance(keep, Keep):
            raise UsageError(f"keep= takes a Keep, such as Keep(last=3), but got {keep!r}.")
        self.keep, self.incremental = keep, incremental
        self.folder = locations.Folder(url, storage_options)
        self.template = naming.FilenameTemplate(filename)
        if registry.for_target(filename).name != NATIVE:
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
        self.directory = RunDirectory(self.folder, self.template)
        # It gets its own `RunDirectory`, since it lists the folder before the write does.
        self._bases = RunBases(self._reader()) if incremental else None
        # Files whose headers are whole, but which a restore has had to pass over.
        self._damaged: set[str] = set()
        self._went_back: WentBack | None = None

    def as_html(self) -> str:
        """The table and the picture that a notebook shows."""
        # Not through the chief, for which the other workers would have to show the run too.
        runs = {"": self._reader()} | self._below()
        courses = (comparison.course_of(n or self.folder.name, run) for n, run in runs.items())
        return notebook.as_html(self.folder.name, [course for course in courses if course])

    def _below(self) -> dict[str, RunDirectory]:
        """The runs in the folders below this one, by their relative paths."""

        def leave_out(name: str, error: KerchiveError) -> None:
            warnings.warn(f"Left out {printable(name)}: {error}", CheckpointWarning, stacklevel=1)

        filename = None if self.template.text == naming.DEFAULT else self.template.text
        found = comparison.find(self.folder, filename, leave_out)
        return {name: run for name, run in found.items() if name}

    def ranked_runs(self, monitor: str | None, mode: Mode | None) -> dict[str, Self]:
        """The runs in and below the folder, the best first. Its own has the name "."."""

        def rank() -> dict[str, str]:
            runs = {".": self._reader()} | self._below()
            found = (comparison.course_of(name, run) for name, run in runs.items())
            courses = history.on_one_axis([course for course in found if course])
            metric = monitor or comparison.common_metric(courses)
            way = mode or comparison.common_mode(courses, metric)
            if monitor and courses:
                if not any(monitor in course.curves for course in courses):
                    raise UsageError(f"No run in {self.folder.name} has {printable(monitor)}.")
                way = direction.of_saved(monitor, way, ())
            names = (run.course.name for run in comparison.ranking(courses, metric, way))
            return {name: runs[name].template.text for name in names}

        direction.check(monitor or DEFAULT_KEEP.monitor, mode or "auto")
        return {
            name: self if name == "." else self._run_below(name, filename)
            for name, filename in self._ask_chief("compare", rank, dict[str, str]).items()
        }

    def _run_below(self, name: str, filename: str) -> Self:
        return type(self)(
            self.folder.below(name).url,
            keep=self.keep if naming.FilenameTemplate(filename).fields else None,
            filename=filename,
            storage_options=self.folder.options,
            cluster=self._cluster,
            timeout=self._timeout,
        )

    def history(self) -> dict[str, builtins.list[float]]:
        """Each metric's values along the run."""

        def read() -> dict[str, builtins.list[str]]:
            course = comparison.course_of("", self._reader())
            curves = (course.history.curves or course.curves) if course else {}
            # As texts, since a message between workers has no NaN.
            return {name: [repr(p.value) for p in points] for name, points in curves.items()}

        found = self._ask_chief("read the history of", read, dict[str, list[str]])
        return {name: [float(text) for text in texts] for name, texts in found.items()}

    def workers(self) -> WorkerGroup:
        """The workers that share this run."""
        return worker_group(self._cluster, self._timeout)

    @property
    def writer(self) -> background.BackgroundWriter:
        """What writes this run's checkpoints in the background."""
        return background.writer_of_run(self.folder, self.template.text)

    def _reader(self) -> RunDirectory:
        """A new `RunDirectory`, since a write in the background may be using `directory`."""
        return RunDirectory(self.folder, self.template)

    def prune(self, keep: Keep | None = None, *, dry_run: bool = False) -> builtins.list[Saved]:
        """Remove what `keep`, or the run's own rule, does not keep, and return those."""
        rule, entries = keep or self.keep, self._entries()
        listed = self.directory.described(entries)
        if rule is None or not listed:
            return []
        if rule.best:
            if not ranked(listed, rule.monitor, rule.mode):
                raise UsageError(f"No checkpoint has a value for {printable(rule.monitor)}.")
            mode = direction.of_saved(rule.monitor, rule.mode, listed)
            rule = dataclasses.replace(rule, mode=mode)

        def remove() -> builtins.list[str]:
            names = retention.prune(self.directory, rule, entries, verify=True, dry_run=dry_run)
            if not dry_run:
                self._remove_unused_bases()
            return names

        removed = self._ask_chief("prune", remove, list[str])
        return [saved for saved in listed if saved.name in removed]

    def _remove_unused_bases(self) -> None:
        reader = self._reader()
        if reader.bases():
            reader.entries(use_index=True)
            retention.remove_unused_bases(reader)

    def _remove(self, names: builtins.list[str], entries: builtins.list[Entry]) -> None:
        """Remove checkpoints in this order, or none if one is the base of another file."""
        with self.directory.removing(names, entries) as needed:
            for name, dependent in needed.items():
                base = f"{printable(name)} in {self.folder.name}"
                raise dependents.refusal(base, dependent, "Leave it in the run")
            for name in names:
                self.directory.delete(name)

    def _ask_chief(self, what: str, action: Callable[[], Result], kind: Any) -> Result:
        """Run `action` on the chief, once its write has ended, and give its result to all."""
        workers = self.workers()
        with workers.together(f"{what} {self.folder.name}"):
            self.writer.settle()
            with busy.flag():
                return workers.from_chief(action, kind)

    def _entries(self) -> builtins.list[Entry]:
        """All of the run's files, with a warning of those whose headers are damaged."""
        entries = self._ask_chief("list", self._reader().entries, list[Entry])
        if problems := {e.name: e.problem for e in entries if not (e.mark or e.is_foreign)}:
            message = f"Some checkpoints in {self.folder.name} are damaged.\n{table(problems)}"
            warnings.warn(message, CheckpointWarning, stacklevel=4)
        return entries

    def list(self, *, abandoned: bool = False) -> list[Saved]:
        """The checkpoints, oldest first, with or without those of abandoned branches."""
        entries = self._entries()
        return self.directory.described(entries if abandoned else without_abandoned(entries))

    def latest(self) -> Saved | None:
        """The newest whole and finite checkpoint, which it reads to find out. None if none is."""

        def check(file: ModelFile) -> Entry:
            with contextlib.closing(file):
                file.verify()
                return Entry("", file.manifest.mark, file.size)

        def find() -> Entry | None:
            found = newest.use_newest(ALONE, self._reader(), check)
            self._damaged.update(found.damaged if found else ())
            return None if found is None else found.result._replace(name=found.name)

        entry = self._ask_chief("find the latest of", find, Entry | None)
        return None if entry is None else self.directory.describe(entry)

    def best(self, monitor: str | None = None, mode: Mode | None = None) -> Saved | None:
        """The best checkpoint that is whole, by `keep`'s metric unless another is named."""
        keep = self.keep or DEFAULT_KEEP
        mode = mode or (keep.mode if monitor in (None, keep.monitor) else "auto")
        direction.check(monitor or keep.monitor, mode)

        def find(order: builtins.list[Saved]) -> int | None:
            """The index of the first that is whole. None if a trainer has pruned a better one."""
            damaged: dict[str, str] = {}
            for index, saved in enumerate(order):
                if (problem := self.directory.damage_in(saved.name)) is None:
                    return None
                if not problem:
                    if damaged:
                        message = "Passed over better checkpoints that are damaged."
                        warnings.warn(
                            f"{message}\n{table(damaged)}", CheckpointWarning, stacklevel=6
                        )
                    return index
                damaged[saved.name] = problem
            raise CorruptError(f"Every rated checkpoint is damaged.\n{table(damaged)}", [*damaged])

        monitor = monitor or keep.monitor
        for _ in range(ATTEMPTS):
            if not (listed := self.list()):
                return self._best_below(monitor, mode)
            if not (order := ranked(listed, monitor, mode)):
                return None
            index = self._ask_chief("find the best of", functools.partial(find, order), int | None)
            if index is not None:
                self._warn_if_not_kept(listed, order[0], monitor, mode)
                return order[index]
        raise self.directory.changing_error()

    def _best_below(self, monitor: str, mode: Mode) -> Saved | None:
        """The best checkpoint of the runs that lie below a folder with none of its own."""
        runs = (run for run in self.ranked_runs(None, None).values() if run is not self)
        found = [saved for run in runs if (saved := run.best(monitor, mode))]
        return next(iter(ranked(found, monitor, mode)), None)

    def _warn_if_not_kept(
        self, listed: builtins.list[Saved], best: Saved, monitor: str, mode: Mode
    ) -> None:
        """Warn if the run's history has a better epoch than its best checkpoint."""

        def describe() -> str:
            course = Course("", listed, history.read(self._reader(), listed[-1]))
            way = direction.of_saved(monitor, mode, listed)
            peak, kept = comparison.ranking([course], monitor, way)[0].peak, best.metrics[monitor]
            if peak is None or direction.sign(way) * (kept - peak.value) <= 0:
                return ""
            return (
                f"The best {printable(monitor)} in {self.folder.name} was {peak.value:.6g}, after "
                f"epoch {peak.x:g}, and that epoch was not kept. The best checkpoint has "
                f"{kept:.6g}. keep=Keep(last=3, best=1) keeps the best checkpoint, and a file of "
                "best= has the best model."
            )

        if message := self._ask_chief("find the best of", describe, str):
            warnings.warn(message, CheckpointWarning, stacklevel=4)

    def delete(self, step: int | Saved) -> None:
        """Remove one checkpoint, even if it is damaged or the last."""
        number = whole_number("step", getattr(step, "step", step))

        def remove() -> None:
            entries = self._oldest_first(use_index=True)
            if not (doomed := [entry.name for entry in entries if self._step_of(entry) == number]):
                raise NotFoundError(f"{self.folder.name} has no step {number}.")
            self._remove(doomed, entries)
            self._remove_unused_bases()

        self._ask_chief(f"delete step {number} of", remove, None)

    def _names_at(self, step: int) -> builtins.list[str]:
        """The run's files of a step, damaged and abandoned ones too, the newest last."""
        return [e.name for e in self._oldest_first(use_index=True) if self._step_of(e) == step]

    def _oldest_first(self, *, use_index: bool) -> builtins.list[Entry]:
        own = [e for e in self._reader().entries(use_index=use_index) if not e.is_foreign]
        return sorted(own, key=lambda entry: entry.mark.time if entry.mark else 0)

    def _step_of(self, entry: Entry) -> int | None:
        return entry.mark.step if entry.mark else self.template.step_in(entry.name)

    def clear(self) -> None:
        """Start over: remove all the run's checkpoints, damaged ones too. Other files stay."""

        def remove() -> None:
            # The latest goes last, so that a clear that is cut short leaves the run where it was.
            entries = self._oldest_first(use_index=False)
            self._remove([entry.name for entry in entries], entries)
            bases = self._reader().bases()
            with dependents.removing(self.folder.at, bases) as needed:
                for name in bases - needed.keys():
                    self.directory.file(name).delete()
            for kind in typing.get_args(HiddenFile):
                self.directory.hidden(kind).delete()

        self._ask_chief("clear", remove, None)
        self._damaged, self._went_back = set(), None


def whole_number(name: str, value: Any) -> int:
    """`value` as an int from 0 up. It may be a variable or a tensor, as counters often are."""
    from kerchive import frameworks

    with contextlib.suppress(TypeError):
        found = operator.index(frameworks.as_numpy(value))
        if 0 <= found < 2**63 and not isinstance(value, bool):
            return found
    raise UsageError(f"The {name} must be a whole number from 0 up, but got {printable(value)}.")
