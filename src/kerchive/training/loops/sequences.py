"""A PyDataset or a Sequence, whose epoch hooks are logged so that they can be run again."""

from collections.abc import Iterable
from typing import Any

import msgspec

from kerchive.frameworks import randomness
from kerchive.training.loops.own_state import OwnState
from kerchive.training.loops.schema import SequenceState

_HOOKS = {"b": "on_epoch_begin", "e": "on_epoch_end"}


class WatchedSequence:
    """A proxy for a PyDataset or a Sequence, which logs the calls of its epoch hooks."""

    def __init__(self, dataset: Any, own: OwnState) -> None:
        self.dataset = dataset
        self.own = own
        self.is_muted = False
        # Each call of a hook, with the earlier state of the global generators that it drew from.
        self._calls: list[tuple[str, dict[str, bytes]]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dataset, name)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __len__(self) -> int:
        return len(self.dataset)

    def on_epoch_begin(self) -> None:
        self._call("b")

    def on_epoch_end(self) -> None:
        self._call("e")

    def has_hooks(self) -> bool:
        return any(map(self._defines, _HOOKS))

    def _defines(self, hook: str) -> bool:
        """Whether the user's class defines the hook."""
        owner = next((c for c in type(self.dataset).__mro__ if _HOOKS[hook] in vars(c)), None)
        return owner is not None and not (
            owner.__name__ in ("PyDataset", "Sequence") and "keras" in owner.__module__
        )

    def _call(self, hook: str) -> None:
        """Run a hook, and log it unless the dataset saves its own state."""
        if self.is_muted:
            return
        has_own_methods = hasattr(self.dataset, "get_state") and hasattr(self.dataset, "set_state")
        is_logged = self._defines(hook) and not has_own_methods
        before = randomness.of_data() if is_logged else {}
        getattr(self.dataset, _HOOKS[hook])()
        if is_logged:
            after = randomness.of_data()
            self._calls.append((hook, {n: s for n, s in before.items() if s != after[n]}))

    def state(self) -> SequenceState:
        return SequenceState(msgspec.msgpack.encode(self._calls), self.own.get())

    def rewind(self, stored: SequenceState) -> list[str]:
        """Run the logged hooks again and restore the state. Returns why it is not what it was."""
        self._calls = msgspec.msgpack.decode(stored.calls, type=list[tuple[str, dict[str, bytes]]])
        for hook, generators in self._calls:
            randomness.put_for_data(generators)
            getattr(self.dataset, _HOOKS[hook])()
        return self.own.put(stored.own)

    def read_ahead_hazards(self, indices: Iterable[int]) -> list[str]:
        """A reason why a resume is inexact, if loading the first of `indices` changes any state.

        Batches that were loaded early have used up random numbers that no step has seen.
        """
        index = next(iter(indices), None)
        if index is None or not self.own.changes_on(lambda: self.dataset[index]):
            return []
        return [
            f"Keras loads batches of {self.own.name} ahead, and loading one changes its state or "
            "a global random generator; seed each batch from its index and the epoch"
        ]
