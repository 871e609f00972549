"""The arguments of a Checkpoint, once they have been checked."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, Literal

from kerchive.training.cadence import Cadence
from kerchive.training.run import Run


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`Checkpoint` explains each."""

    run: Run
    cadence: Cadence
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
