"""How messages travel: in rounds, up from every worker to the chief, and then down again."""

import contextlib
import time
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from kerchive.stores.timeouts import NoAnswer, TimedCalls

if TYPE_CHECKING:
    from kerchive.frameworks.kv_store import KeyValueStore

# PyTorch's store refuses values of more than 8 MB.
PIECE_BYTES = 3 << 20
_PARTING_SECONDS = 10.0


@runtime_checkable
class Cluster(Protocol):
    """An engine that kerchive does not detect. Rank 0 is the chief."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_gather(self, message: bytes, /) -> list[bytes]:
        """Every worker's message, in the order of their ranks."""


class Transport(ABC):
    """Carries the messages of a `WorkerGroup`."""

    rank: int
    size: int

    @abstractmethod
    def up(self, message: bytes, timeout: float) -> list[bytes | None]:
        """Start a round. The chief gets all messages, with None for those that did not come."""

    @abstractmethod
    def down(self, answer: bytes, timeout: float) -> bytes | None:
        """End the round with the chief's answer, or None if that did not come."""

    def part(self, word: str = "bye", seconds: float = _PARTING_SECONDS) -> None:
        """Keep the chief, whose process may carry the messages, until all have said `word`."""

    def branch(self) -> "Transport | None":
        """A second transport, for another thread, if there can be one."""
        return None


class KeyValueTransport(Transport):
    """Messages as keys in the store that a framework runs for its workers."""

    def __init__(self, store: "KeyValueStore", prefix: str = "kerchive") -> None:
        self.store = store
        self.rank, self.size = store.rank, store.size
        self._prefix = prefix
        self._round = 0
        # The keys of the chief's last answer, which can go once the next round shows it was read.
        self._answered: list[str] = []

    def _put(self, name: str, message: bytes) -> list[str]:
        keys: list[str] = []
        for start in range(0, len(message) or 1, PIECE_BYTES):
            keys.append(f"{self._prefix}-{self._round}-{name}-{len(keys)}")
            more = b"+" if start + PIECE_BYTES < len(message) else b"."
            self.store.put(keys[-1], more + message[start : start + PIECE_BYTES])
        return keys

    def _get(self, name: str, deadline: float, *, consume: bool) -> bytes | None:
        pieces: list[bytes] = []
        while True:
            key = f"{self._prefix}-{self._round}-{name}-{len(pieces)}"
            while (piece := self.store.get(key)) is None:
                if time.monotonic() > deadline:
                    return None
            if consume:
                self.store.delete(key)
            pieces.append(piece[1:])
            if piece.startswith(b"."):
                return b"".join(pieces)

    def _collect(self, name: str, timeout: float) -> list[bytes | None]:
        deadline = time.monotonic() + timeout
        found = [self._get(f"{name}{n}", deadline, consume=True) for n in range(1, self.size)]
        while self._answered and None not in found:
            self.store.delete(self._answered.pop())
        return found

    def up(self, message: bytes, timeout: float) -> list[bytes | None]:
        self._round += 1
        if self.rank:
            self._put(f"up{self.rank}", message)
            return []
        return [message, *self._collect("up", timeout)]

    def down(self, answer: bytes, timeout: float) -> bytes | None:
        if self.rank:
            return self._get("down", time.monotonic() + timeout, consume=False)
        self._answered = self._put("down", answer)
        return answer

    def part(self, word: str = "bye", seconds: float = _PARTING_SECONDS) -> None:
        # The outcome is known by now, so a worker that has gone changes nothing.
        with contextlib.suppress(Exception):
            if self.rank:
                self._put(f"{word}{self.rank}", b"")
            else:
                self._collect(word, seconds)

    def branch(self) -> "KeyValueTransport":
        return KeyValueTransport(self.store, f"{self._prefix}-{self._round}b")


class AllGatherTransport(Transport):
    """Messages through the `all_gather` of a user's `Cluster`, which gets a timeout here."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.rank, self.size = cluster.rank, cluster.size
        self._is_stuck = False

    def _gather(self, message: bytes, timeout: float) -> list[bytes | None]:
        if not self._is_stuck:
            try:
                return list(map(bytes, TimedCalls(timeout).run(self._cluster.all_gather, message)))
            except NoAnswer:
                self._is_stuck = True
        return [message if rank == self.rank else None for rank in range(self.size)]

    def up(self, message: bytes, timeout: float) -> list[bytes | None]:
        return self._gather(message, timeout)

    def down(self, answer: bytes, timeout: float) -> bytes | None:
        return self._gather(answer, timeout)[0]
