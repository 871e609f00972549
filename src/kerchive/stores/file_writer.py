"""Write to a file on a second thread, while the caller prepares what comes next."""

import _thread
import io
import queue
from pathlib import Path

from kerchive import threads
from kerchive.stores import linux_io

# Below this size, a write is not worth a thread.
_HAND_OVER_BYTES = 1 << 20
# One is being written while the next waits.
_WRITES_IN_FLIGHT = 2


class FileWriter:
    """The `Writer` of a file on a disk. A write's error may be raised as late as `flush`."""

    def __init__(self, file: io.BufferedWriter, durable: bool) -> None:
        self._file = file
        self._durable = durable
        self.path = Path(file.name)
        self._written = self._handed_to_disk = file.tell()
        # Unlike an executor, these hold no lock that an interruption could leave held.
        self._waiting: queue.SimpleQueue[memoryview | bytes | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._in_flight, self._has_thread = 0, False

    def write(self, data: memoryview | bytes) -> None:
        if not self._has_thread and len(data) >= _HAND_OVER_BYTES:
            self._has_thread = threads.try_start(_thread.start_new_thread, self._write_waiting, ())
        if self._has_thread:
            self._wait(_WRITES_IN_FLIGHT - 1)
            self._in_flight += 1
            self._waiting.put(data)
        else:
            self._write_now(data)

    def flush(self) -> None:
        """Return once the operating system has all that was written."""
        self._wait(0)
        self._file.flush()

    def close(self) -> None:
        """Let the thread end. Closing the file then waits for a write that is under way."""
        self._waiting.put(None)

    def _wait(self, allowed: int) -> None:
        while self._in_flight > allowed:
            error = self._outcomes.get()
            self._in_flight -= 1
            if error is not None:
                raise error

    def _write_waiting(self) -> None:
        error = None
        while (data := self._waiting.get()) is not None:
            try:
                # After a failure, the bytes would land in the wrong place.
                if error is None:
                    self._write_now(data)
            except BaseException as failure:
                error = failure
            del data
            self._outcomes.put(error)

    def _write_now(self, data: memoryview | bytes) -> None:
        self._written += self._file.write(data)
        waiting = self._written - self._handed_to_disk
        if self._durable and waiting >= linux_io.LARGE_BYTES:
            linux_io.start_write_back(self._file.fileno(), self._handed_to_disk, waiting)
            self._handed_to_disk = self._written
