"""The TensorFlow back end."""

import contextlib
import functools
import gc
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.distribute.sharded_variable import ShardedVariable
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.trackable import data_structures

from kerchive.frameworks.backends.base import VariableBackend
from kerchive.frameworks.kinds import Recipe, Role, StateAccessor
from kerchive.snapshot import buffers, dtypes
from kerchive.snapshot.spill import Keep

# Below this size a copy is quicker than DLPack.
_ADOPT_BYTES = 64 << 10
_Function = tf.__internal__.function.Function
# The names of TensorFlow's and Keras 2's functions that use its stateful random operations.
_SAMPLERS = re.compile(
    r"^(random_(?!seed|normal_init|uniform_init)|parameterized_)|^(dropout|truncated_normal"
    r"|categorical|multinomial|sample_distorted_bounding_box|nce_loss|sampled_softmax_loss)(_v2)?$"
    r"|_candidate_sampler$|^get_global_generator$"
)
_MutableTable = tf.lookup.experimental.MutableHashTable
# TensorFlow's variables have abstract bases, which make `isinstance` slow.
is_subclass: Callable[[type, type], bool] = functools.lru_cache(1024)(issubclass)


def _dimensions(shape: Any) -> list[int | None] | None:
    return None if shape.rank is None else list(shape)


def _can_share(array: NDArray[Any]) -> bool:
    """Whether a tensor is made over the array's own memory."""
    if array.nbytes < _ADOPT_BYTES or not buffers.is_adoptable(array):
        return False
    is_plain = array.dtype.kind in "fiu" and array.dtype.isbuiltin == 1
    return is_plain or array.dtype.name == "bfloat16"


def _copies(variable: Any) -> tuple[Any, ...]:
    """A distributed variable's copy on each of this process's devices. Empty for any other."""
    is_distributed = isinstance(variable, tf.distribute.DistributedValues)
    return tuple(variable._values) if is_distributed else ()


def whole(variable: Any) -> Any:
    """The variable that a partitioner has cut this one from, or else itself.

    We store the whole, so that a file suits any partitioner, and none.
    """
    # Not with `getattr`, for which a distributed variable would read its value from all workers.
    if not is_subclass(type(variable), tf.Variable) or "_sharded_container" not in vars(variable):
        return variable
    found = variable._sharded_container()
    return variable if found is None else found


def parts_of(variable: Any) -> list[Any]:
    """The variables that a partitioner has cut this one into, along its first axis."""
    return list(variable.variables) if is_subclass(type(variable), ShardedVariable) else [variable]


def _is_synced_on_read(variable: Any) -> bool:
    return bool(variable.synchronization == tf.VariableSynchronization.ON_READ)


def _new_generator(algorithm: int, state: NDArray[Any]) -> Any:
    return tf.random.Generator.from_state(state, algorithm)


def _new_static_table(keys: Any, values: Any, default: Any) -> Any:
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def _new_function(function: Any, signature: Any, jit: Any, relax: bool, autograph: bool) -> Any:
    return tf.function(function, signature, autograph, jit, reduce_retracing=relax)


def _new_ragged(values: Any, splits: Any, uniform_length: int | None) -> Any:
    splits = tf.constant(splits)
    if uniform_length is None:
        return tf.RaggedTensor.from_row_splits(values, splits)
    length = tf.constant(uniform_length, splits.dtype)
    return tf.RaggedTensor.from_uniform_row_length(values, length, len(splits) - 1)


def _has_parameters(value: Any) -> bool:
    """Whether it is a linear operator, or a distribution or bijector of TensorFlow Probability."""
    is_theirs = any(
        cls.__name__ in ("LinearOperator", "Distribution", "Bijector", "PositiveSemidefiniteKernel")
        and cls.__module__.startswith(("tensorflow.", "tensorflow_probability."))
        for cls in type(value).__mro__
    )
    return is_theirs and type(value).__module__.startswith(
        ("tensorflow.", "tensorflow_probability.")
    )


def _refill(table: Any, content: Any) -> None:
    table.remove(table.export()[0])
    table.insert(*content)


class _TensorFlowBackend(VariableBackend):
    """TensorFlow, with its distribution strategies, tables and traced functions."""

    name = "tensorflow"
    watched_containers = (
        data_structures.ListWrapper,
        data_structures._DictWrapper,
        data_structures._TupleWrapper,
    )
    cores = (tf.Module,)

    def __init__(self) -> None:
        self.makers = {
            "tf.dtype": tf.as_dtype,
            "tf.shape": tf.TensorShape,
            "tf.tensor_spec": tf.TensorSpec,
            "tf.sparse_spec": tf.SparseTensorSpec,
            "tf.ragged_spec": tf.RaggedTensorSpec,
            "tf.sparse": tf.SparseTensor,
            "tf.ragged": _new_ragged,
            "tf.generator": _new_generator,
            "tf.static_table": _new_static_table,
            "tf.mutable_table": _MutableTable,
            "tf.function": _new_function,
        }

    def role(self, value: Any) -> Role | None:
        if isinstance(value, tf.Variable | ShardedVariable):
            return Role.VARIABLE
        if isinstance(value, tf.Tensor | tf.SparseTensor | tf.RaggedTensor):
            return Role.TENSOR
        if isinstance(value, tf.Module | tf.random.Generator | _MutableTable):
            return Role.HOLDER
        return None

    def is_symbolic(self, tensor: Any) -> bool:
        while isinstance(tensor, tf.SparseTensor | tf.RaggedTensor):
            tensor = tensor.values
        return not isinstance(tensor, tf.__internal__.EagerTensor)

    def parts(self, tensor: Any) -> Recipe | None:
        if isinstance(tensor, tf.SparseTensor):
            dense = tensor.indices, tensor.values, tensor.dense_shape
            return "tf.sparse", [self.to_numpy(part) for part in dense]
        if not isinstance(tensor, tf.RaggedTensor):
            return None
        values, length = tensor.values, tensor.uniform_row_length
        return "tf.ragged", [
            values if isinstance(values, tf.RaggedTensor) else self.to_numpy(values),
            self.to_numpy(tensor.row_splits),
            None if length is None else int(length),
        ]

    def is_sampler(self, function: Any) -> bool:
        module, name = (
            getattr(function, "__module__", None) or "",
            getattr(function, "__name__", ""),
        )
        if module.startswith("tensorflow.") and not isinstance(function, type):
            return "stateless" not in module + name and bool(_SAMPLERS.search(name))
        return module.endswith("keras.src.backend") and bool(_SAMPLERS.search(name))

    def arguments(self, value: Any) -> dict[str, Any] | None:
        if type(value).__module__.startswith("tensorflow.python.ops.init_ops"):
            return dict(value.get_config())
        return dict(value.parameters) if _has_parameters(value) else None

    def dtype_of(self, tensor: Any) -> str:
        return str(tensor.dtype.base_dtype.name)

    def placement(self, tensor: Any) -> str:
        return str(len(_copies(tensor))) if len(_copies(tensor)) > 1 else ""

    def replicas(self, variable: Any) -> NDArray[Any] | None:
        copies = _copies(variable)
        if not copies or variable.trainable:
            return None
        is_own = _is_synced_on_read(variable)
        if not is_own and len(copies) == 1:
            return None
        first, *rest = values = [self.to_numpy(copy) for copy in copies]
        return np.stack(values) if is_own or any((first != v).any() for v in rest) else None

    def combined(self, variable: Any, replicas: NDArray[Any]) -> NDArray[Any]:
        how = variable.aggregation.name if _is_synced_on_read(variable) else None
        if how not in ("SUM", "MEAN"):
            return super().combined(variable, replicas)
        total = replicas.sum(0) if how == "SUM" else replicas.mean(0)
        return np.asarray(total, replicas.dtype)

    def assign_replicas(self, variable: Any, replicas: NDArray[Any]) -> None:
        if len(_copies(variable)) == len(replicas):
            for index, copy in enumerate(_copies(variable)):
                copy.assign(self.to_tensor(replicas[index, ...]), read_value=False)

    def set_aside(self, tensor: Any, keep: Keep) -> Callable[[], Any]:
        if self.is_symbolic(tensor) or self.dtype_of(tensor) not in dtypes.ITEM_BYTES:
            return lambda: tensor
        return super().set_aside(tensor, keep)

    def resetter(self, variable: Any, keep: Keep) -> Callable[[], object]:
        copies = _copies(variable) or parts_of(variable)
        pairs = [(copy, self.set_aside(copy.read_value(), keep)) for copy in copies]
        return lambda: [copy.assign(value()) for copy, value in pairs]

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        if copies := _copies(tensor):
            # Reading it through the strategy would wait for every other worker to do the same.
            if _is_synced_on_read(tensor):
                return self.combined(tensor, np.stack([self.to_numpy(copy) for copy in copies]))
            tensor = copies[0]
        if isinstance(tensor, ShardedVariable):
            return np.concatenate([self.to_numpy(part) for part in tensor.variables])
        if type(tensor) is ResourceVariable:
            # In half the time of the conversion below.
            value = tf.raw_ops.ReadVariableOp(resource=tensor.handle, dtype=tensor.dtype)
        else:
            value = tf.convert_to_tensor(tensor)
        if value.dtype == tf.string:
            return np.array(value.numpy(), dtype=object)
        # Unlike numpy(), this does not copy. Writers copy a buffer that has other readers.
        return np.asarray(getattr(value, "_numpy", value.numpy)())

    def placed_like(self, tensor: Any, other: Any) -> Any:
        device = getattr(other, "backing_device", None)
        if device is None or getattr(tensor, "backing_device", device) == device:
            return tensor
        with tf.device(device):
            return tf.identity(tensor)

    def to_tensor(self, array: NDArray[Any]) -> Any:
        if array.dtype == object:
            return tf.constant(array, tf.string)
        if not _can_share(array):
            return tf.constant(array)
        if array.dtype.name == "bfloat16":
            return tf.bitcast(self.to_tensor(array.view(np.int16)), tf.bfloat16)
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())

    def recipe(self, value: Any) -> Recipe | None:
        cls = type(value)
        if isinstance(value, tf.DType):
            return "tf.dtype", [value.name]
        if cls is tf.TensorShape:
            return "tf.shape", [_dimensions(value)]
        if cls is tf.TensorSpec:
            return "tf.tensor_spec", [_dimensions(value.shape), value.dtype.name, value.name]
        if cls is tf.SparseTensorSpec:
            return "tf.sparse_spec", [_dimensions(value.shape), value.dtype.name]
        if cls is tf.RaggedTensorSpec:
            shape, splits_dtype = _dimensions(value.shape), value.row_splits_dtype.name
            return "tf.ragged_spec", [shape, value.dtype.name, value.ragged_rank, splits_dtype]
        if cls is tf.random.Generator:
            return "tf.generator", [int(value.algorithm), value.state.numpy()]
        if cls is tf.lookup.StaticHashTable:
            return "tf.static_table", [*value.export(), value.default_value]
        if cls is _MutableTable:
            return "tf.mutable_table", [value.key_dtype, value.value_dtype, value._default_value]
        if isinstance(value, _Function):
            options = [value._jit_compile, value._reduce_retracing, value._autograph]
            return "tf.function", [value.python_function, value.input_signature, *options]
        return None

    def accessors(self, holder: Any) -> dict[str, StateAccessor]:
        if isinstance(holder, _MutableTable):
            return {
                "@table": StateAccessor(lambda: list(holder.export()), lambda v: _refill(holder, v))
            }
        return {}

    def variable_options(self, variable: Any) -> dict[str, Any]:
        shape, variable = variable.shape, parts_of(variable)[0]
        return {
            "name": variable.name.rpartition(":")[0],
            "shape": _dimensions(shape),
            "trainable": variable.trainable,
            "constraint": variable.constraint,
            "synchronization": variable.synchronization.name,
            "aggregation": variable.aggregation.name,
        }

    def new_variable(self, zeros: NDArray[Any], options: dict[str, Any]) -> Any:
        return tf.Variable(
            self.to_tensor(zeros),
            name=options["name"] or None,
            shape=tf.TensorShape(options["shape"]),
            trainable=options["trainable"],
            constraint=options["constraint"],
            synchronization=tf.VariableSynchronization[options["synchronization"]],
            aggregation=tf.VariableAggregation[options["aggregation"]],
        )

    def is_trainable(self, variable: Any) -> bool:
        return bool(parts_of(variable)[0].trainable)

    def assign(self, variable: Any, array: NDArray[Any], *, adopt: bool) -> None:
        # TensorFlow copies a buffer that it does not own before it writes, so sharing is safe.
        copies = _copies(variable)
        if copies and _is_synced_on_read(variable) and variable.aggregation.name == "SUM":
            variable.assign(self.to_tensor(array), read_value=False)  # Each takes a share.
            return
        if isinstance(variable, ShardedVariable):
            ends = np.cumsum([part.shape[0] for part in variable.variables])
            for part, rows in zip(variable.variables, np.split(array, ends[:-1]), strict=True):
                self.assign(part, rows, adopt=adopt)
            return
        for copy in copies or [variable]:
            value = self.to_tensor(array)
            if not adopt and _can_share(array) and self.adopts_arrays():
                # oneDNN's allocator keeps the old value's memory, which only its own tensors reuse.
                value = tf.raw_ops.DeepCopy(x=value)
            copy.assign(value, read_value=False)

    def adopts_arrays(self) -> bool:
        return not (tf.config.get_visible_devices("GPU") or tf.distribute.has_strategy())

    def scope_of(self, obj: Any) -> AbstractContextManager[Any]:
        strategy = vars(obj).get("_distribution_strategy") or vars(obj).get("_distribute_strategy")
        if (
            strategy is None
            or tf.distribute.has_strategy()
            or strategy is tf.distribute.get_strategy()
        ):
            return super().scope_of(obj)
        return strategy.scope()  # type: ignore[no-any-return]

    def eagerly(self) -> AbstractContextManager[Any]:
        return tf.init_scope()  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        try:
            tf.config.experimental.enable_tensor_float_32_execution(False)
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_enabled)

    def forget_traces(self, *, constants_changed: bool) -> None:
        if not constants_changed:
            return
        # A trace does not say whose constants it holds, so every function traces again.
        for candidate in gc.get_objects():
            if issubclass(type(candidate), _Function):
                candidate._function_cache.clear()


BACKEND = _TensorFlowBackend()
