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
from typing import TypeVar

from kerchive.api import background, old_files, places, shelf
from kerchive.api.places import Options, Place
from kerchive.api.templates import Template
from kerchive.archive import ArchiveFile, Contents
from kerchive.cluster import Team
from kerchive.errors import (
    CheckpointWarning,
    CorruptError,
    FormatError,
    KerchiveError,
    NotFoundError,
    StoreError,
    VersionError,
    on_one_line,
    table,
)
from kerchive.stores import Reader
from kerchive.stores.local import FileReader

Result = TypeVar("Result")

_RELAY_BYTES = 16 << 20
# A writer that prunes may remove a checkpoint between the listing and the read.
_LISTINGS = 3


@dataclass(frozen=True)
class _Spooled:
    """A local copy that the chief sent."""

    name: str
    descriptor: int

    def open(self) -> Reader:
        return FileReader(io.FileIO(os.dup(self.descriptor)), self.name)


def opened(team: Team, open_file: Callable[[], Contents]) -> Contents:
    """The chief's file. Workers that see no such file, or another, get its bytes from the chief."""
    if team.size == 1:
        return open_file()
    with contextlib.ExitStack() as on_failure:
        file = None
        # Only the chief's view of the store counts.
        with contextlib.suppress(*(() if team.is_chief else (KerchiveError,))):
            file = on_failure.enter_context(contextlib.closing(open_file()))

        def lacking(seen: list[int | None]) -> tuple[list[int], str, int]:
            assert file is not None
            return [n for n, other in enumerate(seen) if other != seen[0]], file.name, file.size

        ranks, name, size = team.meet(file and file.identity, lacking)
        if ranks:
            with tempfile.TemporaryFile() as spool:
                for start in range(0, size, _RELAY_BYTES):
                    piece = team.meet(None, lambda _, at=start: _piece(file, at))  # type: ignore[misc]
                    if team.rank in ranks:
                        spool.write(piece)
                if team.rank in ranks:
                    spool.flush()
                    on_failure.close()
                    file = old_files.contents(_Spooled(name, spool.fileno()))  # type: ignore[arg-type]
        on_failure.pop_all()
    assert file is not None
    return file


def _piece(file: Contents | None, start: int) -> bytearray:
    assert file is not None
    return file.raw(start, min(_RELAY_BYTES, file.size - start))


def use(
    team: Team, source: Place, options: Options, action: Callable[[Contents], Result]
) -> Result:
    """Open a file, or else the run in a folder, and run `action` on it."""
    background.settle()
    try:
        with team.together(f"open {places.label(source)}"):
            file = opened(team, lambda: places.opened(source, options))
    except StoreError as error:
        run = team.from_chief(functools.partial(_template_in, source, options, error))
        if run is None:
            raise
    else:
        with _closed_on_failure(file):
            return action(file)
    folder = places.Folder(source, options)
    found = use_newest(team, folder, Template(run), action)
    if found is None:
        raise NotFoundError(f"There is no checkpoint in {folder.name}.")
    return found[0]


def use_each(source: Place, options: Options, action: Callable[[Contents], None]) -> str:
    """Run `action` on a file, or on every checkpoint of a run. Returns the source's name."""
    background.settle()
    try:
        file = places.opened(source, options)
    except StoreError as error:
        if (run := _template_in(source, options, error)) is None:
            raise
    else:
        action(file)
        return file.name
    folder, damaged = places.Folder(source, options), {}
    for name in shelf.Shelf(folder.at, Template(run)).names():
        try:
            action(ArchiveFile(folder.at.child(name)))
        except VersionError:
            raise
        except FormatError as error:
            damaged[name] = on_one_line(error)
    if damaged:
        raise CorruptError(f"{folder.name} has damaged files:\n{table(damaged)}", list(damaged))
    return folder.name


def taking_options(*given: Place) -> list[bool]:
    """Of places that share one `storage_options`, those that are remote, or else all."""
    remote = [bool(re.match(r"(?!file:)[\w+.-]{2,}://", places.label(place))) for place in given]
    return remote if any(remote) else [True] * len(given)


def _template_in(source: Place, options: Options, failure: StoreError) -> str | None:
    if not old_files.is_no_file(failure):
        return None
    with contextlib.suppress(StoreError):
        if places.has_path(source) and (run := shelf.discover(places.Folder(source, options).at)):
            return run.template.text
    return None


@contextlib.contextmanager
def _closed_on_failure(file: Contents) -> Iterator[None]:
    try:
        yield
    except BaseException:
        file.close()
        raise


def use_newest(
    team: Team,
    folder: places.Folder,
    template: Template,
    action: Callable[[Contents], Result],
) -> tuple[Result, str, dict[str, str]] | None:
    """Returns the result, the file's name and those passed over; None if the run has no files."""
    passed_over: dict[str, str] = {}
    for _ in range(_LISTINGS):
        names = team.from_chief(lambda: shelf.Shelf(folder.at, template).newest_first())
        try:
            for name in (name for name in names if name not in passed_over):
                try:
                    result = _use_checkpoint(team, folder, name, action)
                except VersionError:
                    raise
                except FormatError as error:
                    passed_over[name] = on_one_line(error)
                    continue
                if passed_over:
                    warnings.warn(
                        f"Passed over damaged checkpoints in {folder.name}, and took {name}.\n"
                        + table(passed_over),
                        CheckpointWarning,
                        stacklevel=4,
                    )
                return result, name, passed_over
        except NotFoundError:
            continue
        if passed_over:
            raise CorruptError(
                f"No checkpoint in {folder.name} can be used.\n{table(passed_over)}\n"
                "Restore them from a copy. To start afresh, remove them or use another URL.",
                list(passed_over),
            )
        return None
    raise StoreError(f"{folder.name} lists checkpoints that cannot be opened. Try again.")


def _use_checkpoint(
    team: Team, folder: places.Folder, name: str, action: Callable[[Contents], Result]
) -> Result:
    with team.together(f"open {name}"):
        file = opened(team, lambda: ArchiveFile(folder.at.child(name)))
        with _closed_on_failure(file):
            if file.manifest.mark is None:
                raise FormatError(f"{file.name} was not saved by a run.")
            return action(file)
