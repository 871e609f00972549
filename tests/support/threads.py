"""Several workers as threads, which share a user's `Cluster` or a key-value store."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from kerchive.frameworks.kv_store import KeyValueStore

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


class Store(KeyValueStore):
    """A dict that, like JAX's store, refuses to set a key twice."""

    def __init__(self, keys, rank):
        super().__init__(keys)
        self.rank, self.size, self.count = rank, SIZE, 0

    def put(self, key, value):
        if self.client.setdefault(key, held := [value]) is not held:
            raise RuntimeError(f"{key} already exists")

    def get(self, key):
        if key not in self.client:
            time.sleep(0.001)
        return self.client.get(key, [None])[0]

    def delete(self, key):
        self.client.pop(key, None)

    def collectives(self):
        return self.count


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
