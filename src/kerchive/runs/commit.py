"""What the chief does to a run's folder just before and just after it writes one checkpoint."""

import contextlib
import warnings
from collections.abc import Collection
from dataclasses import dataclass

from kerchive.display import printable
from kerchive.errors import (
    CheckpointWarning,
    ExistsError,
    KerchiveError,
    StoreError,
    UnsavableError,
)
from kerchive.runs import retention
from kerchive.runs.directory import (
    INDEXED_FROM,
    UNKNOWN_TIME,
    Entry,
    RunDirectory,
    rollbacks_of,
    without_abandoned,
)
from kerchive.runs.keep import Keep
from kerchive.snapshot import Snapshot, finite
from kerchive.snapshot.manifest import CheckpointInfo, Rollback

# Puts a checkpoint after a rollback, even if the clock of the machine before ran ahead.
_TICK_SECONDS = 0.001


@dataclass(frozen=True)
class WentBack:
    """The step that training was restored to, until a checkpoint has recorded that."""

    step: int
    # False if it may have been restored only to be looked at. The next save's step then decides.
    is_certain: bool


@dataclass
class Commit:
    """The work on the folder for one checkpoint. It lists once, and opens only what it must."""

    directory: RunDirectory
    name: str
    mark: CheckpointInfo
    # None prunes nothing.
    keep: Keep | None
    # The names of files that a restore has had to pass over.
    damaged: Collection[str]
    # Whether no one else writes to the folder, so that the metadata in memory is up to date.
    is_sole_writer: bool
    # Whether `fit` has replaced the weights as it ended, so that its optimizers no longer count.
    is_final: bool

    def prepare(self, snapshot: Snapshot, went_back: WentBack | None) -> None:
        """Complete the metadata, or refuse a save that would replace what it must not."""
        directory, mark = self.directory, self.mark
        mark.non_finite = finite.first_non_finite(snapshot, with_optimizers=not self.is_final)
        self._failed_listing: StoreError | None = None
        try:
            names = directory.names()
        except StoreError as error:
            # The right to write does not bring the right to list.
            if went_back is not None:
                raise
            names, self._failed_listing = [self.name], error
        else:
            directory.marks = {n: directory.marks[n] for n in names if n in directory.marks}
        if not (self.is_sole_writer and directory.marks):
            directory.read_index(names)
        replaced = directory.entry(self.name) if self.name in names else None
        self._others = self._entries([name for name in names if name != self.name])
        if replaced is not None:
            self._check_replacing(replaced)
        self._add_rollbacks([*self._others, *filter(None, [replaced])], went_back)
        if replaced is not None and len(names) >= INDEXED_FROM:
            # Or a kill just after the commit would leave the old file's metadata in the index.
            directory.marks.pop(self.name, None)
            directory.write_index()

    def _entries(self, names: list[str]) -> list[Entry]:
        """The other checkpoints. If pruning needs only their steps, it takes those from names."""
        directory, template = self.directory, self.directory.template
        steps = {name: template.step_in(name) for name in names if name not in directory.marks}
        is_enough = (
            len(steps) >= INDEXED_FROM
            and all(step is not None and step < self.mark.step for step in steps.values())
            and not (self.keep and self.keep.best)
            and self.mark.phase.number == 1
            and not (self.mark.non_finite or any(m.rollbacks for m in directory.marks.values()))
        )
        if not is_enough:
            return directory.entries_of(names)
        by_name = [
            Entry(name, CheckpointInfo(step or 0, UNKNOWN_TIME, template.text))
            for name, step in steps.items()
        ]
        return directory.entries_of(name for name in names if name not in steps) + by_name

    def _marks_of_branch(self, entries: list[Entry]) -> list[CheckpointInfo]:
        branch = without_abandoned(entries)
        return [entry.mark for entry in branch if entry.mark and entry.name not in self.damaged]

    def _check_replacing(self, replaced: Entry) -> None:
        where = f"{printable(self.name)} in {self.directory.folder.name}"
        if replaced.is_foreign:
            raise ExistsError(
                f"{where} {replaced.problem}, so it is not this run's to replace. Move it, or use "
                "another URL or filename."
            )
        marks = self._marks_of_branch([*self._others, replaced])
        good = [mark for mark in marks if not mark.non_finite]
        if self.mark.non_finite and good and max(good, key=lambda m: m.step) is replaced.mark:
            raise UnsavableError(
                f"{printable(self.mark.non_finite)} has NaN or infinite values, and {where} is "
                "the newest finite checkpoint, so it is not replaced. Remove the cause and go on "
                "from that one, or put {step} in the filename to keep both."
            )

    def _add_rollbacks(self, entries: list[Entry], back: WentBack | None) -> None:
        """Record in the new checkpoint each rollback that still abandons a file in the folder."""
        rollbacks = rollbacks_of(entries)
        marks = [entry.mark for entry in entries if entry.mark]
        if back is not None:
            step = min(back.step, self.mark.step - 1)
            ahead_of = back.step if back.is_certain else self.mark.step
            if any(mark.step > ahead_of for mark in self._marks_of_branch(entries)):
                rollbacks.add(Rollback(step, max(mark.time for mark in marks)))
        needed = [r for r in rollbacks if any(map(r.abandons, marks))]
        self.mark.rollbacks = sorted(needed, key=lambda rollback: (rollback.time, rollback.step))
        self.mark.time = max([self.mark.time, *(r.time + _TICK_SECONDS for r in needed)])

    def finish(self) -> None:
        """Prune, and bring the index up to date. The file is safe, so a failure only warns."""
        directory = self.directory
        directory.marks[self.name] = self.mark
        entries = [entry for entry in self._others if entry.mark and entry.name not in self.damaged]
        entries.append(Entry(self.name, self.mark))
        self._warn_of_divergence(entries)
        count = len(self._others) + 1
        try:
            if self.keep is not None:
                if self._failed_listing is not None:
                    raise self._failed_listing
                count -= len(retention.prune(directory, self.keep, entries, just_saved=self.name))
            retention.remove_unused_bases(directory)
        except KerchiveError as error:
            _warn(f"{self.name} is saved, but older checkpoints were not removed. {error}")
        if count >= INDEXED_FROM:
            # Whatever the index lacks is read from the checkpoints.
            with contextlib.suppress(StoreError):
                directory.write_index()

    def _warn_of_divergence(self, entries: list[Entry]) -> None:
        earlier = [mark for mark in self._marks_of_branch(entries) if mark.step < self.mark.step]
        last = max(earlier, key=lambda mark: mark.step, default=None)
        if self.mark.non_finite and not (last and last.non_finite):
            outcome = f"Step {last.step} is kept, and a resume goes back to it." if last else ""
            _warn(
                f"At step {self.mark.step}, {printable(self.mark.non_finite)} has NaN or infinite "
                f"values. {outcome}".strip()
            )


def _warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=1)
