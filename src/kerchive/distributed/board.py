"""Notes and turns on a framework's key-value store, for workers that do not wait for each other."""

import collections
import contextlib
import os
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from kerchive.distributed.transports import PIECE_BYTES
from kerchive.errors import CheckpointWarning

if TYPE_CHECKING:
    from kerchive.frameworks.kv_store import KeyValueStore

# The store is one process's memory, so a worker's older notes are taken down.
_KEPT_NOTES = 16
# What a key holds for the moment in which a worker finds out that it has no value.
_PROBE = b"?"


class Note(NamedTuple):
    """What a worker has pinned under a name."""

    # No other note has it.
    id: str
    # What it is about, so that a reader need not fetch the content to tell.
    subject: str
    # The moment at which it was pinned, as `KeyValueStore.collectives` counts them.
    moment: int
    pieces: int

    def keys(self) -> list[str]:
        return [f"kerchive-piece-{self.id}-{number}" for number in range(self.pieces)]


class Board:
    """One worker's access to the notes of all. Each worker has at most one under a name."""

    def __init__(self, store: "KeyValueStore") -> None:
        self.store = store
        self._own: dict[str, Note] = {}
        # How each of this process's claims to a turn begins.
        self._token = f"{store.rank} {os.urandom(8).hex()} ".encode()
        # The subject and the moment of each note that this worker has pinned lately, by name.
        self._history = collections.deque[tuple[str, str, int]](maxlen=1000)

    def pin(self, name: str, subject: str, content: bytes) -> Note:
        """Pin a note, in place of this worker's last one under that name."""
        starts = range(0, len(content), PIECE_BYTES)
        note = Note(os.urandom(8).hex(), subject, self.store.collectives(), len(starts))
        for key, start in zip(note.keys(), starts, strict=True):
            self.store.put(key, content[start : start + PIECE_BYTES])
        if name in self._own:
            self._take_down(name)
        self._set(_key(name, self.store.rank), msgspec.json.encode(note))
        self._own[name] = note
        self._history.append((name, subject, note.moment))
        if len(self._own) > _KEPT_NOTES:
            self._take_down(next(iter(self._own)))
        return note

    def _take_down(self, name: str) -> None:
        for key in (_key(name, self.store.rank), *self._own.pop(name).keys()):
            self.store.delete(key)

    @contextlib.contextmanager
    def turn(self, name: str, timeout: float) -> Iterator[None]:
        """Wait while another worker is in this block under the same name."""
        key, token = _key(name, "turn"), self._token + os.urandom(8).hex().encode()
        last, deadline = b"", 0.0
        while (holder := self.store.put_if_absent(key, token)) != token:
            if holder.split()[0] == token.split()[0] and not holder.startswith(self._token):
                # An earlier process of this rank has died with the turn.
                self.store.delete(key)
            elif holder != last:
                last, deadline = holder, time.monotonic() + timeout
            elif time.monotonic() > deadline:
                warnings.warn(
                    f"Another worker has been writing the same file for {timeout:g} s, and is "
                    "taken for dead. If it is only slow, raise timeout=.",
                    CheckpointWarning,
                    stacklevel=1,
                )
                self.store.delete(key)
            time.sleep(0.01)
        try:
            yield
        finally:
            # The store ends with its process, and then nobody waits.
            with contextlib.suppress(Exception):
                self.store.delete(key)

    def fellows(self, name: str) -> dict[int, tuple[Note, bytes]]:
        """The other workers' notes that go with this one's, by rank. It needs the turn.

        Such a note has the same subject, and did not go with one from before the last collective.
        """
        own, found = self._own[name], {}
        for rank in set(range(self.store.size)) - {self.store.rank}:
            if (raw := self._peek(_key(name, rank))) is None:
                continue
            note = msgspec.json.decode(raw, type=Note)
            is_spent = (name, note.subject, note.moment) in self._history
            if note.subject != own.subject or (is_spent and note.moment != own.moment):
                continue
            pieces = list(map(self.store.get, note.keys()))
            # If one is gone, that worker is pinning a newer note, and will have a turn after this.
            if None not in pieces:
                found[rank] = note, b"".join(filter(None, pieces))
        return found

    def leave(self, name: str, message: bytes) -> None:
        """Leave a message for the workers that have the turn later."""
        self.store.delete(key := _key(name, "message"))
        self.store.put(key, message)

    def message(self, name: str) -> bytes | None:
        """The last message that was left. It needs the turn."""
        return self._peek(_key(name, "message"))

    def _set(self, key: str, value: bytes) -> None:
        while (found := self.store.put_if_absent(key, value)) != value:
            if found != _PROBE:
                # An earlier process of this rank has left it.
                self.store.delete(key)

    def _peek(self, key: str) -> bytes | None:
        """A key's value, at once. Not every store can say that there is none without a wait."""
        if (found := self.store.put_if_absent(key, _PROBE)) != _PROBE:
            return found
        self.store.delete(key)
        return None


def _key(name: str, part: int | str) -> str:
    return f"kerchive-board-{name}-{part}"
