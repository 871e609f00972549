"""`Checkpoint(best=...)`: one file with the model of the best epoch so far."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import msgspec

from kerchive import background, locations, registry, stores
from kerchive.display import printable
from kerchive.distributed import WorkerGroup, worker_group
from kerchive.errors import CheckpointWarning, UsageError
from kerchive.formats.base import NATIVE
from kerchive.frameworks.metrics import LiveMetrics
from kerchive.locations import options_for_each
from kerchive.runs import direction
from kerchive.saving.export import runtimes
from kerchive.saving.pipeline import publish
from kerchive.saving.request import SaveRequest
from kerchive.saving.target import Destination, SaveTarget, destination_of
from kerchive.snapshot.manifest import CheckpointInfo
from kerchive.training.best_file import BestFile
from kerchive.training.journal import Journal
from kerchive.training.progress import BestScore
from kerchive.training.settings import CheckpointSettings


class BestModel:
    """The best file of one `fit`. The chief's metrics decide, and all workers save together."""

    def __init__(
        self,
        settings: CheckpointSettings,
        workers: WorkerGroup,
        journal: Journal | None,
        stored: BestScore | None,
        metrics: LiveMetrics,
        is_finite: Callable[[], bool],
        *,
        is_own_checkpoint: bool,
    ) -> None:
        """`stored` is the score in the checkpoint that is resumed, which may be another run's."""
        self._settings, self._workers, self._journal = settings, workers, journal
        self._name = locations.label(settings.best)
        self._format = registry.for_target(self._name)
        runtimes.require(self._format.name)
        self.direction = direction.of_live(settings.monitor, settings.mode, metrics)
        self._sign, self._is_finite = direction.sign(self.direction), is_finite
        self._has_seen_metric = False
        folder = settings.run.folder
        self._options = options_for_each(folder.options, folder.url, settings.best)[1]
        self._file: BestFile | None = None
        self.score: BestScore | None = workers.from_chief(
            lambda: self._claim(stored, is_own_checkpoint=is_own_checkpoint), BestScore | None
        )

    def _claim(self, stored: BestScore | None, *, is_own_checkpoint: bool) -> BestScore | None:
        """The score of the file that is there. It refuses one that this run did not write."""
        assert self._journal is not None
        address = stores.address(self._settings.best, self._options)
        run, filename = self._settings.run, self._name.rpartition("/")[2]
        if run.template.matches(filename) and run.directory.file(filename).name == address.name:
            raise UsageError(
                f"best= would replace a checkpoint, {address.name}. Give another name."
            )
        beside = address.places()[-1][0]
        records = [beside.child(name) for name in self._settings.best_records]
        self._file = BestFile(address, self._format, records or [run.directory.hidden("best")])
        kept = (stored if is_own_checkpoint else None, self._journal.best)
        found = self._file.claim(stored, [score for score in kept if score and not score.digest])
        if found is None and stored is not None and stored.monitor == self._settings.monitor:
            self._warn(
                f"The run's best {printable(stored.monitor)} was {stored.value:.6g}, but "
                f"{address.name} is not there. It will hold the best of the epochs from here on."
            )
        if found is None or found.monitor != self._settings.monitor:
            return None
        return msgspec.structs.replace(found, sign=self._sign)

    def consider(self, model: Any, mark: CheckpointInfo, *, architecture: bool) -> None:
        """Replace the file if this epoch is the best. A failure is raised: there is no next try."""
        settings = self._settings
        own = mark.numbers().get(settings.monitor)
        value = self._workers.poll("train", own, lambda sent: sent[0])
        self._has_seen_metric |= value is not None
        if value is None or not math.isfinite(value):
            return
        score = BestScore(settings.monitor, self._sign, value)
        if not self._is_beaten_by(score):
            return
        # An accuracy, or the mean of an epoch's losses, may be finite when the weights are not.
        score.has_diverged = not self._is_finite()
        if not self._is_beaten_by(score):
            self._warn(f"The model has NaN or infinite weights, so {self._name} stays as it is.")
            return
        with self._workers.together(f"save {self._name}"):
            if self._journal is not None:
                self._journal.check_owner()
        self.score = self._save(model, score, mark, architecture=architecture)

    def _save(
        self, model: Any, score: BestScore, mark: CheckpointInfo, *, architecture: bool
    ) -> BestScore:
        """Replace the file, and return the score with its digest."""
        settings, request = self._settings, SaveRequest(model, architecture=architecture)
        if self._format.name == NATIVE:
            request = dataclasses.replace(
                request, metadata=settings.metadata, code=settings.code, mark=mark
            )

        def announce(digest: str) -> None:
            assert self._file is not None
            score.digest = digest
            self._file.announce(score)

        def find() -> Destination:
            return destination_of(settings.best, self._options)

        target = SaveTarget(self._name, find, format=self._format, on_digest=announce)
        workers = worker_group(settings.cluster, self._workers.timeout)
        publish(workers, request, target, background.default_writer(), in_background=False)
        # All workers store it in their checkpoints, where it should not differ.
        saved: BestScore = self._workers.from_chief(lambda: score, BestScore)
        return saved

    def _is_beaten_by(self, score: BestScore) -> bool:
        return self.score is None or score.rank() < self.score.rank()

    def training_ended(self) -> None:
        """Warn if no epoch has been good enough for the file."""
        if self.score is None and self._has_seen_metric:
            monitor = printable(self._settings.monitor)
            self._warn(f"{monitor} was never finite, so nothing was written to {self._name}.")

    def _warn(self, message: str) -> None:
        warnings.warn(message, CheckpointWarning, stacklevel=1)
