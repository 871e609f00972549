"""Trace a resumed `fit`'s steps with the attributes that the first `fit` traced them with.

A compiled step keeps the values that it was traced with, whatever a callback sets later.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from kerchive.frameworks import Framework
from kerchive.state import children, digests
from kerchive.state.tracking.members import Member
from kerchive.state.tracking.tracker import Tracker

TRAIN, TEST = "train_function", "test_function"


class TracedSettings:
    """For a model's step functions, the attributes that had changed when each was traced."""

    def __init__(self, fw: Framework, model: Any, tracker: Tracker) -> None:
        self._fw, self._model, self._tracker = fw, model, tracker
        # PyTorch's compiler checks attributes at each call.
        self._is_compiled = fw.backend != "torch" and not getattr(model, "run_eagerly", False)
        # Weak, as JAX uses an old function's trace for a new one while the old one lives.
        self._functions: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._settings: dict[str, dict[str, Any]] = {}
        self._originals: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        # A batch of a new shape is traced anew, and most shapes have come by the end of an epoch.
        self._is_first_epoch = False
        self._unsure: set[str] = set()

    def _changed(self) -> dict[str, Any]:
        return self._tracker.changed_data(self._tracker.members())

    def _is_current(self, name: str) -> bool:
        """Whether the model still has the function that was last noted."""
        return name in self._functions and vars(self._model).get(name) is self._functions[name]

    def note(self, name: str) -> None:
        """Record the attributes if the step function that is about to run is a new one."""
        function = vars(self._model).get(name)
        if self._is_compiled and function is not None and not self._is_current(name):
            self._functions[name], self._settings[name] = function, self._changed()
            self._is_first_epoch |= name == TRAIN

    def steps_ended(self) -> None:
        self._check()
        self._is_first_epoch = False

    def _check(self) -> None:
        if self._is_first_epoch and self._is_current(TRAIN):
            sides = [self._changed(), self._settings[TRAIN]]
            first, second = ({p: digests.of(self._fw, v) for p, v in s.items()} for s in sides)
            self._unsure.update(path for path, _ in first.items() ^ second.items())

    def settings(self) -> dict[str, dict[str, Any]]:
        return {name: found for name, found in self._settings.items() if self._is_current(name)}

    def reasons(self) -> list[str]:
        self._check()
        return [
            f"{self._tracker.label(path)} changes between steps, and a compiled step may hold any "
            "of its values; keep it in a variable, or compile with run_eagerly=True"
            for path in sorted(self._unsure, key=str)[:1]
        ]

    def put(self, stored: dict[str, dict[str, Any]]) -> None:
        """Have each function see the attributes that it was traced with, whenever it is called."""
        if not self._is_compiled:
            return
        for name in stored.keys() & {TRAIN, TEST}:
            getattr(self._model, f"make_{name}")()
            original, self._settings[name] = vars(self._model)[name], stored[name]
            wrapped = self._wrapped(name, original)
            self._functions[name] = vars(self._model)[name] = wrapped
            self._originals[wrapped] = original

    def _wrapped(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        earlier = None

        def step(*arguments: Any) -> Any:
            nonlocal earlier
            if earlier is None:
                earlier = self._differences(self._settings[name])
            if not earlier:
                return original(*arguments)
            with _set_to(earlier):
                return original(*arguments)

        return step

    def _differences(self, traced: dict[str, Any]) -> list[tuple[Member, Any]]:
        """Each member whose value was another at the trace, with that value."""
        members, found = self._tracker.members(), []
        changed = self._tracker.changed_data(members)
        for path, member in members.items():
            if path not in changed and path not in traced:
                continue
            try:
                value = traced[path] if path in traced else self._tracker.first_content(member)
                _value_of(member)
            except (KeyError, AttributeError):
                continue
            is_same = digests.of(self._fw, value) == digests.of(self._fw, member.value)
            if member.group.assign is not None and not is_same:
                found.append((member, value))
        return found

    def release(self) -> None:
        """Give the model its own step functions back."""
        for name in filter(self._is_current, (TRAIN, TEST)):
            function = self._functions[name]
            vars(self._model)[name] = self._originals.get(function, function)


def _value_of(member: Member) -> Any:
    owner = member.owner
    if isinstance(owner, dict | list) or children.has_own_rule(owner):
        return children.of(owner).items[member.key]
    return getattr(owner, member.key)


@contextlib.contextmanager
def _set_to(values: list[tuple[Member, Any]]) -> Iterator[None]:
    """Give members other values for the time of the block."""
    present = [(member, _value_of(member)) for member, _ in values]
    try:
        _assign(values)
        yield
    finally:
        _assign(present)


def _assign(values: list[tuple[Member, Any]]) -> None:
    # A layer's flag also sets its children's, so those come later.
    for member, value in values:
        if member.group.assign is not None:
            member.group.assign(member.key, value)
