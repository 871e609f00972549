"""What TensorFlow's graphs, of a training step or of a tf.data pipeline, say about exactness."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

_RANDOM_OPS = (
    "Random",
    "Multinomial",
    "TruncatedNormal",
    "ParameterizedTruncatedNormal",
    "SampleDistortedBoundingBox",
    "UniformCandidateSampler",
    "LogUniformCandidate",
)
_STATE_OPS = ("RngReadAndSkip", "AssignVariableOp", "AssignAddVariableOp")
# These start their input again, or later, so its shuffles move on as batches are read.
_RESTARTING = ("Repeat", "Cache", "Concatenate", "DirectedInterleave")

# The shuffles that an earlier `fit` of this process has moved on.
_used: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _operations(graph: Any) -> set[str]:
    definition = graph.as_graph_def()
    inner = (node for function in definition.library.function for node in function.node_def)
    return {node.op for node in itertools.chain(definition.node, inner)}


def _draws(operations: set[str]) -> bool:
    return any(op.startswith(_RANDOM_OPS) and "Dataset" not in op for op in operations)


def trace_step(model: Any, element_spec: Any) -> list[str]:
    """Trace a training step without running it. Returns why its results cannot be repeated."""

    def step(data: Any) -> None:
        data = tf.nest.map_structure(
            lambda part: None if isinstance(part, tf.experimental.Optional) else part, data
        )
        model.distribute_strategy.run(model.train_step, args=(data,))

    try:
        graph = tf.function(step).get_concrete_function(element_spec).graph
    except Exception:
        # A step that only runs eagerly. The caller reports any state that found no variable.
        return []
    if not _draws(_operations(graph)):
        return []
    return [
        "the training step uses TensorFlow's stateful random operations, whose state cannot be "
        "read; draw from a seed generator, and on tf_keras call "
        "keras.backend.experimental.enable_tf_random_generator() before building the model"
    ]


class Pipeline:
    def __init__(self, dataset: Any, name: str = "dataset") -> None:
        self._name = name
        root = getattr(dataset, "_original_dataset", dataset)
        self._is_known = isinstance(root, tf.data.Dataset)
        self._root = root
        self._stages = list(_stages(root, False)) if self._is_known else []
        self._seeded = [(s, later) for s, later in self._stages if hasattr(s, "_seed2")]
        self.seeds = [int(n) for stage, _ in self._seeded for n in (stage._seed, stage._seed2)]

    def _moving(self) -> list[tuple[Any, bool]]:
        flags = ("_reshuffle_each_iteration", "_rerandomize")
        return [
            (stage, is_restarted)
            for stage, is_restarted in self._seeded
            if any(getattr(stage, flag, None) for flag in flags)
        ]

    def mark_used(self) -> None:
        _used.update(stage for stage, _ in self._moving())

    def batches_to_replay(self, taken: int) -> int:
        """How much of an earlier pass must be read again, for later passes to shuffle the same."""
        moving = self._moving()
        if not self._is_known or any(is_restarted for _, is_restarted in moving):
            # One more finds the end, which is when a cache is complete.
            return taken and taken + 1
        return min(taken, 1) if moving else 0

    @property
    def reshuffles(self) -> bool:
        return bool(self.batches_to_replay(1))

    def hazards(self, stored_seeds: list[int]) -> list[str]:
        operations = {
            op
            for stage, _ in self._stages
            for function in stage._functions()
            for op in _operations(function.function.graph)
        }
        is_unordered = any(getattr(s, "_deterministic", None) == "false" for s, _ in self._stages)
        is_unseeded = any(not (int(s._seed) or int(s._seed2)) for s, _ in self._seeded)
        found = {
            "shuffles without a fixed seed; pass seed= to shuffle": (
                is_unseeded or self.seeds != stored_seeds
            ),
            "has been read before in this process, which moves its shuffle on; make it anew": any(
                stage in _used for stage, _ in self._moving()
            ),
            "maps a function with random state; use tf.random.stateless_* operations": (
                _draws(operations) or not operations.isdisjoint(_STATE_OPS)
            ),
            "comes from a Python generator, which may not repeat itself; use a PyDataset or "
            "Sequence": "GeneratorDataset" in operations,
            "yields its elements in any order; leave deterministic=False out": is_unordered
            or (self._is_known and self._root.options().deterministic is False),
        }
        return [f"the {self._name} {hazard}" for hazard, is_there in found.items() if is_there]


def _stages(dataset: Any, is_restarted: bool) -> Iterator[tuple[Any, bool]]:
    yield dataset, is_restarted
    restarts = type(dataset).__name__.lstrip("_").startswith(_RESTARTING)
    for source in dataset._inputs():
        yield from _stages(source, is_restarted or restarts)
