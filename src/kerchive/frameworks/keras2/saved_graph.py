"""What the graph of a SavedModel can do once it is loaded."""

import re
from collections.abc import Iterator
from typing import Any

from tensorflow.python.framework import op_def_registry
from tensorflow.python.saved_model import loader_impl

# Whether TensorFlow counts them as stateful or not, these take paths or call Python.
_REACHING_OUT = re.compile(
    r"File|PyFunc|Dataset|Reader|Debug|ImmutableConst|Remap|UnigramCandidate|Skipgram"
)
# Stateful operations whose state is in the model: variables, control flow, draws and tables.
_WITHIN_THE_MODEL = re.compile(
    r"Var|Resource|Call$|^(If|While|Case)$|Assert|CheckNumerics|Cudnn|TensorArray|Table"
    r"|Random|Rng|Stateful|Normal|Multinomial|Sample"
)


def operations_beyond_computing(folder: str) -> set[str]:
    """The operations that a SavedModel's functions can reach, and that do more than compute."""
    found: set[str] = set()
    for graph in loader_impl.parse_saved_model(folder).meta_graphs:
        library = {f.signature.name: f.node_def for f in graph.graph_def.library.function}
        # From TensorFlow 2 on, the outer graph and the saver's functions are never run.
        is_outer_run = not graph.HasField("object_graph_def")
        nodes = list(graph.graph_def.node) if is_outer_run else []
        names = [*graph.object_graph_def.concrete_functions]
        names += (each.gradient_func for each in graph.graph_def.library.registered_gradients)
        seen: set[str] = set()
        while nodes or names:
            if not names:
                node = nodes.pop()
                names += _functions_of(node)
                if node.op not in library and not _only_computes(node.op):
                    found.add(node.op)
            elif (name := names.pop()) not in seen:
                seen.add(name)
                nodes += library.get(name, ())
    return found


def _functions_of(node: Any) -> Iterator[str]:
    """The names of the functions that a node may call."""
    yield node.op
    for attribute in node.attr.values():
        yield from (function.name for function in (attribute.func, *attribute.list.func))


def _only_computes(operation: str) -> bool:
    definition = op_def_registry.get(operation)
    if definition is None or _REACHING_OUT.search(operation):
        return False
    return not definition.is_stateful or bool(_WITHIN_THE_MODEL.search(operation))
