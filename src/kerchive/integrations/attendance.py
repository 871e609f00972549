"""Find out whether all workers make a call, since stock Keras lets one of them save alone."""

import collections
import time

import xxhash

from kerchive.frameworks import kv_store

# How long to wait for the others: at first, and once the last call has been made alone.
_PATIENCE_SECONDS, _SHORT_PATIENCE_SECONDS = 10.0, 1.0
_ALL, _SOME = b"all", b"some"


class _Attendance:
    """This process's count of each call, which tells one meeting from the next."""

    def __init__(self) -> None:
        self._counts = collections.Counter[str]()
        self._patience = _PATIENCE_SECONDS

    def is_made_by_all(self, call: str) -> bool:
        """Whether every worker makes this call about now. All that make it get the same answer."""
        if (store := kv_store.detect()) is None:
            return True
        name = xxhash.xxh3_64_hexdigest(call.encode(errors="replace"))
        self._counts[name] += 1
        try:
            verdict = self._meet(store, f"kerchive-attendance/{name}/{self._counts[name]}")
        except RuntimeError:
            # The store ends with the chief, and a worker may outlive it.
            verdict = _SOME
        self._patience = _PATIENCE_SECONDS if verdict == _ALL else _SHORT_PATIENCE_SECONDS
        return verdict == _ALL

    def _meet(self, store: kv_store.KeyValueStore, key: str) -> bytes:
        store.put(f"{key}/{store.rank}", b"here")
        absent, deadline = list(range(store.size)), time.monotonic() + self._patience
        while absent and time.monotonic() < deadline:
            if store.get(f"{key}/{absent[-1]}") is not None:
                absent.pop()
        # The first verdict holds, so that no worker waits for one that has gone on alone.
        return store.put_if_absent(f"{key}/verdict", _SOME if absent else _ALL)


is_made_by_all = _Attendance().is_made_by_all
