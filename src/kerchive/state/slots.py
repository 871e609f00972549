"""Optimizer slots, whose paths follow those of the variables that they belong to."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from kerchive.frameworks.kinds import Role
from kerchive.snapshot import paths
from kerchive.snapshot.manifest import OptimizerInfo
from kerchive.state.walk import StateNode, Walk

# The attribute in which an optimizer holds its `DeferredState`.
DEFERRED_ATTRIBUTE = "_kerchive_waiting"


@dataclass(frozen=True)
class DeferredState:
    """Restored state that an optimizer holds until it is built, under its stored paths."""

    path: str
    info: OptimizerInfo
    arrays: dict[str, NDArray[Any]]


def _slot_path(optimizer: StateNode, slot: str, owner: str | None, index: int) -> str:
    return f"{optimizer.path}/{paths.escape(slot)}/{owner or f'#{index}'}"


def add_slots(
    walk: Walk, optimizer: StateNode, owners: list[StateNode | None] | None = None
) -> Iterator[tuple[str, int, StateNode]]:
    """Add each slot to the walk, and yield its kind, its variable's index and its node.

    `owners` is the result of `owners_of`, if the caller has it.
    """
    owners = owners or owners_of(walk, optimizer) or []
    for slot, variables in walk.fw.optimizers.contents(optimizer.obj).slots.items():
        for index, variable in enumerate(variables):
            if variable is not None:
                path = _slot_path(optimizer, slot, getattr(owners[index], "path", None), index)
                yield (
                    slot,
                    index,
                    walk.add_leaf(StateNode(path, variable, Role.VARIABLE, optimizer)),
                )


def variables_and_slots(walk: Walk) -> list[Any]:
    """A walk's variables, and the slots of its optimizers, which it does not visit by itself."""
    found = [node.obj for node in walk.having(Role.VARIABLE)]
    for node in walk.having(Role.OPTIMIZER):
        kinds = walk.fw.optimizers.contents(node.obj).slots.values()
        found += (slot for kind in kinds for slot in kind if slot is not None)
    return found


def owners_of(walk: Walk, optimizer: StateNode) -> list[StateNode | None] | None:
    """The nodes of the variables that an optimizer was built on; None while it is not built."""
    keys = walk.fw.optimizers.keys(optimizer.obj)
    if keys is None:
        return None
    nodes = walk.variables_by_key(optimizer.obj)
    return [nodes.get(key) for key in keys]


def describe(walk: Walk, optimizer: StateNode) -> OptimizerInfo:
    """An optimizer's entry in the manifest. This adds its slots to the walk."""
    info = OptimizerInfo(type(optimizer.obj).__name__)
    if (owners := owners_of(walk, optimizer)) is not None:
        info.variables = [owner.path if owner else None for owner in owners]
        for slot, index, node in add_slots(walk, optimizer, owners):
            if slot not in info.slots:
                info.slots[slot] = [None] * len(owners)
            info.slots[slot][index] = node.path
    return info


def carry_over(optimizer: StateNode, info: OptimizerInfo) -> dict[str, NDArray[Any]]:
    """Put an optimizer's deferred state into `info`, and return its arrays by their new paths."""
    deferred: DeferredState | None = vars(optimizer.obj).get(DEFERRED_ATTRIBUTE)
    if deferred is None:
        return {}
    rest, arrays = dict(deferred.arrays), {}
    info.variables = [None] * len(deferred.info.variables or ())
    for slot, stored in deferred.info.slots.items():
        info.slots[slot] = [None] * len(stored)
        for index, path in enumerate(stored):
            if path in rest:
                info.slots[slot][index] = moved = _slot_path(optimizer, slot, None, index)
                arrays[moved] = rest.pop(path)
    return arrays | {optimizer.path + p.removeprefix(deferred.path): a for p, a in rest.items()}
