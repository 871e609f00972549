"""Tensors that are read once to be verified, and again to be used."""

import contextlib
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.snapshot import Snapshot, Tensors, dtypes, pool, regions
from kerchive.snapshot.regions import Region


def for_two_passes(snapshot: Snapshot, wanted: Iterable[Region]) -> Snapshot:
    """The snapshot, such that reading `wanted` again is cheap and needs no network."""
    infos = snapshot.manifest.tensors
    if sum(regions.info_of(region, infos).nbytes for region in wanted) <= regions.BATCH_BYTES:
        return snapshot.with_tensors(_KeptInMemory(snapshot))
    return snapshot.with_tensors(_KeptOnDisk(snapshot)) if snapshot.tensors.is_remote else snapshot


class _KeptInMemory(Tensors):
    """Keeps what it has read. It gives out copies of all but variables, which nothing changes."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._source, self._variables = snapshot.tensors, snapshot.manifest.state.variables
        self._kept: dict[Region, NDArray[Any]] = {}

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        kept = self._kept
        if unread := [region for region in wanted if region not in kept]:
            kept.update(zip(unread, self._source.read_regions(unread), strict=True))
        return [kept[r] if r.path in self._variables else kept[r].copy() for r in wanted]


class _KeptOnDisk(Tensors):
    """Keeps what it has read in a temporary file, as far as the disk has room."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._source, self._infos = snapshot.tensors, snapshot.manifest.tensors
        self._offsets: dict[Region, int] = {}
        self._file = None
        self._lock = threading.Lock()
        with contextlib.suppress(OSError):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - It lasts as long as this does.
            weakref.finalize(self, self._file.close)

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        with self._lock:
            found = {region: self._kept(region) for region in wanted if region in self._offsets}
        unread = [region for region in wanted if region not in found]
        fresh = dict(zip(unread, self._source.read_regions(unread), strict=True))
        with self._lock:
            for region, array in fresh.items():
                self._keep(region, array)
        return [(found if region in found else fresh)[region] for region in wanted]

    @property
    def is_remote(self) -> bool:
        return True

    def _keep(self, region: Region, array: NDArray[Any]) -> None:
        if self._file is None or array.dtype == object:
            return
        try:
            offset = self._file.seek(0, 2)
            self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            self._file.flush()
            self._offsets[region] = offset
        except OSError:
            # Give the room back. The store is then asked again.
            full, self._file, self._offsets = self._file, None, {}
            with contextlib.suppress(OSError):
                full.close()

    def _kept(self, region: Region) -> NDArray[Any]:
        assert self._file is not None
        info = regions.info_of(region, self._infos)
        self._file.seek(self._offsets[region])
        self._file.readinto((raw := pool.for_reading(info.nbytes)).data)
        return raw.view(dtypes.NUMERIC[info.dtype]).reshape(info.shape)
