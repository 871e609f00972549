"""The checkpoints in a run's folder, as one process sees them."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from kerchive.api import templates
from kerchive.api.templates import Template
from kerchive.archive import ArchiveFile
from kerchive.errors import (
    ForeignError,
    FormatError,
    NotFoundError,
    UsageError,
    VersionError,
    printable,
)
from kerchive.snapshot.manifest import Mark
from kerchive.stores import Address

# Beside its checkpoints, a run's folder often holds logs and other formats.
_MOST_FILES_TRIED = 200


class Entry(NamedTuple):
    name: str
    # None if the file cannot be read as one of this run's; `problem` then says why.
    mark: Mark | None
    nbytes: int = 0
    problem: str = ""
    is_foreign: bool = False


class Shelf:
    def __init__(self, folder: Address, template: Template) -> None:
        self.folder = folder
        self.template = template

    def names(self) -> list[str]:
        return [name for name in self.folder.names() if self.template.matches(name)]

    def entry(self, name: str) -> Entry | None:
        """None if the file has gone since it was listed."""
        entry = _read(self.folder, name)
        if entry is None or entry.mark is None:
            return entry
        mark = entry.mark
        if self.template.name(mark.step, mark.epoch or 0, mark.numbers()) != name:
            return Entry(name, None, 0, "is a checkpoint under another's name", True)
        return entry

    def newest_first(self) -> list[str]:
        """A damaged file whose name has no step may be the newest, so it goes first."""
        names = self.names()
        steps = [self.template.step_in(name) for name in names]
        if len(names) < 2 or (None not in steps and len(set(steps)) == len(steps)):
            return sorted(names, key=lambda name: self.template.step_in(name) or 0, reverse=True)

        def age(entry: Entry) -> tuple[float, float]:
            if entry.mark is not None:
                return entry.mark.step, entry.mark.time
            step = self.template.step_in(entry.name)
            return float("inf") if step is None else step, 0

        entries = filter(None, map(self.entry, names))
        return [entry.name for entry in sorted(entries, key=age, reverse=True)]

    def entries(self) -> Iterator[Entry]:
        return filter(None, map(self.entry, self.names()))


def _read(folder: Address, name: str) -> Entry | None:
    try:
        with contextlib.closing(ArchiveFile(folder.child(name))) as file:
            if file.manifest.mark is None:
                return Entry(name, None, file.size, "was not saved by a run", True)
            return Entry(name, file.manifest.mark, file.size)
    except NotFoundError:
        return None
    except VersionError:
        raise
    except FormatError as error:
        return Entry(name, None, 0, str(error), isinstance(error, ForeignError))


def discover(folder: Address) -> Shelf | None:
    """The run in a folder, whatever it calls its files. None if there is none."""
    names = folder.names()
    if any(map(Template(templates.DEFAULT).matches, names)):
        return Shelf(folder, Template(templates.DEFAULT))
    found: dict[str, Template] = {}
    tried = 0
    for name in sorted(names, key=lambda name: not name.endswith((".h5", ".hdf5"))):
        if tried < _MOST_FILES_TRIED and not any(t.matches(name) for t in found.values()):
            tried += 1
            entry = _read(folder, name)
            if entry and entry.mark and (template := Template(entry.mark.filename)).matches(name):
                found[template.text] = template
    if len(found) > 1:
        raise UsageError(
            f"{folder.name} holds several runs: {printable(', '.join(found), 400)}. Name a file, "
            "or choose one with Run(url, filename=...)."
        )
    return Shelf(folder, found.popitem()[1]) if found else None
