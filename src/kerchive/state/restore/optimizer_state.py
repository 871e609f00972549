"""Pair an optimizer's slots with stored ones, now or when the optimizer is first built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from kerchive.display import table
from kerchive.errors import MismatchError
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.snapshot.manifest import OptimizerInfo, TensorInfo
from kerchive.state.restore import compatibility
from kerchive.state.restore.undo import AttributeBackup
from kerchive.state.slots import DEFERRED_ATTRIBUTE, DeferredState
from kerchive.state.walk import Walk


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
    """The stored path of one kind of slot, for the variable at `index`. None if it has none."""
    return None if index is None or slot not in info.slots else info.slots[slot][index]


@dataclass
class DeferredRestore:
    """Restores an optimizer when it is built, which is only when it first sees its variables."""

    fw: Framework
    optimizer: Any
    state: DeferredState
    # The stored path of a variable, where it has one.
    identify: Callable[[Any], str | None]
    cast: bool = False

    def install(self) -> None:
        vars(self.optimizer)[DEFERRED_ATTRIBUTE] = self.state
        self.fw.optimizers.around_build(self.optimizer, self._build)

    def _build(self, build: Callable[[], None], variables: list[Any]) -> None:
        backup = AttributeBackup(self.fw, Walk(self.fw).visit({self.state.path: self.optimizer}))
        try:
            build()
            for variable, array in self._writes(variables):
                self.fw.variables.write(variable, array)
        except MismatchError:
            # Unbuilt again, so that catching the error cannot lead to training without the state.
            backup.roll_back()
            raise
        cancel_deferred(self.fw, self.optimizer)

    def _writes(self, variables: list[Any]) -> list[tuple[Any, NDArray[Any]]]:
        """Each variable of the newly built optimizer with its stored value, or a MismatchError."""
        fw, state = self.fw, self.state
        walk = Walk(fw).visit({state.path: self.optimizer})
        targets = {
            node.path: node.obj for node in walk.having(Role.VARIABLE) if node.path in state.arrays
        }
        contents = fw.optimizers.contents(self.optimizer)
        stored = {fw.optimizers.key(self.optimizer, v): self.identify(v) for v in variables}
        pairs = pair_up(
            [stored.get(key) for key in contents.keys or ()], state.info.variables or []
        )
        problems = {}
        if isinstance(pairs, str):
            problems[state.path] = pairs
        else:
            for slot, members in contents.slots.items():
                for variable, index in zip(members, pairs, strict=True):
                    path = stored_slot(state.info, slot, index)
                    if variable is not None and path in state.arrays:
                        targets[path] = variable
        for slot in state.info.slots.keys() - contents.slots.keys():
            problems[f"{state.path}/{slot}"] = "is in the file, but not in the optimizer"
        writes = []
        for path, variable in targets.items():
            array = state.arrays[path]
            reason = compatibility.conflict(
                fw, variable, TensorInfo(array.dtype.name, array.shape, 0), cast=self.cast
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


def cancel_deferred(fw: Framework, optimizer: Any) -> None:
    """Drop the restored state that an optimizer holds for its build, if any."""
    if vars(optimizer).pop(DEFERRED_ATTRIBUTE, None) is not None:
        fw.optimizers.around_build(optimizer, None)
