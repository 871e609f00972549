"""Plan the save of a snapshot in our own format: its references, its files and their writers."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from kerchive.distributed import WorkerGroup, gather
from kerchive.distributed.gather import GatherCoordinator
from kerchive.distributed.holdings import Holdings, Survey
from kerchive.formats.native import delta, embedded
from kerchive.formats.native.layout import Checksums
from kerchive.formats.native.partition import MOST_PARTS, Sharing
from kerchive.formats.native.writer import ArchiveWriter
from kerchive.saving import joining
from kerchive.saving.shared import SharedWrite
from kerchive.saving.target import Destination, SaveTarget
from kerchive.saving.writes import ChiefWrite, FileWrite, Written
from kerchive.snapshot import Snapshot
from kerchive.state.snapshot import LiveSnapshot
from kerchive.stores.base import SharedUpload

# Unless it is sharded, a smaller state takes the chief less time than the workers' rounds would.
_SHARED_FROM_BYTES = 1 << 20


class _Choice(NamedTuple):
    """Whether the workers should try to write a file together. If not, what the report says."""

    is_shared: bool
    reason: str = ""


class NativeSave:
    """The one file of a save, or a new base and then the file. All workers make theirs together."""

    def __init__(
        self,
        workers: WorkerGroup,
        live: LiveSnapshot,
        renamed: dict[str, str],
        target: SaveTarget,
        destination: Destination | None,
        cleanup: contextlib.ExitStack,
    ) -> None:
        """`destination` is the chief's. What must be closed after the save goes on `cleanup`."""
        self._workers, self._live, self._cleanup = workers, live, cleanup
        self._holdings = Holdings(workers, live, renamed)
        self._survey: Survey | None = None
        self._is_surveyed = False
        self._bases, self._new_base = target.bases, ""
        self.notes: list[str] = []
        self.writes: list[FileWrite] = []
        # What the chief writes to the target.
        self.snapshot: Snapshot = live
        if self._bases is not None:
            self._refer(self._bases, target)
        self._add(self.snapshot, target, destination)

    def _surveyed(self) -> Survey | None:
        if not self._is_surveyed:
            is_checkpoint, has_bases = self._live.manifest.mark is not None, self._bases is not None
            self._survey = self._holdings.survey(
                checks_finite=is_checkpoint, hashes_chunks=has_bases
            )
            self._is_surveyed = True
        return self._survey

    def _with_findings(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot, such that nobody need read all its tensors to find NaN."""
        found = None if self._survey is None else self._survey.non_finite
        return dataclasses.replace(snapshot, non_finite=found)

    def _refer(self, bases: delta.Bases, target: SaveTarget) -> None:
        """Turn into references the tensors that a base holds, or that a new one will."""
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

        self._new_base = name = gather.on_chief(self._workers, None, choose, str)
        if name:
            new = SaveTarget(
                target.label, functools.partial(bases.locate, name), durable=target.durable
            )
            base = delta.tensors_alone(self._live, moved)
            self._add(base, new, new.find() if self._workers.is_chief else None)
            # Their checksums follow once it is written.
            chunks = base.manifest.chunks
            matches.update((p, delta.Match(name, p, Checksums(chunks.get(p), ()))) for p in moved)
        self.snapshot = delta.referring(self._with_findings(self._live), matches)

    def _add(self, snapshot: Snapshot, target: SaveTarget, destination: Destination | None) -> None:
        """Plan the write of one file. Of the snapshots, only the chief's counts."""
        workers, upload = self._workers, None
        choice = _Choice(is_shared=False)
        if workers.size > 1:
            if destination is not None:
                upload = joining.upload_at(destination, target)
            choice = workers.from_chief(lambda: self._choose(snapshot, upload), _Choice)
        write: FileWrite | None = None
        reason = choice.reason
        if choice.is_shared:
            with contextlib.ExitStack() as unless_joined:
                if upload is not None:
                    unless_joined.callback(upload.close)
                joined = joining.join(workers, upload, target.find, target)
                if isinstance(joined, str):
                    reason = joined
                else:
                    self._cleanup.enter_context(unless_joined.pop_all())
                    write = self._shared(snapshot, target, joined)
        if write is None:
            send = functools.partial(_send, target, destination)
            write = ChiefWrite(self._live, snapshot, send)
        if reason and not self.notes:
            self.notes.append(f"The chief gathered the state and wrote it alone, as {reason}.")
        self._cleanup.callback(write.close)
        self.writes.append(write)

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

    def _shared(self, snapshot: Snapshot, target: SaveTarget, upload: SharedUpload) -> SharedWrite:
        workers, survey = self._workers, self._surveyed()

        def lay_out() -> tuple[Snapshot, Sharing]:
            assert survey is not None
            manifest, every = snapshot.manifest, self._holdings.tilings
            tilings = {path: every[path] for path in manifest.stored() if path in every}
            if tilings:
                manifest.chunks = manifest.chunks | {p: tiled.chunk for p, tiled in tilings.items()}
            target.before(self._with_findings(snapshot))
            return snapshot, Sharing(workers.size, tilings, survey.common, upload.smallest_part)

        return SharedWrite(
            workers, self._holdings, upload, lay_out, target.committing, target.label
        )

    def write(self, workers: WorkerGroup, *, quiet: bool) -> Written | None:
        """Write the files. The chief gets their size together, and the most writers of one."""
        results = []
        for write in self.writes:
            if (written := write.write(workers, quiet=quiet)) is None:
                continue
            results.append(written)
            if write is not self.writes[-1] and self._bases is not None:
                self.snapshot.referenced.update(written.checksums())
                self._bases.has_written(self._new_base)
        if not results:
            return None
        return Written(sum(w.nbytes for w in results), max(w.writers for w in results))


def _send(
    target: SaveTarget,
    destination: Destination | None,
    snapshot: Snapshot | None,
    on_progress: Callable[[], None],
    quiet: bool,
) -> Written:
    assert snapshot is not None and destination is not None
    target.before(snapshot)
    if isinstance(destination, embedded.Group):
        return Written(
            embedded.write(
                snapshot, destination, overwrite=target.overwrite, durable=target.durable
            )
        )
    archive = ArchiveWriter(snapshot)
    uploader = target.uploader(on_progress, archive, quiet=quiet)
    return Written(uploader.send(archive, destination), 1, archive.checksums)
