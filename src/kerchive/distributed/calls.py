"""The guard around each public call that all workers make together."""

import contextlib
from collections.abc import Iterator
from types import FrameType

from kerchive.distributed.group import WorkerGroup
from kerchive.frameworks import interruptions
from kerchive.frameworks.backends.base import gathering

_WORKING_PACKAGES = tuple(
    f"kerchive.{name}."
    for name in (
        *("architecture", "distributed", "formats", "legacy", "loading"),
        *("runs", "saving", "state", "stores", "tools"),
    )
)
# It waits for a write in the background, and leaves all other work to the packages above.
_WAITING_MODULES = ("kerchive.runs.catalogue",)


@contextlib.contextmanager
def on_all_workers(workers: WorkerGroup, what: str) -> Iterator[None]:
    """Run a save, a load or a restore, which fails on all workers if it fails on one.

    Tensors that span the workers may be gathered inside it. `what` completes "set out to ...".
    """
    # Before a word to the other workers, as the interrupted call may be in the middle of a round.
    if interruptions.has_interrupted(_is_at_work):
        raise interruptions.refusal(
            f"A signal's handler that set out to {what} has interrupted another call of kerchive"
        )
    interruptions.require_threads()
    with workers.together(what), gathering(workers.size > 1):
        yield


def _is_at_work(frame: FrameType) -> bool:
    """Whether a frame is part of a save, a load or a read. A bare wait for a write is not."""
    module = interruptions.module_of(frame)
    return module.startswith(_WORKING_PACKAGES) and module not in _WAITING_MODULES
