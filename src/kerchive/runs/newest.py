"""Open a run's newest checkpoint that is whole and finite, on every worker."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from kerchive.display import on_one_line, printable, table
from kerchive.distributed import WorkerGroup, relay
from kerchive.errors import (
    ChangedError,
    CheckpointWarning,
    CorruptError,
    FormatError,
    NotFoundError,
    VersionError,
)
from kerchive.formats.base import ModelFile
from kerchive.formats.native.file import NativeFile
from kerchive.migrations import divergence
from kerchive.runs.directory import ATTEMPTS, Entry, RunDirectory

Result = TypeVar("Result")

_MOST_FILES_SHOWN = 20


@contextlib.contextmanager
def closed_on_failure(file: ModelFile) -> Iterator[None]:
    """Close a file if the block fails. Otherwise whatever the block gave it to closes it."""
    try:
        yield
    except BaseException:
        file.close()
        raise


@dataclass(frozen=True)
class Found(Generic[Result]):
    """What an action gave for a checkpoint, and which checkpoint that was."""

    result: Result
    name: str
    # Newer checkpoints that were passed over, each with the cause.
    damaged: dict[str, str]
    diverged: dict[str, str]


def use_newest(
    workers: WorkerGroup,
    directory: RunDirectory,
    action: Callable[[ModelFile], Result],
    *,
    to_train: bool = False,
    may_start_afresh: Callable[[], bool] = lambda: False,
) -> Found[Result] | None:
    """Run `action` on the newest checkpoint that is whole and finite. None if there is no file.

    If none is finite, it takes the newest, or returns None if `may_start_afresh` agrees.
    `to_train` also reads checkpoints that do not say whether they are finite, to find out.
    """
    where = directory.folder.name
    damaged: dict[str, str] = {}

    def look() -> list[Entry]:
        entries = directory.newest_first()
        if to_train:
            readable = {entry.name: entry.mark for entry in entries if entry.mark}
            divergence.fill_in(readable, directory.first_non_finite)
        return entries

    for _ in range(ATTEMPTS):
        entries = workers.from_chief(look, list[Entry])
        diverged = {
            entry.name: f"{printable(entry.mark.non_finite)} has NaN or infinite values"
            for entry in entries
            if entry.mark and entry.mark.non_finite
        }
        if diverged and len(diverged) == len(entries):
            is_afresh = may_start_afresh()
            outcome = "training starts afresh" if is_afresh else "the newest is taken"
            _warn(f"No checkpoint in {where} is finite, so {outcome}.", diverged)
            if is_afresh:
                return None
            diverged = {}
        names = [entry.name for entry in entries]
        try:
            for position, name in enumerate(names):
                if name in damaged or name in diverged:
                    continue
                try:
                    result = use_checkpoint(workers, directory, name, action)
                except VersionError:
                    raise
                except FormatError as error:
                    damaged[name] = on_one_line(error)
                    continue
                diverged = {n: diverged[n] for n in names[:position] if n in diverged}
                _warn(f"Passed over damaged checkpoints in {where}, and took {name}.", damaged)
                _warn(f"Training diverged in {where}, so this goes back to {name}.", diverged)
                return Found(result, name, damaged, diverged)
        except (NotFoundError, ChangedError):
            continue
        if damaged:
            raise CorruptError(
                f"No checkpoint in {where} can be used.\n{table(diverged | damaged)}\n"
                "Restore them from a copy. To start afresh, call Run.clear() or use another URL.",
                list(damaged),
            )
        return None
    raise directory.changing_error()


def _warn(message: str, files: dict[str, str]) -> None:
    if files:
        newest = dict(list(files.items())[:_MOST_FILES_SHOWN])
        warnings.warn(f"{message}\n{table(newest)}", CheckpointWarning, stacklevel=5)


def use_checkpoint(
    workers: WorkerGroup, directory: RunDirectory, name: str, action: Callable[[ModelFile], Result]
) -> Result:
    """Run `action` on the checkpoint of that name."""
    with workers.together(f"open {name}"):
        file = relay.open_everywhere(workers, lambda: directory.open(name))
        with closed_on_failure(file):
            if file.manifest.mark is None:
                raise FormatError(f"{file.name} was not saved by a run.")
            if workers.size > 1 and isinstance(file, NativeFile):
                relay.open_bases_everywhere(workers, file)
            return action(file)
