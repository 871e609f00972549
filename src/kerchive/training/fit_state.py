"""All that a checkpoint takes from a running `fit`: the model, the data and the callbacks."""

import collections
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from kerchive import collector
from kerchive.frameworks import Framework, randomness, reduction_order
from kerchive.frameworks.kinds import STATEFUL, Role
from kerchive.state import attached_data, live_codec, script_state
from kerchive.state.tracking.members import Boundary, RootKind
from kerchive.state.tracking.tracker import Tracker
from kerchive.state.walk import Walk
from kerchive.training import script, start
from kerchive.training.callback_state import OtherCallbacks
from kerchive.training.loops import Loop, Position
from kerchive.training.loops.own_state import OwnState, has_own_state
from kerchive.training.progress import Progress
from kerchive.training.script import Script
from kerchive.training.sharing import Sharing
from kerchive.training.tracing import TracedSettings


class FitState:
    """Follows what changes in a `fit`. Make it once every callback has seen training begin."""

    def __init__(
        self,
        fw: Framework,
        loop: Loop,
        checkpoint: Any,
        state: Mapping[str, Any],
        metadata: Any,
        rename: Mapping[str, str],
    ) -> None:
        self.fw, self.loop, self._rename = fw, loop, dict(rename)
        sources = {name: source for name, source in loop.data.items() if has_own_state(source)}
        if sources.get("val_x") is sources.get("x"):
            sources.pop("val_x", None)
        # Each object is followed from one root alone. Those in state= are restored as they are.
        roots = [checkpoint, checkpoint.run, *loop.callbacks, *sources.values()]
        roots += (state, *state.values())
        boundary = Boundary({id(root): type(root).__name__ for root in roots})
        leaves = live_codec.leaves(fw, [*loop.data.values()])
        self._arrays = [leaf for leaf, role in leaves if role is Role.ARRAY]
        boundary.is_sample = self._is_sample
        boundary.is_followed_as_data = lambda m: any(t.follows(m) for t in self.sources.values())
        self._boundary = boundary
        of_model = dataclasses.replace(boundary, outside=dict(boundary.outside))
        self._note_parts_of_model()
        self.script = Script(fw, loop, metadata)
        # The data first, as the others leave its samples alone.
        self.sources = {n: Tracker(fw, s, RootKind.DATA, boundary) for n, s in sources.items()}
        boundary.data.update({name: tracker.baseline for name, tracker in self.sources.items()})
        self.source_states = {name: OwnState(tracker) for name, tracker in self.sources.items()}
        self.model = Tracker(fw, loop.model, RootKind.MODEL, of_model)
        for name, tracker in (*self.sources.items(), (script.MODEL, self.model)):
            self.script.add(name, tracker, tracker.add_new_members())
        self.script.data.finish()
        others = [callback for callback in loop.callbacks if callback is not checkpoint]
        self.callbacks = OtherCallbacks(fw, others, boundary)
        self.script.add_callbacks(
            {c.tracker: c.tracker.add_new_members() for c in self.callbacks.all}
        )
        self.sharing = Sharing(state)
        self.traced = TracedSettings(fw, loop.model, self.model)

    def _is_sample(self, value: Any) -> bool:
        """Whether a value is an array of `fit` or of a data source, or what `fit` has split."""
        is_given = any(value is array or value is array.base for array in self._arrays)
        return is_given or any(t.arrays.get(id(value)) is value for t in self.sources.values())

    def _note_parts_of_model(self) -> None:
        """Keep the trackers away from the layers and optimizers that are saved with the model."""
        walk = Walk(self.fw).visit({"": self.loop.model})
        script_state.add(walk)
        self._boundary.attached.update(
            (id(node.obj), name)
            for node in walk.having(Role.LAYER)
            for name, value in self.fw.objects.user_attributes(node.obj).items()
            if attached_data.is_left_out(walk, node.obj, name, value)
        )
        counts = collections.Counter[str]()
        for obj in (node.obj for node in walk if node.role in STATEFUL):
            counts[kind := type(obj).__name__] += 1
            self._boundary.walked.add(id(obj))
            self._boundary.outside.setdefault(id(obj), f"the model's {kind} {counts[kind]}")

    def model_was_built(self) -> None:
        """Take in the parts that TensorFlow makes in a model's first step."""
        if self.fw.backend == "tensorflow":
            self._note_parts_of_model()
            self.model.add_new_members()

    def weights(self) -> list[str]:
        """A digest of each layer's weights."""
        return start.digests_of(self.fw, self.loop.model)

    def steps(self) -> int:
        return start.steps_of(self.fw, self.loop.model)

    def first_start(self) -> start.Start:
        """The start of a model that has not been through a `fit` of this run."""
        return start.of_first_phase(self.fw, self.loop.model)

    def later_start(self, left: list[str], *, has_best: bool) -> start.Start:
        """The start of a model whose last phase left weights with the digests `left`."""
        writer = self.fw.objects.keras.callbacks.ModelCheckpoint
        may_reload = has_best or any(isinstance(other, writer) for other in self.loop.callbacks)
        return start.of_later_phase(self.fw, self.loop.model, left, may_reload=may_reload)

    @collector.pausing
    def take(self, position: Position, *, copied: bool) -> tuple[Progress, dict[str, Any]]:
        """The progress, and the callbacks' entries. `copied`: later changes do not reach them."""
        model = self.loop.model
        entries, records = self.callbacks.take(copied=copied)
        progress = Progress(position, randomness.of_all(self.fw), records, self.loop.epochs)
        progress.is_stopped = bool(getattr(model, "stop_training", False))
        progress.id, progress.script = os.urandom(8).hex(), self.script.packed()
        progress.model, progress.renamed = self.model.state(), self._rename
        progress.traced, progress.shared = self.traced.settings(), self.sharing.take()
        progress.reasons += [*self.traced.reasons(), *self.script.data.reasons()]
        progress.reduction_order = reduction_order.of(model)
        return progress, entries

    def remember_how_left(self) -> None:
        """Note what this `fit` has changed, for the next one on the same objects."""
        callbacks = (other.tracker for other in self.callbacks.all)
        for tracker in (self.model, *self.sources.values(), *callbacks):
            if tracker.root_kind is not RootKind.CALLBACK or self.script.has(tracker):
                script.remember_how_left(tracker)
