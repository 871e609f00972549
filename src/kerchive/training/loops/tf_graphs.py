"""What the graphs of a tf.data pipeline say about exactness."""

import collections
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from kerchive.frameworks.tf_steps import draws
from kerchive.training.loops import tf_pipelines
from kerchive.training.loops.loop import new_draws
from kerchive.training.loops.tf_pipelines import Shuffle, contents_of, kind_of

_STATE_OPS = ("RngReadAndSkip", "AssignVariableOp", "AssignAddVariableOp")
# These start their input again, or later, so its shuffles move on as batches are read.
_RESTARTING = ("Repeat", "Cache", "Concatenate", "DirectedInterleave")

_MOST_SEED_WORDS = 8
_LEAST_DRAWN_SEED = 10_000

# How many `fit`s of this process have moved each shuffle on.
_used = collections.Counter[Shuffle]()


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
        """Note that a `fit` moves the pipeline's shuffles on."""
        _used.update({shuffle for shuffle, _ in self._moving})

    def times_used(self) -> int:
        """How often `fit`s of this process have moved the pipeline's shuffles on."""
        return sum(count for shuffle, count in _used.items() if self._has_any([shuffle]))

    def _seed_variables(self) -> list[Any]:
        """The state of each generator that its functions draw from, as Keras's random layers do."""
        found = {id(v): v for contents in self._contents for v in contents.variables if _is_seed(v)}
        return list(found.values())

    def layer_seeds(self) -> list[Any]:
        """The values of those states."""
        return [variable.numpy() for variable in self._seed_variables()]

    def set_layer_seeds(self, values: list[Any]) -> None:
        """Put back what `layer_seeds` gave, unless the pipeline has other generators now."""
        variables = self._seed_variables()
        if [(v.shape, v.dtype) for v in variables] == [(v.shape, v.dtype) for v in values]:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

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
        is_unseeded = any(found.is_unseeded for found in contents) or any(
            tf_pipelines.own_seeds(stage) == [0, 0] for stage in self._stages
        )
        is_unordered = (
            any(found.is_unordered for found in contents)
            or any(getattr(stage, "_deterministic", None) == "false" for stage in self._stages)
            or (self._is_known and self._root.options().deterministic is False)
        )
        drawn = {
            (f"the {self._name}'s shuffle", self._advice_on_shuffle()): (
                is_unseeded or self.seeds != stored_seeds
            ),
        }
        for stage, held in zip(self._stages, self._contents, strict=True):
            if advice := _advice_on_draws(stage, held):
                drawn[f"the {self._name}'s {kind_of(type(stage).__name__).lower()}", advice] = True
        found = {
            "comes from a Python generator, which may not repeat itself; use a PyDataset or "
            "Sequence": self.has_generator,
            "yields its elements in any order; leave deterministic=False out": is_unordered,
            "starts shuffled datasets on several threads, in any order; shuffle inside the "
            "function that interleave calls, or leave num_parallel_calls out": self._races(),
            "has a stage that cannot be inspected, and may not repeat its order": any(
                found.is_unreadable for found in contents
            ),
        }
        reasons = [new_draws(*texts) for texts, is_there in drawn.items() if is_there]
        return reasons + [f"the {self._name} {why}" for why, is_there in found.items() if is_there]

    def _advice_on_shuffle(self) -> str:
        if self._is_from_folder():
            return "pass seed= to the function that reads the folder"
        return "call keras.utils.set_random_seed before making it, or pass seed= to shuffle"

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
        kinds = [kind for _, kind, _ in self._numbered()]
        found = {
            f"{name}.{k}": v for name, _, held in self._numbered() for k, v in held.settings.items()
        }
        return {"stages": " ".join(kinds), **found}

    def strings(self) -> dict[str, Any]:
        """The arrays of strings of which `fingerprint` has a digest, under the same names."""
        return {
            f"{name}.{key}": tensor.numpy()
            for name, _, held in self._numbered()
            for key, tensor in held.strings.items()
        }

    def rounded(self) -> dict[str, str]:
        """For the functions in `fingerprint`, digests that a little rounding leaves as they are."""
        stages = self._numbered()
        return {f"{name}.{k}": text for name, _, held in stages for k, text in held.rounded.items()}

    def chosen_seeds(self) -> list[int]:
        """The seeds that the script has given to its shuffles. Those that are drawn are large."""
        seeds = [] if self._is_from_folder() else self.seeds[1::2]
        return [seed for seed in seeds if 0 < seed < _LEAST_DRAWN_SEED]

    def _is_from_folder(self) -> bool:
        """Whether one of Keras's functions has read it from a folder, with a seed that it drew."""
        return any(hasattr(stage, "file_paths") for stage in self._stages)

    def _numbered(self) -> Iterator[tuple[str, str, tf_pipelines.StageContents]]:
        """The name, the kind and the contents of each stage that changes the elements."""
        kinds = (kind_of(type(stage).__name__) for stage in self._stages[::-1])
        pairs = zip(kinds, self._contents[::-1], strict=True)
        changing = (pair for pair in pairs if pair[0] not in tf_pipelines.TRANSPARENT)
        return ((f"{n}.{kind}", kind, held) for n, (kind, held) in enumerate(changing))


def _is_seed(variable: Any) -> bool:
    return bool(variable.dtype.is_integer and variable.shape.num_elements() <= _MOST_SEED_WORDS)


def _advice_on_draws(stage: Any, held: tf_pipelines.StageContents) -> str:
    """What would make the random numbers of a stage's function repeat. Empty if they do.

    With a seed, an operation of tf.random begins its sequence again in each pass.
    """
    has_state = not held.operations.isdisjoint(_STATE_OPS)
    if not (has_state or draws(held.operations)):
        return ""
    calls = getattr(stage, "_num_parallel_calls", None)
    if calls is not None and int(calls) != 1:
        return "its threads draw in any order even without a stop, so leave num_parallel_calls out"
    if has_state and not any(map(_is_seed, held.variables)):
        return "the variables that it assigns are not saved, so pass them in state="
    return "call keras.utils.set_random_seed before making it" if held.draws_unseeded else ""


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
