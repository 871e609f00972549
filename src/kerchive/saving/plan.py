"""Plan a save: its references, its files, and who writes each."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

from kerchive.distributed import WorkerGroup, gather
from kerchive.distributed.gather import GatherCoordinator
from kerchive.distributed.holdings import Holdings, Survey
from kerchive.formats.base import NATIVE
from kerchive.formats.native import delta
from kerchive.formats.native.layout import Checksums
from kerchive.formats.native.partition import MOST_PARTS, Sharing
from kerchive.saving import joining
from kerchive.saving.chief import ChiefWrite
from kerchive.saving.shared import SharedWrite
from kerchive.saving.target import Content, SaveTarget, Written
from kerchive.snapshot import Snapshot
from kerchive.state.snapshot import LiveSnapshot
from kerchive.stores.base import SharedUpload

# Unless it is sharded, a smaller state takes the chief less time than the workers' rounds would.
_SHARED_FROM_BYTES = 1 << 20


class _Choice(NamedTuple):
    """Whether the workers should try to write a file together. If not, what the report says."""

    is_shared: bool
    reason: str = ""


class Plan:
    """The one file of a save, or a new base and then the file. All workers make theirs together."""

    def __init__(
        self,
        workers: WorkerGroup,
        live: LiveSnapshot | None,
        renamed: dict[str, str],
        content: Content,
        target: SaveTarget,
        cleanup: contextlib.ExitStack,
    ) -> None:
        """`live` has the tensors of `content`. What must be closed afterwards goes on `cleanup`."""
        self._workers, self._cleanup, self._bases = workers, cleanup, target.bases
        self._writes: list[ChiefWrite | SharedWrite] = []
        self._new_base = ""
        self._survey: Survey | None = None
        self._is_surveyed = False
        self.notes: list[str] = []
        # What the chief writes to the target.
        self.content = content
        if live is None or target.format.name != NATIVE:
            self._writes.append(ChiefWrite(live, content, target))
            return
        self._live, self._holdings = live, Holdings(workers, live, renamed)
        self.content = live if self._bases is None else self._referring(self._bases, target)
        self._add(self.content, target)

    def _surveyed(self) -> Survey | None:
        """What the tensors' bytes show. All workers read them, once, and the chief is told."""
        if not self._is_surveyed:
            is_checkpoint, has_bases = self._live.manifest.mark is not None, self._bases is not None
            self._survey = self._holdings.survey(
                checks_finite=is_checkpoint, hashes_chunks=has_bases
            )
            self._is_surveyed = True
        return self._survey

    def _with_findings(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot, with the tensors that hold NaN, so that nobody reads them all again."""
        found = None if self._survey is None else self._survey.non_finite
        return dataclasses.replace(snapshot, non_finite=found)

    def _referring(self, bases: delta.Bases, target: SaveTarget) -> Snapshot:
        """The snapshot with references for the tensors that a base holds, or a new one will."""
        survey, manifest = self._surveyed(), self._live.manifest
        matches: dict[str, delta.Match] = {}
        moved: list[str] = []

        def choose(coordinator: GatherCoordinator) -> str:
            assert survey is not None
            found = {
                p: c for p, c in survey.checksums.items() if delta.may_be_reference(manifest, p)
            }
            matches.update(bases.matches(manifest, found, coordinator.still_working, self._cleanup))
            rest = {p: c for p, c in found.items() if p not in matches}
            name, paths = bases.split_off(manifest, rest, self._cleanup)
            moved.extend(paths)
            return name if moved else ""

        chosen = gather.on_chief(self._workers, None, choose)
        self._new_base = name = self._workers.from_chief(lambda: chosen or "")
        if name:
            find = functools.partial(bases.locate, name)
            base = delta.tensors_alone(self._live, moved)
            self._add(base, SaveTarget(target.label, find, durable=target.durable))
            # Their checksums follow once it is written.
            chunks = base.manifest.chunks
            matches.update((p, delta.Match(name, p, Checksums(chunks.get(p), ()))) for p in moved)
        return delta.referring(self._with_findings(self._live), matches)

    def _add(self, snapshot: Snapshot, target: SaveTarget) -> None:
        """Plan the write of one file. Of the snapshots, only the chief's counts."""
        shared = self._shared(snapshot, target) if self._workers.size > 1 else ""
        if isinstance(shared, SharedWrite):
            self._writes.append(shared)
            return
        self._writes.append(ChiefWrite(self._live, snapshot, target))
        if shared and not self.notes:
            self.notes.append(f"The chief gathered the state and wrote it alone, as {shared}.")

    def _shared(self, snapshot: Snapshot, target: SaveTarget) -> SharedWrite | str:
        """A write by all workers, or else the reason against one, which may be empty."""
        workers = self._workers
        chiefs = joining.upload_to(target) if workers.is_chief else None
        choice = workers.from_chief(lambda: self._choose(snapshot, chiefs), _Choice)
        if not choice.is_shared:
            return choice.reason
        with contextlib.ExitStack() as unless_joined:
            if chiefs is not None:
                unless_joined.callback(chiefs.close)
            upload = joining.join(workers, chiefs, target)
            if isinstance(upload, str):
                return upload
            self._cleanup.enter_context(unless_joined.pop_all())
        survey = self._surveyed()

        def lay_out() -> tuple[Snapshot, Sharing]:
            assert survey is not None
            manifest, every = snapshot.manifest, self._holdings.tilings
            tilings = {path: every[path] for path in manifest.stored() if path in every}
            if tilings:
                manifest.chunks = manifest.chunks | {p: tiled.chunk for p, tiled in tilings.items()}
            target.before(self._with_findings(snapshot))
            return snapshot, Sharing(workers.size, tilings, survey.common, upload.smallest_part)

        return SharedWrite(workers, self._holdings, upload, lay_out, target)

    def _choose(self, snapshot: Snapshot, upload: SharedUpload | None) -> _Choice:
        stored, holdings = snapshot.manifest.stored(), self._holdings
        nbytes = sum(info.nbytes for info in stored.values())
        sharded = [path for path in holdings.sharded if path in stored]
        if upload is None:
            return _Choice(False, "the store takes a file from one writer only")
        if not sharded and nbytes < _SHARED_FROM_BYTES:
            return _Choice(False)
        if any(path not in holdings.tilings for path in sharded):
            return _Choice(False, "a variable's shards are not those of a regular grid")
        has_large_parts = upload.smallest_part > SharedUpload.smallest_part
        if has_large_parts and nbytes < self._workers.size * upload.smallest_part:
            return _Choice(False, "it is smaller than one of the store's parts for each worker")
        if 2 * self._workers.size > MOST_PARTS:
            return _Choice(False, "there are more workers than a file may have parts")
        return _Choice(True)

    def copy(self) -> None:
        """Copy the tensors, so that training can go on while they are written."""
        for write in self._writes:
            write.copy(self._workers, self._cleanup)

    def write(self, workers: WorkerGroup, *, quiet: bool) -> Written | None:
        """Write the files. The chief gets their size together, and the most writers of one."""
        results = []
        for write in self._writes:
            if (written := write.write(workers, quiet=quiet)) is None:
                continue
            results.append(written)
            if write is not self._writes[-1]:
                assert self._bases and written.archive and isinstance(self.content, Snapshot)
                self.content.referenced.update(written.archive.checksums())
                self._bases.has_written(self._new_base)
        if not results:
            return None
        nbytes, writers = sum(w.nbytes for w in results), max(w.writers for w in results)
        return Written(nbytes, writers, results[-1].archive)
