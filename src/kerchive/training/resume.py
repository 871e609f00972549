"""Bring a new `fit` to where one of a run's checkpoints was taken."""

import collections
import dataclasses
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from kerchive.display import printable
from kerchive.distributed import WorkerGroup
from kerchive.errors import CheckpointWarning, MismatchError, UsageError
from kerchive.formats.base import ModelFile
from kerchive.frameworks import Framework, randomness
from kerchive.frameworks.kinds import Role
from kerchive.loading.restore import restore_snapshot
from kerchive.migrations import training as older
from kerchive.snapshot import Snapshot, paths, rank_view, regions, rereading
from kerchive.snapshot.regions import Region
from kerchive.state import live_codec
from kerchive.state.locate import Locator
from kerchive.state.restore import apply
from kerchive.state.tracking import restorer
from kerchive.state.tracking.changes import ObjectState
from kerchive.state.tracking.members import Kind
from kerchive.state.tracking.tracker import Tracker
from kerchive.state.walk import Walk
from kerchive.training import progress, script
from kerchive.training.decision import Decision
from kerchive.training.fit_state import FitState
from kerchive.training.loops import Loop, schema
from kerchive.training.loops.loop import pipeline_of
from kerchive.training.next_step import WeightSample
from kerchive.training.progress import Progress
from kerchive.training.renaming import Renaming
from kerchive.training.settings import CheckpointSettings

_SHARED_BYTES = 4 << 20

# For each model that this process has trained: the run, and a digest of the weights that it left.
weights_left: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()


class _SentChange(msgspec.Struct):
    """A `SettingChange` on one worker."""

    text: str
    is_of_callback: bool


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
    """One checkpoint, read and compared with the script. `start` and `complete` restore it."""

    def __init__(
        self,
        fw: Framework,
        workers: WorkerGroup,
        loop: Loop,
        live: FitState,
        settings: CheckpointSettings,
        file: ModelFile,
    ) -> None:
        self._fw, self._workers, self._loop = fw, workers, loop
        self._live, self._settings = live, settings
        # It stays open until `complete`, as the tensors are not held in memory.
        self._close = weakref.finalize(self, file.close)
        snapshot = rank_view.view(file.snapshot(), workers.rank, workers.size)
        self._snapshot = _verified(snapshot, workers)
        self.name, self.mark, stored = snapshot.name, file.manifest.mark, snapshot.manifest.state
        if progress.KEY not in stored.entries:
            raise MismatchError(
                f"{self.name} was not saved by a Checkpoint, and has no position in a fit. Give "
                "the callback a URL of its own, and start from the file with kerchive.restore."
            )
        decode = apply.decoder(fw, self._snapshot).decode
        content = decode(stored.values[paths.of_entry(progress.KEY)])
        self._is_older = bool(snapshot.manifest.upgraded_from)
        if self._is_older:
            older.upgrade(content, stored, decode, loop.data)
        self.progress = schema.from_data(content, Progress)
        self._find_names()
        self._reasons = self.progress.reasons + live.callbacks.match(
            self.progress.callbacks, stored, decode, self._renaming
        )
        self._reasons += (
            f"state= no longer has {printable(key)!r}"
            for key in stored.entries
            if key not in settings.state and not key.startswith("kerchive.")
        )
        self._changes = self._find_changes()
        own = [_SentChange(str(c), c.is_in(script.CALLBACKS)) for c in self._changes]
        sent = workers.exchange(own, list, returns=list[list[_SentChange]])
        every = [change for of_worker in sent for change in of_worker]
        has_all_callbacks = len(live.callbacks.matched) == len(self.progress.callbacks)
        self._decision = decision = Decision(
            name=self.name,
            epoch=self.progress.position.epoch,
            batch=self.progress.position.batch,
            stored_epochs=self.progress.epochs,
            epochs=loop.epochs,
            was_stopped=self.progress.is_stopped and has_all_callbacks,
            edits=tuple(dict.fromkeys(change.text for change in every)),
            edits_only_callbacks=bool(every) and all(change.is_of_callback for change in every),
            is_strict=settings.on_change == "error",
        )
        self.changes, self.is_finished = decision.changes, decision.is_finished
        self._reasons += decision.reasons()

    def _find_names(self) -> None:
        """Work out `rename=` for this checkpoint, and each object's stored counterpart."""
        stored = self._snapshot.manifest.state
        self._renaming = renaming = Renaming(
            self._settings.rename, self.progress.renamed, is_older=self._is_older
        )
        renaming.apply_to_attributes(stored)
        known = Locator(stored)
        # The others are of callbacks, data sources and plain attributes.
        self._rename = {old: new for old, new in renaming.entries.items() if known.knows(old)}
        self._walk = Walk(self._fw, locate=Locator(stored, self._rename))
        self._walk.visit({"": self._loop.model})
        for node in self._walk.having(Role.LAYER):
            if node.path in self._rename.values() and node.stored in stored.layers:
                renaming.names[stored.layers[node.stored].cls] = type(node.obj).__name__
        live = self._live
        self._states: dict[Tracker, ObjectState] = {
            live.model: renaming.state(self.progress.model, live.model.baseline.by_path)
        }
        data = self.progress.position.data
        sides = {"x": (data.source or data.sequence, "own"), "val_x": (data, "validation")}
        for name, tracker in live.sources.items():
            holder, field = sides.get(name, (None, ""))
            if isinstance(state := getattr(holder, field, None), ObjectState):
                self._states[tracker] = renaming.state(state, tracker.baseline.by_path)
                setattr(holder, field, self._states[tracker])

    def _find_changes(self) -> list[script.SettingChange]:
        if not self.progress.script:
            return []
        states = self._states | {c.tracker: c.stored for c in self._live.callbacks.matched}
        # With another number of workers, each has other data, and the restore says so.
        has_same_size = max(1, len(self._snapshot.manifest.ranks)) == self._workers.size
        texts = self._live.script.unpacked(self.progress.script, is_older=self._is_older)
        return self._live.script.changes_since(
            texts, states, self._renaming, with_data=has_same_size
        )

    def start(self) -> None:
        """Restore the model and the callbacks. If the checkpoint does not fit, nothing changes."""
        loop, position = self._loop, self.progress.position
        if loop.initial_epoch > position.epoch and not self.is_finished:
            raise UsageError(
                f"initial_epoch={loop.initial_epoch} lies past {self.name}, which is in epoch "
                f"{position.epoch}. Leave it out, or use another URL."
            )
        replaced = self.progress.before_end.values()
        if not self.is_finished and any(np.isnan(weight).any() for weight in replaced):
            raise UsageError(
                f"The run had NaN weights before the end of fit put earlier ones into {self.name}, "
                "so it cannot go on from there. Pass resume_from= with an earlier step, or take "
                "the weights with kerchive.restore and train them with another URL."
            )
        self._edited = self._edited_values()
        loop.build()
        self._restore(before_changing=self._report_changes)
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

    def _report_changes(self) -> None:
        """Warn or refuse, once the checkpoint is known to fit and before anything is replaced."""
        messages = self._decision.check(
            has_trained_further=self._settings.resume_from is None and self._has_trained_further(),
            has_generator=self.is_finished and any(p.has_generator for p in self._pipelines()),
        )
        for message in messages:
            warnings.warn(message, CheckpointWarning, stacklevel=1)

    def _has_trained_further(self) -> bool:
        """Whether the model in memory is ahead of the checkpoint."""
        fw, model = self._fw, self._loop.model
        for node in self._walk.having(Role.OPTIMIZER):
            if not fw.optimizers.has_stepped(node.obj):
                continue
            counter = self._walk.find(fw.optimizers.counter(node.obj))
            if counter and counter.stored in self._snapshot.manifest.state.variables:
                stored = self._snapshot.tensor(counter.stored or "")
                if fw.variables.read(counter.obj) > stored:
                    return True
        # A new optimizer has forgotten the count.
        run, digest = weights_left.get(model, ("", ""))
        return run == self._settings.run.folder.name and digest != WeightSample(fw, model).digest()

    def _restore(self, before_changing: Callable[[], None] | None = None) -> None:
        live, given = self._live, self._settings.state
        state = dict(given) | live.callbacks.targets()
        options = apply.RestoreOptions(
            rename=self._rename,
            generators=True,
            same_training=True,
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
        self._unrestored = live.callbacks.put(self._left_out)
        failed = restorer.put(live.model, self._states[live.model], leaving=self._edited_paths())
        self._unrestored += (
            f"{live.model.label(path)} was changed during training, and is not plain data; make "
            "that change in a callback's on_epoch_begin at every epoch"
            for path in failed[:1]
        )
        if self._edited:
            restorer.put(live.model, ObjectState(self._edited, is_complete=False))

    def _edited_paths(self) -> set[str]:
        return {change.path for change in self._changes if change.tracker is self._live.model}

    def _may_differ(self, path: str) -> bool:
        """Whether one side may lack a variable: a callback's, or a rate now on a schedule."""
        has_other_rate = any(change.path.endswith("learning_rate") for change in self._changes)
        is_rate = has_other_rate and path.endswith("learning_rate")
        return is_rate or path.startswith(paths.OWN_STATE)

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
        self._close()
        if not self.is_finished:
            traced = self.progress.traced
            self._live.traced.put({name: found | self._edited for name, found in traced.items()})
        randomness.put_all(self._fw, self.progress.random)
        changed = (*self._states[self._live.model].values, *self._edited)
        followed = {part for path in changed for part in path.split("/")[-2:]}
        settings = [
            f"{printable(name)} has been changed"
            for name in self._report.other_settings
            if name.rpartition("/")[2] not in followed and not name.startswith(paths.OWN_STATE)
        ]
        return [*self._report.notes, *self._reasons, *self._unrestored, *settings]
