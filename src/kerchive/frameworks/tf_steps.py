"""Whether a traced TensorFlow step draws from a generator whose state cannot be read."""

import itertools
import types
import weakref
from typing import Any

import tensorflow as tf

from kerchive.introspection.assignments import closure_of

_RANDOM_OPS = (
    "Random",
    "Multinomial",
    "TruncatedNormal",
    "ParameterizedTruncatedNormal",
    "SampleDistortedBoundingBox",
    "UniformCandidateSampler",
    "LogUniformCandidate",
)
_drawing_graphs = weakref.WeakKeyDictionary[Any, bool]()


def _operations(graph: Any) -> set[str]:
    definition = graph.as_graph_def()
    inner = (node for function in definition.library.function for node in function.node_def)
    return {node.op for node in itertools.chain(definition.node, inner)}


def draws(operations: set[str]) -> bool:
    """Whether any of the operations draws from a stateful random generator."""
    return any(op.startswith(_RANDOM_OPS) and "Dataset" not in op for op in operations)


def traced_step_draws(model: Any) -> bool | None:
    """Whether the step that a model has traced draws from such a generator. None if it has none."""
    pending, seen, graphs = [vars(model).get("train_function")], set[int](), list[Any]()
    while pending:
        if id(function := pending.pop()) in seen:
            continue
        seen.add(id(function))
        if isinstance(function, types.FunctionType):
            pending += closure_of(function).values()
        elif isinstance(function, tf.__internal__.function.Function):
            graphs += (trace.graph for trace in function._function_cache.values())
    for graph in graphs:
        if graph not in _drawing_graphs:
            _drawing_graphs[graph] = draws(_operations(graph))
    return any(_drawing_graphs[graph] for graph in graphs) if graphs else None


def trace_step(model: Any, element_spec: Any) -> bool:
    """Trace a training step without running it. Returns whether it draws from such a generator."""

    def step(data: Any) -> None:
        data = tf.nest.map_structure(
            lambda part: None if isinstance(part, tf.experimental.Optional) else part, data
        )
        model.distribute_strategy.run(model.train_step, args=(data,))

    try:
        graph = tf.function(step).get_concrete_function(element_spec).graph
    except Exception:
        # A step that only runs eagerly. The caller reports any state that found no variable.
        return False
    return draws(_operations(graph))
