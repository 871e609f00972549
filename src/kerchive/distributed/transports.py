"""How messages travel: in rounds, up from every worker to the chief, and then down again."""

import contextlib
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from kerchive.stores.timeouts import NoAnswer, TimedCalls

if TYPE_CHECKING:
    from kerchive.frameworks.kv_store import KeyValueStore

# PyTorch's store refuses values of more than 8 MB.
PIECE_BYTES = 3 << 20
_PARTING_SECONDS = 10.0
_PREFIX = "kerchive"


@runtime_checkable
class Cluster(Protocol):
    """An engine that kerchive does not detect. Rank 0 is the chief.

    kerchive calls `all_gather` from a helper thread, one call at a time, so that it can time out.
    Such a cluster has one channel, so `save_async` blocks until its write is done.

    Examples:
        With mpi4py, `rank` and `size` would be those of `MPI.COMM_WORLD`, and `all_gather` would
        return `MPI.COMM_WORLD.allgather(message)`.

        >>> class OneWorker:
        ...     rank, size = 0, 1
        ...
        ...     def all_gather(self, message):
        ...         return [message]
        >>> kerchive.save(model, "model.h5", cluster=OneWorker()).writers
        1
    """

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

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Hold the rounds of one call that all workers make. One within another is part of that."""
        yield

    def give_up(self, message: bytes) -> None:
        """Leave a failure for a chief that did not answer, and may yet come."""

    def skip_call(self) -> bool:
        """Pass over the other workers' call. False if this one has already taken part in it."""
        return False

    def note_miss(self) -> int:
        """Note that others have not come to this call. Returns the count of collectives so far."""
        return 0

    def has_trained_with(self, rank: int, missed_at: int, timeout: float) -> bool:
        """Whether this worker has run collectives with `rank`, since that one noted a miss."""
        return False

    def part(self, word: str = "bye", seconds: float = _PARTING_SECONDS) -> None:
        """Keep the process that carries the messages until all have said `word`."""

    def branch(self) -> "Transport | None":
        """A second transport, for another thread, if there can be one."""
        return None


class _Session:
    """A name for the keys of this start of the job, which the chief makes up and tells the others.

    The store may outlive the workers, as torchrun's does, and still hold their last messages. So a
    worker asks under a random name, and only an answer to that name can be of this start.
    """

    def __init__(self, store: "KeyValueStore", prefix: str) -> None:
        self._store, self._prefix = store, prefix
        self._own = os.urandom(8).hex()
        self.name = "" if store.rank else self._own
        self._has_asked = False
        # On the chief: the name that it last answered, for each worker that has not used it yet.
        self._answered = dict.fromkeys(range(1, store.size), b"")

    def _question(self, rank: int) -> str:
        return f"{self._prefix}-hello-{rank}"

    def join(self, deadline: float) -> bool:
        """Find out the name. False if the chief has not told it in time."""
        if not (self.name or self._has_asked):
            self._store.delete(self._question(self._store.rank))
            self._store.put(self._question(self._store.rank), self._own.encode())
            self._has_asked = True
        while not self.name:
            if answer := self._store.get(key := f"{self._prefix}-welcome-{self._own}"):
                self.name = answer.decode()
                self._store.delete(key)
            elif time.monotonic() > deadline:
                return False
        return True

    def welcome(self, rank: int) -> None:
        """On the chief: answer a worker's question, if it has asked a new one."""
        if rank not in self._answered:
            return
        asked = self._store.get(self._question(rank))
        if asked and asked != self._answered[rank]:
            self._store.put(f"{self._prefix}-welcome-{asked.decode()}", self.name.encode())
            self._answered[rank] = asked

    def has_joined(self, rank: int) -> None:
        """On the chief: note that a worker has used the name."""
        if self._answered.pop(rank, None) is not None:
            self._store.delete(self._question(rank))


class KeyValueTransport(Transport):
    """Messages as keys in the store that a framework runs for its workers.

    A key has the numbers of its call and of its round in that. So however many rounds a call has
    had on each worker when it fails, all begin the next call in step.
    """

    def __init__(self, store: "KeyValueStore", prefix: str = _PREFIX) -> None:
        self.store = store
        self.rank, self.size = store.rank, store.size
        self._prefix, self._session = prefix, _Session(store, prefix)
        self._calls = self._depth = self._round = 0
        # The keys of the chief's answers, which can go once a later round shows they were read.
        self._answered: list[str] = []
        # What this worker has to leave for the calls that it gave up before it knew the session.
        self._unsent: dict[int, bytes] = {}
        # The counts of collectives at which others did not come, since all were last in step.
        self._misses: set[int] = set()

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        if not self._depth:
            self._next_call()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _next_call(self) -> None:
        self._calls, self._round = self._calls + 1, 0

    def skip_call(self) -> bool:
        if is_first_round := self._round == 1:
            self._next_call()
        return is_first_round

    def _collectives(self) -> int:
        # Training goes on beside a branch, so its counts would differ by chance.
        return self.store.collectives() if self._prefix == _PREFIX else 0

    def _progress_key(self, rank: int, missed_at: int) -> str:
        return (
            f"{self._prefix}-{self._session.name}-{rank}-from-{missed_at}-to-{self._collectives()}"
        )

    def note_miss(self) -> int:
        self._misses.add(count := self._collectives())
        return count

    def _tell_progress(self) -> None:
        if self._round > 1:
            self._misses.clear()
        for missed_at in self._misses - {self._collectives()}:
            self.store.put_if_absent(self._progress_key(self.rank, missed_at), b".")

    def has_trained_with(self, rank: int, missed_at: int, timeout: float) -> bool:
        if self._collectives() <= missed_at:
            return False
        # A higher count proves nothing, as sends and receives count too and differ by worker.
        # So the other worker must say that its own count has since risen to the same number.
        deadline = time.monotonic() + timeout
        while self.store.get(self._progress_key(rank, missed_at)) is None:
            if time.monotonic() > deadline:
                return False
        return True

    def _key(self, name: str, piece: int = 0, at: tuple[int, int] | None = None) -> str:
        call, round = at or (self._calls, self._round)
        return f"{self._prefix}-{self._session.name}-{call}-{round}-{name}-{piece}"

    def _put(self, name: str, message: bytes) -> list[str]:
        keys: list[str] = []
        for start in range(0, len(message) or 1, PIECE_BYTES):
            keys.append(self._key(name, len(keys)))
            more = b"+" if start + PIECE_BYTES < len(message) else b"."
            self.store.put(keys[-1], more + message[start : start + PIECE_BYTES])
        return keys

    def _get(self, name: str, deadline: float, *, consume: bool) -> bytes | None:
        """A message, or None if it has not begun after a short wait, or is not whole in time."""
        pieces: list[bytes] = []
        while True:
            key = self._key(name, len(pieces))
            while (piece := self.store.get(key)) is None:
                if not pieces or time.monotonic() > deadline:
                    return None
            if consume:
                self.store.delete(key)
            pieces.append(piece[1:])
            if piece.startswith(b"."):
                return b"".join(pieces)

    def _collect(self, name: str, timeout: float) -> list[bytes | None]:
        deadline = time.monotonic() + timeout
        found: dict[int, bytes | None] = dict.fromkeys(range(1, self.size))
        while waiting := [rank for rank, message in found.items() if message is None]:
            for rank in waiting:
                self._session.welcome(rank)
            for rank in waiting:
                found[rank] = self._get(f"{name}{rank}", deadline, consume=True)
                if found[rank] is not None:
                    self._session.has_joined(rank)
            if time.monotonic() > deadline:
                break
        while self._answered and None not in found.values():
            self.store.delete(self._answered.pop())
        return list(found.values())

    def up(self, message: bytes, timeout: float) -> list[bytes | None]:
        self._round += 1
        if not self.rank:
            self._tell_progress()
            return [message, *self._collect("up", timeout)]
        if self._session.join(time.monotonic() + timeout):
            self._tell_progress()
            while self._unsent:
                call, failure = self._unsent.popitem()
                self.store.put(self._key(f"up{self.rank}", at=(call, 1)), b"." + failure)
            self._put(f"up{self.rank}", message)
        return []

    def down(self, answer: bytes, timeout: float) -> bytes | None:
        if not self.rank:
            self._answered += self._put("down", answer)
            return answer
        return self._from_chief("down", timeout, consume=False)

    def _from_chief(self, name: str, timeout: float, *, consume: bool) -> bytes | None:
        deadline = time.monotonic() + timeout
        while self._session.name and time.monotonic() < deadline:
            if (found := self._get(name, deadline, consume=consume)) is not None:
                return found
        return None

    def give_up(self, message: bytes) -> None:
        if not self._session.name:
            self._unsent[self._calls] = message
            return
        # In place of this round's message, and of the next one's, as the chief may have read this.
        with contextlib.suppress(Exception):
            self.store.delete(self._key(f"up{self.rank}"))
            for _ in range(2):
                self._put(f"up{self.rank}", message)
                self._round += 1

    def part(self, word: str = "bye", seconds: float = _PARTING_SECONDS) -> None:
        # The outcome is known by now, so a worker that has gone changes nothing.
        with contextlib.suppress(Exception):
            if not self.rank:
                self._collect(word, seconds)
                if not self.store.is_host:
                    self._put(f"{word}0", b"")
            elif self._session.name:
                self._put(f"{word}{self.rank}", b"")
                if self.store.is_host:
                    self._from_chief(f"{word}0", seconds, consume=True)

    def branch(self) -> "KeyValueTransport":
        return KeyValueTransport(self.store, self._key("branch"))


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
