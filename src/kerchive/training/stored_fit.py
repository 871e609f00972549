"""A checkpoint's record of its `fit`, and how the running `fit` differs from that."""

import functools
import weakref

import msgspec
import numpy as np

from kerchive.display import printable
from kerchive.distributed import WorkerGroup
from kerchive.errors import MismatchError
from kerchive.formats.base import ModelFile
from kerchive.frameworks.kinds import Role
from kerchive.migrations import training as older
from kerchive.snapshot import paths, rank_view
from kerchive.state.locate import Locator
from kerchive.state.restore import apply
from kerchive.state.tracking.changes import ObjectState
from kerchive.state.tracking.tracker import Tracker
from kerchive.state.walk import StateNode, Walk
from kerchive.training import progress, script, start
from kerchive.training.decision import Decision
from kerchive.training.fit_state import FitState
from kerchive.training.loops import schema
from kerchive.training.progress import Phase, Progress
from kerchive.training.renaming import Renaming
from kerchive.training.settings import CheckpointSettings

_SPLIT = (
    "The rows are the same, but they are split otherwise, so rows that were trained on would now "
    "validate. Give the split a seed, such as random_state=0 or seed=0."
)
_NO_SEED = (
    "The script sets no seed. If it makes {} with random numbers, each start will differ: call "
    "keras.utils.set_random_seed(0) first."
)


class _WorkerChanges(msgspec.Struct):
    """What differs on one worker."""

    edits: list[str]
    are_of_callbacks: bool
    are_of_data: bool
    seed_advice: str


class StoredFit:
    """One checkpoint, compared with the script. It reads no more of the file than that needs."""

    def __init__(
        self,
        workers: WorkerGroup,
        live: FitState,
        settings: CheckpointSettings,
        file: ModelFile,
        *,
        phase: Phase | None,
        is_followed: bool,
    ) -> None:
        """`phase` is the running `fit`'s, or None if the model's weights may be replaced."""
        self._fw, self._workers, self._live, self._settings = live.fw, workers, live, settings
        # The file stays open until the resume is complete, as the tensors are not held in memory.
        self.close = weakref.finalize(self, file.close)
        self.snapshot = rank_view.view(file.snapshot(), workers.rank, workers.size)
        self.name, self.mark = self.snapshot.name, file.manifest.mark
        stored = self.snapshot.manifest.state
        if progress.KEY not in stored.entries:
            raise MismatchError(
                f"{self.name} was not saved by a Checkpoint, and has no position in a fit. Give "
                "the callback a URL of its own, and start from the file with kerchive.restore."
            )
        self._decode = apply.decoder(self._fw, self.snapshot).decode
        content = self._decode(stored.values[paths.of_entry(progress.KEY)])
        self._is_older = bool(self.snapshot.manifest.upgraded_from)
        if self._is_older:
            older.upgrade(content, stored, self._decode, live.loop.data)
        self.progress = schema.from_data(content, Progress)
        self._find_names()
        self.callbacks = live.callbacks.match(
            self.progress.callbacks, stored, self._decode, self._renaming
        )
        self.reasons = self.progress.reasons + self.callbacks.reasons
        self.reasons += (
            f"state= no longer has {printable(key)!r}"
            for key in stored.entries
            if key not in settings.state and not key.startswith("kerchive.")
        )
        self.comparison = self._compare_settings()
        self.reasons += self.comparison.reasons
        self.decision = self._decide(phase, is_followed=is_followed)
        self.reasons += self.decision.reasons()

    def _find_names(self) -> None:
        """Work out `rename=` for this checkpoint, and each object's stored counterpart."""
        stored, live = self.snapshot.manifest.state, self._live
        self._renaming = renaming = Renaming(
            self._settings.rename, self.progress.renamed, is_older=self._is_older
        )
        renaming.apply_to_attributes(stored)
        known = Locator(stored)
        # The others are of callbacks, data sources and plain attributes.
        self.rename = {old: new for old, new in renaming.entries.items() if known.knows(old)}
        self._walk = Walk(self._fw, locate=Locator(stored, self.rename))
        self._walk.visit({"": live.loop.model})
        for node in self._walk.having(Role.LAYER):
            if node.path in self.rename.values() and node.stored in stored.layers:
                renaming.names[stored.layers[node.stored].cls] = type(node.obj).__name__
        # What training had changed under the model and the data sources.
        self.states: dict[Tracker, ObjectState] = {
            live.model: renaming.state(self.progress.model, live.model.baseline.by_path)
        }
        data = self.progress.position.data
        sides = {"x": (data.source or data.sequence, "own"), "val_x": (data, "validation")}
        for name, tracker in live.sources.items():
            holder, field = sides.get(name, (None, ""))
            if isinstance(state := getattr(holder, field, None), ObjectState):
                self.states[tracker] = renaming.state(state, tracker.baseline.by_path)
                setattr(holder, field, self.states[tracker])

    def _compare_settings(self) -> script.Comparison:
        if not self.progress.script:
            return script.Comparison()
        states = self.states | {pair.live.tracker: pair.stored for pair in self.callbacks.pairs}
        texts = self._live.script.unpacked(self.progress.script, is_older=self._is_older)
        return self._live.script.compare(
            texts, states, self._renaming, with_data=self._has_as_many_workers
        )

    @property
    def _has_as_many_workers(self) -> bool:
        """With another number of workers, each has other data and seeds. The restore says so."""
        return max(1, len(self.snapshot.manifest.ranks)) == self._workers.size

    def _decide(self, phase: Phase | None, *, is_followed: bool) -> Decision:
        stored, settings, workers = self.progress, self._settings, self._workers
        of_start = self._changes_of_start(phase)
        self.has_other_start = bool(workers.exchange(bool(of_start), any))
        if self.has_other_start and self.is_in_memory:
            self.has_other_start, of_start = False, []
        is_trained = self.has_other_start and bool(phase and phase.start and phase.start.is_trained)
        is_ahead = phase is not None and stored.phase.start is None and self._is_ahead()
        changes = self.comparison.changes
        own = _WorkerChanges(
            [*of_start, *map(str, changes)],
            are_of_callbacks=not of_start and all(c.is_in(script.CALLBACKS) for c in changes),
            are_of_data=all(change.is_of_data for change in changes),
            seed_advice=self._seed_advice(of_start),
        )
        every = workers.exchange(own, list, returns=list[_WorkerChanges])
        edits = tuple(dict.fromkeys(edit for sent in every for edit in sent.edits))
        has_all_callbacks = len(self.callbacks.pairs) == len(stored.callbacks)
        # A run of release 0.1 cannot tell shuffled data, or a script's several fits, from edits.
        is_in_doubt = not stored.phase.info.id and all(
            not sent.edits or (sent.are_of_data and sent.seed_advice) for sent in every
        )
        is_excused = settings.on_change is None and (
            is_in_doubt or (phase is None and self._is_named)
        )
        return Decision(
            name=self.name,
            step=stored.position.step,
            epoch=stored.position.epoch,
            batch=stored.position.batch,
            stored_epochs=stored.epochs,
            epochs=self._live.loop.epochs,
            was_stopped=stored.is_stopped and has_all_callbacks,
            is_followed=is_followed,
            phase=stored.phase.info.number,
            edits=edits,
            edits_only_callbacks=bool(edits) and all(sent.are_of_callbacks for sent in every),
            has_other_training=bool(workers.exchange(is_trained or is_ahead, any)),
            is_lenient=settings.on_change == "warn" or is_excused,
            seed_advice=next((sent.seed_advice for sent in every if sent.seed_advice), ""),
        )

    @property
    def _is_named(self) -> bool:
        return self._settings.resume_from is not None

    def _changes_of_start(self, phase: Phase | None) -> list[str]:
        """How the model differs from the one with which the checkpoint's `fit` began."""
        old = self.progress.phase
        if phase is None or phase.start is None or old.start is None:
            return []
        if old.previous != phase.previous:
            return ["the fit before this one: that of the run -> another"]
        if not self._has_as_many_workers:
            return []
        return start.changes(self._fw, self._live.loop.model, old.start, phase.start)

    def _seed_advice(self, of_start: list[str]) -> str:
        if self.comparison.is_split_anew:
            return _SPLIT
        drawn = ["its data"] * any(c.is_of_data for c in self.comparison.changes)
        drawn += ["these weights"] * any(change.startswith(start.WEIGHTS) for change in of_start)
        is_missing = drawn and not self._fw.seeds.of_script()
        return _NO_SEED.format(" or ".join(drawn)) if is_missing else ""

    @functools.cached_property
    def is_in_memory(self) -> bool:
        """Whether the model has this checkpoint's weights already, on all workers."""
        nodes = list(map(self._walk.find, start.weights_of(self._fw, self._live.loop.model)))
        is_equal = bool(nodes) and all(map(self._is_as_stored, nodes)) and not self._is_ahead()
        return bool(self._workers.exchange(is_equal, all))

    def _is_as_stored(self, node: StateNode | None) -> bool:
        variables = self._fw.variables
        if node is None or node.stored not in self.snapshot.manifest.state.variables:
            return False
        if variables.is_sharded(node.obj):
            return True  # No worker can read it alone.
        sides = variables.read(node.obj), self.snapshot.tensor(node.stored or "")
        return len({np.asarray(side).tobytes() for side in sides}) == 1

    def _is_ahead(self) -> bool:
        """Whether one of the model's optimizers has taken more steps than in the checkpoint."""
        fw = self._fw
        for node in self._walk.having(Role.OPTIMIZER):
            if not fw.optimizers.has_stepped(node.obj):
                continue
            counter = self._walk.find(fw.optimizers.counter(node.obj))
            if counter and counter.stored in self.snapshot.manifest.state.variables:
                stored = self.snapshot.tensor(counter.stored or "")
                if fw.variables.read(counter.obj) > stored:
                    return True
        return False

    def optimizers_replaced(self) -> list[str]:
        """The paths of the optimizers that are of another class now."""
        stored = self.snapshot.manifest.state.optimizers
        return [
            node.path
            for node in self._walk.having(Role.OPTIMIZER)
            if node.stored in stored
            and self._renaming.name(stored[node.stored].cls) != type(node.obj).__name__
        ]
