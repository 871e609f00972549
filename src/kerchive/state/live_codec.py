"""Plain data as it appears on live objects: with tensors, and inside Keras's wrappers."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.errors import KerchiveError
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Recipe, Role
from kerchive.snapshot import Tensors, codec, dtypes, paths, regions, rounding, structs
from kerchive.snapshot.manifest import TensorInfo
from kerchive.snapshot.regions import Region
from kerchive.snapshot.values import TENSOR_COMPOUNDS, Array, ArrayKind, Compound, Value
from kerchive.state.fetching import Fetcher

_DATA_ROLES = (Role.ATOM, Role.ARRAY, Role.TENSOR)


def leaves(fw: Framework, value: Any) -> Iterator[tuple[Any, Role]]:
    """Everything in a nest of containers, and the containers that are not of a plain type."""
    pending, seen = [value], set()
    while pending:
        current = pending.pop()
        role = fw.objects.role(current)
        if role is not Role.CONTAINER:
            yield current, role
        elif id(current) not in seen:
            seen.add(id(current))
            if type(fw.objects.plain(current)) not in codec.CONTAINERS:
                yield current, role
            pending.extend(current)
            if isinstance(current, dict):
                pending.extend(current.values())


def types_in(fw: Framework, value: Any, opening: frozenset[str]) -> Iterator[tuple[Any, Role]]:
    """For each level of a nest of plain containers, one value of each other type that is there.

    It also goes into the kinds of struct in `opening`. Unlike `leaves`, it takes no step in Python
    for each item, of which a replay buffer has millions.
    """
    level, seen = [value], set[int]()
    while level:
        samples, inner = dict(zip(map(type, level), level, strict=True)), list[Any]()
        for cls, sample in samples.items():
            role = fw.objects.role(sample)
            is_plain = role is Role.CONTAINER and type(fw.objects.plain(sample)) in codec.CONTAINERS
            is_struct = role in (Role.CONTAINER, Role.OTHER) and structs.kind_of(cls) in opening
            if not (is_plain or is_struct):
                yield sample, role
                continue
            group: list[Any] = [item for item in level if type(item) is cls]
            if not issubclass(cls, tuple):
                fresh = {id(item): item for item in group if id(item) not in seen}
                seen.update(fresh)
                group = list(fresh.values())
            if not is_plain and (role is Role.OTHER or cls.__dictoffset__):
                group = [structs.fields_of(item).values() for item in group]
            elif isinstance(sample, dict):
                group += [item.values() for item in group]
            inner += itertools.chain.from_iterable(group)
        level = inner


def is_data(fw: Framework, value: Any, opening: frozenset[str] = frozenset()) -> bool:
    """Whether a value is made of atoms, arrays, tensors, plain containers and such structs."""
    if (role := fw.objects.role(value)) in _DATA_ROLES:
        return True
    if role is not Role.CONTAINER and not opening:
        return False
    return all(role in _DATA_ROLES for _, role in types_in(fw, value, opening))


def has_arrays(fw: Framework, value: Any) -> bool:
    """Whether there is an array or a tensor in a nest of containers and named tuples."""
    found = types_in(fw, value, structs.IMMUTABLE)
    return any(role in (Role.ARRAY, Role.TENSOR) for _, role in found)


def arrays_in(fw: Framework, value: Any) -> list[Any]:
    return [leaf for leaf, role in leaves(fw, value) if role in (Role.ARRAY, Role.TENSOR)]


def same(fw: Framework, left: Any, right: Any) -> bool:
    """Whether two pieces of data are equal, arrays and all."""
    roles = {fw.objects.role(left), fw.objects.role(right)}
    if roles <= {Role.ARRAY, Role.TENSOR}:
        first, second = (content_of(fw, side) for side in (left, right))
        if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
            return isinstance(first, tuple) and same(fw, first, second)
        return first.dtype == second.dtype and bool(np.array_equal(first, second))
    if structs.kind_of(type(left)):
        is_alike = type(left) is type(right)
        return is_alike and same(fw, structs.fields_of(left), structs.fields_of(right))
    if roles == {Role.ATOM}:
        return type(left) is type(right) and bool(
            left == right or (left != left and right != right)
        )
    if roles != {Role.CONTAINER}:
        return False
    left, right = fw.objects.plain(left), fw.objects.plain(right)
    if type(left) is not type(right) or len(left) != len(right):
        return False
    if isinstance(left, dict):
        return all(key in right and same(fw, item, right[key]) for key, item in left.items())
    if isinstance(left, set | frozenset):
        return bool(left == right)
    return all(same(fw, *pair) for pair in zip(left, right, strict=True))


def content_of(fw: Framework, value: Any) -> NDArray[Any] | Recipe | None:
    """An array's or a dense tensor's value, or another tensor's parts. None if it has no value."""
    if fw.objects.role(value) is Role.ARRAY:
        return np.asarray(value)
    found = fw.variables.from_tensor(value)
    return fw.variables.parts(value) if found is None else found.array


def detached(fw: Framework, value: Any) -> Any:
    """A copy of data that later changes to variables and arrays do not reach."""
    role = fw.objects.role(value)
    if role is Role.VARIABLE:
        return np.array(fw.variables.read(value))
    if role is Role.ARRAY:
        return np.array(value)
    if role is Role.TENSOR and (found := fw.variables.from_tensor(value)):
        return fw.variables.to_tensor(np.array(found.array), found.kind)
    plain = fw.objects.plain(value) if role is Role.CONTAINER else value
    if isinstance(plain, dict):
        copy = plain.copy()
        for key, item in list(copy.items()):
            copy[key] = detached(fw, item)
        return copy
    if type(plain) is collections.deque:
        return collections.deque([detached(fw, item) for item in list(plain)], plain.maxlen)
    if structs.kind_of(type(plain)) == "namedtuple" and not hasattr(plain, "__dict__"):
        return tuple.__new__(type(plain), [detached(fw, item) for item in plain])
    if type(plain) in (list, tuple, set):
        return type(plain)(detached(fw, item) for item in list(plain))
    return value


class LiveTensors(Tensors):
    """The tensors of a snapshot being taken. Variables are read only when they are written."""

    def __init__(self, fw: Framework) -> None:
        self._fw = fw
        self.infos: dict[str, TensorInfo] = {}
        # The tensors that have been read already. Any other is a variable's.
        self._arrays: dict[str, NDArray[Any]] = {}
        # The groups that the tensors lie in, but for those whose paths are still `_ungrouped`.
        self._groups: set[str] = set()
        self._ungrouped: list[str] = []
        # Variables that every worker must read at once, and those that differ between devices.
        self.sharded: list[str] = []
        self.replicas: dict[str, NDArray[Any]] = {}
        self._variables: dict[str, Any] = {}
        # The dtype that a variable is rounded to as it is read.
        self._rounded: dict[str, str] = {}
        # Holding each origin keeps its id from being used again.
        self._by_origin: dict[int, tuple[object, str]] = {}

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        """A box must be one of those that `local_regions` gives."""
        fetched = self._fetcher.read(wanted) if self._fw.variables.has_gpu() else {}
        return [self._read(region, fetched.pop(region, None)) for region in wanted]

    def _read(self, region: Region, fetched: NDArray[Any] | None) -> NDArray[Any]:
        path, box = region
        if box is None and path in self._arrays:
            array = self._arrays[path]
        elif fetched is not None:
            array = fetched
        elif box is not None:
            array = self._fw.variables.shard(self._variables[path], box)
        else:
            array = self._fw.variables.read(self._variables[path])
        return rounding.as_stored(path, array, self._rounded.get(path))

    def copies_from_gpus(self, wanted: Iterable[str]) -> dict[str, NDArray[Any]]:
        """Copies of those of the tensors that a GPU can send as they are to be stored."""
        if not self._fw.variables.has_gpu():
            return {}
        changed = self._rounded.keys() | self._arrays.keys()
        return self._fetcher.copies(path for path in wanted if path not in changed)

    @functools.cached_property
    def _fetcher(self) -> Fetcher:
        variables = self._variables
        return Fetcher(self._fw, {p: variables[p] for p in self.infos if p in variables})

    def local_regions(self, path: str) -> list[Region]:
        """The parts of a tensor that this process has. Any other is read whole, by a gather."""
        boxes = (
            self._fw.variables.local_boxes(self._variables[path]) if path in self.sharded else None
        )
        if boxes is None:
            return [Region(path)]
        return [Region(path, box) for box in boxes if math.prod(regions.shape_of(box))]

    def paths_of(self, variables: Iterable[Any]) -> list[str] | None:
        """The paths of these variables' tensors. None unless the snapshot has them all."""
        key = self._fw.variables.key
        known = {key(v): path for path, v in self._variables.items() if path in self.infos}
        found = [known.get(key(variable), "") for variable in variables]
        return found if all(found) else None

    def round(self, path: str, dtype: str) -> None:
        """Give a tensor as another type of float from now on."""
        self._rounded[path] = dtype
        self.infos[path] = rounding.info_as(self.infos[path], dtype)

    def keep(self, kept: Container[str]) -> None:
        """Forget all other tensors."""
        for path in [path for path in self.infos if path not in kept]:
            del self.infos[path]
            self.replicas.pop(path, None)
        self.sharded = [path for path in self.sharded if path in kept]

    def add_variable(self, path: str, variable: Any) -> None:
        """Add a variable. It is read now only if its size cannot be told otherwise."""
        variables = self._fw.variables
        variables.require_value(variable)
        spec = variables.spec(variable)
        self._variables[path] = variable
        if variables.is_sharded(variable):
            self.sharded.append(path)
        elif (replicas := variables.replicas(variable)) is not None:
            self.replicas[path] = replicas
        if (info := spec.info()) is not None:
            self._arrays.pop(path, None)
            self._add(path, info)
        elif spec.dtype == dtypes.STRING or spec.dtype in dtypes.NUMERIC:
            self.add_array(path, variables.read(variable))
        else:
            raise codec.CannotRecord(path, f"is a variable of dtype {spec.dtype}")

    def combine(self, path: str, replicas: NDArray[Any]) -> None:
        """Let a variable's tensor stand for its values on the devices of all workers."""
        if path in self.replicas:
            self.add_array(path, self._fw.variables.combined(self._variables[path], replicas))

    def add_array(self, path: str, array: NDArray[Any]) -> None:
        if array.dtype == object:
            info = TensorInfo(dtypes.STRING, array.shape, dtypes.string_bytes(array))
        elif array.dtype.name in dtypes.NUMERIC:
            info = TensorInfo(array.dtype.name, array.shape, array.nbytes)
        else:
            raise codec.CannotRecord(path, f"is a tensor of dtype {array.dtype}")
        self._arrays[path] = array
        self._add(path, info)

    def add_constant(self, array: NDArray[Any], wanted: str, origin: object) -> str:
        """Store an array once for each `origin`, at `wanted` if that is free. Returns its path."""
        if id(origin) not in self._by_origin:
            is_taken = self._is_group(wanted) or any(p in self.infos for p in paths.lineage(wanted))
            path = f"{paths.CONSTANTS}/#{len(self._by_origin)}" if is_taken else wanted
            self.add_array(path, array)
            self._by_origin[id(origin)] = origin, path
        return self._by_origin[id(origin)][1]

    def _add(self, path: str, info: TensorInfo) -> None:
        self.infos[path] = info
        self._ungrouped.append(path)

    def _is_group(self, path: str) -> bool:
        """Whether there are tensors under a path."""
        while self._ungrouped:
            for group in paths.lineage(self._ungrouped.pop().rpartition("/")[0]):
                if group in self._groups:
                    break
                self._groups.add(group)
        return path in self._groups


class LiveEncoder(codec.Encoder):
    """An encoder that also takes tensors, variables, and the containers that Keras wraps."""

    def __init__(
        self, fw: Framework, tensors: LiveTensors, variable_path: Callable[[Any], str | None]
    ) -> None:
        super().__init__()
        self.fw = fw
        self.tensors = tensors
        self._variable_path = variable_path

    def store(self, array: NDArray[Any], where: str, origin: object) -> str:
        return self.tensors.add_constant(array, where, origin)

    def dense_tensor(self, value: Any, where: str) -> tuple[ArrayKind, NDArray[Any]] | None:
        if self.fw.objects.role(value) is not Role.TENSOR:
            return None
        try:
            found = self.fw.variables.from_tensor(value)
        except KerchiveError:
            raise
        except Exception as error:
            cause = printable(error, 200)
            raise codec.CannotRecord(where, f"is a tensor that cannot be read ({cause})") from error
        return None if found is None else (found.kind, found.array)

    def other(self, value: Any, where: str) -> Value:
        role = self.fw.objects.role(value)
        if role is Role.TENSOR:
            if (found := self.dense_tensor(value, where)) is not None:
                return Array(self.store(found[1], where, value), found[0])
            if (parts := self.fw.variables.parts(value)) is not None:
                return Compound(parts[0], self.each(parts[1], where))
            return None
        if role is Role.VARIABLE:
            path = self._variable_path(value)
            return Array(path or self.store(self.fw.variables.read(value), where, value))
        if role is Role.CONTAINER and (plain := self.fw.objects.plain(value)) is not value:
            is_plain = type(plain) in codec.CONTAINERS
            return self.container(plain, where, value) if is_plain else self.encode(plain, where)
        return super().other(value, where)


class LiveDecoder(codec.Decoder):
    """A decoder that makes tensors where they were stored: those of `library`, if it is given."""

    needs_exact_classes = True

    def __init__(
        self, fw: Framework, read: Callable[[str], NDArray[Any]], library: str | None = None
    ) -> None:
        super().__init__(read)
        self.fw = fw
        self._tensor_library = None if library == fw.backend else library

    def tensor(self, array: NDArray[Any], kind: str) -> Any:
        if self._tensor_library is not None and kind in ("tensor", "host_tensor"):
            kind = self._tensor_library
        return self.fw.variables.to_tensor(array, kind)

    def compound(self, kind: str, parts: list[Any]) -> Any:
        maker = self.fw.objects.maker(kind) if kind in TENSOR_COMPOUNDS else None
        if maker is None:
            return super().compound(kind, parts)
        return self.fw.variables.on_device(maker(*parts))
