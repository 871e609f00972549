"""The guard around each public call that all workers make together."""

import contextlib
from collections.abc import Iterator

from kerchive import busy
from kerchive.distributed.group import WorkerGroup
from kerchive.frameworks import interruptions
from kerchive.frameworks.backends.base import gathering


@contextlib.contextmanager
def on_all_workers(workers: WorkerGroup, what: str) -> Iterator[None]:
    """Run a save, a load or a restore, which fails on all workers if it fails on one.

    Tensors that span the workers may be gathered inside it. `what` completes "set out to ...".
    """
    # Before any message to the workers, as the interrupted call may be in the middle of a round.
    if interruptions.has_interrupted(busy.is_flagged):
        raise interruptions.refusal(
            f"A signal's handler that set out to {what} has interrupted another call of kerchive"
        )
    interruptions.require_threads()
    with busy.flag(), workers.together(what), gathering(workers.size > 1):
        yield
