"""Several workers as threads that share a user's `Cluster`."""

import threading
from concurrent.futures import ThreadPoolExecutor

SIZE = 3


class Threads:
    def __init__(self, rank, barrier, messages):
        self.rank, self.size, self._barrier, self._messages = rank, len(messages), barrier, messages
        self.bytes_sent = 0

    def all_gather(self, message):
        self.bytes_sent += len(message)
        self._messages[self.rank] = message
        self._barrier.wait(60)
        gathered = list(self._messages)
        self._barrier.wait(60)
        return gathered


def on_workers(work, size=SIZE):
    """What `work(cluster)` returns or raises on each worker."""
    barrier, messages = threading.Barrier(size), [b""] * size
    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(work, Threads(rank, barrier, messages)) for rank in range(size)]
    return [future.exception() or future.result() for future in futures]


def succeeding(work, size=SIZE):
    """What `work(cluster)` returns on each worker. A failure is raised."""
    results = on_workers(work, size)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
