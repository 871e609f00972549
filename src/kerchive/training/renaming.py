"""Carry a checkpoint's names over to a script in which classes or attributes have new ones."""

import re
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from kerchive.snapshot import paths
from kerchive.snapshot.manifest import State
from kerchive.snapshot.values import Fields
from kerchive.state.tracking.changes import ObjectState, Path


class Renaming:
    """The entries of `rename=` that a checkpoint does not follow yet."""

    def __init__(self, given: Mapping[str, str], applied: Mapping[str, str]) -> None:
        # The script keeps its rename= through later restarts, and a swap must not be made twice.
        self.entries = {old: new for old, new in given.items() if applied.get(old) != new}
        self.names = {_last(old): _last(new) for old, new in self.entries.items()}

    def name(self, old: str) -> str:
        return self.names.get(old, old)

    def text(self, old: str) -> str:
        """A text with each word that is an old name replaced."""
        return re.sub(r"\w+", lambda word: self.name(word[0]), old) if self.names else old

    def path(self, old: Path, live: Collection[Path]) -> Path:
        """The new path. An old name may still be in use elsewhere, where it stays."""
        new = tuple(self.text(part) if isinstance(part, str) else part for part in old)
        return new if new in live or old not in live else old

    def state(self, old: ObjectState, live: Collection[Path]) -> ObjectState:
        if not self.names:
            return old

        def each(found: Collection[Path]) -> list[Path]:
            return [self.path(path, live) for path in found]

        return replace(
            old,
            values=dict(zip(each(old.values), old.values.values(), strict=True)),
            digests=dict(zip(each(old.digests), old.digests.values(), strict=True)),
            moved=dict(zip(each(old.moved), each(old.moved.values()), strict=True)),
            **{name: each(getattr(old, name)) for name in ("added", "in_place", "lists", "cells")},
        )

    def apply_to_attributes(self, state: State) -> None:
        """Rename the plain attributes that a checkpoint holds for the user's layers."""
        for path, value in state.values.items():
            if path.endswith(paths.ATTRIBUTES) and isinstance(value, Fields):
                state.values[path] = Fields({self.name(n): v for n, v in value.items.items()})


def _last(path: str) -> str:
    return path.strip("/").rpartition("/")[2]
