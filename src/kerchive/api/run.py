"""A folder of checkpoints, to save to and to restore from."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from concurrent.futures import Future
from typing import Any, TypeVar

from kerchive import frameworks
from kerchive.api.restore import restorer
from kerchive.display import printable
from kerchive.distributed import WorkerGroup, calls
from kerchive.errors import NotFoundError, UsageError
from kerchive.formats.base import ModelFile
from kerchive.reports import RestoreReport, SaveReport
from kerchive.runs import newest
from kerchive.runs.catalogue import Catalogue, whole_number
from kerchive.runs.commit import Commit, WentBack
from kerchive.saving import background
from kerchive.saving.pipeline import publish
from kerchive.saving.request import SaveRequest
from kerchive.saving.target import SaveTarget
from kerchive.snapshot import Snapshot
from kerchive.snapshot.manifest import CheckpointInfo

Result = TypeVar("Result")


class Run(Catalogue):
    """The checkpoints of one training run, in a folder on any store.

    Args:
        url: The folder's path or URL. It is made by the first save.
        keep: Which checkpoints stay after each save. None keeps all.
        filename: A template with `{step}`, `{epoch}` and any metric, or one fixed name.
        incremental: Store a tensor that does not change once, in a file that checkpoints share.
        storage_options: Options for the driver of a URL's store.
        cluster: As for `save`. On several workers, all call each method.
        timeout: Seconds to wait for another worker.
    """

    def save(
        self,
        step: int,
        obj: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        epoch: int | None = None,
        state: Mapping[str, Any] | None = None,
        metadata: Any = None,
        code: bool = False,
        architecture: bool = True,
        background: bool = False,
        durable: bool = True,
    ) -> SaveReport | Future[SaveReport]:
        """Save a checkpoint, and then prune. With `background`, return a future, as `save_async`.

        `metrics` are numbers by name. The other arguments are those of `kerchive.save`.
        """
        mark = self.mark(step, epoch, metrics or {})
        request = SaveRequest(obj, state, metadata, code, architecture, mark)
        write = self.publish(request, in_background=background, durable=durable)
        return write if background else write.result()

    def mark(self, step: int, epoch: int | None, metrics: Mapping[str, Any]) -> CheckpointInfo:
        """What a checkpoint that is saved now records of itself."""
        if not isinstance(metrics, Mapping):
            raise UsageError('metrics= takes a dict of numbers, such as {"val_loss": 0.3}.')
        numbers: dict[str, Any] = {}
        for name, value in metrics.items():
            if not isinstance(name, str) or (number := as_number(value)) is None:
                raise UsageError(f"The metric {printable(repr(name))} is not a named number.")
            numbers[name] = number if math.isfinite(number) else repr(number)
        epoch = None if epoch is None else whole_number("epoch", epoch)
        best_by = (self.keep.monitor, self.keep.mode) if self.keep and self.keep.best else None
        return CheckpointInfo(
            whole_number("step", step), time.time(), self.template.text, epoch, numbers, best_by
        )

    def publish(
        self,
        cargo: SaveRequest,
        *,
        in_background: bool,
        durable: bool = True,
        prunes: bool = True,
        after: Callable[[], None] = lambda: None,
        check_owner: Callable[[], None] | None = None,
        on_failure: Callable[[BaseException], None] | None = None,
        is_final: bool = False,
    ) -> background.Write[SaveReport]:
        """The part of `save` that `Checkpoint` shares. `Commit` explains the later arguments."""
        mark = cargo.mark
        assert mark is not None
        name = self.template.name(mark.step, mark.epoch, mark.numbers())
        commit = Commit(
            self.directory,
            name,
            mark,
            keep=self.keep if prunes and self.template.fields else None,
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
        return publish(self.team(), cargo, target, self.writer, in_background=in_background)

    def wait(self) -> None:
        """Wait for this run's save in the background, and raise its failure."""
        self.writer.finish()

    def restore(
        self,
        obj: Any,
        step: int | None = None,
        *,
        state: MutableMapping[str, Any] | None = None,
        only: str | Iterable[str] | None = None,
        rename: Mapping[str, str] | None = None,
        strict: bool = True,
        cast: bool = False,
    ) -> RestoreReport | None:
        """Restore the latest checkpoint, or that of `step`. None if the run has not begun.

        The latest is the newest that is whole and finite. If the next save then lies before the
        run's newest step, the run has gone back, and abandons the checkpoints after this one.

        The report has the `step`. The other arguments are those of `kerchive.restore`.
        """
        workers = self.team()
        with calls.on_all_workers(workers, f"restore from {self.folder.name}"):
            action = restorer(
                workers, obj, state=state, only=only, rename=rename, strict=strict, cast=cast
            )
            if step is None:
                found = self.resume(workers, action)
            else:
                found = self.resume_at(workers, whole_number("step", step), action)
        if found is None:
            return None
        self._went_back = None
        if step is not None or found.diverged:
            self.go_back(found.result.step or 0, is_certain=bool(found.diverged))
        return found.result

    def go_back(self, step: int, *, is_certain: bool) -> None:
        """Have the next checkpoint abandon those after `step`. See `WentBack`."""
        self._went_back = WentBack(step, is_certain)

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
        steps = printable(", ".join(map(str, self.steps())) or "none")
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
