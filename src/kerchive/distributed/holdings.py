"""What each worker holds of a snapshot's tensors, and their checksums. No tensor is sent."""

import collections
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from numpy.typing import NDArray

from kerchive.distributed.group import WorkerGroup
from kerchive.formats.native import layout, partition
from kerchive.formats.native.layout import Checksums
from kerchive.formats.native.partition import Tiling
from kerchive.snapshot import finite, regions
from kerchive.snapshot.manifest import TensorInfo
from kerchive.snapshot.regions import Box, Region
from kerchive.state.snapshot import LiveSnapshot

# The checksums of what the last survey found finite, which spares looking at frozen weights again.
_known_finite: set[tuple[str, tuple[int, ...]]] = set()


@dataclass(frozen=True)
class Survey:
    """What the chief has learnt of the tensors, by path."""

    checksums: dict[str, Checksums]
    # The tensors that every worker has whole, with the same bytes.
    common: frozenset[str]
    non_finite: frozenset[str]


class _Findings(msgspec.Struct):
    """One worker's checksums: of its whole tensors, and of its chunks one after the other."""

    whole: dict[str, tuple[int, ...]]
    chunks: dict[str, list[int]]
    non_finite: list[str]


def tile(infos: dict[str, TensorInfo], sent: list[list[list[Box | None]]]) -> dict[str, Tiling]:
    """The chunks of the sharded tensors that chunks fit. Each worker has sent its boxes of each."""
    found = {}
    for turn, (path, of_workers) in enumerate(zip(infos, zip(*sent, strict=True), strict=True)):
        holders = collections.defaultdict[Any, list[int]](list)
        for rank, boxes in enumerate(of_workers):
            for box in boxes:
                holders[box].append(rank)
        if None not in holders and (tiled := partition.tiling(infos[path], holders, turn)):
            found[path] = tiled
    return found


class Holdings:
    """This worker's tensors, under the chief's paths."""

    def __init__(self, workers: WorkerGroup, live: LiveSnapshot, renamed: dict[str, str]) -> None:
        """All workers make theirs together. `renamed` maps own paths to the chief's."""
        self._workers, self._live, self._renamed = workers, live, renamed
        self._own_paths = {chiefs: own for own, chiefs in renamed.items()}
        self._shards: tuple[str, dict[Box, NDArray[Any]]] = "", {}
        sharded = live.tensors.sharded
        self.sharded = [renamed.get(path, path) for path in sharded]
        # It lacks a sharded tensor that no chunks fit, which must be gathered.
        self.tilings: dict[str, Tiling] = {}
        if sharded:
            boxes = [[box for _, box in live.tensors.local_regions(path)] for path in sharded]
            infos = {path: live.manifest.tensors[path] for path in sharded}
            self.tilings = workers.exchange(
                boxes,
                functools.partial(tile, infos),
                sends=list[list[Box | None]],
                returns=dict[str, Tiling],
            )

    def whole(self, path: str) -> NDArray[Any]:
        return self._live.tensor(self._own_paths.get(path, path))

    def own_chunks(self, path: str) -> Iterator[tuple[int, Box]]:
        """The number and the box of each chunk of a tensor that this worker is to write."""
        tiled, own = self.tilings[path], self._own_paths.get(path, path)
        shape, owners = self._live.manifest.tensors[own].shape, tiled.owners
        shards = (box for _, box in self._live.tensors.local_regions(own) if box)
        held = itertools.chain.from_iterable(
            regions.chunks_in(b, shape, tiled.chunk) for b in shards
        )
        return iter(sorted(chunk for chunk in held if owners[chunk[0]] == self._workers.rank))

    def chunk(self, path: str, box: Box) -> NDArray[Any]:
        """One of `own_chunks`, as it is stored."""
        if self._shards[0] != path:
            # One tensor's shards at a time are on the host.
            self.release()
            wanted = self._live.tensors.local_regions(self._own_paths.get(path, path))
            arrays = self._live.tensors.read_regions(wanted)
            self._shards = path, {r.box: a for r, a in zip(wanted, arrays, strict=True) if r.box}
        for shard, array in self._shards[1].items():
            if (shared := regions.overlap(box, shard)) is not None:
                return regions.padded(array[regions.index(shared, shard)], regions.shape_of(box))
        raise AssertionError("a chunk lies in none of this worker's shards")

    def release(self) -> None:
        self._shards = "", {}

    def survey(self, *, checks_finite: bool, hashes_chunks: bool) -> Survey | None:
        """Read all that is held, on every worker. The chief gets the result."""
        workers, live, found = self._workers, self._live, _Findings({}, {}, [])
        variables, sharded = live.manifest.state.variables, set(live.tensors.sharded)
        finite_now: set[tuple[str, tuple[int, ...]]] = set()

        def look_at(own: str, array: NDArray[Any], blocks: tuple[int, ...] | None) -> None:
            dtype = live.manifest.tensors[own].dtype
            if not (checks_finite and own in variables and finite.is_float(dtype)):
                return
            is_known = (dtype, blocks) in _known_finite
            if is_known or not finite.has_diverged(array, is_trainable=True):
                finite_now.update([(dtype, blocks)] if blocks else ())
            elif finite.has_diverged(array, is_trainable=variables[own]):
                found.non_finite.append(self._renamed.get(own, own))

        for own in list(live.manifest.tensors):
            path = self._renamed.get(own, own)
            if path in self.tilings:
                found.chunks[path] = []
                for _, box in self.own_chunks(path) if checks_finite or hashes_chunks else ():
                    array = self.chunk(path, box)
                    blocks = tuple(layout.block_checksums(array)) if hashes_chunks else None
                    found.chunks[path] += blocks or ()
                    look_at(own, array, blocks)
                self.release()
            elif workers.is_chief or own in variables:
                array = live.tensors.read_regions([Region(own)])[0]
                blocks = tuple(layout.block_checksums(array))
                if workers.is_chief or not (own in sharded or own in live.tensors.replicas):
                    found.whole[path] = blocks
                if self._checker(path) == workers.rank:
                    look_at(own, array, blocks)
                del array
        _known_finite.clear()
        _known_finite.update(finite_now)

        results: list[Survey] = []

        def combine(sent: list[_Findings]) -> None:
            results.append(
                self._combined(sent, checks_finite=checks_finite, has_chunks=hashes_chunks)
            )

        workers.exchange(found, combine, sends=_Findings)
        return results[0] if results else None

    def _checker(self, path: str) -> int:
        """The worker that looks for NaN in a tensor that all have."""
        return 0 if path in self.sharded else layout.checksum(path.encode()) % self._workers.size

    def _combined(self, sent: list[_Findings], *, checks_finite: bool, has_chunks: bool) -> Survey:
        manifest, whole = self._live.manifest, sent[0].whole
        common = {p for p, blocks in whole.items() if all(s.whole.get(p) == blocks for s in sent)}
        checksums = {path: Checksums(None, blocks) for path, blocks in whole.items()}
        for path, tiled in self.tilings.items() if has_chunks else ():
            each = layout.block_count(layout.pieces(manifest.tensors[path], tiled.chunk)[1])
            rest = [iter(findings.chunks[path]) for findings in sent]
            in_order = (next(rest[rank]) for rank in tiled.owners.tolist() for _ in range(each))
            checksums[path] = Checksums(tiled.chunk, tuple(in_order))
        non_finite = {path for findings in sent for path in findings.non_finite}
        # What another worker has checked says nothing of a tensor that the chief has otherwise.
        for path in whole.keys() - common if checks_finite else ():
            is_trainable = manifest.state.variables.get(path)
            if (
                is_trainable is not None
                and self._checker(path)
                and finite.is_float(manifest.tensors[path].dtype)
            ):
                non_finite.discard(path)
                if finite.has_diverged(self.whole(path), is_trainable=is_trainable):
                    non_finite.add(path)
        return Survey(checksums, frozenset(common), frozenset(non_finite))
