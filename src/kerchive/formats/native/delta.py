"""Store the tensors that other files already hold as references into those."""

import collections
import contextlib
import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kerchive import stores
from kerchive.formats.base import ModelFile
from kerchive.formats.native import layout
from kerchive.formats.native.layout import Checksums
from kerchive.snapshot import Snapshot, paths
from kerchive.snapshot.manifest import FORMAT_VERSION, Manifest, Reference, State
from kerchive.snapshot.regions import Region, Shape

_NOT_FOR_KERAS = "Stock Keras cannot open the file: weights are in its base. `convert` joins them."


class Match(NamedTuple):
    """A tensor of a base that has the same bytes as one that is being saved."""

    # The name under which the base is found beside the file.
    base: str
    path: str
    # As the base has them, so that a reader can leave the checking to it.
    checksums: Checksums


class Bases(ABC):
    """Where a save may find its tensors. The chief alone calls the methods.

    What keeps other writers from removing a base goes on `held`, which lasts until the commit.
    """

    @abstractmethod
    def matches(
        self,
        manifest: Manifest,
        checksums: Mapping[str, Checksums],
        tick: Callable[[], None],
        held: contextlib.ExitStack,
    ) -> dict[str, Match]:
        """The tensors to store as references. It calls `tick` now and then."""

    def split_off(
        self, manifest: Manifest, rest: Mapping[str, Checksums], held: contextlib.ExitStack
    ) -> tuple[str, list[str]]:
        """The name of a new base, and those of the other tensors that go into it, if any do."""
        return "", []

    def locate(self, name: str) -> stores.Location:
        """Where the new base goes. Every worker may call this."""
        raise NotImplementedError

    def has_written(self, name: str) -> None:
        """Hear that the new base has been committed."""


def may_be_reference(manifest: Manifest, path: str) -> bool:
    """Whether a tensor may be left to a base. What `inspect` and `ls` show is read without one."""
    info = manifest.tensors[path]
    return bool(info.shape and info.nbytes) and not path.startswith(
        (paths.OWN_STATE, paths.METADATA)
    )


def trust(base: ModelFile) -> None:
    """Note a base that this process has just written as whole, so that it is not read back."""
    known = base.found_whole()
    for path in base.manifest.stored():
        if (found := base.checksums(path)) is not None:
            known[path, found[0]] = Checksums(*found)


def find(
    base: ModelFile,
    name: str,
    manifest: Manifest,
    checksums: Mapping[str, Checksums],
    tick: Callable[[], None],
) -> dict[str, Match]:
    """Those of the tensors with these checksums whose bytes `base` holds, under any path.

    Each has been read by this process, so that no save relies on bytes that are damaged.
    """
    wanted = collections.defaultdict[tuple[str, Shape], set[Checksums]](set)
    for path, found in checksums.items():
        wanted[manifest.tensors[path].dtype, manifest.tensors[path].shape].add(found)

    known, grids = base.found_whole(), {}
    for path, info in base.manifest.stored().items():
        listed = base.checksums(path)
        # Where the base lists checksums of the same chunks, a tensor that differs is not read.
        possible = {
            ours.chunk
            for ours in wanted.get((info.dtype, info.shape), ())
            if listed is None or listed[0] != ours.chunk or listed == ours
        }
        if possible:
            grids[path] = possible | {listed[0] if listed else None}
    unread = [path for path, chunks in grids.items() if any((path, c) not in known for c in chunks)]
    for (path, _), array in base.snapshot().stream(map(Region, unread)):
        known.update(((path, chunk), layout.checksums(array, chunk)) for chunk in grids[path])
        del array
        tick()

    paths_by_content = collections.defaultdict[tuple[str, Shape, Checksums], list[str]](list)
    for path, chunks in grids.items():
        info = base.manifest.tensors[path]
        for chunk in chunks:
            paths_by_content[info.dtype, info.shape, known[path, chunk]].append(path)
    matches = {}
    for path, found in checksums.items():
        info = manifest.tensors[path]
        if equal := paths_by_content.get((info.dtype, info.shape, found)):
            theirs = path if path in grids and path in equal else equal[0]
            matches[path] = Match(name, theirs, known[theirs, base.manifest.chunks.get(theirs)])
    return matches


def referring(snapshot: Snapshot, matches: Mapping[str, Match]) -> Snapshot:
    """The snapshot with these tensors as references. Its `referenced` may be updated in place."""
    if not matches:
        return snapshot
    names = list(dict.fromkeys(match.base for match in matches.values()))
    view = snapshot.stock_view
    is_view_whole = view is None or matches.keys().isdisjoint(view.paths())
    manifest = copy.copy(snapshot.manifest)
    manifest.bases, manifest.unwritten_view = names, None if is_view_whole else view
    manifest.references = {p: Reference(names.index(m.base), m.path) for p, m in matches.items()}
    manifest.chunks = {p: m.checksums.chunk for p, m in matches.items() if m.checksums.chunk}
    if manifest.mark is not None:
        manifest.mark.bases = names
    return dataclasses.replace(
        snapshot,
        manifest=manifest,
        stock_view=view if is_view_whole else None,
        notes=snapshot.notes if is_view_whole else [*snapshot.notes, _NOT_FOR_KERAS],
        referenced={path: match.checksums.blocks for path, match in matches.items()},
    )


def tensors_alone(snapshot: Snapshot, kept: list[str]) -> Snapshot:
    """A snapshot of some tensors and nothing else, as a run's base holds them."""
    whole = snapshot.manifest
    infos = {path: whole.tensors[path] for path in kept}
    return Snapshot(
        Manifest(FORMAT_VERSION, whole.writer, whole.root, infos, State()), snapshot.tensors
    )
