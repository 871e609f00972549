"""The constants that a functional graph passes to its layers and operations.

A restore sets those that are arrays, as it does a layer's array attributes: one that was drawn at
random, or came from a layer that is in no graph, is state. Numbers are settings.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role, StateAccessor
from kerchive.state import live_codec

_ARRAYS = Role.ARRAY, Role.TENSOR


def accessor(fw: Framework, model: Any) -> StateAccessor | None:
    """The accessor of a network's constants. None if it has none."""
    leaves = live_codec.leaves(fw, fw.graphs.arguments(model))
    if not any(role in _ARRAYS or _is_finite_float(leaf) for leaf, role in leaves):
        return None

    def put(stored: dict[str, Any]) -> None:
        live = _constants(fw, model)
        changed = {
            id(live[name]): stored[name]
            for name in _settable(fw, live, stored)
            if not live_codec.same(fw, live[name], stored[name])
        }
        if changed:
            fw.graphs.replace_arguments(model, changed)

    def other_settings(stored: dict[str, Any]) -> list[str]:
        live = _constants(fw, model)
        if live.keys() != stored.keys():
            return ["the constants in the graph"]
        left = live.keys() - _settable(fw, live, stored)
        differing = (name for name in left if not live_codec.same(fw, live[name], stored[name]))
        return [f"a constant of {name}" for name in sorted(differing)]

    return StateAccessor(
        lambda: _constants(fw, model), put, traced=True, other_settings=other_settings
    )


def _settable(fw: Framework, live: dict[str, Any], stored: dict[str, Any]) -> list[str]:
    """The arrays that can take the stored ones' values. None can, if the graphs are not alike."""
    return [
        name
        for name, value in live.items()
        if live.keys() == stored.keys()
        and fw.objects.role(value) in _ARRAYS
        and fw.objects.role(stored[name]) in _ARRAYS
        and tuple(value.shape) == tuple(stored[name].shape)
    ]


def _numbered(constants: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Constants by the class that they are passed to, and their position among that class's."""
    counts, found = collections.Counter[str](), {}
    for kind, constant in constants:
        found[f"{kind}.{counts[kind]}"] = constant
        counts[kind] += 1
    return found


def _constants(fw: Framework, model: Any) -> dict[str, Any]:
    def within(value: Any) -> Iterator[Any]:
        if isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                yield from within(item)
        elif fw.objects.role(value) in _ARRAYS or _is_finite_float(value):
            yield value

    graph = fw.graphs.graph(model)
    return _numbered(
        (type(call.operation).__name__, constant)
        for call in (graph.calls if graph else ())
        for constant in within([call.args, call.kwargs])
    )


def _is_finite_float(value: Any) -> bool:
    return isinstance(value, float | np.floating) and bool(np.isfinite(value))
