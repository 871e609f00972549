"""Optimizers: which variable each slot belongs to, and building them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import msgspec

from kerchive.frameworks.base.objects import Objects
from kerchive.frameworks.kinds import Role

# Gets a function that does the real build, and the variables.
BuildHandler = Callable[[Callable[[], None], list[Any]], None]

_REGISTRIES = frozenset({"_variables", "_trainable_variables", "_weights", "_slots"})


class OptimizerContents(msgspec.Struct, frozen=True):
    """An optimizer's attributes, sorted into its slots and the rest."""

    # The keys of the variables that it was built on, or None while it is not built.
    keys: list[Any] | None
    # For each kind of slot, the variable (or None) that belongs to each of those.
    slots: dict[str, list[Any]]
    # Its other attributes, and variables that it holds in none.
    attributes: dict[str, Any]
    tracked: list[Any]


class Optimizers(ABC):
    """Finds an optimizer's slots and the variables that they belong to, and builds optimizers."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects

    @abstractmethod
    def key(self, optimizer: Any, variable: Any) -> Any:
        """The key under which the optimizer knows a variable. None if it cannot know it."""

    @abstractmethod
    def keys(self, optimizer: Any) -> list[Any] | None:
        """The keys of the variables that the optimizer was built on. None until it is built."""

    def _aliases(self, optimizer: Any) -> list[Any]:
        """Other keys, in the same order, by which an optimizer may index a dict of slots."""
        return []

    def contents(self, optimizer: Any) -> OptimizerContents:
        return self._contents_for(optimizer, self.keys(optimizer))

    def _contents_for(self, optimizer: Any, keys: list[Any] | None) -> OptimizerContents:
        slots, attributes = {}, {}
        for name, value in vars(optimizer).items():
            if name in _REGISTRIES or name.startswith(("_self_", "_kerchive_")):
                continue
            per_variable = self._per_variable(optimizer, value, keys) if keys else None
            if per_variable is None:
                attributes[name] = value
            else:
                slots[name.lstrip("_")] = per_variable
        return OptimizerContents(
            keys, slots, attributes, list(vars(optimizer).get("_variables", ()))
        )

    def _per_variable(self, optimizer: Any, value: Any, keys: list[Any]) -> list[Any] | None:
        """An attribute's variables in the order of `keys`, if it is a list or a dict of slots."""
        candidates: list[Any] = []
        if isinstance(value, list | tuple) and len(value) == len(keys):
            candidates = list(value)
        elif isinstance(value, dict) and value:
            for names in (keys, self._aliases(optimizer), range(len(keys))):
                if set(value) <= set(names):
                    candidates = [value.get(name) for name in names]
                    break
        samples = dict(zip(map(type, candidates), candidates, strict=True)).values()
        roles = {self._objects.role(item) for item in samples if item is not None}
        return candidates if roles == {Role.VARIABLE} else None

    def is_legacy(self, optimizer: Any) -> bool:
        """Whether the optimizer is of the kind that Keras 2 had before 2.11."""
        return False

    def _build_method(self, optimizer: Any) -> str:
        """The name of the method that makes the optimizer's slots."""
        return "build"

    def build(self, optimizer: Any, variables: list[Any]) -> None:
        with self._objects.backend.scope_of(optimizer):
            getattr(optimizer, self._build_method(optimizer))(variables)

    def counter(self, optimizer: Any) -> Any:
        """The variable that counts its steps. None if it has not been made."""
        return vars(optimizer).get("_iterations")

    def has_stepped(self, optimizer: Any) -> bool:
        counter = self.counter(optimizer)
        return counter is not None and bool(counter.numpy())

    def around_build(self, optimizer: Any, handler: BuildHandler | None) -> None:
        """Hand the optimizer's next builds to `handler`, outside any trace. None cancels it."""
        method = self._build_method(optimizer)
        vars(optimizer).pop(method, None)
        if handler is None:
            return

        def build(variables: Any) -> None:
            variables = list(variables)
            with self._objects.backend.eagerly():
                handler(lambda: getattr(type(optimizer), method)(optimizer, variables), variables)

        vars(optimizer)[method] = build

    @abstractmethod
    def decay_exemptions(self, optimizer: Any) -> tuple[list[Any], list[str]]:
        """The keys and the name patterns given to `exclude_from_weight_decay`."""

    def unsaved_state(self, optimizer: Any) -> str | None:
        """Why a copy of the optimizer would make other updates, if it would."""
        return None

    def constructor_state(self, optimizer: Any) -> dict[str, Any]:
        """What a user's `__init__` leaves in the base class, beside the base's own arguments."""
        return {}
