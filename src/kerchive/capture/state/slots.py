"""Optimizer slots, each of which goes by the variable that it belongs to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from kerchive.capture.restore import compatibility
from kerchive.capture.restore.undo import Undo
from kerchive.capture.state.walk import StateNode, Walk
from kerchive.display import table
from kerchive.errors import MismatchError
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import paths
from kerchive.snapshot.manifest import OptimizerInfo, TensorInfo

_WAITING = "_kerchive_waiting"


def _slot_path(optimizer: StateNode, slot: str, owner: str | None, index: int) -> str:
    return f"{optimizer.path}/{paths.escape(slot)}/{owner or f'#{index}'}"


def place_slots(walk: Walk, optimizer: StateNode) -> Iterator[tuple[str, int, StateNode]]:
    """Give each slot its place, and yield it with its kind and its variable's index."""
    contents = walk.fw.optimizers.contents(optimizer.obj)
    owners = owners_of(walk, optimizer) or []
    for slot, variables in contents.slots.items():
        for index, variable in enumerate(variables):
            if variable is not None:
                path = _slot_path(optimizer, slot, getattr(owners[index], "path", None), index)
                yield (
                    slot,
                    index,
                    walk.add_leaf(StateNode(path, variable, Role.VARIABLE, optimizer)),
                )


def owners_of(walk: Walk, optimizer: StateNode) -> list[StateNode | None] | None:
    """The places of the variables that an optimizer was built on; None while it is not built."""
    keys = walk.fw.optimizers.contents(optimizer.obj).keys
    if keys is None:
        return None
    places = walk.variables_by_key(optimizer.obj)
    return [places.get(key) for key in keys]


def describe(walk: Walk, optimizer: StateNode) -> OptimizerInfo:
    info = OptimizerInfo(type(optimizer.obj).__name__)
    if (owners := owners_of(walk, optimizer)) is not None:
        info.variables = [owner.path if owner else None for owner in owners]
        for slot, index, place in place_slots(walk, optimizer):
            info.slots.setdefault(slot, [None] * len(owners))[index] = place.path
    return info


def pair_up(live: list[str | None], stored: list[str | None]) -> list[int | None] | str:
    """For each live variable, given by its stored path, its index in the stored optimizer.

    Where neither side can name the variables, position decides. Returns a reason if it cannot.
    """
    indices = {path: index for index, path in enumerate(stored) if path is not None}
    pairs = [indices.get(path) if path is not None else None for path in live]
    if any(live) and any(stored) and None not in stored:
        return pairs
    rest = [index for index in range(len(stored)) if index not in pairs]
    if len(rest) != pairs.count(None):
        return f"stored for {len(stored)} variables, built for {len(live)}"
    positions = iter(rest)
    return [next(positions) if index is None else index for index in pairs]


def stored_slot(info: OptimizerInfo, slot: str, index: int | None) -> str | None:
    return None if index is None or slot not in info.slots else info.slots[slot][index]


@dataclass
class Waiting:
    """Stored state for an optimizer that is built only when it first sees its variables."""

    fw: Framework
    optimizer: Any
    path: str
    info: OptimizerInfo
    arrays: dict[str, NDArray[Any]]
    # The stored path of a variable, where it has one.
    identify: Callable[[Any], str | None]

    def install(self) -> None:
        vars(self.optimizer)[_WAITING] = self
        self.fw.optimizers.around_build(self.optimizer, self._build)

    def _build(self, build: Callable[[], None], variables: list[Any]) -> None:
        undo = Undo(self.fw, Walk(self.fw).visit({self.path: self.optimizer}))
        try:
            build()
            for variable, array in self._writes(variables):
                self.fw.variables.write(variable, array)
        except MismatchError:
            # Unbuilt again, so that catching the error cannot lead to training without the state.
            undo.roll_back()
            raise
        cancel(self.fw, self.optimizer)

    def _writes(self, variables: list[Any]) -> list[tuple[Any, NDArray[Any]]]:
        fw = self.fw
        walk = Walk(fw).visit({self.path: self.optimizer})
        targets = {p.path: p.obj for p in walk.having(Role.VARIABLE) if p.path in self.arrays}
        contents = fw.optimizers.contents(self.optimizer)
        stored = {fw.optimizers.key(self.optimizer, v): self.identify(v) for v in variables}
        pairs = pair_up([stored.get(key) for key in contents.keys or ()], self.info.variables or [])
        problems = {self.path: pairs} if isinstance(pairs, str) else {}
        for slot, members in contents.slots.items() if not isinstance(pairs, str) else ():
            for variable, index in zip(members, pairs, strict=True):
                path = stored_slot(self.info, slot, index)  # type: ignore[arg-type]
                if variable is not None and path in self.arrays:
                    targets[path] = variable
        for slot in self.info.slots.keys() - contents.slots.keys():
            problems[f"{self.path}/{slot}"] = "is in the file, but not in the optimizer"
        writes = []
        for path, variable in targets.items():
            array = self.arrays[path]
            reason = compatibility.conflict(
                fw, variable, TensorInfo(array.dtype.name, array.shape, 0)
            )
            converted = None if reason else compatibility.converted(fw, variable, array)
            if converted is None:
                problems[path] = reason or "does not fit the variable's dtype"
            else:
                writes.append((variable, converted))
        if problems:
            raise MismatchError(
                "The optimizer state that was restored earlier does not fit these variables.\n"
                f"{table(problems)}\nUse it on the variables that it was saved with, or start "
                "with a new optimizer.",
                problems,
            )
        return writes


def cancel(fw: Framework, optimizer: Any) -> None:
    if vars(optimizer).pop(_WAITING, None) is not None:
        fw.optimizers.around_build(optimizer, None)


def carry_over(optimizer: StateNode, info: OptimizerInfo) -> dict[str, NDArray[Any]]:
    """Put state that is still waiting into `info`, and return its arrays by their new paths."""
    waiting: Waiting | None = vars(optimizer.obj).get(_WAITING)
    if waiting is None:
        return {}
    rest, arrays = dict(waiting.arrays), {}
    info.variables = [None] * len(waiting.info.variables or ())
    for slot, stored in waiting.info.slots.items():
        info.slots[slot] = [None] * len(stored)
        for index, path in enumerate(stored):
            if path in rest:
                info.slots[slot][index] = moved = _slot_path(optimizer, slot, None, index)
                arrays[moved] = rest.pop(path)
    return arrays | {optimizer.path + p.removeprefix(waiting.path): a for p, a in rest.items()}
