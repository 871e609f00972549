"""The first release did not record whether a checkpoint's weights are finite."""

from collections.abc import Callable, Mapping

from kerchive.snapshot.manifest import CheckpointInfo


def fill_in(newest_first: Mapping[str, CheckpointInfo], read: Callable[[str], str | None]) -> None:
    """Find out for older checkpoints, up to the newest that is finite.

    `read` takes a file's name, and gives its `non_finite`, or None if it cannot be read.
    """
    for name, checkpoint in newest_first.items():
        if checkpoint.non_finite is None:
            checkpoint.non_finite = read(name)
        if checkpoint.non_finite == "":
            return
