"""What the graphs of a tf.data pipeline say about exactness."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from kerchive.frameworks.tf_steps import draws
from kerchive.training.loops import tf_pipelines
from kerchive.training.loops.tf_pipelines import Shuffle, contents_of, kind_of

_STATE_OPS = ("RngReadAndSkip", "AssignVariableOp", "AssignAddVariableOp")
# These start their input again, or later, so its shuffles move on as batches are read.
_RESTARTING = ("Repeat", "Cache", "Concatenate", "DirectedInterleave")

# The shuffles that an earlier `fit` of this process has moved on.
_used: set[Shuffle] = set()


class Pipeline:
    """A tf.data pipeline, with the datasets that its stages make, capture or have as elements."""

    def __init__(self, dataset: Any, name: str = "dataset") -> None:
        self._name = name
        root = getattr(dataset, "_original_dataset", dataset)
        self._is_known = isinstance(root, tf.data.Dataset)
        self._root = root
        walked = list(_stages(root)) if self._is_known else []
        self._stages = [stage for stage, _ in walked]
        self._contents = [contents_of(stage) for stage in self._stages]
        self.seeds = [seed for stage in self._stages for seed in tf_pipelines.own_seeds(stage)]
        self.seeds += [seed for contents in self._contents for seed in contents.seeds]
        # A dataset within a stage is started whenever a function gets to it.
        self._inner = [shuffle for contents in self._contents for shuffle in contents.shuffles]
        self._moving = [(shuffle, True) for shuffle in self._inner]
        for stage, is_restarted in walked:
            if (shuffle := tf_pipelines.own_shuffle(stage)) is not None:
                self._moving.append((shuffle, is_restarted))

    def mark_used(self) -> None:
        """Note that this process has moved the pipeline's shuffles on."""
        _used.update(shuffle for shuffle, _ in self._moving)

    def _has_any(self, shuffles: list[Shuffle]) -> bool:
        return any(ours.may_be(theirs) for ours, _ in self._moving for theirs in shuffles)

    def shares_shuffle_with(self, other: "Pipeline") -> bool:
        """Whether both contain the very same stage whose order moves on at each pass."""
        return self._has_any([shuffle for shuffle, _ in other._moving])

    @property
    def restarts_shuffle(self) -> bool:
        """Whether a shuffle moves on as batches are read. In an unknown pipeline, one may."""
        return not self._is_known or any(is_restarted for _, is_restarted in self._moving)

    def batches_to_replay(self, taken: int) -> int:
        """How much of an earlier pass must be read again, for later passes to shuffle the same."""
        if self.restarts_shuffle:
            # One more finds the end, which is when a cache is complete.
            return taken + 1 if taken else 0
        return min(taken, 1) if self._moving else 0

    @property
    def reshuffles(self) -> bool:
        return bool(self.batches_to_replay(1))

    @property
    def has_generator(self) -> bool:
        """Whether its elements come from Python, and so are not in its fingerprint."""
        return any("GeneratorDataset" in found.operations for found in self._contents)

    def hazards(self, stored_seeds: list[int]) -> list[str]:
        """The reasons why the pipeline may not repeat the order that it had with `stored_seeds`."""
        contents = self._contents + self._serialised_interleaves()
        operations = {op for found in contents for op in found.operations}
        is_unseeded = any(found.is_unseeded for found in contents) or any(
            tf_pipelines.own_seeds(stage) == [0, 0] for stage in self._stages
        )
        is_unordered = (
            any(found.is_unordered for found in contents)
            or any(getattr(stage, "_deterministic", None) == "false" for stage in self._stages)
            or (self._is_known and self._root.options().deterministic is False)
        )
        found = {
            "shuffles without a fixed seed; pass seed= to shuffle": (
                is_unseeded or self.seeds != stored_seeds
            ),
            "has been read before in this process, which moves its shuffle on; make it anew": (
                self._has_any(list(_used))
            ),
            "maps a function with random state; use tf.random.stateless_* operations": (
                draws(operations) or not operations.isdisjoint(_STATE_OPS)
            ),
            "comes from a Python generator, which may not repeat itself; use a PyDataset or "
            "Sequence": self.has_generator,
            "yields its elements in any order; leave deterministic=False out": is_unordered,
            "starts shuffled datasets on several threads, in any order; shuffle inside the "
            "function that interleave calls, or leave num_parallel_calls out": self._races(),
            "has a stage that cannot be inspected, and may not repeat its order": any(
                found.is_unreadable for found in contents
            ),
        }
        return [f"the {self._name} {hazard}" for hazard, is_there in found.items() if is_there]

    def _serialised_interleaves(self) -> list[tf_pipelines.StageContents]:
        """The graphs' contents for parallel `interleave` stages, which alone say if order holds."""
        found = tf_pipelines.StageContents()
        for stage in self._stages:
            if _is_parallel_interleave(stage) and not hasattr(stage, "_deterministic"):
                found.add_dataset(stage._variant_tensor)
        return [found]

    def _races(self) -> bool:
        """Whether threads may start passes over a dataset that reshuffles, in any order."""
        if not self._inner:
            return False
        for stage, contents in zip(self._stages, self._contents, strict=True):
            if contents.shuffles and "Parallel" in type(stage).__name__:
                return True
            if contents.has_parallel_interleave or _is_parallel_interleave(stage):
                inputs = (contents_of(source) for source, _ in _stages(stage))
                if any(found.shuffles for found in inputs):
                    return True
        return False

    def fingerprint(self) -> dict[str, Any]:
        """What the pipeline was made from, which is the same in each process that runs a script.

        Stages are numbered from the source on. Values are scalars, strings and numeric arrays.
        """
        if not self._is_known:
            return {"stages": "unknown"}
        kinds: list[str] = []
        found: dict[str, Any] = {}
        for stage, contents in zip(self._stages[::-1], self._contents[::-1], strict=True):
            kind = kind_of(type(stage).__name__)
            if kind not in tf_pipelines.TRANSPARENT:
                found |= {f"{len(kinds)}.{kind}.{k}": v for k, v in contents.settings.items()}
                kinds.append(kind)
        return {"stages": " ".join(kinds), **found}


def _is_parallel_interleave(stage: Any) -> bool:
    return "ParallelInterleave" in type(stage).__name__


def _stages(root: Any) -> Iterator[tuple[Any, bool]]:
    """Each stage before its inputs, and whether it is started again as batches are read."""
    pending = [(root, False)]
    while pending:
        dataset, is_restarted = pending.pop()
        stage = tf_pipelines.unwrapped(dataset)
        is_restarted = is_restarted or kind_of(type(stage).__name__) == "ShuffleAndRepeat"
        yield stage, is_restarted
        restarts = kind_of(type(stage).__name__).startswith(_RESTARTING)
        pending += [(source, is_restarted or restarts) for source in stage._inputs()[::-1]]
