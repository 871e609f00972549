"""Find out whether the workers can write a file together, and have them join its upload."""

import contextlib
import time

from kerchive import stores
from kerchive.distributed import WorkerGroup
from kerchive.errors import KerchiveError
from kerchive.saving.target import SaveTarget
from kerchive.stores.base import SharedUpload
from kerchive.stores.timeouts import TimedCalls

_JOIN_SECONDS = 20.0
# A worker that got no answer from a store is not kept waiting for it again for so long.
_PAUSE_SECONDS = 600.0
_silent_until: dict[str, float] = {}


def upload_to(target: SaveTarget) -> SharedUpload | None:
    """A shared upload that has not begun. None if the destination has no such thing."""
    if not isinstance(target.destination, stores.Address):
        return None
    return target.destination.shared(overwrite=target.overwrite, durable=target.durable)


def join(
    workers: WorkerGroup, chiefs: SharedUpload | None, target: SaveTarget
) -> SharedUpload | str:
    """This worker's end of the chief's upload, or else the reason why not all can write to it."""

    def begin() -> str | None:
        assert chiefs is not None
        # The chief meets the same failure when it writes alone, and raises it then.
        with contextlib.suppress(KerchiveError):
            return chiefs.begin()
        return None

    def joined(ticket: str) -> SharedUpload | None:
        if (upload := upload_to(target)) is not None:
            upload.join(ticket, workers.rank)
        return upload

    def verdict(has_joined: list[bool]) -> str:
        assert chiefs is not None
        if not all(has_joined):
            return f"worker {has_joined.index(False)} cannot write to the same store"
        with contextlib.suppress(OSError):
            if chiefs.sees_probes(range(1, workers.size)):
                return ""
        return "the workers do not see what the others write to the store"

    if (ticket := workers.from_chief(begin)) is None:
        return "the store did not begin an upload for all workers"
    own, place = chiefs, target.label.rpartition("://")[2].partition("/")[0]
    started = time.monotonic()
    if not workers.is_chief and started >= _silent_until.get(place, 0):
        patience = min(_JOIN_SECONDS, workers.timeout / 2)
        with contextlib.suppress(KerchiveError, OSError):
            own = TimedCalls(patience).run(joined, ticket)
        if own is None and time.monotonic() - started > 1:
            _silent_until[place] = time.monotonic() + _PAUSE_SECONDS
    reason: str = workers.exchange(own is not None, verdict)
    return reason or own or ""
