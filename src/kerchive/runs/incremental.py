"""The bases of an incremental run: files in its folder with the tensors that do not change.

A base is written once, under a name of its own, before the first checkpoint that needs it. No
checkpoint refers to another, so any of them can be replaced or removed.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Mapping

from kerchive import stores
from kerchive.display import on_one_line, printable
from kerchive.errors import CheckpointWarning, FormatError, NotFoundError, StoreError, VersionError
from kerchive.formats.native import delta
from kerchive.formats.native.layout import Checksums
from kerchive.runs import dependents
from kerchive.runs.directory import RunDirectory
from kerchive.snapshot import paths
from kerchive.snapshot.manifest import Manifest

# When less than 25% of a base is still needed, those tensors are written again and the base goes.
_WORTHWHILE_SHARE = 0.25
# Unchanged tensors get a base once they are this share of what a checkpoint would store.
_NEW_BASE_SHARE = 0.05
_NEW_BASE_BYTES = 16 << 10
# How many of the oldest and of the newest bases a save looks in, beside the last checkpoint's.
_AT_EACH_END = 3


class RunBases(delta.Bases):
    """Finds a checkpoint's tensors in the run's bases, and says when a new one is due."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        # The checksums at the last save of this process, of the tensors that were in no base.
        self._previous: Mapping[str, Checksums] | None = None
        self._has_matched = False
        self._damaged: set[str] = set()

    def matches(
        self,
        manifest: Manifest,
        checksums: Mapping[str, Checksums],
        tick: Callable[[], None],
        held: contextlib.ExitStack,
    ) -> dict[str, delta.Match]:
        matches: dict[str, delta.Match] = {}
        for name in self._likely_bases():
            rest = {path: found for path, found in checksums.items() if path not in matches}
            try:
                with contextlib.closing(self._directory.open(name)) as base:
                    found = delta.find(base, name, manifest, rest, tick)
            except NotFoundError:
                continue
            except VersionError:
                raise
            except FormatError as error:
                self._damaged.add(name)
                message = f"Its tensors are stored again. {on_one_line(error)}"
                warnings.warn(
                    f"The checkpoints that need {name} are lost. {message}",
                    CheckpointWarning,
                    stacklevel=1,
                )
                continue
            is_worthwhile = (
                _nbytes(manifest, found) >= _WORTHWHILE_SHARE * base.manifest.tensor_bytes()
            )
            # What lies in a base that another writer is just removing is stored again.
            if is_worthwhile and self._hold(name, held) and name in self._directory.bases():
                matches |= found
        self._has_matched = bool(matches)
        return matches

    def _likely_bases(self) -> list[str]:
        """The bases to look in, oldest first. A run that keeps all has more with each save.

        The oldest hold what is frozen. A tensor that lies in another is merely stored again.
        """
        bases = sorted(self._directory.bases() - self._damaged)
        newest = max(self._directory.marks.values(), key=lambda mark: mark.time, default=None)
        likely = {*bases[:_AT_EACH_END], *bases[-_AT_EACH_END:], *(newest.bases if newest else ())}
        return [name for name in bases if name in likely]

    def _hold(self, name: str, held: contextlib.ExitStack) -> bool:
        return held.enter_context(dependents.relying_on(self._directory.folder.at, name))

    def split_off(
        self, manifest: Manifest, rest: Mapping[str, Checksums], held: contextlib.ExitStack
    ) -> tuple[str, list[str]]:
        previous, self._previous = self._previous, rest
        is_first = previous is None and not self._has_matched
        # The first save has nothing to compare with, so it guesses. A wrong guess only costs room.
        lasting = (
            _frozen(manifest, rest)
            if is_first
            else [path for path, found in rest.items() if (previous or {}).get(path) == found]
        )
        if _nbytes(manifest, lasting) < _NEW_BASE_SHARE * _nbytes(manifest, rest):
            lasting = list(rest) if is_first else []
        elif not is_first and _nbytes(manifest, lasting) < _NEW_BASE_BYTES:
            lasting = []
        assert manifest.mark is not None
        name = self._directory.name_for_base(manifest.mark.time)
        if lasting:
            self._hold(name, held)
        return name, lasting

    def locate(self, name: str) -> stores.Location:
        return self._directory.file(name)

    def has_written(self, name: str) -> None:
        with contextlib.closing(self._directory.open(name)) as base:
            delta.trust(base)

    def require(self, names: list[str]) -> None:
        """Refuse to commit a checkpoint whose base has been removed while it was written."""
        if names and (gone := set(names) - self._directory.bases()):
            raise StoreError(
                f"{printable(min(gone))} was removed from {self._directory.folder.name} during the "
                "save, which needs it. The next save stores its tensors again."
            )


def _nbytes(manifest: Manifest, tensors: Iterable[str]) -> int:
    return sum(manifest.tensors[path].nbytes for path in tensors)


def _frozen(manifest: Manifest, tensors: Iterable[str]) -> list[str]:
    """The tensors that are neither trained nor an optimizer's."""
    state = manifest.state
    return [
        path
        for path in tensors
        if not state.variables.get(path) and state.optimizers.keys().isdisjoint(paths.lineage(path))
    ]
