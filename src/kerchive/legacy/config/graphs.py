"""The nodes of a functional model's config, in each form that they have had."""

import collections
import graphlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from kerchive.legacy.config import raw_operations
from kerchive.legacy.config.ir import (
    CallSpec,
    Network,
    ObjectSpec,
    Operation,
    Output,
    mapped,
    outputs_in,
)

_CONSTANT = "_CONSTANT_VALUE"
_MERGES = ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate", "Dot")


@dataclass(frozen=True)
class TensorRef:
    """A tensor, as a config names it."""

    layer: str
    node: int
    index: int


@dataclass
class RawOperation:
    """A layer that holds one operation of a TensorFlow graph."""

    config: dict[str, Any]


def _is_tensor_ref(value: Any) -> bool:
    if not isinstance(value, list | tuple) or len(value) not in (3, 4):
        return False
    return (
        isinstance(value[0], str)
        and isinstance(value[1], int)
        and (value[0] == _CONSTANT or isinstance(value[2], int))
    )


def _with_tensor_refs(value: Any, kwargs: dict[str, Any]) -> Any:
    """A nest with `TensorRef`s. The keywords that Keras 2 puts beside them go to `kwargs`."""
    if _is_tensor_ref(value):
        kwargs.update(value[3] if len(value) == 4 else ())
        return value[2] if value[0] == _CONSTANT else TensorRef(*value[:3])
    if isinstance(value, list | tuple):
        return [_with_tensor_refs(item, kwargs) for item in value]
    if isinstance(value, dict):
        return {key: _with_tensor_refs(item, kwargs) for key, item in value.items()}
    return value


def _unwrapped(nest: Any) -> Any:
    return nest[0] if isinstance(nest, list) and len(nest) == 1 else nest


def _arguments(layer: Any, node: Any) -> tuple[list[Any], dict[str, Any]]:
    """The positional and the keyword arguments of one call of a layer."""
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        args, kwargs = list(node["args"]), dict(node["kwargs"])
        is_merge = isinstance(layer, ObjectSpec) and layer.cls.module == "keras.layers"
        return [args] if is_merge and layer.cls.name in _MERGES and len(args) > 1 else args, kwargs
    kwargs = {}
    first = _with_tensor_refs(node, kwargs)
    kwargs = {key: _with_tensor_refs(value, {}) for key, value in kwargs.items()}
    return [first if isinstance(layer, Operation | RawOperation) else _unwrapped(first)], kwargs


def slices(spec: Any) -> Any:
    """An index, with Python's slices in place of their stored form."""
    if isinstance(spec, dict) and spec.keys() == {"start", "stop", "step"}:
        return slice(spec["start"], spec["stop"], spec["step"])
    return tuple(map(slices, spec)) if isinstance(spec, list | tuple) else spec


def is_input(layer: Any) -> bool:
    return isinstance(layer, ObjectSpec) and layer.cls.is_keras and layer.cls.name == "InputLayer"


def network(
    config: dict[str, Any], layers: dict[str, Any], decode: Callable[[Any], Any]
) -> Network:
    """The graph of a functional model, whose `layers` have been parsed."""
    nodes: dict[str, list[tuple[list[Any], dict[str, Any]]]] = {}
    for name, entry in zip(layers, config["layers"], strict=True):
        found = [_arguments(layers[name], decode(n)) for n in entry.get("inbound_nodes") or ()]
        nodes[name] = [([], {})] if is_input(layers[name]) else found
    ends = [
        _unwrapped(_with_tensor_refs(decode(config[key]), {}))
        for key in ("input_layers", "output_layers")
    ]
    # Some releases count a nested model's own graph as its first node, and some do not.
    last: dict[str, int] = collections.defaultdict(int)
    for ref in _tensor_refs_in([nodes, ends]):
        last[ref.layer] = max(last[ref.layer], ref.node)
    offsets = {name: max(0, last[name] + 1 - len(found)) for name, found in nodes.items()}
    calls = {name: [CallSpec(layers[name]) for _ in found] for name, found in nodes.items()}

    def output(leaf: Any) -> Any:
        if not isinstance(leaf, TensorRef):
            return leaf
        return Output(calls[leaf.layer][max(0, leaf.node - offsets[leaf.layer])], leaf.index)

    pairs = [(n, *pair) for n in nodes for pair in zip(calls[n], nodes[n], strict=True)]
    for name, call, (args, kwargs) in pairs:
        call.args, call.kwargs = mapped(output, args), mapped(output, kwargs)
        if isinstance(raw := layers[name], RawOperation):
            vars(call).update(vars(raw_operations.call(raw.config, outputs_in(call.args), name)))
        elif "slice_spec" in call.kwargs:
            call.kwargs["slice_spec"] = slices(call.kwargs["slice_spec"])
    _refuse_circles([call for _, call, _ in pairs])
    name = config.get("name") or "model"
    losses = added_losses(call for _, call, _ in pairs)
    return Network(
        name, mapped(output, ends[0]), mapped(output, ends[1]), name, losses, list(layers.values())
    )


def added_losses(calls: Iterable[CallSpec]) -> list[Output]:
    adding = (c for c in calls if isinstance(c.layer, ObjectSpec) and c.layer.cls.name == "AddLoss")
    return outputs_in([call.args for call in adding])


def _tensor_refs_in(nest: Any) -> list[TensorRef]:
    found: list[Any] = []
    mapped(found.append, nest)
    return [leaf for leaf in found if isinstance(leaf, TensorRef)]


def _refuse_circles(calls: list[CallSpec]) -> None:
    feeds = {call: [o.call for o in outputs_in([call.args, call.kwargs])] for call in calls}
    try:
        graphlib.TopologicalSorter(feeds).prepare()
    except graphlib.CycleError:
        raise ValueError("a layer takes its own output") from None
