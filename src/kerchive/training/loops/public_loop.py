"""The fallback for a `fit` whose private names kerchive does not know."""

from collections.abc import Callable
from typing import Any

from kerchive.frameworks.framework import Framework
from kerchive.training.loops.loop import Listener, Loop
from kerchive.training.loops.schema import Position

_NO_LIMIT = 2**62


class PublicLoop(Loop):
    """A loop that is seen through a callback's public hooks, and so only between epochs.

    It cannot move the loop's counter, so it counts for itself, and stops the loop in time. It never
    says that it is running: SIGTERM is better left alone than held for a whole epoch.
    """

    def __init__(self, fw: Framework, model: Any, params: dict[str, Any]) -> None:
        self._fw, self.model = fw, model
        self._steps: int = params.get("steps") or 1
        self._epoch = self.initial_epoch = 0
        self._undo: list[Callable[[], object]] = []
        self.epochs = params.get("epochs") or _NO_LIMIT
        self.validates = True
        self.data, self.options = {}, {}
        self.reasons = [
            "the loop is not one that kerchive knows, so its epoch numbers, its data and its other "
            "callbacks start again; use Keras's own fit, or kerchive.Run"
        ]

    @property
    def steps_in_epoch(self) -> int:
        return self._steps

    def attach(self, listener: Listener) -> None:
        self._listener = listener
        self._guarded(listener.training_began)

    def go_to(self, position: Position) -> None:
        self._epoch, position.batch = position.epoch, 0
        self._listener.positioned()
        if self._epoch >= self.epochs:
            # Keras trains a step before it looks at `stop_training`, so that step is taken back.
            self.model.stop_training = True
            slots = getattr(self.model.optimizer, "variables", [])
            variables = [*self.model.variables, *(slots() if callable(slots) else slots)]
            values = [(v, self._fw.variables.read(v).copy()) for v in variables]
            self._undo = [lambda: self._fw.variables.write_all(values, adopt=False)]

    def end_epoch(self, logs: dict[str, Any]) -> None:
        if self._undo:
            return
        self._guarded(self._listener.step_ended, self._steps, logs)
        self._guarded(self._listener.epoch_ended, self._epoch, logs)
        self._epoch += 1
        if self._epoch >= self.epochs:
            self.model.stop_training = True

    def end_training(self) -> None:
        for undo in self._undo:
            undo()
        self._guarded(self._listener.training_ended)
