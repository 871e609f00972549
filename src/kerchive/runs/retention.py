"""Pruning: remove the checkpoints that a `Keep` does not keep."""

import logging
import warnings
from collections.abc import Iterable

from kerchive.display import printable, table
from kerchive.errors import CheckpointWarning
from kerchive.runs import dependents
from kerchive.runs.directory import UNKNOWN_TIME, Entry, RunDirectory, phase_ends, without_abandoned
from kerchive.runs.keep import Keep
from kerchive.snapshot.manifest import CheckpointInfo

_log = logging.getLogger(__name__)


def prune(
    directory: RunDirectory,
    keep: Keep,
    entries: list[Entry],
    *,
    verify: bool = False,
    dry_run: bool = False,
    just_saved: str | None = None,
) -> list[str]:
    """Remove those of `entries` that `keep` does not keep, oldest first, and return their names.

    With `verify`, it first reads those that stay. A damaged one is left alone, and another takes
    its place. The file named `just_saved` always stays, and so does another file's base.
    """
    if verify:
        staying = _kept_and_verified(directory, keep, entries)
    else:
        staying = _kept(directory, keep, entries)
    if just_saved is not None and just_saved not in staying:
        staying.add(just_saved)
        warnings.warn(
            f"{directory.folder.name} has later steps than the one just saved, so the next save "
            "prunes this one, and a restart does not resume it. To go back, call "
            "Run.restore(model, step=...) first; to start over, call Run.clear().",
            CheckpointWarning,
            stacklevel=1,
        )
    doomed = {
        entry.name: entry.mark for entry in entries if entry.mark and entry.name not in staying
    }
    names = sorted(doomed, key=lambda name: (doomed[name].step, doomed[name].time))
    removed = []
    with directory.removing(names, entries, has_just_listed=just_saved is not None) as needed:
        names = [name for name in names if name not in needed]
        if dry_run:
            return names
        for name in names:
            # Read again, in case another file has taken the name since.
            now = directory.entry(name)
            if now and now.mark and doomed[name].time in (now.mark.time, UNKNOWN_TIME):
                directory.delete(name)
                removed.append(name)
                _log.info("Pruned %s from %s.", printable(name), directory.folder.name)
    return removed


def remove_unused_bases(directory: RunDirectory) -> None:
    """Remove the bases of the latest listing that no file needs, once checkpoints have gone."""
    unused = directory.listed_bases - _bases_of(directory.marks.values())
    if not unused:
        return
    with dependents.removing(
        directory.folder.at, unused, ignored=directory.template.matches
    ) as needed:
        # The checkpoints themselves decide. One that cannot be read may need any base.
        entries = directory.entries()
        if all(entry.mark for entry in entries):
            for name in sorted(unused - _bases_of(directory.marks.values()) - needed.keys()):
                directory.file(name).delete()
                _log.info("Pruned %s from %s.", name, directory.folder.name)


def _bases_of(marks: Iterable[CheckpointInfo]) -> set[str]:
    return {name for mark in marks for name in mark.bases}


def _kept(directory: RunDirectory, keep: Keep, entries: list[Entry]) -> set[str]:
    """The names that stay. Neither an abandoned nor a diverged checkpoint displaces another."""
    branch = without_abandoned(entries)
    finite = [entry for entry in branch if entry.mark and not entry.mark.non_finite]
    # Each list is a subset of the one before, so two of one length are equal. Usually all are.
    groups = {len(group): group for group in (entries, branch, finite)}.values()
    kept = {saved.name for group in groups for saved in keep.select(directory.described(group))}
    # A restart replays each finished phase from its last checkpoint.
    return kept | {entry.name for entry in phase_ends(branch).values()}


def _kept_and_verified(directory: RunDirectory, keep: Keep, entries: list[Entry]) -> set[str]:
    """The names of the whole files that `keep` keeps, and of those found damaged or gone."""
    whole: set[str] = set()
    problems: dict[str, str | None] = {}
    while unread := _kept(directory, keep, [e for e in entries if e.name not in problems]) - whole:
        for name in unread:
            if (problem := directory.damage_in(name)) == "":
                whole.add(name)
            else:
                problems[name] = problem
    if damaged := {name: problem for name, problem in sorted(problems.items()) if problem}:
        message = f"Left damaged checkpoints as they are.\n{table(damaged)}"
        warnings.warn(message, CheckpointWarning, stacklevel=8)
    return whole | problems.keys()
