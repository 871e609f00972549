"""The arguments of a Checkpoint, once they have been checked."""

import dataclasses
import os
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, Literal, Self

from kerchive import locations
from kerchive.distributed import ClusterChoice
from kerchive.runs.direction import Mode
from kerchive.training.manager import RunManager
from kerchive.training.schedule import Schedule


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointSettings:
    """The arguments of `Checkpoint`, which explains each."""

    run: RunManager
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
    cluster: ClusterChoice
    # Makes a run like `run`, at another URL.
    make_run: Callable[[Any], RunManager]
    best: Any
    monitor: str
    mode: Mode
    # For a run whose folder does not last: the files beside `best` that say which best files are
    # the run's, this worker's first.
    best_records: tuple[str, ...] = ()
    # Whether a new run begins with a checkpoint, before its first step.
    saves_at_start: bool = False

    def in_folder(self, url: Any) -> Self:
        return dataclasses.replace(self, run=self.make_run(url))

    def for_trial(self, subfolder: str) -> Self:
        """The settings of one `fit` of a search, whose run and best file lie in a subfolder."""
        folder = _child(self.run.folder.url, subfolder)
        best = self.best and _child(folder, os.path.basename(locations.label(self.best)))
        # A trial starts from the random state that the trials before it have left.
        return dataclasses.replace(self.in_folder(folder), best=best, saves_at_start=True)


def _child(url: Any, name: str) -> Any:
    if hasattr(url, "joinpath"):
        return url.joinpath(name)
    text = os.fsdecode(url)
    path, mark, query = text.partition("?") if "://" in text else (text, "", "")
    return f"{path.rstrip('/')}/{name}{mark}{query}"
