"""Read a remote state ahead of its use, so that the network is never idle, in bounded memory."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from kerchive import threads
from kerchive.snapshot import regions

Item = TypeVar("Item")
Result = TypeVar("Result")

# This many small batches are on their way, beside the largest one. When one arrives, the others
# keep the connections at work while it is checked and used.
_AHEAD = 5


def batches(
    items: Iterable[Item],
    nbytes_of: Callable[[Item], int],
    read_batch: Callable[[list[Item]], Result],
) -> Iterator[Result]:
    """What `read_batch` gives for each batch of the items, in order. It runs on several threads."""
    batch_bytes = regions.BATCH_BYTES // 4
    coming = collections.deque[Future[Result]]()
    sizes: list[int] = []
    pool = threads.Pool(_AHEAD + 1, "kerchive-read-ahead")
    try:
        for batch in regions.batches(items, nbytes_of, batch_bytes):
            sizes.append(sum(map(nbytes_of, batch)))
            while sum(sizes) - max(sizes) > _AHEAD * batch_bytes:
                del sizes[0]
                yield coming.popleft().result()
            coming.append(pool.submit(read_batch, batch))
        while coming:
            yield coming.popleft().result()
    finally:
        # A failure does not wait for the rest. Those reads end when the file is closed.
        pool.shutdown(wait=False, cancel_futures=True)
