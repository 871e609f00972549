"""A CSVLogger's file. After a kill, it may hold rows from after the checkpoint, or be gone."""

import contextlib
import os
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from msgspec import Struct


class LogState(Struct):
    """What a checkpoint holds of a log. Files hold these names, so they never change."""

    content: bytes
    keys: list[str] | None


class Row(NamedTuple):
    """A row that this run has added to a log which others may share."""

    epoch: int
    # Where in the file it was meant to go. Others may have added or removed rows since.
    offset: int
    text: str


class _WatchedFile:
    """A proxy for a logger's file, which writes a row only if `accept` agrees."""

    def __init__(self, file: Any, accept: Callable[[str], bool]) -> None:
        self._file, self._accept = file, accept

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, text: str) -> None:
        if self._accept(text):
            self._file.write(text)


class CsvLog:
    """One CSVLogger, and its file."""

    def __init__(self, keras: Any, logger: Any) -> None:
        self._base = keras.callbacks.CSVLogger
        self._logger = logger
        self.filename: str = logger.filename
        self.appends: bool = logger.append
        self._is_local = "://" not in self.filename
        self._is_rewritten = False
        self._on_row: Callable[[Row], None] = lambda row: None
        # Rows after the checkpoint whose writer is not known. They stay, and are not written again.
        self._unclaimed: list[bytes] = []

    def _open(self, mode: str) -> IO[bytes]:
        if self._is_local:
            return open(self.filename, mode)
        import tensorflow as tf

        return tf.io.gfile.GFile(self.filename, mode)  # type: ignore[no-any-return]

    def read(self) -> bytes:
        """The log's content. Empty if the file is absent, or holds only an earlier run's rows."""
        # TensorFlow's files are emptied only when the first row is written.
        has_rows = self._logger.writer is not None or self._logger.keys is not None
        if not (has_rows or self.appends or self._is_rewritten):
            return b""
        if self._is_local and not os.path.isfile(self.filename):
            return b""
        try:
            with self._open("rb") as file:
                return file.read()
        except Exception:
            if has_rows:
                raise
            return b""

    def state(self) -> LogState:
        keys = self._logger.keys
        return LogState(self.read(), None if keys is None else list(keys))

    def watch(self, on_row: Callable[[Row], None]) -> None:
        """Have `on_row` told of each row, just before the logger writes it."""
        self._on_row = on_row
        self._logger.csv_file = _WatchedFile(self._logger.csv_file, self._accept)

    def _accept(self, text: str) -> bool:
        """Whether to write a row: not if the file has it already. Tells `on_row` of a new one."""
        epoch = text.partition(self._logger.sep)[0].strip()
        if not epoch.isdecimal():
            return True
        if (line := text.encode().rstrip()) in self._unclaimed:
            self._unclaimed.remove(line)
            return False
        offset = 0
        with contextlib.suppress(OSError):
            offset = os.path.getsize(self.filename) if self._is_local else len(self.read())
        self._on_row(Row(int(epoch), offset, text))
        return True

    def put(self, stored: LogState | None, later_rows: list[Row] | None) -> None:
        """Bring the file back to a checkpoint, or with none to the start of the run.

        A file that is appended to loses only `later_rows`, which this run wrote after that. They
        are None if they are not known.
        """
        content = wanted = self.read() if self.appends else b""
        # The file may be gone, or an earlier `fit` of the script may have written it anew.
        if stored is not None and stored.content.startswith(content):
            wanted = stored.content
        elif later_rows is not None:
            for row in reversed(later_rows):
                wanted = _without(wanted, row)
        elif stored is not None and content.startswith(stored.content):
            self._unclaimed = [row.rstrip() for row in content[len(stored.content) :].split(b"\n")]
        if wanted != content:
            self._rewrite(content, wanted)
        if stored is not None:
            self._logger.keys = stored.keys

    def release(self) -> None:
        """Have a logger that begins its file anew write a header again in its next `fit`."""
        if self._is_rewritten and not self.appends:
            self._logger.append_header = True

    def _rewrite(self, content: bytes, wanted: bytes) -> None:
        """Change the file from `content` to `wanted`, and have the logger open it again."""
        logger = self._logger
        logger.csv_file.close()
        # Only what differs is written, so that a kill cannot cost the rows before it.
        start = 0
        if self._is_local:
            start = len(os.path.commonprefix([content, wanted]))  # noqa: RUF071
        with self._open("r+b" if start else "wb") as file:
            if start:
                file.seek(start)
            file.write(wanted[start:])
            if start:
                file.truncate()
        logger.append, logger.writer = True, None
        self._base.on_train_begin(logger)
        logger.append, self._is_rewritten = self.appends, True


def _without(content: bytes, row: Row) -> bytes:
    """`content`, less the line with the row's text that is nearest to its offset."""
    lines, text = content.split(b"\n"), row.text.encode().rstrip()
    distances, offset = {}, 0
    for number, line in enumerate(lines):
        if line.rstrip() == text:
            distances[number] = abs(offset - row.offset)
        offset += len(line) + 1
    if distances:
        del lines[min(distances, key=distances.__getitem__)]
    return b"\n".join(lines)
