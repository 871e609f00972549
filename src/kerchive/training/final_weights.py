"""The weights that the end of `fit` replaces, with their moving average or an earlier epoch's.

The last checkpoint then holds the model as `fit` left it, and beside it what training goes on from.
"""

from typing import Any

from numpy.typing import NDArray

from kerchive.distributed import WorkerGroup, calls
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.snapshot.manifest import CheckpointInfo
from kerchive.state import live_codec
from kerchive.training.loops import Loop
from kerchive.training.progress import Progress


def _averages(optimizer: Any) -> bool:
    """Whether an optimizer, or one inside it, keeps a moving average of the weights."""
    inner = [getattr(optimizer, "inner_optimizer", None), *getattr(optimizer, "optimizers", ())]
    return bool(getattr(optimizer, "use_ema", False)) or any(map(_averages, filter(None, inner)))


def _may_replace_weights(fw: Framework, callback: Any) -> bool:
    is_own = fw.objects.facts(type(callback)).defines("on_train_end")
    is_given = vars(callback).get("on_train_end") is not None
    return is_own or is_given or bool(getattr(callback, "restore_best_weights", False))


class FinalWeights:
    """The last checkpoint, with a copy of the weights if the end of `fit` may replace them."""

    def __init__(
        self,
        fw: Framework,
        workers: WorkerGroup,
        loop: Loop,
        progress: Progress,
        entries: dict[str, Any],
        mark: CheckpointInfo,
    ) -> None:
        self._fw, self._workers, self._model = fw, workers, loop.model
        self.progress, self.entries, self.mark = progress, entries, mark
        others = [c for c in loop.callbacks if fw.objects.role(c) is Role.CALLBACK]
        is_likely = _averages(loop.model.optimizer) or any(
            _may_replace_weights(fw, c) for c in others if not hasattr(c, "resumed")
        )
        with calls.on_all_workers(workers, "end training"):
            self._before = self._weights() if workers.exchange(is_likely, any) else {}

    def _weights(self) -> dict[int, NDArray[Any]]:
        return {
            index: self._fw.variables.snapshot(weight)
            for index, weight in enumerate(self._model.weights)
            if self._fw.objects.role(weight) is Role.VARIABLE
        }

    def note_changes(self) -> bool:
        """Whether any worker's weights have changed since the last epoch ended."""
        if not self._before:
            return False
        with calls.on_all_workers(self._workers, "end training"):
            weights = self._model.weights
            self.progress.before_end = {
                index: value
                for index, value in self._before.items()
                if not live_codec.same(self._fw, value, self._fw.variables.read(weights[index]))
            }
            return bool(self._workers.exchange(bool(self.progress.before_end), any))
