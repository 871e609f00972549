"""Plain data as it appears on live objects: with tensors, and inside Keras's wrappers."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.snapshot import codec, dtypes, paths
from kerchive.snapshot.manifest import TensorInfo
from kerchive.snapshot.values import Array, Value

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


def is_data(fw: Framework, value: Any) -> bool:
    """Whether a value is made only of atoms, arrays, tensors and plain containers."""
    return all(role in _DATA_ROLES for _, role in leaves(fw, value))


def arrays_in(fw: Framework, value: Any) -> list[Any]:
    return [leaf for leaf, role in leaves(fw, value) if role in (Role.ARRAY, Role.TENSOR)]


def same(fw: Framework, left: Any, right: Any) -> bool:
    """Whether two pieces of data are equal, arrays and all."""
    roles = {fw.objects.role(left), fw.objects.role(right)}
    if roles <= {Role.ARRAY, Role.TENSOR}:
        first, second = (_as_array(fw, side) for side in (left, right))
        if first is None or second is None or first.dtype != second.dtype:
            return False
        return bool(np.array_equal(first, second))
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


def _as_array(fw: Framework, value: Any) -> NDArray[Any] | None:
    if fw.objects.role(value) is Role.ARRAY:
        return np.asarray(value)
    found = fw.variables.from_tensor(value)
    return None if found is None else found.array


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
    if type(plain) in (list, tuple, set):
        return type(plain)(detached(fw, item) for item in list(plain))
    return value


class LiveTensors:
    """The tensors of a snapshot being taken. Variables are read only when they are written."""

    def __init__(self, fw: Framework) -> None:
        self._fw = fw
        self.infos: dict[str, TensorInfo] = {}
        self._readers: dict[str, Callable[[], NDArray[Any]]] = {}
        self._groups: set[str] = set()
        # Variables that every worker must read at once, and those that differ between devices.
        self.sharded: list[str] = []
        self.replicas: dict[str, NDArray[Any]] = {}
        self._replicated: dict[str, Any] = {}
        # Holding each origin keeps its id from being used again.
        self._by_origin: dict[int, tuple[object, str]] = {}

    def read(self, paths: Sequence[str]) -> list[NDArray[Any]]:
        return [self._readers[path]() for path in paths]

    def add_variable(self, path: str, variable: Any) -> None:
        """Add a variable. It is read now only if its size cannot be told otherwise."""
        spec = self._fw.variables.spec(variable)
        read = functools.partial(self._fw.variables.read, variable)
        if self._fw.variables.is_sharded(variable):
            self.sharded.append(path)
        elif (replicas := self._fw.variables.replicas(variable)) is not None:
            self.replicas[path], self._replicated[path] = replicas, variable
        if spec.dtype == dtypes.STRING or spec.shape is None or None in spec.shape:
            self.add_array(path, read())
        elif spec.dtype in dtypes.NUMERIC:
            shape = tuple(size or 0 for size in spec.shape)
            nbytes = math.prod(shape) * dtypes.NUMERIC[spec.dtype].itemsize
            self._add(path, TensorInfo(spec.dtype, shape, nbytes), read)
        else:
            raise codec.CannotRecord(path, f"is a variable of dtype {spec.dtype}")

    def combine(self, path: str, replicas: NDArray[Any]) -> None:
        """Let a variable's tensor stand for its values on the devices of all workers."""
        if path in self._replicated:
            self.add_array(path, self._fw.variables.combined(self._replicated[path], replicas))

    def add_array(self, path: str, array: NDArray[Any]) -> None:
        if array.dtype == object:
            info = TensorInfo(dtypes.STRING, array.shape, dtypes.string_bytes(array))
        elif array.dtype.name in dtypes.NUMERIC:
            info = TensorInfo(array.dtype.name, array.shape, array.nbytes)
        else:
            raise codec.CannotRecord(path, f"is a tensor of dtype {array.dtype}")
        self._add(path, info, lambda: array)

    def add_constant(self, array: NDArray[Any], wanted: str, origin: object) -> str:
        """Store an array once for each `origin`, at `wanted` if that is free. Returns its path."""
        if id(origin) not in self._by_origin:
            is_taken = wanted in self._groups or any(p in self.infos for p in paths.lineage(wanted))
            path = f"{paths.CONSTANTS}/#{len(self._by_origin)}" if is_taken else wanted
            self.add_array(path, array)
            self._by_origin[id(origin)] = origin, path
        return self._by_origin[id(origin)][1]

    def _add(self, path: str, info: TensorInfo, read: Callable[[], NDArray[Any]]) -> None:
        self.infos[path], self._readers[path] = info, read
        for group in paths.lineage(path.rpartition("/")[0]):
            if group in self._groups:
                break
            self._groups.add(group)


class LiveEncoder(codec.Encoder):
    """An encoder that also takes tensors, variables, and the containers that Keras wraps."""

    def __init__(
        self, fw: Framework, tensors: LiveTensors, variable_path: Callable[[Any], str | None]
    ) -> None:
        super().__init__()
        self.fw = fw
        self._tensors = tensors
        self._variable_path = variable_path

    def store(self, array: NDArray[Any], where: str, origin: object) -> str:
        return self._tensors.add_constant(array, where, origin)

    def other(self, value: Any, where: str) -> Value:
        role = self.fw.objects.role(value)
        if role is Role.TENSOR:
            found = self.fw.variables.from_tensor(value)
            if found is None:
                return None
            return Array(self.store(found.array, where, value), found.kind)
        if role is Role.VARIABLE:
            path = self._variable_path(value)
            return Array(path or self.store(self.fw.variables.read(value), where, value))
        if role is Role.CONTAINER and (plain := self.fw.objects.plain(value)) is not value:
            is_plain = type(plain) in codec.CONTAINERS
            return self.container(plain, where, value) if is_plain else self.encode(plain, where)
        return super().other(value, where)


class LiveDecoder(codec.Decoder):
    """A decoder that makes the back end's tensors where tensors were stored."""

    def __init__(self, fw: Framework, read: Callable[[str], NDArray[Any]]) -> None:
        super().__init__(read)
        self.fw = fw

    def tensor(self, array: NDArray[Any], kind: str) -> Any:
        return self.fw.variables.to_tensor(array, kind)
