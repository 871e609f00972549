"""Stream bytes to a store, and commit them as one file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kerchive.stores import progress_bar
from kerchive.stores.base import Location, Writer
from kerchive.stores.digests import DigestingWriter

CHUNK_BYTES = 4 << 20


class Payload(Protocol):
    """The bytes of a file, whose size is known before they are produced."""

    size: int

    def write(self, sink: Writer, advance: Callable[[int], None]) -> None:
        """Write exactly `size` bytes, and tell `advance` how many were added as they go."""


class BytesPayload:
    """Bytes that are in memory."""

    def __init__(self, content: bytes) -> None:
        self._content, self.size = content, len(content)

    def write(self, sink: Writer, advance: Callable[[int], None]) -> None:
        write_in_chunks(memoryview(self._content), sink, advance)


class FilePayload:
    """The bytes of a local file."""

    def __init__(self, path: Path) -> None:
        self._path, self.size = path, path.stat().st_size

    def write(self, sink: Writer, advance: Callable[[int], None]) -> None:
        with self._path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                sink.write(chunk)
                advance(len(chunk))


def write_bytes(location: Location, content: bytes, *, durable: bool = True) -> None:
    """Commit a small file, in place of any that is there."""
    with location.publish(len(content), overwrite=True, durable=durable) as sink:
        sink.write(content)


def write_in_chunks(data: memoryview, sink: Writer, advance: Callable[[int], None]) -> None:
    """Write `data`, and report progress between its chunks."""
    for start in range(0, len(data), CHUNK_BYTES):
        chunk = data[start : start + CHUNK_BYTES]
        sink.write(chunk)
        advance(len(chunk))


@dataclass(frozen=True)
class Uploader:
    """Sends payloads to a store, all on the same terms."""

    overwrite: bool
    durable: bool = True
    # Whether to show no progress bar.
    quiet: bool = False
    on_progress: Callable[[], None] = lambda: None
    # May still call the upload off, by raising, once all its bytes are written.
    before_commit: Callable[[], None] = lambda: None
    # If given, it is told the digest of the bytes after that, and before the commit.
    on_digest: Callable[[str], None] | None = None

    def send(self, payload: Payload, location: Location) -> int:
        """Commit a payload as the file at `location`, and return its size."""
        with (
            progress_bar.bar(f"Saving {location.name}", payload.size, quiet=self.quiet) as advance,
            location.publish(payload.size, overwrite=self.overwrite, durable=self.durable) as sink,
        ):

            def count(nbytes: int) -> None:
                advance(nbytes)
                self.on_progress()

            digesting = DigestingWriter(sink)
            payload.write(sink if self.on_digest is None else digesting, count)
            self.before_commit()
            if self.on_digest is not None:
                self.on_digest(digesting.digest())
        return payload.size
