"""Reading, writing and making variables."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from kerchive.frameworks import backends
from kerchive.frameworks.base.objects import Objects
from kerchive.frameworks.kinds import Recipe
from kerchive.snapshot import buffers, dtypes, spill
from kerchive.snapshot.manifest import TensorInfo
from kerchive.snapshot.regions import Box
from kerchive.snapshot.values import ArrayKind

# Sees the shape of each variable before it is made, and may raise.
Admit = Callable[[tuple[int, ...]], None]


class VariableSpec(NamedTuple):
    """A variable's dtype and shape."""

    dtype: str
    # None where TensorFlow allows any size, or any rank.
    shape: tuple[int | None, ...] | None

    def info(self) -> TensorInfo | None:
        """What reading the variable will give, if that is numbers of a fixed shape."""
        if self.shape is None or None in self.shape or self.dtype not in dtypes.NUMERIC:
            return None
        shape = cast("tuple[int, ...]", self.shape)
        return TensorInfo(self.dtype, shape, math.prod(shape) * dtypes.ITEM_BYTES[self.dtype])


class TensorValue(NamedTuple):
    """The value of a constant tensor, and the kind of `Array` that it is stored as."""

    array: NDArray[Any]
    kind: ArrayKind


def zeros(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    if dtype == dtypes.STRING:
        return np.full(shape, b"", object)
    return buffers.untouched_zeros(shape, dtypes.NUMERIC[dtype])


class PendingInitialisers:
    """The initialisers that were not run, by the variables that hold zeros in their place."""

    def __init__(self, variables: "Variables") -> None:
        self._variables = variables
        self._waiting: dict[Any, Callable[[], object]] = {}

    def add(self, variable: Any, initialise: Callable[[], object]) -> None:
        self._waiting[self._variables.key(variable)] = initialise

    def discard(self, variable: Any) -> None:
        self._waiting.pop(self._variables.key(variable), None)

    def initialise_rest(self) -> None:
        """Run the initialisers of what was not filled, such as Keras's global seed generator."""
        while self._waiting:
            self._waiting.popitem()[1]()


class Variables(ABC):
    """Reads, writes and makes the back ends' own variables. Keras 3 adds `keras.Variable`."""

    # Gives the same for a variable and for any wrapper around it.
    key: Callable[[Any], Any] = id

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._dtype_names: dict[tuple[type, Any], str] = {}

    def native(self, variable: Any) -> Any:
        """The back end's own variable or tensor inside any wrapper of Keras's."""
        return variable

    def spec(self, variable: Any) -> VariableSpec:
        native = self.native(variable)
        shape = None if getattr(native.shape, "rank", 0) is None else tuple(native.shape)
        return VariableSpec(self._dtype_of(native), shape)

    def _dtype_of(self, native: Any) -> str:
        # NumPy works a dtype's name out anew each time, in Python.
        key = type(native), native.dtype
        if (name := self._dtype_names.get(key)) is None:
            name = self._dtype_names[key] = self._objects.backend_of(native).dtype_of(native)
        return name

    def placed_dtype(self, variable: Any) -> str:
        """The dtype that an array of the variable's own dtype has once the back end holds it."""
        native, dtype = self.native(variable), self.spec(variable).dtype
        if dtype not in dtypes.NUMERIC:
            return dtype
        return self._dtype_of(self._objects.backend_of(native).to_tensor(zeros((1,), dtype)))

    def is_freed(self, variable: Any) -> bool:
        """Whether a variable's memory was given up, so that it can be written but not read."""
        return False

    def require_value(self, variable: Any) -> None:
        """Refuse a variable that `is_freed`."""

    def read(self, variable: Any) -> NDArray[Any]:
        native = self.native(variable)
        return self._objects.backend_of(native).to_numpy(native)

    def read_between_steps(self, model: Any, variables: Mapping[int, Any]) -> list[NDArray[Any]]:
        """Some of a model's `trainable_variables`, by index, without disturbing a running `fit`."""
        return [self.read(variable) for variable in variables.values()]

    def snapshot(self, variable: Any) -> NDArray[Any]:
        """A variable's value that later writes do not reach. Only on PyTorch is that a copy."""
        is_shared = self._objects.backend_of(self.native(variable)).name == "torch"
        return np.array(self.read(variable)) if is_shared else self.read(variable)

    def is_sharded(self, variable: Any) -> bool:
        native = self.native(variable)
        return self._objects.backend_of(native).is_sharded(native)

    def local_boxes(self, variable: Any) -> list[Box] | None:
        native = self.native(variable)
        return self._objects.backend_of(native).local_boxes(native)

    def shard(self, variable: Any, box: Box) -> NDArray[Any]:
        native = self.native(variable)
        return self._objects.backend_of(native).shard(native, box)

    def has_gpu(self) -> bool:
        return self._objects.backend.has_gpu()

    def is_on_gpu(self, variable: Any) -> bool:
        native = self.native(variable)
        return self._objects.backend_of(native).is_on_gpu(native)

    def fetchable(self, variable: Any, box: Box | None) -> Any:
        """What the `fetch` of Keras's back end takes for a variable or a shard, or else None."""
        native, backend = self.native(variable), self._objects.backend
        return (
            backend.fetchable(native, box) if self._objects.backend_of(native) is backend else None
        )

    def write_shards(
        self, variable: Any, shards: Mapping[Box, NDArray[Any]], *, adopt: bool
    ) -> None:
        """Set a variable from a value for each of its `local_boxes`."""
        native = self.native(variable)
        self._objects.backend_of(native).with_shards(native, shards, adopt=adopt)

    def adopts_arrays(self) -> bool:
        """Whether arrays that are read for a new model take no memory beside the model's own."""
        return self._objects.backend.adopts_arrays()

    def placement(self, variable: Any) -> str:
        native = self.native(variable)
        return self._objects.backend_of(native).placement(native)

    def replicas(self, variable: Any) -> NDArray[Any] | None:
        native = self.native(variable)
        return self._objects.backend_of(native).replicas(native)

    def combined(self, variable: Any, replicas: NDArray[Any]) -> NDArray[Any]:
        native = self.native(variable)
        return self._objects.backend_of(native).combined(native, replicas)

    def write_replicas(self, variable: Any, replicas: NDArray[Any]) -> None:
        native = self.native(variable)
        self._objects.backend_of(native).assign_replicas(native, replicas)

    def resetter(self, variable: Any, keep: spill.Keep = spill.in_memory) -> Callable[[], object]:
        """A function that gives the variable its present value again, which waits with `keep`."""
        native = self.native(variable)
        return self._objects.backend_of(native).with_variables().resetter(native, keep)

    def write(self, variable: Any, array: NDArray[Any], *, adopt: bool = False) -> None:
        self._objects.backend_of(variable).with_variables().assign(variable, array, adopt=adopt)

    def write_all(self, pairs: list[tuple[Any, NDArray[Any]]], *, adopt: bool) -> None:
        for variable, array in pairs:
            self.write(variable, array, adopt=adopt)

    def is_trainable(self, variable: Any) -> bool:
        return self._objects.backend_of(variable).with_variables().is_trainable(variable)

    def set_trainable(self, variable: Any, trainable: bool) -> None:
        """Set a variable's flag. A native variable keeps the one that it was made with."""

    def is_seed(self, variable: Any) -> bool:
        """Whether the bits are a seed, whose integer type differs between back ends."""
        return False

    def options(self, variable: Any) -> dict[str, Any]:
        """The plain data, beside shape and dtype, from which `create` makes the variable again."""
        backend = self._objects.backend_of(variable).with_variables()
        return {"library": backend.name, **backend.variable_options(variable)}

    def create(self, shape: tuple[int, ...], dtype: str, options: dict[str, Any]) -> Any:
        return (
            backends.named(options["library"])
            .with_variables()
            .new_variable(zeros(shape, dtype), options)
        )

    def from_tensor(self, tensor: Any) -> TensorValue | None:
        """A dense tensor's value. None for one that has `parts`, or is left over from tracing."""
        backend = self._objects.backend_of(tensor)
        if backend.is_symbolic(tensor) or backend.parts(tensor):
            return None
        if (key_data := backend.key_data(tensor)) is not None:
            return TensorValue(key_data, "jax_key")
        array = backend.to_numpy(tensor)
        is_foreign = backend is not self._objects.backend and array.dtype != object
        return TensorValue(array, cast(ArrayKind, backend.name) if is_foreign else "tensor")

    def parts(self, tensor: Any) -> Recipe | None:
        """The maker and the parts of a sparse or ragged tensor that has a value."""
        backend = self._objects.backend_of(tensor)
        return None if backend.is_symbolic(tensor) else backend.parts(tensor)

    def on_device(self, tensor: Any) -> Any:
        """A new tensor, moved to where Keras computes if its back end does not do that itself."""
        return tensor

    def axis_order(self, variable: Any) -> list[int] | None:
        native = self.native(variable)
        return self._objects.backend_of(native).axis_order(native)

    def set_axis_order(self, variable: Any, order: list[int]) -> None:
        native = self.native(variable)
        self._objects.backend_of(native).set_axis_order(native, order)

    def to_tensor(self, array: NDArray[Any], kind: str) -> Any:
        if kind == "jax_key":
            return backends.named("jax").makers["jax.key"](array)
        library = "tensorflow" if array.dtype == object else kind
        if library in backends.NAMES:
            return backends.named(library).to_tensor(array)
        tensor = self._objects.backend.to_tensor(array)
        return tensor if kind == "host_tensor" else self.on_device(tensor)

    @abstractmethod
    def without_initialisers(self, admit: Admit) -> AbstractContextManager[PendingInitialisers]:
        """A context in which this thread's new variables hold zeros, and run no initialiser."""
