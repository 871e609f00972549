"""Carry a checkpoint's names over to a script in which classes or attributes have new ones."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import asdict, replace

from kerchive.migrations import training as older
from kerchive.snapshot import paths
from kerchive.snapshot.manifest import State
from kerchive.snapshot.values import Fields
from kerchive.state.tracking.changes import ObjectState


class Renaming:
    """The entries of `rename=` that a checkpoint does not follow yet."""

    def __init__(
        self, given: Mapping[str, str], applied: Mapping[str, str], *, is_older: bool
    ) -> None:
        """`is_older`: the checkpoint has an earlier format version."""
        self._is_older = is_older
        # The script keeps its rename= through later restarts, and a swap must not be made twice.
        self.entries = {old: new for old, new in given.items() if applied.get(old) != new}
        self.names = {_last(old): _last(new) for old, new in self.entries.items()}

    def name(self, old: str) -> str:
        return self.names.get(old, old)

    def text(self, old: str) -> str:
        """A text with each word that is an old name replaced."""
        return re.sub(r"\w+", lambda word: self.name(word[0]), old) if self.names else old

    def path(self, old: str, live: Collection[str]) -> str:
        """The new path. An old name may still be in use elsewhere, where it stays."""
        if self._is_older:
            old = older.live_path(old, live)
        new = self.text(old)
        return new if new in live or old not in live else old

    def state(self, old: ObjectState, live: Collection[str]) -> ObjectState:
        """A state with the paths that its members have now, where `live` are those at hand."""
        if not (self.names or self._is_older):
            return old
        path = functools.partial(self.path, live=live)
        new: dict[str, Any] = {}
        for name, section in asdict(old).items():
            if isinstance(section, dict):
                new[name] = {path(key): item for key, item in section.items()}
            elif isinstance(section, list):
                new[name] = list(map(path, section))
        for name in "moved", "links":
            new[name] = {key: path(target) for key, target in new[name].items()}
        new["orders"] = {p: replace(o, source=path(o.source)) for p, o in new["orders"].items()}
        new["added"] = {p: self.name(key) for p, key in new["added"].items()}
        return replace(old, **new)

    def apply_to_attributes(self, state: State) -> None:
        """Rename the plain attributes that a checkpoint holds for the user's layers."""
        for path, value in state.values.items():
            if path.endswith(paths.ATTRIBUTES) and isinstance(value, Fields):
                state.values[path] = Fields({self.name(n): v for n, v in value.items.items()})


def _last(path: str) -> str:
    return path.strip("/").rpartition("/")[2]
