"""The arguments of a Checkpoint, once they have been checked."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, Literal

from kerchive.api.run import Run
from kerchive.training.schedule import Schedule


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings:
    """The arguments of `Checkpoint`, which explains each."""

    run: Run
    schedule: Schedule
    state: MutableMapping[str, Any]
    metadata: Any
    code: bool
    architecture: bool
    background: bool
    resume: bool
    verbose: bool
    resume_from: Any
    rename: Mapping[str, str]
    on_change: Literal["warn", "error"]
    max_failures: int
    signals: tuple[int, ...]
