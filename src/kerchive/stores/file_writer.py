"""Write to a file on a second thread, while the caller prepares what comes next."""

import functools
import io
from pathlib import Path

from kerchive import threads
from kerchive.stores import linux_io

# Below this size, a write is not worth a thread.
_HAND_OVER_BYTES = 1 << 20


class FileWriter:
    """The `Writer` of a file on a disk. A write's error may be raised by a later one."""

    def __init__(self, file: io.BufferedWriter, worker: threads.Worker, durable: bool) -> None:
        self._file, self._worker, self._durable = file, worker, durable
        self.path = Path(file.name)
        self._written = self._handed_to_disk = file.tell()
        self._has_handed_over = False

    def write(self, data: memoryview | bytes) -> None:
        self._has_handed_over |= len(data) >= _HAND_OVER_BYTES
        if self._has_handed_over:
            # One is being written while this one waits.
            self._worker.wait(allowed=1)
            self._worker.submit(functools.partial(self._write_now, data))
        else:
            self._write_now(data)

    def skip_to(self, offset: int) -> None:
        """Go on at an offset, behind bytes that the file has already."""
        self._worker.wait()
        self._written = self._handed_to_disk = self._file.seek(offset)

    def _write_now(self, data: memoryview | bytes) -> None:
        self._written += self._file.write(data)
        waiting = self._written - self._handed_to_disk
        if self._durable and waiting >= linux_io.LARGE_BYTES:
            linux_io.start_write_back(self._file.fileno(), self._handed_to_disk, waiting)
            self._handed_to_disk = self._written
