"""Bring a new `fit` to where one of a run's checkpoints was taken."""

import collections
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from kerchive.display import printable
from kerchive.distributed import WorkerGroup
from kerchive.errors import CheckpointWarning, MismatchError, UsageError
from kerchive.frameworks import randomness, reduction_order
from kerchive.loading.restore import restore_snapshot
from kerchive.snapshot import Snapshot, paths, regions, rereading
from kerchive.snapshot.regions import Region
from kerchive.state import live_codec
from kerchive.state.restore import apply
from kerchive.state.tracking import restorer
from kerchive.state.tracking.changes import ObjectState
from kerchive.state.tracking.members import Kind
from kerchive.training.fit_state import FitState
from kerchive.training.loops.loop import pipeline_of
from kerchive.training.settings import CheckpointSettings
from kerchive.training.stored_fit import StoredFit

_SHARED_BYTES = 4 << 20


def _verified(snapshot: Snapshot, workers: WorkerGroup) -> Snapshot:
    """The snapshot, once it has been read through. The workers share a large one's variables."""
    infos, variables = snapshot.manifest.tensors, snapshot.manifest.state.variables
    own = [path for path in infos if not path.startswith(paths.RANKS)]
    wanted = [Region(path) for path in (*own, *snapshot.replicas.values())]
    snapshot = rereading.for_two_passes(snapshot, wanted)

    def share_of(path: str) -> Region:
        if (
            workers.size == 1
            or path not in variables
            or infos[path].nbytes <= _SHARED_BYTES
            or infos[path].dtype == "string"
        ):
            return Region(path)
        rows, *others = regions.whole(infos[path].shape)
        start, stop = (rows[1] * n // workers.size for n in (workers.rank, workers.rank + 1))
        return Region(path, ((start, stop), *others))

    collections.deque(snapshot.stream(share_of(path) for path, _ in wanted), maxlen=0)
    # Before any worker goes on, as another may have met damage.
    workers.exchange()
    return dataclasses.replace(snapshot, is_verified=True)


class Resumption:
    """Restores one checkpoint, with `start` and then `complete`."""

    def __init__(
        self, workers: WorkerGroup, live: FitState, settings: CheckpointSettings, stored: StoredFit
    ) -> None:
        """It reads the file through, unless the resume will be refused."""
        self._fw, self._workers, self._loop = live.fw, workers, live.loop
        self._live, self._settings, self.stored = live, settings, stored
        self.progress, self._decision = stored.progress, stored.decision
        self.is_finished = self._decision.is_finished
        self.is_past_the_end = self._decision.is_past_the_end
        self._changes, self._reasons = stored.comparison.changes, stored.reasons
        self._new_optimizers = stored.optimizers_replaced()
        self._has_other_frozen_layers = any(c.path.endswith("trainable") for c in self._changes)
        is_refused = self._decision.is_refused
        self._snapshot = stored.snapshot if is_refused else _verified(stored.snapshot, workers)

    def start(self) -> None:
        """Restore the model and the callbacks. If the checkpoint does not fit, nothing changes."""
        loop, position = self._loop, self.progress.position
        if loop.initial_epoch > position.epoch and not self.is_finished:
            raise UsageError(
                f"initial_epoch={loop.initial_epoch} lies past {self.stored.name}, which is in "
                f"epoch {position.epoch}. Leave it out, or use another URL."
            )
        replaced = self.progress.before_end.values()
        if not self.is_finished and any(np.isnan(weight).any() for weight in replaced):
            raise UsageError(
                "The run had NaN weights before the end of fit put earlier ones into "
                f"{self.stored.name}, so it cannot go on from there. Pass resume_from= with an "
                "earlier step, or take the weights with kerchive.restore and train them with "
                "another URL."
            )
        self._edited = self._edited_values()
        loop.build()
        self._restore(before_changing=self._warn)
        self._live.script.texts |= self.stored.comparison.first_texts
        weights = loop.model.weights
        for index, value in self.progress.before_end.items():
            self._fw.variables.write(weights[index], value)
        for name, tracker in self._live.sources.items():
            edited = {change.path for change in self._changes if change.tracker is tracker}
            self._live.source_states[name].edited = edited
        self._reasons += self._shared_pipelines()

    def _edited_values(self) -> dict[str, Any]:
        """The model's settings that the script has changed, as it now has them."""
        edited = self._edited_paths()
        members = self._live.model.members() if edited else {}
        return {
            path: live_codec.detached(self._fw, member.value)
            for path, member in members.items()
            if path in edited and member.kind in (Kind.DATA, Kind.VARIABLE)
        }

    def refuse_if_changed(self) -> None:
        """Raise if the resume is refused. The error also says whether the checkpoint would fit."""
        if not self._decision.is_refused:
            return
        for pair in self.stored.callbacks.pairs:
            # Keras has emptied the run's log by now.
            log, is_same_file = pair.live.log, pair.live.identity == pair.record.identity
            if log is not None and is_same_file and not log.appends:
                log.put(pair.record.log, None)
                log.release()
        refusal = self._decision.refusal()

        def refuse() -> None:
            raise refusal

        try:
            self._loop.build()
            self._restore(before_changing=refuse)
        except MismatchError as error:
            raise refusal if error is refusal else self._decision.refusal(misfit=error) from None

    def _warn(self) -> None:
        """Warn of the changes, once the checkpoint is known to fit and before it is restored."""
        has_generator = any(pipeline.has_generator for pipeline in self._pipelines())
        for message in self._decision.warnings(has_generator=has_generator):
            warnings.warn(message, CheckpointWarning, stacklevel=1)

    def _restore(self, before_changing: Callable[[], None] | None = None) -> None:
        live, given = self._live, self._settings.state
        state = dict(given) | self.stored.callbacks.targets()
        options = apply.RestoreOptions(
            rename=self.stored.rename,
            generators=True,
            same_training=not (self._new_optimizers or self._has_other_frozen_layers),
            may_differ=self._may_differ,
            before_changing=before_changing,
        )
        report = restore_snapshot(self._workers, self._snapshot, live.model.root, state, options)
        given.update({key: state[key] for key, old in given.items() if state[key] is not old})
        if self.progress.shared is not None:
            live.sharing.put(self.progress.shared)
        self._report = report
        if before_changing is not None:
            live.model_was_built()
        stored = self._snapshot.manifest.state.variables
        self._left_out = [*report.mismatched, *(path for path in report.unused if path in stored)]
        self._put_changes()

    def _put_changes(self) -> None:
        """Restore what training has changed under the callbacks and the model."""
        live = self._live
        self._unrestored = self.stored.callbacks.put(self._left_out)
        failed = restorer.put(
            live.model, self.stored.states[live.model], leaving=self._edited_paths()
        )
        self._unrestored += (
            f"{live.model.label(path)} was changed during training, and is not plain data; make "
            "that change in a callback's on_epoch_begin at every epoch"
            for path in failed[:1]
        )
        if self._edited:
            restorer.put(live.model, ObjectState(self._edited, is_complete=False))

    def _edited_paths(self) -> set[str]:
        """The model's members that keep the script's values: the edits, and new optimizers."""
        edited = {change.path for change in self._changes if change.tracker is self._live.model}
        changed = self.stored.states[self._live.model].paths()
        return edited | set(filter(self._is_of_new_optimizer, changed))

    def _is_of_new_optimizer(self, path: str) -> bool:
        return any(paths.is_within(path, optimizer) for optimizer in self._new_optimizers)

    def _may_differ(self, path: str) -> bool:
        """Whether one side may lack a variable: a callback's, an optimizer's or a rate."""
        has_other_rate = any(change.path.endswith("learning_rate") for change in self._changes)
        is_rate = has_other_rate and path.endswith("learning_rate")
        return is_rate or path.startswith(paths.OWN_STATE) or self._is_of_new_optimizer(path)

    def _pipelines(self) -> list[Any]:
        return list(filter(None, map(pipeline_of, self._loop.data.values())))

    def _shared_pipelines(self) -> list[str]:
        """Why the run is not exact, if a callback's dataset shares a shuffle with the `fit`'s."""
        own = self._pipelines()
        theirs = filter(None, map(pipeline_of, self._live.callbacks.data_sources()))
        if any(pipeline.shares_shuffle_with(other) for other in theirs for pipeline in own):
            return [
                "a callback holds a dataset that shares a shuffle with those of fit, and reading "
                "it moves that on; give the callback a pipeline of its own"
            ]
        return []

    def complete(self) -> list[str]:
        """Finish the resume, once the loop is in position, and return why it is not exact."""
        if self.progress.position.batch and not self.is_finished:
            # Keras and the callbacks have begun the epoch a second time.
            self._restore()
            if any(paths.METRICS in path.split("/") for path in self._report.unused):
                self._reasons.append(
                    "this epoch's metrics start again, as the training step cannot be traced; "
                    "save by epochs"
                )
        elif self._live.sources:
            # The data's hooks have run again, and may have changed what the others share with it.
            self._put_changes()
        self.stored.close()
        reduction_order.put(self._loop.model, self.progress.reduction_order)
        traced = self.progress.traced
        self._live.traced.put({name: found | self._edited for name, found in traced.items()})
        randomness.put_all(self._fw, self.progress.random)
        changed = (*self.stored.states[self._live.model].values, *self._edited)
        followed = {part for path in changed for part in path.split("/")[-2:]}
        settings = [
            f"{printable(name)} has been changed"
            for name in self._report.other_settings
            if name.rpartition("/")[2] not in followed and not name.startswith(paths.OWN_STATE)
        ]
        return [*self._report.notes, *self._reasons, *self._unrestored, *settings]
