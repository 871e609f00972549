"""What a user's data source keeps for itself: counters, generators and the order of its samples."""

import sys
from collections.abc import Callable
from typing import Any

from kerchive.frameworks import randomness
from kerchive.state.tracking import restorer
from kerchive.state.tracking.changes import ObjectState
from kerchive.state.tracking.tracker import Tracker


def is_loader(source: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(source, torch.utils.data.DataLoader))


def has_own_state(source: Any) -> bool:
    """Whether it is a PyDataset, a Sequence or a DataLoader."""
    return hasattr(source, "on_epoch_end") or is_loader(source)


class OwnState:
    """The state that one PyDataset, Sequence or DataLoader keeps for itself."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self.name = type(tracker.root).__name__
        # The members that the script now gives other values, which a checkpoint must not replace.
        self.edited: set[str] = set()

    def get(self) -> ObjectState:
        return self._tracker.state()

    def put(self, stored: ObjectState | None) -> list[str]:
        """Restore the source, and return why it is not what it was, if it is not."""
        if stored is None:
            return []
        failed = restorer.put(self._tracker, stored, leaving=self.edited)
        return [
            f"{self._tracker.label(path)} is not what it was; seed what makes or shuffles it, or "
            f"give {self.name} get_state and set_state"
            for path in failed[:1]
        ]

    def changes_on(self, action: Callable[[], object]) -> bool:
        """Whether `action` changes this state or the global generators. It undoes the change."""
        before = randomness.of_data()
        is_changed = restorer.changes_on(self._tracker, action) or before != randomness.of_data()
        randomness.put_for_data(before)
        return is_changed
