"""Write a run's checkpoints, and find the one that training goes on from."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from kerchive import background, frameworks
from kerchive.display import printable
from kerchive.distributed import WorkerGroup
from kerchive.errors import NotFoundError, UsageError
from kerchive.formats.base import ModelFile
from kerchive.frameworks.metrics import LiveMetrics
from kerchive.reports import SaveReport
from kerchive.runs import direction, newest
from kerchive.runs.catalogue import Catalogue, whole_number
from kerchive.runs.commit import Commit, WentBack
from kerchive.runs.direction import Direction
from kerchive.saving.pipeline import publish
from kerchive.saving.request import SaveRequest
from kerchive.saving.target import SaveTarget
from kerchive.snapshot import Snapshot
from kerchive.snapshot.manifest import CheckpointInfo
from kerchive.stores import download

Result = TypeVar("Result")


class RunManager(Catalogue):
    """A run that is saved to and resumed: what lies behind `Run` and `Checkpoint`."""

    def mark(
        self, step: int, epoch: int | None, metrics: Mapping[str, Any], live: LiveMetrics
    ) -> CheckpointInfo:
        """The metadata of a checkpoint that is saved now."""
        if not isinstance(metrics, Mapping):
            raise UsageError('metrics= takes a dict of numbers, such as {"val_loss": 0.3}.')
        numbers: dict[str, Any] = {}
        for name, value in metrics.items():
            if not isinstance(name, str) or (number := as_number(value)) is None:
                raise UsageError(f"The metric {printable(repr(name))} is not a named number.")
            numbers[name] = number if math.isfinite(number) else repr(number)
        epoch = None if epoch is None else whole_number("epoch", epoch)
        mark = CheckpointInfo(
            whole_number("step", step), time.time(), self.template.text, epoch, numbers
        )
        mark.best_by = self.best_by(live)
        mark.directions = {n: found for n in numbers if (found := direction.asked(n, live))}
        return mark

    def best_by(self, live: LiveMetrics) -> tuple[str, Direction] | None:
        """The metric by which the run keeps its best, and its direction. It raises if in doubt."""
        if self.keep is None or not self.keep.best:
            return None
        return self.keep.monitor, direction.of_live(self.keep.monitor, self.keep.mode, live)

    def publish(
        self,
        request: SaveRequest,
        *,
        in_background: bool,
        durable: bool = True,
        prunes: bool = True,
        after: Callable[[], None] = lambda: None,
        check_owner: Callable[[], None] | None = None,
        on_failure: Callable[[BaseException], None] | None = None,
        is_final: bool = False,
    ) -> background.Write[SaveReport]:
        """Write a checkpoint, and then prune. `Commit` explains the later arguments."""
        mark = request.mark
        assert mark is not None
        name = self.template.name(mark.step, mark.epoch, mark.numbers())
        keep = self.keep if prunes and self.template.fields else None
        if keep is not None and keep.best and mark.best_by is not None:
            keep = dataclasses.replace(keep, mode=mark.best_by[1])
        commit = Commit(
            self.directory,
            name,
            mark,
            keep=keep,
            damaged=self._damaged,
            is_sole_writer=check_owner is not None,
            is_final=is_final,
        )

        def prepare(snapshot: Snapshot) -> None:
            # Only now, once the write before this one has ended.
            commit.prepare(snapshot, self._went_back)

        def check() -> None:
            if check_owner is not None:
                check_owner()
            if self._bases is not None:
                self._bases.require(mark.bases)

        def finish() -> None:
            self._went_back = None
            self._damaged.discard(name)
            after()
            commit.finish()

        target = SaveTarget(
            f"step {mark.step} of {self.folder.name}",
            lambda: self.directory.file(name),
            durable=durable,
            before=prepare,
            before_commit=check,
            after=finish,
            on_failure=on_failure,
            bases=self._bases,
        )
        return publish(self.workers(), request, target, self.writer, in_background=in_background)

    def keep_end_of_phase(self, number: int) -> None:
        """Copy a run's one file, which the next phase will replace, for a restart to replay."""
        if number and (name := self.template.name_of_phase(number)):
            own = self.template.name(0, None, {})
            if (mark := self.directory.marks.get(own)) and mark.phase.number == number:
                download.duplicate(self.directory.file(own), self.directory.file(name))

    def go_back(self, step: int, *, is_certain: bool) -> None:
        """Have the next checkpoint abandon those after `step`. See `WentBack`."""
        self._went_back = WentBack(step, is_certain)

    def stay(self) -> None:
        """Take back a `go_back` that no checkpoint has recorded yet."""
        self._went_back = None

    def resume(
        self,
        workers: WorkerGroup,
        action: Callable[[ModelFile], Result],
        may_start_afresh: Callable[[], bool] = lambda: False,
    ) -> newest.Found[Result] | None:
        """Run `action` on the checkpoint that training should go on from."""
        self.writer.settle()
        found = newest.use_newest(
            workers, self.directory, action, to_train=True, may_start_afresh=may_start_afresh
        )
        self._damaged.update(found.damaged if found else ())
        return found

    def resume_at(
        self, workers: WorkerGroup, step: int, action: Callable[[ModelFile], Result]
    ) -> newest.Found[Result]:
        """Run `action` on the checkpoint of `step`, which may be an abandoned one."""

        def name_of_step() -> str | None:
            if set(self.template.fields) == {"step"}:
                return self.template.name(step, None, {})
            return next(reversed(self._names_at(step)), None)

        def if_of_step(file: ModelFile) -> Result:
            if file.manifest.mark is None or file.manifest.mark.step != step:
                raise NotFoundError(f"{file.name} is not the checkpoint of step {step}.")
            return action(file)

        self.writer.settle()
        if (name := workers.from_chief(name_of_step)) is not None:
            with contextlib.suppress(NotFoundError):
                result = newest.use_checkpoint(workers, self.directory, name, if_of_step)
                return newest.Found(result, name, {}, {})
        steps = printable(", ".join(str(saved.step) for saved in self.list()) or "none")
        raise NotFoundError(f"{self.folder.name} has no step {step}. Its steps: {steps}.")


def as_number(value: Any) -> float | None:
    """A metric's value as a float. None if it is not one number."""
    found = frameworks.as_numpy(value)
    if isinstance(found, str | bytes) or getattr(found, "size", 1) != 1:
        return None
    try:
        return float(found.item() if hasattr(found, "item") else found)
    except (TypeError, ValueError):
        return None
