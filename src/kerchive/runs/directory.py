"""The checkpoints in a run's folder, as one process sees them."""

import contextlib
import math
import os
import re
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import xxhash

from kerchive import detect
from kerchive.display import on_one_line, printable
from kerchive.errors import (
    ChangedError,
    CorruptError,
    ForeignError,
    FormatError,
    NotFoundError,
    StoreError,
    UsageError,
    VersionError,
)
from kerchive.formats.native import ArchiveFile
from kerchive.locations import Folder
from kerchive.reports import Saved
from kerchive.runs import dependents, hidden_files, naming
from kerchive.runs.dependents import BASE_EXTENSION
from kerchive.runs.naming import FilenameTemplate
from kerchive.snapshot import finite
from kerchive.snapshot.manifest import CheckpointInfo, Rollback
from kerchive.stores import Address, resolve
from kerchive.stores.local import LocalFile

# Beside its checkpoints, a run's folder often holds logs and other formats.
_MOST_FILES_TRIED = 200
# From this many checkpoints on, an index of their metadata saves more requests than it costs.
INDEXED_FROM = 8
# A trainer may prune or replace a checkpoint between a listing and a read, even several times.
ATTEMPTS = 50
# The time of a checkpoint of which only the name has been read.
UNKNOWN_TIME = 0

HiddenFile = Literal["index", "owner", "journal", "best"]


class Entry(NamedTuple):
    """A file that has one of the run's names."""

    name: str
    # None if the file cannot be read as one of this run's; `problem` then says why.
    mark: CheckpointInfo | None
    nbytes: int = 0
    problem: str = ""
    is_foreign: bool = False


def rollbacks_of(entries: Iterable[Entry]) -> set[Rollback]:
    return {rollback for entry in entries if entry.mark for rollback in entry.mark.rollbacks}


def without_abandoned(entries: list[Entry]) -> list[Entry]:
    """The entries that no rollback has abandoned."""
    rollbacks = rollbacks_of(entries)
    return [e for e in entries if not (e.mark and any(r.abandons(e.mark) for r in rollbacks))]


def phase_ends(branch: Iterable[Entry]) -> dict[int, Entry]:
    """By a phase's number, the checkpoint at which the next phase began, if it is still there."""
    marks = sorted(((e.mark, e) for e in branch if e.mark), key=lambda pair: pair[0].time)
    ends = {(mark.phase.number - 1, mark.phase.first_step) for mark, _ in marks}
    return {mark.phase.number: e for mark, e in marks if (mark.phase.number, mark.step) in ends}


class RunDirectory:
    """The files of one run. It keeps each one's checkpoint metadata in `marks`."""

    def __init__(self, folder: Folder, template: FilenameTemplate) -> None:
        self.folder = folder
        self.template = template
        self.marks: dict[str, CheckpointInfo] = {}
        # Tells the hidden files and the bases of runs with other templates apart.
        digest = xxhash.xxh32_hexdigest(template.text.encode(errors="replace"))
        self._suffix = "" if template.text == naming.DEFAULT else f"-{digest}"
        # All files in the latest listing, and the bases among them.
        self._listed: set[str] = set()
        self.listed_bases: set[str] = set()

    def file(self, name: str) -> Address:
        return self.folder.at.child(name)

    def open(self, name: str) -> ArchiveFile:
        """One of the folder's files, which finds its bases in the folder too."""
        return detect.open_archive(self.folder.at, name)

    def hidden(self, kind: HiddenFile) -> Address:
        """One of the run's hidden files."""
        return self.file(f".kerchive-{kind}{self._suffix}")

    def name_for_base(self, time: float) -> str:
        # Not hidden, as copying the folder must not miss it, and not .h5, as it is no checkpoint.
        return f"{int(time * 1000)}-{os.urandom(4).hex()}{self._suffix}{BASE_EXTENSION}"

    def names(self) -> list[str]:
        """The names of the checkpoints, by a new listing."""
        names = self.folder.at.names()
        pattern = re.compile(rf"\d{{1,16}}-[0-9a-f]{{8}}{self._suffix}{re.escape(BASE_EXTENSION)}")
        self._listed = set(names)
        self.listed_bases = set(filter(pattern.fullmatch, names))
        return [name for name in names if self.template.matches(name)]

    def bases(self) -> set[str]:
        """`listed_bases`, by a new listing."""
        self.names()
        return self.listed_bases

    def removing(
        self, names: Collection[str], entries: Iterable[Entry], *, has_just_listed: bool = False
    ) -> contextlib.AbstractContextManager[dict[str, str]]:
        """`dependents.removing` for checkpoints. Those among `entries` need not be asked."""
        own = {entry.name for entry in entries if entry.mark}
        # On a remote store no save takes a checkpoint as its base, so only a file that is there
        # already can need one. That spares most runs two requests at each save.
        is_alone = not any(dependents.may_be_archive(name) for name in self._listed - own)
        if has_just_listed and is_alone and not isinstance(self.folder.at, LocalFile):
            return contextlib.nullcontext({})
        return dependents.removing(self.folder.at, names, ignored=own.__contains__)

    def entry(self, name: str) -> Entry | None:
        """What the file's header says. None if the file has gone since it was listed."""
        entry = _read(self.folder.at, name)
        self.marks.pop(name, None)
        if entry is None or entry.mark is None:
            return entry
        mark = entry.mark
        own = self.template.name(mark.step, mark.epoch or 0, mark.numbers())
        if name not in (own, self.template.name_of_phase(mark.phase.number)):
            return Entry(name, None, 0, "is a checkpoint under another's name", is_foreign=True)
        self.marks[name] = mark
        return entry

    def entries(self, *, use_index: bool = False) -> list[Entry]:
        """All that the folder holds now. Entries that come from the index have no size."""
        for _ in range(ATTEMPTS):
            names, self.marks = self.names(), {}
            if use_index:
                self.read_index(names)
            entries = self.entries_of(names)
            # If even the newest has gone, there are newer ones that this listing lacks.
            if not names or self._newest_name(names) in {entry.name for entry in entries}:
                return entries
        raise self.changing_error()

    def entries_of(self, names: Iterable[str]) -> list[Entry]:
        """The entries for these names. It reads only the files whose metadata is not known."""
        found = (Entry(n, self.marks[n]) if n in self.marks else self.entry(n) for n in names)
        return [entry for entry in found if entry is not None]

    def _newest_name(self, names: list[str]) -> str:
        return max(names, key=lambda name: (self.template.step_in(name) or 0, name in self.marks))

    def changing_error(self) -> StoreError:
        return StoreError(f"{self.folder.name} lists checkpoints that cannot be opened. Try again.")

    def read_index(self, names: list[str]) -> None:
        """Take the index's metadata for these names, where it is later than what is known."""
        if len(names) < INDEXED_FROM:
            return
        indexed: dict[str, CheckpointInfo] = (
            hidden_files.read(self.hidden("index"), dict[str, CheckpointInfo]) or {}
        )
        for name in indexed.keys() & names:
            if name not in self.marks or self.marks[name].time < indexed[name].time:
                self.marks[name] = indexed[name]

    def write_index(self) -> None:
        hidden_files.write(self.hidden("index"), self.marks)

    def newest_first(self) -> list[Entry]:
        """The entries that are not abandoned. A damaged file with no step may be the newest."""

        def age(entry: Entry) -> tuple[float, float]:
            if entry.mark is not None:
                return entry.mark.step, entry.mark.time
            step = self.template.step_in(entry.name)
            return math.inf if step is None else step, 0

        return sorted(without_abandoned(self.entries(use_index=True)), key=age, reverse=True)

    def first_non_finite(self, name: str) -> str | None:
        """Read a file to find a tensor with NaN: empty if none has, and None if unreadable."""
        try:
            with contextlib.closing(self.open(name)) as file:
                return finite.first_non_finite(file.snapshot())
        except (FormatError, NotFoundError, ChangedError):
            return None

    def damage_in(self, name: str) -> str | None:
        """What is wrong with a file, read whole: empty if nothing is, and None if it has gone."""
        try:
            with contextlib.closing(self.open(name)) as file:
                file.verify()
        except CorruptError as error:
            return on_one_line(error)
        except (NotFoundError, ChangedError):
            return None
        return ""

    def describe(self, entry: Entry) -> Saved:
        """A checkpoint, as users are shown it."""
        mark = entry.mark
        assert mark is not None
        return Saved(
            step=mark.step,
            epoch=mark.epoch,
            metrics=mark.numbers(),
            time=datetime.fromtimestamp(mark.time, UTC),
            nbytes=entry.nbytes,
            name=entry.name,
            url=f"{resolve.text_of(self.folder.url).rstrip('/')}/{entry.name}",
            storage_options=self.folder.options,
            best_by=mark.best_by,
            bases=tuple(mark.bases),
            directions=mark.directions,
        )

    def described(self, entries: Iterable[Entry]) -> list[Saved]:
        """The checkpoints among `entries`, oldest first."""
        found = (self.describe(entry) for entry in entries if entry.mark)
        return sorted(found, key=lambda saved: (saved.step, saved.time))

    def delete(self, name: str) -> None:
        self.file(name).delete()
        self.marks.pop(name, None)


def _read(folder: Address, name: str) -> Entry | None:
    """What a file's header says. None if the file has gone."""
    for _ in range(ATTEMPTS):
        try:
            with contextlib.closing(ArchiveFile(folder.child(name))) as file:
                if file.manifest.mark is None:
                    return Entry(name, None, file.size, "was not saved by a run", is_foreign=True)
                return Entry(name, file.manifest.mark, file.size)
        except ChangedError:
            continue
        except NotFoundError:
            return None
        except VersionError:
            raise
        except FormatError as error:
            return Entry(name, None, 0, str(error), is_foreign=isinstance(error, ForeignError))
    return None


def discover(folder: Folder) -> RunDirectory | None:
    """The run in a folder, whatever it calls its files. None if there is none."""
    default = FilenameTemplate(naming.DEFAULT)
    for _ in range(ATTEMPTS):
        names = [name for name in folder.at.names() if not name.startswith(".kerchive-")]
        if any(map(default.matches, names)):
            return RunDirectory(folder, default)
        found: dict[str, FilenameTemplate] = {}
        entries: list[Entry | None] = []
        for name in sorted(names, key=lambda name: not name.endswith((".h5", ".hdf5"))):
            is_known = any(template.matches(name) for template in found.values())
            if len(entries) < _MOST_FILES_TRIED and not is_known:
                entries.append(entry := _read(folder.at, name))
                if entry and entry.mark and FilenameTemplate(entry.mark.filename).matches(name):
                    found[entry.mark.filename] = FilenameTemplate(entry.mark.filename)
        if len(found) > 1:
            raise UsageError(
                f"{folder.name} holds several runs: {printable(', '.join(found), 400)}. Name a "
                "file, or choose one with Run(url, filename=...)."
            )
        if found or None not in entries:
            break
    return RunDirectory(folder, found.popitem()[1]) if found else None
