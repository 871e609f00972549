"""`Checkpoint(best=...)`: one file with the model of the best epoch so far."""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from kerchive import locations, stores
from kerchive.api.save import save
from kerchive.display import printable
from kerchive.distributed import WorkerGroup
from kerchive.errors import CheckpointWarning, NotFoundError, UsageError
from kerchive.formats import registry
from kerchive.formats.base import NATIVE
from kerchive.frameworks.metrics import LiveMetrics
from kerchive.interop import runtimes
from kerchive.locations import options_for_each
from kerchive.runs import direction
from kerchive.runs.manager import as_number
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
        is_resumed: bool,
    ) -> None:
        """`stored` is the score in the checkpoint that `fit` has resumed."""
        self._settings, self._workers, self._journal = settings, workers, journal
        self._name = locations.label(settings.best)
        self._format = registry.for_target(self._name)
        runtimes.require(self._format.name)
        self.direction = direction.of_live(settings.monitor, settings.mode, metrics)
        self._sign, self._is_finite = direction.sign(self.direction), is_finite
        self._has_seen_metric = False
        folder = settings.run.folder
        self._options = options_for_each(folder.options, folder.url, settings.best)[1]
        self.score: BestScore | None = workers.from_chief(
            lambda: self._remembered(stored, is_resumed=is_resumed), BestScore | None
        )

    def _remembered(self, stored: BestScore | None, *, is_resumed: bool) -> BestScore | None:
        """The file's score. The journal knows of a file that is newer than the checkpoint."""
        assert self._journal is not None
        address = stores.address(self._settings.best, self._options)
        run, filename = self._settings.run, self._name.rpartition("/")[2]
        if run.template.matches(filename) and run.directory.file(filename).name == address.name:
            raise UsageError(
                f"best= would replace a checkpoint, {address.name}. Give another name."
            )
        known = [
            score
            for score in (stored, self._journal.best)
            if score and (score.monitor, score.sign) == (self._settings.monitor, self._sign)
        ]
        if not (is_resumed and known):
            self._journal.set_best(None)
            return None
        best = min(known, key=BestScore.rank)
        with contextlib.suppress(NotFoundError):
            address.open().close()
            return best
        self._warn(
            f"The run's best {printable(best.monitor)} was {best.value:.6g}, but {address.name} is "
            "not there. It will hold the best of the epochs from here on."
        )
        self._journal.set_best(None)
        return None

    def consider(self, model: Any, logs: Mapping[str, Any], *, architecture: bool) -> None:
        """Replace the file if this epoch is the best. A failure is raised: there is no next try."""
        settings = self._settings
        own = as_number(logs.get(settings.monitor))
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
        only_ours: dict[str, Any] = {}
        if self._format.name == NATIVE:
            only_ours = {"metadata": settings.metadata, "code": settings.code}
        save(
            model,
            settings.best,
            architecture=architecture,
            storage_options=self._options,
            cluster=settings.cluster,
            timeout=self._workers.timeout,
            **only_ours,
        )
        self.score = score
        if self._journal is not None:
            self._journal.set_best(self.score)

    def _is_beaten_by(self, score: BestScore) -> bool:
        return self.score is None or score.rank() < self.score.rank()

    def training_ended(self) -> None:
        """Warn if no epoch has been good enough for the file."""
        if self.score is None and self._has_seen_metric:
            monitor = printable(self._settings.monitor)
            self._warn(f"{monitor} was never finite, so nothing was written to {self._name}.")

    def _warn(self, message: str) -> None:
        warnings.warn(message, CheckpointWarning, stacklevel=1)
