"""Read many pieces of a file in few requests."""

import contextlib
import functools
import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from kerchive import threads
from kerchive.errors import StoreError
from kerchive.stores.base import Reader, clipped
from kerchive.stores.local import FileReader

Result = TypeVar("Result")

_PAGE_BYTES = 64 << 10
# Systems limit the buffers that one call can fill.
_BUFFERS_PER_REQUEST = 1000

# An offset, and the buffers that take the bytes from there on.
Request = tuple[int, list[memoryview]]


def is_on_disk(reader: Reader) -> bool:
    """Whether a reader is of a file on a disk, or of a part of one, where small reads are cheap."""
    return reader.read_policy is FileReader.read_policy


class Slice:
    """The `Reader` of a part of a file. Closing it leaves the file open."""

    def __init__(self, reader: Reader, start: int, size: int) -> None:
        self.reader, self.start, self.size = reader, start, size
        self.read_policy = reader.read_policy

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        return self.reader.read_into(self.start + offset, clipped(buffers, self.size - offset))

    def check_unchanged(self) -> None:
        self.reader.check_unchanged()

    def close(self) -> None:
        pass


def merged(reader: Reader, pieces: Iterable[tuple[int, memoryview]]) -> Iterator[Request]:
    """Join neighbouring pieces, and read what lies between them into a buffer that is dropped."""
    policy = reader.read_policy
    return _joined(pieces, policy.gap_bytes, policy.request_bytes, _BUFFERS_PER_REQUEST)


def _joined(
    pieces: Iterable[tuple[int, memoryview]], gap_bytes: int, most_bytes: float, most_buffers: float
) -> Iterator[Request]:
    waste = memoryview(bytearray(gap_bytes))
    start = end = 0
    buffers: list[memoryview] = []
    for offset, buffer in sorted(pieces, key=lambda piece: piece[0]):
        is_near = 0 <= offset - end <= gap_bytes
        has_room = offset + len(buffer) - start <= most_bytes
        if buffers and not (is_near and has_room and len(buffers) < most_buffers):
            yield start, buffers
            buffers = []
        if not buffers:
            start = offset
        elif offset > end:
            buffers.append(waste[: offset - end])
        buffers.append(buffer)
        end = offset + len(buffer)
    if buffers:
        yield start, buffers


def spread(reader: Reader, pieces: list[tuple[int, memoryview]]) -> list[Request]:
    """Requests for these pieces, of one size, in a number that keeps all connections at work."""
    policy = reader.read_policy
    total = sum(len(memory) for _, memory in pieces)
    waves = max(1, -(-total // (policy.request_bytes * policy.requests_at_once)))
    # Gaps cut requests short, and a few spare connections take those.
    count = waves * policy.requests_at_once - policy.requests_at_once // 8
    size = min(max(policy.smallest_part, -(-total // count)), policy.request_bytes)
    requests: list[Request] = []
    for start, buffers in _joined(pieces, policy.gap_bytes, math.inf, math.inf):
        room = 0
        for buffer in buffers:
            while buffer:
                if not room:
                    requests.append((start, []))
                    room = size
                piece, buffer = buffer[:room], buffer[room:]
                requests[-1][1].append(piece)
                start, room = start + len(piece), room - len(piece)
    return requests


@contextlib.contextmanager
def side_by_side(reader: Reader) -> Iterator[Callable[[Iterable[Callable[[], object]]], None]]:
    """Yield a function that runs jobs to their end. A failure does not wait for the others."""
    pool = threads.Pool(reader.read_policy.requests_at_once, "kerchive-read")

    def run(jobs: Iterable[Callable[[], object]]) -> None:
        for future in [pool.submit(job) for job in jobs]:
            future.result()

    try:
        yield run
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def read_into(reader: Reader, offset: int, target: memoryview) -> int:
    """`Reader.read_into` for one range within the file, over several connections if that helps."""
    if not 0 < reader.read_policy.smallest_part < len(target):
        return reader.read_into(offset, [target])
    counts: list[int] = []

    def fetch(request: Request) -> None:
        counts.append(reader.read_into(*request))

    with side_by_side(reader) as run:
        run(functools.partial(fetch, request) for request in spread(reader, [(offset, target)]))
    return sum(counts)


class _NotFetched(Exception):
    """Its arguments are the start and the end of the bytes that h5py asked for."""


class PagedStream(io.RawIOBase):
    """A reader as the file object that h5py wants, with a cache for its many small reads.

    h5py holds its global lock while it reads. A driver's thread takes that lock whenever it
    collects h5py's garbage, so waiting there for a driver can deadlock. Such a read fails instead,
    and `fetching` gets the bytes and starts again.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._position = 0
        self._pages: dict[int, memoryview] = {}
        self._failure: StoreError | _NotFetched | None = None

    def fetching(self, action: Callable[[], Result]) -> Result:
        """Run something that uses h5py and can be repeated. One thread at a time."""
        while True:
            try:
                result = action()
                self.raise_failure()
                return result
            except Exception:
                if not isinstance(self._failure, _NotFetched):
                    self.raise_failure()
                    raise
                span = self._failure.args
            finally:
                self._failure = None
            self._fetch(*span)

    def raise_failure(self) -> None:
        """h5py reports some failures of the store as its own, which would pass for damage."""
        if self._failure is not None:
            raise self._failure

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._reader.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        # HDF5 tries again after a failed read.
        self.raise_failure()
        target = memoryview(buffer).cast("B")
        span = self._position, min(self._position + len(target), self._reader.size)
        try:
            if not is_on_disk(self._reader) and self._absent(*span):
                raise _NotFetched(*span)
            count = self.read_at(self._position, target)
        except (StoreError, _NotFetched) as error:
            self._failure = error
            raise
        self._position += count
        return count

    def read_at(self, offset: int, target: memoryview) -> int:
        stop = min(offset + len(target), self._reader.size)
        self._fetch(offset, stop)
        position = offset
        while position < stop:
            number, within = divmod(position, _PAGE_BYTES)
            piece = self._pages[number][within : within + stop - position]
            target[position - offset : position - offset + len(piece)] = piece
            position += len(piece)
        return position - offset

    def fetch_all_but(self, skipped: Iterable[tuple[int, int]]) -> None:
        """Fetch what lies between these spans side by side, as h5py would ask for it piecemeal."""
        edges = [0, *(edge for span in sorted(skipped) for edge in span), self._reader.size]
        gaps = zip(edges[::2], edges[1::2], strict=True)
        pages = {n: memoryview(bytearray(_PAGE_BYTES)) for gap in gaps for n in self._absent(*gap)}
        requests = merged(self._reader, ((n * _PAGE_BYTES, page) for n, page in pages.items()))
        with side_by_side(self._reader) as run:
            run(functools.partial(self._reader.read_into, *request) for request in requests)
        self._pages |= pages

    def _absent(self, start: int, stop: int) -> list[int]:
        numbers = range(start // _PAGE_BYTES, -(-stop // _PAGE_BYTES))
        return [n for n in numbers if n not in self._pages] if start < stop else []

    def _fetch(self, start: int, stop: int) -> None:
        if absent := self._absent(start, stop):
            first, count = absent[0], absent[-1] + 1 - absent[0]
            memory = memoryview(bytearray(count * _PAGE_BYTES))
            read_into(self._reader, first * _PAGE_BYTES, memory)
            for index in range(count):
                self._pages[first + index] = memory[index * _PAGE_BYTES :][:_PAGE_BYTES]
