"""Open a source on every worker: a file, or the newest whole checkpoint of a run."""

import contextlib
import functools
import io
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from kerchive import locations
from kerchive.display import on_one_line, printable, table
from kerchive.distributed import WorkerGroup
from kerchive.errors import (
    ChangedError,
    CheckpointWarning,
    CorruptError,
    FormatError,
    KerchiveError,
    NotFoundError,
    StoreError,
    VersionError,
)
from kerchive.formats.keras import file as old_files
from kerchive.formats.native import ArchiveFile, ModelFile
from kerchive.locations import PathOrFile, StorageOptions
from kerchive.runs import directory as run_directory
from kerchive.runs.directory import ATTEMPTS, Entry, RunDirectory
from kerchive.runs.naming import FilenameTemplate
from kerchive.saving import background
from kerchive.stores import Reader
from kerchive.stores.local import FileReader

Result = TypeVar("Result")

_RELAY_BYTES = 16 << 20
_MOST_FILES_SHOWN = 20


@dataclass(frozen=True)
class _Spooled:
    """A local copy that the chief sent."""

    name: str
    descriptor: int

    def open(self) -> Reader:
        return FileReader(io.FileIO(os.dup(self.descriptor)), self.name)


def opened(workers: WorkerGroup, open_file: Callable[[], ModelFile]) -> ModelFile:
    """The chief's file. Workers that see no such file, or another, get its bytes from the chief."""
    if workers.size == 1:
        return open_file()
    with contextlib.ExitStack() as on_failure:
        file = None
        # Only the chief's view of the store counts.
        with contextlib.suppress(*(() if workers.is_chief else (KerchiveError,))):
            file = on_failure.enter_context(contextlib.closing(open_file()))

        def lacking(seen: list[int | None]) -> tuple[list[int], str, int]:
            assert file is not None
            return [n for n, other in enumerate(seen) if other != seen[0]], file.name, file.size

        ranks, name, size = workers.exchange(file and file.identity, lacking)
        if ranks:
            with tempfile.TemporaryFile() as spool:
                for start in range(0, size, _RELAY_BYTES):
                    piece = workers.exchange(None, lambda _, at=start: _piece(file, at))  # type: ignore[misc]
                    if workers.rank in ranks:
                        spool.write(piece)
                if workers.rank in ranks:
                    spool.flush()
                    on_failure.close()
                    file = old_files.contents(_Spooled(name, spool.fileno()))  # type: ignore[arg-type]
        on_failure.pop_all()
    assert file is not None
    return file


def _piece(file: ModelFile | None, start: int) -> bytearray:
    assert file is not None
    return file.raw(start, min(_RELAY_BYTES, file.size - start))


def use(
    workers: WorkerGroup,
    source: PathOrFile,
    options: StorageOptions,
    action: Callable[[ModelFile], Result],
) -> Result:
    """Open a file, or else the run in a folder, and run `action` on it."""
    background.settle()
    try:
        with workers.together(f"open {locations.label(source)}"):
            file = opened(workers, lambda: locations.opened(source, options))
    except StoreError as error:
        run = workers.from_chief(functools.partial(_template_in, source, options, error))
        if run is None:
            raise
    else:
        with _closed_on_failure(file):
            return action(file)
    folder = locations.Folder(source, options)
    found = use_newest(workers, RunDirectory(folder, FilenameTemplate(run)), action)
    if found is None:
        raise NotFoundError(f"There is no checkpoint in {folder.name}.")
    return found.result


def use_each(
    source: PathOrFile, options: StorageOptions, action: Callable[[ModelFile], None]
) -> str:
    """Run `action` on a file, or on every checkpoint of a run. Returns the source's name."""
    background.settle()
    try:
        file = locations.opened(source, options)
    except StoreError as error:
        if (run := _template_in(source, options, error)) is None:
            raise
    else:
        action(file)
        return file.name
    directory = RunDirectory(locations.Folder(source, options), FilenameTemplate(run))
    done: set[str] = set()
    damaged: dict[str, str] = {}
    for _ in range(ATTEMPTS):
        for name in directory.names():
            try:
                action(ArchiveFile(directory.file(name)))
            except (NotFoundError, ChangedError):
                continue  # A trainer has pruned or replaced it.
            except VersionError:
                raise
            except FormatError as error:
                damaged[name] = on_one_line(error)
            done.add(name)
        if damaged:
            raise CorruptError(
                f"{directory.folder.name} has damaged files:\n{table(damaged)}", list(damaged)
            )
        if done:
            return directory.folder.name
    raise directory.changing_error()


def taking_options(*given: PathOrFile) -> list[bool]:
    """Of places that share one `storage_options`, those that are remote, or else all."""
    remote = [bool(re.match(r"(?!file:)[\w+.-]{2,}://", locations.label(place))) for place in given]
    return remote if any(remote) else [True] * len(given)


def _template_in(source: PathOrFile, options: StorageOptions, failure: StoreError) -> str | None:
    if not old_files.is_no_file(failure):
        return None
    with contextlib.suppress(StoreError):
        if locations.has_path(source):
            run = run_directory.discover(locations.Folder(source, options))
            return None if run is None else run.template.text
    return None


@contextlib.contextmanager
def _closed_on_failure(file: ModelFile) -> Iterator[None]:
    try:
        yield
    except BaseException:
        file.close()
        raise


@dataclass(frozen=True)
class Found(Generic[Result]):
    """The outcome of `use_newest`."""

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
            directory.check_finite(entries)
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
    with workers.together(f"open {name}"):
        file = opened(workers, lambda: ArchiveFile(directory.file(name)))
        with _closed_on_failure(file):
            if file.manifest.mark is None:
                raise FormatError(f"{file.name} was not saved by a run.")
            return action(file)
