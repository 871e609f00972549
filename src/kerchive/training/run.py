"""A folder of checkpoints, to save to and to restore from."""

import builtins
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from typing import Any

from kerchive.distributed import TIMEOUT_SECONDS, ClusterChoice, calls
from kerchive.frameworks.metrics import LiveMetrics
from kerchive.loading.restore import restorer
from kerchive.reports import RestoreReport, Saved, SaveReport
from kerchive.runs import naming
from kerchive.runs.catalogue import DEFAULT_KEEP, whole_number
from kerchive.runs.direction import Mode
from kerchive.runs.keep import Keep
from kerchive.saving.request import SaveRequest
from kerchive.training.manager import RunManager


class Run:
    """The checkpoints of one training run, in a folder on any store.

    Args:
        url: The folder's path or URL. It is made by the first save.
        keep: Which checkpoints stay after each save. None keeps all.
        filename: A template with `{step}`, `{epoch}` and any metric, or one fixed name.
        incremental: Store a tensor that does not change once, in a file that checkpoints share.
        storage_options: Options for the driver of a URL's store.
        cluster: As for `save`. On several workers, all call each method.
        timeout: Seconds to wait for another worker.

    Examples:
        >>> run = kerchive.Run("runs/loop", keep=kerchive.Keep(last=2))
        >>> for step in (1, 2, 3):
        ...     report = run.save(step, model, metrics={"loss": model.train_on_batch(x, y)})
        >>> run.steps()
        [2, 3]
        >>> run.restore(model).step
        3

    Sharing a folder:
        - Several `Run` objects may save to one folder, and readers are safe beside a trainer.
        - Pruning follows the commit, and removes only files whose header shows them to be this
          run's. `delete` and `clear` refuse a checkpoint that another file needs as its base.
        - Each run has one background write in flight, with its own copy of the state. Any call that
          names its folder waits for that write. Only its own next save or `wait` raises a failure.
          Objects with the same folder, `filename` and `storage_options` are one run.
        - If a command or an fsspec driver finds the folder empty, and the parent folder does not
          confirm that, kerchive writes a hidden byte there to check that listing works.

    Incremental runs:
        - Frozen tensors go into a base at the first save. Others follow once they are the same in
          two saves in a row.
        - A save looks for its tensors in the last checkpoint's bases, and in the three oldest and
          the three newest bases.
        - A base is deleted after the last file that needs it. When less than 25% of a base is still
          needed, those tensors are written again, so that it can go.
        - A background save lists the folder and hashes all tensors before training goes on, and
          copies those that changed.
    """

    def __init__(
        self,
        url: Any,
        *,
        keep: Keep | None = DEFAULT_KEEP,
        filename: str = naming.DEFAULT,
        incremental: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        cluster: ClusterChoice = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        self._manager = RunManager(
            url,
            keep=keep,
            filename=filename,
            incremental=incremental,
            storage_options=storage_options,
            cluster=cluster,
            timeout=timeout,
        )

    def __repr__(self) -> str:
        return f"<Run {self._manager.folder.name}>"

    def _repr_html_(self) -> str:
        return self._manager.as_html()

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
        live = LiveMetrics(obj, state.values() if isinstance(state, Mapping) else ())
        mark = self._manager.mark(step, epoch, metrics or {}, live)
        request = SaveRequest(obj, state, metadata, code, architecture, mark)
        write = self._manager.publish(request, in_background=background, durable=durable)
        return write if background else write.result()

    def wait(self) -> None:
        """Wait for this run's save in the background, and raise its failure."""
        self._manager.writer.finish()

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
        run = self._manager
        workers = run.workers()
        with calls.on_all_workers(workers, f"restore from {run.folder.name}"):
            action = restorer(
                workers,
                obj,
                state=state,
                only=only,
                rename=rename,
                strict=strict,
                cast=cast,
                generators=only is None,
            )
            if step is None:
                found = run.resume(workers, action)
            else:
                found = run.resume_at(workers, whole_number("step", step), action)
        if found is None:
            return None
        if step is not None or found.diverged:
            run.go_back(found.result.step or 0, is_certain=bool(found.diverged))
        else:
            run.stay()
        return found.result

    def list(self, *, abandoned: bool = False) -> list[Saved]:
        """The checkpoints, oldest first. It reads their headers, and warns of any it cannot.

        With `abandoned`, it also gives those of the branches that the run has gone back from.
        """
        return self._manager.list(abandoned=abandoned)

    def __iter__(self) -> Iterator[Saved]:
        return iter(self.list())

    def steps(self) -> builtins.list[int]:
        """The steps of the checkpoints, oldest first."""
        return [saved.step for saved in self._manager.list()]

    def latest(self) -> Saved | None:
        """The newest whole and finite checkpoint, which it reads to find out. None if none is."""
        return self._manager.latest()

    def best(self, monitor: str | None = None, mode: Mode | None = None) -> Saved | None:
        """The best checkpoint that is whole, by `keep`'s metric unless another is named.

        It warns if a better epoch was not kept. On a folder of runs, it gives the best of them all.
        """
        return self._manager.best(monitor, mode)

    def history(self) -> dict[str, builtins.list[float]]:
        """Each metric's value after each epoch, as in Keras's `History.history`, over all phases.

        A loop of your own has no epochs, and gives the metrics of the kept checkpoints.
        """
        return self._manager.history()

    def runs(self, monitor: str | None = None, mode: Mode | None = None) -> "dict[str, Run]":
        """The runs in and below the folder by their paths, the best first, as `ls` ranks them.

        A run in the folder itself has the path ".".
        """
        ranked = self._manager.ranked_runs(monitor, mode)
        return {name: public_run(manager) for name, manager in ranked.items()}

    def prune(self, keep: Keep | None = None, *, dry_run: bool = False) -> builtins.list[Saved]:
        """Remove what `keep`, or the run's own rule, does not keep, and return those.

        It first reads those that stay. A damaged one is left alone, and another takes its place.
        """
        return self._manager.prune(keep, dry_run=dry_run)

    def delete(self, step: int | Saved) -> None:
        """Remove one checkpoint, even if it is damaged or the last."""
        self._manager.delete(step)

    def clear(self) -> None:
        """Start over: remove all the run's checkpoints, damaged ones too. Other files stay."""
        self._manager.clear()


def public_run(manager: RunManager) -> Run:
    """The `Run` through which a user sees a run that kerchive has opened itself."""
    run = Run.__new__(Run)
    run._manager = manager
    return run
