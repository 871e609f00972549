"""Bring the variables of a save from a GPU to the host, through pinned memory."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from kerchive.frameworks import Framework
from kerchive.frameworks.backends.base import Fetch
from kerchive.snapshot import pool
from kerchive.snapshot.regions import Region

# A smaller tensor is fetched with its neighbours, when they are asked for.
_AHEAD_FROM_BYTES = 4 << 20


class Fetcher:
    """Reads those of some variables that are on a GPU. The caller reads the rest."""

    def __init__(self, fw: Framework, variables: Mapping[str, Any]) -> None:
        """`variables` are by path, in the order in which they are likely to be read."""
        self._fw, self._backend, self._variables = fw, fw.objects.backend, variables
        self._ahead: dict[Region, Fetch] = {}

    def _on_gpu(self, wanted: Iterable[Region]) -> dict[Region, Any]:
        tensors = (
            (region, self._fw.variables.fetchable(self._variables[region.path], region.box))
            for region in wanted
            if region.path in self._variables
        )
        return {region: tensor for region, tensor in tensors if tensor is not None}

    @functools.cached_property
    def _large(self) -> dict[Region, int]:
        """The sizes of the tensors that are worth fetching ahead."""
        tensors = self._on_gpu(map(Region, self._variables))
        return {r: t.nbytes for r, t in tensors.items() if t.nbytes >= _AHEAD_FROM_BYTES}

    @functools.cached_property
    def _following(self) -> dict[Region, Region]:
        return dict(itertools.pairwise(self._large))

    @functools.cached_property
    def _largest(self) -> int:
        return max(self._large.values(), default=0)

    def read(self, wanted: Sequence[Region]) -> dict[Region, NDArray[Any]]:
        """Fetch regions together, and begin on the next large tensor while they are in use."""
        found = {r: self._ahead.pop(r)()[0] for r in wanted if r in self._ahead}
        found |= self._fetch(self._on_gpu(r for r in wanted if r not in found), self._largest)
        following = [self._following[region] for region in found if region in self._following]
        if following and (coming := following[-1]) not in found:
            self._ahead.clear()
            held = sum(array.nbytes for array in found.values())
            if held + self._large[coming] <= self._largest + pool.SPARE_BYTES // 2:
                for region, tensor in self._on_gpu([coming]).items():
                    self._ahead[region] = self._backend.fetch([tensor], self._largest)
        return found

    def copies(self, paths: Iterable[str]) -> dict[str, NDArray[Any]]:
        """Copies that later steps do not reach, of as many of the tensors as can be pinned."""
        self._ahead.clear()
        tensors = self._on_gpu(map(Region, paths))
        totals = itertools.accumulate(tensor.nbytes for tensor in tensors.values())
        limit = self._backend.most_pinned_bytes()
        count = sum(total <= limit for total in totals)
        found = self._fetch(dict(itertools.islice(tensors.items(), count)), 0)
        return {region.path: array for region, array in found.items()}

    def _fetch(self, tensors: dict[Region, Any], largest: int) -> dict[Region, NDArray[Any]]:
        arrays = self._backend.fetch(list(tensors.values()), largest)() if tensors else []
        return dict(zip(tensors, arrays, strict=True))
