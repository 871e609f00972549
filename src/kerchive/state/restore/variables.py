"""Fill variables from a snapshot in batches, each with only what this process's devices hold."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.errors import MismatchError
from kerchive.frameworks import Framework
from kerchive.frameworks.backends.base import X64_ADVICE
from kerchive.snapshot import Snapshot, buffers, read_ahead, regions, rereading
from kerchive.snapshot.regions import Box, Region
from kerchive.state.restore import compatibility
from kerchive.state.restore.match import RestorePlan
from kerchive.state.walk import StateNode

# A variable's value, under None, or the value of each of its shards.
_Parts = dict[Box | None, NDArray[Any]]


class VariableFiller:
    """Checks and then assigns the variables of a plan. With `loading`, they are a new model's."""

    def __init__(
        self, fw: Framework, snapshot: Snapshot, plan: RestorePlan, *, loading: bool
    ) -> None:
        self._fw, self._plan, self._loading = fw, plan, loading
        self._regions = {
            node: [Region(node.stored or "", box) for box in self._boxes(node)]
            for node in plan.variables
        }
        self._unfit: set[str] = set()
        self._dtypes: dict[StateNode, str] = {}
        wanted = [region for parts in self._regions.values() for region in parts]
        # A load that fails returns no model, so it need not verify before it assigns.
        self._needs_verifying = not (loading or snapshot.is_verified)
        self._snapshot = (
            rereading.for_two_passes(snapshot, wanted) if self._needs_verifying else snapshot
        )

    def is_one_batch(self) -> bool:
        return len(list(regions.batches(self._plan.variables, self._nbytes))) <= 1

    def _boxes(self, node: StateNode) -> list[Box | None]:
        boxes = self._fw.variables.local_boxes(node.obj)
        return [None] if boxes is None else [*boxes]

    def check(self) -> None:
        """Verify what is needed, and refuse each variable that cannot hold its value."""
        self._check_types()
        infos, spec = self._snapshot.manifest.tensors, self._fw.variables.spec
        nodes = [
            node
            for node in self._plan.variables
            if self._needs_verifying or spec(node.obj).dtype != infos[node.stored or ""].dtype
        ]
        for batch in self._batches(nodes):
            for node, parts in batch.items():
                if any(self._converted(node, array) is None for array in parts.values()):
                    self._unfit.add(node.stored or "")
            batch.clear()
        self._refuse()

    def _check_types(self) -> None:
        """Place one number of each type, so that one that the back end cuts changes nothing."""
        variables = self._fw.variables
        self._dtypes = {node: variables.spec(node.obj).dtype for node in self._plan.variables}
        samples = {(type(node.obj), dtype): node for node, dtype in self._dtypes.items()}
        for node in samples.values():
            self._require_type(node, variables.placed_dtype(node.obj), "Nothing was changed.")

    def _require_type(self, node: StateNode, placed: str, outcome: str) -> None:
        if placed != self._dtypes[node]:
            reason = f"is {self._dtypes[node]}, and {self._fw.backend} places its value as {placed}"
            advice = f" {X64_ADVICE}" if self._fw.backend == "jax" else ""
            raise MismatchError(
                f"The variable {printable(node.path)} {reason}. {outcome}{advice}",
                {node.path: reason},
            )

    def refuse_alike(self, agree: Callable[[list[str]], list[str]]) -> None:
        """Also refuse what another worker has, as its shard may be the one that does not fit."""
        self._unfit.update(agree(sorted(self._unfit)))
        self._refuse()

    def _refuse(self) -> None:
        plan = self._plan
        for node in plan.variables:
            if node.stored in self._unfit:
                plan.refuse(node.path, "holds a number that the model's dtype cannot")
        plan.variables = [node for node in plan.variables if node.stored not in self._unfit]

    def value(self, node: StateNode) -> NDArray[Any] | None:
        """The whole value that a variable will get. None if it gets none."""
        if node not in self._regions:
            return None
        return self._converted(node, self._snapshot.tensor(node.stored or ""))

    def assign(self) -> None:
        variables = self._fw.variables
        for number, batch in enumerate(self._batches(self._plan.variables)):
            if number and not self._loading:
                buffers.return_free_memory()
            whole, nodes = [], list(batch)
            for node in nodes:
                parts: Any = {box: self._converted(node, a) for box, a in batch.pop(node).items()}
                if None in parts:
                    whole.append((node.obj, parts.pop(None)))
                else:
                    variables.write_shards(node.obj, parts, adopt=self._loading)
                del parts
            variables.write_all(whole, adopt=self._loading)
            del whole
            if variables.has_gpu():
                self._fw.objects.backend.finish_sending([variables.native(n.obj) for n in nodes])
            for node in nodes:
                self._require_type(node, variables.spec(node.obj).dtype, "Make the model anew.")

    def _converted(self, node: StateNode, array: NDArray[Any]) -> NDArray[Any] | None:
        return compatibility.converted(self._fw, node.obj, array)

    def _batches(self, nodes: list[StateNode]) -> Iterator[dict[StateNode, _Parts]]:
        """Read the variables' values. Whoever takes a batch empties it, to free its memory."""
        if self._snapshot.tensors.is_remote:
            # Pinned memory would gain nothing at a network's speed.
            return read_ahead.batches(nodes, self._nbytes, self._read)
        return map(self._read_locally, regions.batches(nodes, self._nbytes))

    def _nbytes(self, node: StateNode) -> int:
        infos = self._snapshot.manifest.tensors
        return sum(regions.info_of(region, infos).nbytes for region in self._regions[node])

    def _read(self, nodes: list[StateNode]) -> dict[StateNode, _Parts]:
        wanted = itertools.chain.from_iterable(map(self._regions.__getitem__, nodes))
        arrays = iter(self._snapshot.tensors.read_regions(list(wanted)))
        return {node: {box: next(arrays) for _, box in self._regions[node]} for node in nodes}

    def _read_locally(self, nodes: list[StateNode]) -> dict[StateNode, _Parts]:
        """Read into the pool, unless a variable on the host might adopt that memory."""
        backend = self._fw.objects.backend
        if not (backend.has_gpu() and all(map(self._is_on_gpu, nodes))):
            return self._read(nodes)
        backend.pool.reserve(self._most_bytes)
        with backend.pool.lending():
            return self._read(nodes)

    def _is_on_gpu(self, node: StateNode) -> bool:
        return self._fw.variables.is_on_gpu(node.obj)

    @functools.cached_property
    def _most_bytes(self) -> int:
        return max(map(self._nbytes, filter(self._is_on_gpu, self._regions)))
