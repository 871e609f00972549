"""All that a checkpoint takes from a running `fit`: the model, the data and the callbacks."""

import os
from collections.abc import Mapping
from typing import Any

from kerchive.frameworks import Framework, randomness
from kerchive.frameworks.kinds import STATEFUL
from kerchive.state.tracking.object_graph import ObjectGraph, RootKind
from kerchive.state.tracking.tracker import Tracker
from kerchive.training import script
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
        self._fw, self._loop, self._rename = fw, loop, dict(rename)
        sources = {name: source for name, source in loop.data.items() if has_own_state(source)}
        if sources.get("val_x") is sources.get("x"):
            sources.pop("val_x", None)
        # Each object is followed from one root alone. Those in state= are restored as they are.
        roots = [checkpoint, checkpoint.run, *loop.callbacks, *sources.values()]
        roots += (state, *state.values())
        self._outside = {id(root): type(root).__name__ for root in roots}
        self.model = Tracker(fw, loop.model, RootKind.MODEL, dict(self._outside))
        self._note_parts_of_model()
        self.sources = {n: Tracker(fw, s, RootKind.DATA, self._outside) for n, s in sources.items()}
        self.source_states = {name: OwnState(tracker) for name, tracker in self.sources.items()}
        others = [callback for callback in loop.callbacks if callback is not checkpoint]
        self.callbacks = OtherCallbacks(fw, others, self._outside)
        self.sharing = Sharing(state)
        self.traced = TracedSettings(fw, loop.model, self.model)
        self.script = Script(fw, loop, metadata)
        self.script.add(script.MODEL, self.model)
        for name, tracker in self.sources.items():
            self.script.add(name, tracker)
        self.script.add_callbacks([other.tracker for other in self.callbacks.all])

    def _note_parts_of_model(self) -> None:
        """Keep the other trackers out of the layers and optimizers that the model's follows."""
        graph = ObjectGraph(self._fw, self._loop.model, RootKind.MODEL, {})
        for path, member in graph.members().items():
            if member.access.is_walked and self._fw.objects.role(member.value) in STATEFUL:
                self._outside.setdefault(id(member.value), "/".join(map(str, ("model", *path))))

    def model_was_built(self) -> None:
        """Take in the parts that TensorFlow makes in a model's first step."""
        if self._fw.backend == "tensorflow":
            self.model.add_new_members()
            self._note_parts_of_model()

    def take(self, position: Position, *, copied: bool) -> tuple[Progress, dict[str, Any]]:
        """The progress, and the callbacks' entries. `copied`: later changes do not reach them."""
        model = self._loop.model
        entries, records = self.callbacks.take(copied=copied)
        progress = Progress(position, randomness.of_all(self._fw), records, self._loop.epochs)
        progress.is_stopped = bool(getattr(model, "stop_training", False))
        progress.id, progress.script = os.urandom(8).hex(), self.script.packed()
        progress.model, progress.renamed = self.model.state(), self._rename
        progress.traced, progress.shared = self.traced.settings(), self.sharing.take()
        progress.reasons += [*self.traced.reasons(), *self.script.reasons()]
        return progress, entries

    def remember_how_left(self) -> None:
        """Note what this `fit` has changed, for the next one on the same objects."""
        callbacks = (other.tracker for other in self.callbacks.all)
        for tracker in (self.model, *self.sources.values(), *callbacks):
            if tracker.root_kind is not RootKind.CALLBACK or self.script.has(tracker):
                script.remember_how_left(tracker)
