"""Bring a new `fit` to where a run's newest checkpoint was taken."""

import contextlib
import dataclasses
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from kerchive.api import loading
from kerchive.api.reports import RestoreReport
from kerchive.archive import Contents
from kerchive.capture import fill
from kerchive.cluster import Team
from kerchive.errors import MismatchError, UsageError, printable
from kerchive.frameworks import Framework
from kerchive.frameworks.training import Loop, randomness
from kerchive.snapshot import Snapshot, paths, ranks
from kerchive.training import progress
from kerchive.training.companions import Companions
from kerchive.training.progress import Progress


@dataclass(frozen=True)
class Resumed:
    """Where a `fit` went on from."""

    source: str
    # Batches trained in all, whole epochs done, and batches done in the next.
    step: int
    epoch: int
    batch: int
    # Whether there was nothing left to train.
    finished: bool
    # Why it does not go on bit for bit, each with what to change.
    reasons: tuple[str, ...]
    # Newer checkpoints that were damaged.
    passed_over: tuple[str, ...]

    @property
    def exact(self) -> bool:
        return not self.reasons

    def __str__(self) -> str:
        where = f"step {self.step} ({self.source})"
        if self.finished:
            return f"Training had finished at {where}. Raise epochs to go on."
        when = (
            f"batch {self.batch} of epoch {self.epoch + 1}" if self.batch else f"epoch {self.epoch}"
        )
        verdict = "exact" if self.exact else f"not exact: {'. Also, '.join(self.reasons)}"
        return f"Resumed from {where}, after {when}: {verdict}."


class _InMemory:
    """A checkpoint that is restored twice. What is not a variable may be changed in between."""

    def __init__(self, snapshot: Snapshot) -> None:
        manifest = snapshot.manifest
        wanted = [path for path in manifest.tensors if not path.startswith(paths.RANKS)]
        wanted += snapshot.replicas.values()
        self._arrays = dict(zip(wanted, snapshot.tensors.read(wanted), strict=True))
        self._variables = manifest.state.variables

    def read(self, paths: Sequence[str]) -> list[NDArray[Any]]:
        return [self._arrays[p] if p in self._variables else self._arrays[p].copy() for p in paths]


class Resumption:
    """Reads a checkpoint, checks that it fits, and restores it."""

    def __init__(
        self,
        fw: Framework,
        team: Team,
        loop: Loop,
        companions: Companions,
        state: MutableMapping[str, Any],
        file: Contents,
    ) -> None:
        self._fw, self._team, self._loop = fw, team, loop
        self._companions, self._state = companions, state
        with contextlib.closing(file):
            snapshot = ranks.view(file.snapshot(), team.rank, team.size)
            self._snapshot = dataclasses.replace(snapshot, tensors=_InMemory(snapshot))
        stored = snapshot.manifest.state
        if progress.KEY not in stored.entries:
            raise MismatchError(
                f"{snapshot.name} was saved by Run.save, and has no position in a fit. Give the "
                "callback a URL of its own, and start from the file with kerchive.restore."
            )
        value = stored.values[paths.of_entry(progress.KEY)]
        self.progress = Progress.from_data(fill.decoder(fw, self._snapshot).decode(value))
        self._reasons = self.progress.reasons + companions.match(self.progress.callbacks)
        self._reasons += (
            f"state= no longer has {printable(key)!r}"
            for key in stored.entries
            if key not in state and not key.startswith("kerchive.")
        )
        if loop.initial_epoch > self.progress.position.epoch and not self.is_finished:
            raise UsageError(
                f"initial_epoch={loop.initial_epoch} lies past {snapshot.name}, which is in epoch "
                f"{self.progress.position.epoch}. Leave it out, or use another URL."
            )
        loop.build()
        self._report = self._restore()

    @property
    def is_finished(self) -> bool:
        stored = self.progress
        is_stopped = stored.is_stopped and self._companions.has_all(stored.callbacks)
        limit = self._loop.epochs
        return stored.position.epoch >= limit or (is_stopped and limit <= stored.epochs)

    def _restore(self) -> RestoreReport:
        state = dict(self._state) | self._companions.targets()
        terms = fill.Terms(same_training=True)
        model = self._loop.model
        report = loading.restore_snapshot(self._team, self._snapshot, model, state, terms)
        self._state.update({k: state[k] for k, old in self._state.items() if state[k] is not old})
        return report

    def start(self) -> None:
        self._companions.finish_restoring(self.progress.callbacks)
        weights = self._loop.model.weights
        for index, value in self.progress.before_end.items():
            self._fw.variables.write(weights[index], value)

    def complete(self) -> list[str]:
        """Call this once the loop is in position. Returns why the run is not exact."""
        if self.progress.position.batch and not self.is_finished:
            # Keras and the callbacks have begun the epoch a second time.
            self._report = self._restore()
            if any(paths.METRICS in path.split("/") for path in self._report.unused):
                self._reasons.append(
                    "this epoch's metrics start again, as the training step cannot be traced; "
                    "save by epochs"
                )
        randomness.put_all(self._fw, self.progress.random)
        settings = (f"{printable(name)} has been changed" for name in self._report.other_settings)
        found = [*self._report.notes, *self._loop.reasons, *self._reasons, *settings]
        return list(dict.fromkeys(found))
