"""The hidden files of a run that a `fit` is writing: who owns it, and what followed each save.

Only the chief reads and writes them.
"""

import contextlib
import os
import threading
from typing import NamedTuple

import msgspec

from kerchive import threads
from kerchive.errors import StoreError, TakenOverError
from kerchive.runs import hidden_files
from kerchive.runs.directory import RunDirectory
from kerchive.stores.base import is_denied
from kerchive.training.loops.csv_log import Row
from kerchive.training.progress import BestScore

# So many of the newest digests stay whatever the folder holds, as their saves may be under way.
_RECENT = 8


class _NextStep(NamedTuple):
    """A checkpoint's file, and the digest of the step after it."""

    filename: str
    digest: str


class _Content(msgspec.Struct):
    """What the journal's file holds."""

    # By a checkpoint's id, oldest first: its file's name, and the digest of the step after it.
    next_steps: dict[str, _NextStep] = {}
    # By file name, the rows that this run has appended to each CSV log.
    rows: dict[str, list[Row]] = {}
    # Written by release 0.1 alone. `BestFile` has a record of its own.
    best: BestScore | None = None


class Journal:
    """The owner, next steps and CSV rows of a run.

    Once the run is claimed, a failure to write costs only a confirmation, and so is passed over.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._token = os.urandom(16).hex()
        self._content = hidden_files.read(directory.hidden("journal"), _Content) or _Content()
        self._is_written = True
        self._writing = threading.Lock()
        self._writer = threads.Pool(1, "kerchive-journal")

    def claim(self) -> None:
        """Take the run over from any earlier `fit`. This also shows the store to be writable."""
        owner = self._directory.hidden("owner")
        try:
            hidden_files.write(owner, self._token)
        except StoreError as error:
            if not is_denied(error) or (earlier := hidden_files.read(owner, str)) is None:
                raise
            # A store may make files and replace none. A later fit then goes unnoticed.
            hidden_files.write(probe := self._directory.file(f".kerchive-{self._token}"), None)
            with contextlib.suppress(StoreError):
                probe.delete()
            self._token = earlier

    def check_owner(self) -> None:
        """Raise `TakenOverError` if a later `fit` has claimed the run."""
        if hidden_files.read(self._directory.hidden("owner"), str) not in (None, self._token):
            raise TakenOverError(
                f"A later fit has taken over {self._directory.folder.name}, so this one has "
                "stopped without saving. If both are meant to run, give each a URL of its own."
            )

    def next_step(self, checkpoint: str) -> str | None:
        """The digest of the step that followed the checkpoint with this id."""
        found = self._content.next_steps.get(checkpoint)
        return None if found is None else found.digest

    def add_next_step(self, checkpoint: str, name: str, digest: str, *, wait: bool) -> None:
        self._content.next_steps[checkpoint] = _NextStep(name, digest)
        self._is_written = False
        if wait:
            self._write()
        else:
            self._writer.submit(self._write)

    def take_rows_from(self, filename: str, epoch: int) -> list[Row] | None:
        """Forget a log's rows from `epoch` on, and return them. None if the log is not known."""
        rows = self._content.rows.get(filename)
        self._content.rows[filename] = [row for row in rows or () if row.epoch < epoch]
        return None if rows is None else [row for row in rows if row.epoch >= epoch]

    def add_row(self, filename: str, row: Row) -> None:
        """Record a row, and wait for the write, so that no kill leaves the row without a record."""
        self._content.rows[filename].append(row)
        self.flush()

    @property
    def best(self) -> BestScore | None:
        return self._content.best

    def flush(self) -> None:
        self._is_written = False
        self._write()

    def _write(self) -> None:
        with self._writing, contextlib.suppress(StoreError):
            if not self._is_written:
                self._is_written = True
                self._forget_pruned()
                hidden_files.write(self._directory.hidden("journal"), self._content)

    def _forget_pruned(self) -> None:
        next_steps = list(self._content.next_steps.items())[:-_RECENT]
        latest = {name: checkpoint for checkpoint, (name, _) in next_steps}
        for checkpoint, (name, _) in next_steps:
            if name not in self._directory.marks or latest[name] != checkpoint:
                del self._content.next_steps[checkpoint]

    def close(self, *, wait: bool) -> None:
        self._writer.shutdown(wait)
