"""The arguments of a Checkpoint, once they have been checked."""

import dataclasses
import numbers
import os
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, Literal, Self

from kerchive import locations
from kerchive.distributed import ClusterChoice
from kerchive.runs.direction import Mode
from kerchive.training.manager import RunManager
from kerchive.training.schedule import Schedule

OnChange = Literal["error", "warn", "new"]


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
    on_change: OnChange | None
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
    # False where a restart begins with another model, whose seed and weights then say nothing.
    compares_start: bool = True

    @property
    def identity(self) -> str:
        """A name of the run that is the same however its URL is spelled."""
        return f"{self.run.folder.canonical_name()} {self.run.template.text}"

    @property
    def source(self) -> str:
        """`resume_from=` as a text."""
        if isinstance(self.resume_from, numbers.Integral):
            return f"step {self.resume_from}"
        return "" if self.resume_from is None else locations.label(self.resume_from)

    def in_folder(self, url: Any) -> Self:
        return dataclasses.replace(self, run=self.make_run(url))

    def below(self, subfolder: str) -> Self:
        """The settings of a run whose checkpoints and best file lie in a folder below this one."""
        if not subfolder:
            return self
        folder = self.run.folder.below(subfolder)
        best = self.best and folder.below(os.path.basename(locations.label(self.best))).url
        return dataclasses.replace(self.in_folder(folder.url), best=best)

    def for_trial(self, subfolder: str) -> Self:
        """The settings of one `fit` of a search."""
        # A trial starts from the random state that the trials before it have left.
        return dataclasses.replace(self.below(subfolder), saves_at_start=True, compares_start=False)
