"""The JAX back end."""

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from kerchive.errors import MismatchError, UnsavableError
from kerchive.frameworks.backends.base import X64_ADVICE, Backend, Fetch, require_all_workers
from kerchive.frameworks.kinds import Recipe, Role
from kerchive.snapshot import buffers, dtypes, regions
from kerchive.snapshot.pool import Pool
from kerchive.snapshot.regions import Box
from kerchive.snapshot.spill import Keep

_Jitted = type(jax.jit(lambda: None))
_LARGE_BYTES = 256 << 10


def _is_on_one_device(tensor: Any) -> bool:
    """A quick answer for the usual array. False does not mean that it is on several."""
    return type(tensor.sharding) is jax.sharding.SingleDeviceSharding


@functools.lru_cache(16)
def _is_on_host(sharding: Any) -> bool:
    return all(device.platform == "cpu" for device in sharding.device_set)


@functools.lru_cache(16)
def _pinned_beside(sharding: Any) -> Any:
    """The sharding of pinned host memory for an array on a GPU. None for any other."""
    is_gpu = all(device.platform == "gpu" for device in sharding.device_set)
    is_there = is_gpu and sharding.memory_kind == "device"
    return sharding.with_memory_kind("pinned_host") if is_there else None


def _assembled(tensor: Any) -> NDArray[Any]:
    """A sharded array in one piece. `np.asarray` would leave that copy cached on the array."""
    whole = np.empty(tensor.shape, tensor.dtype)
    shards = [shard for shard in tensor.addressable_shards if shard.replica_id == 0]
    for batch in regions.batches(shards, lambda shard: shard.data.nbytes):
        parts = [shard.data for shard in batch]
        are_on_gpus = BACKEND.fetchable(parts[0], None) is not None
        arrays = BACKEND.fetch(parts, 0)() if are_on_gpus else map(BACKEND.to_numpy, parts)
        for shard, array in zip(batch, arrays, strict=True):
            whole[shard.index] = array
    return whole


def _box(index: tuple[slice, ...] | None, shape: tuple[int, ...]) -> Box:
    return tuple(part.indices(size)[:2] for part, size in zip(index or (), shape, strict=True))


def _shard(tensor: Any, box: Box) -> Any:
    return next(s.data for s in tensor.addressable_shards if _box(s.index, tensor.shape) == box)


def _keeping_64_bits() -> contextlib.AbstractContextManager[Any]:
    """A context in which placing an array keeps its type, if this process has 64-bit types.

    With `explicit_x64`, JAX otherwise cuts every array whose type is not asked for by name.
    """
    mode = getattr(jax.config, "jax_explicit_x64_dtypes", None)
    is_explicit = getattr(mode, "name", None) == "ALLOW"
    return jax.enable_x64(True) if is_explicit else contextlib.nullcontext()


def _from_parts(shape: tuple[int, ...], sharding: Any, part_at: Callable[[Any], Any]) -> Any:
    with _keeping_64_bits():
        return jax.make_array_from_callback(shape, sharding, part_at)


def _is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("jax.experimental.sparse")
    return sparse is not None and type(value) is sparse.BCOO


def _new_sparse(values: Any, indices: Any, shape: Any, is_sorted: bool, is_unique: bool) -> Any:
    from jax.experimental import sparse

    return sparse.BCOO(
        tuple(BACKEND.to_tensors([values, indices])),
        shape=shape,
        indices_sorted=is_sorted,
        unique_indices=is_unique,
    )


class _JaxBackend(Backend):
    """JAX, which has tensors and no variables."""

    name = "jax"
    # JAX gives out no pinned memory that a file could be read into.
    pool = Pool(buffers.aligned)

    def __init__(self) -> None:
        self.makers = {
            "jax.sparse": _new_sparse,
            "jax.key": jax.random.wrap_key_data,
            "jax.dtype": lambda name: getattr(jax.numpy, np.dtype(name).name),
        }

    def role(self, value: Any) -> Role | None:
        is_tensor = isinstance(value, jax.Array | jax.core.Tracer) or _is_sparse(value)
        return Role.TENSOR if is_tensor else None

    def parts(self, tensor: Any) -> Recipe | None:
        if not _is_sparse(tensor):
            return None
        arrays = map(self.to_numpy, (tensor.data, tensor.indices))
        return "jax.sparse", [*arrays, tensor.shape, tensor.indices_sorted, tensor.unique_indices]

    def is_symbolic(self, tensor: Any) -> bool:
        return isinstance(tensor.data if _is_sparse(tensor) else tensor, jax.core.Tracer)

    def is_freed(self, tensor: Any) -> bool:
        return bool(tensor.is_deleted())

    def set_aside(self, tensor: Any, keep: Keep) -> Callable[[], Any]:
        if self.is_freed(tensor):
            return lambda: tensor
        # An array that is not committed to its device must not come back as one that is.
        if not tensor.committed:
            return super().set_aside(tensor, keep)
        shape, sharding = tensor.shape, tensor.sharding
        if (boxes := self.local_boxes(tensor)) is None:
            whole = keep(self.to_numpy(tensor))
            return lambda: _from_parts(shape, sharding, whole().__getitem__)
        kept = {box: keep(self.shard(tensor, box)) for box in boxes}
        return lambda: _from_parts(shape, sharding, lambda index: kept[_box(index, shape)]())

    def is_sharded(self, tensor: Any) -> bool:
        return not (
            _is_on_one_device(tensor) or tensor.is_fully_addressable or tensor.is_fully_replicated
        )

    def placement(self, tensor: Any) -> str:
        devices = 1 if _is_on_one_device(tensor) else tensor.sharding.num_devices
        return f"{devices} {tensor.sharding.shard_shape(tensor.shape)}" if devices > 1 else ""

    def local_boxes(self, tensor: Any) -> list[Box] | None:
        if tensor.is_fully_replicated or not tensor.size:
            return None
        indices = tensor.sharding.addressable_devices_indices_map(tensor.shape).values()
        return list(dict.fromkeys(_box(index, tensor.shape) for index in indices))

    def shard(self, tensor: Any, box: Box) -> NDArray[Any]:
        return self.to_numpy(_shard(tensor, box))

    def has_gpu(self) -> bool:
        return bool(jax.default_backend() == "gpu")

    def is_on_gpu(self, tensor: Any) -> bool:
        return _pinned_beside(tensor.sharding) is not None

    def fetchable(self, tensor: Any, box: Box | None) -> Any:
        if box is not None:
            tensor = _shard(tensor, box)
        elif not _is_on_one_device(tensor):
            if not tensor.is_fully_replicated:
                return None
            tensor = tensor.addressable_data(0)
        # A device packs the types of under a byte, and NumPy does not.
        is_plain = tensor.size and "int4" not in str(tensor.dtype.type)
        return tensor if is_plain and self.is_on_gpu(tensor) else None

    def fetch(self, tensors: list[Any], largest: int) -> Fetch:
        with _keeping_64_bits():
            copies = jax.device_put(tensors, [_pinned_beside(t.sharding) for t in tensors])
        return lambda: [np.asarray(copy) for copy in copies]

    def finish_sending(self, tensors: list[Any]) -> None:
        jax.block_until_ready(tensors)
        # JAX drops its references to the arrays that it has sent when the collector runs.
        gc.collect(0)

    def most_pinned_bytes(self) -> float:
        # XLA's limit is shared with all other transfers, and its allocator wastes some.
        return float(os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "64")) * 2**30 / 2

    def with_shards(self, tensor: Any, shards: Mapping[Box, NDArray[Any]], *, adopt: bool) -> Any:
        shape = tensor.shape
        return _from_parts(shape, tensor.sharding, lambda index: shards[_box(index, shape)])

    def in_own_memory(self, tensor: Any) -> Any:
        if tensor.nbytes < _LARGE_BYTES:
            return tensor
        # A training step cannot update NumPy's memory in place, and would hold the state twice.
        if self.adopts_arrays() and tensor.sharding.num_devices == 1:
            tensor = jax.device_put(tensor, may_alias=False)
        elif self.adopts_arrays():
            copies = [jax.device_put(s.data, may_alias=False) for s in tensor.addressable_shards]
            tensor = jax.make_array_from_single_device_arrays(tensor.shape, tensor.sharding, copies)
        return tensor.block_until_ready()

    def adopts_arrays(self) -> bool:
        return bool(jax.default_backend() == "cpu")

    def zeros(self, shape: tuple[int, ...], dtype: str, sharding: Any) -> Any:
        """Zeros that are spread over devices, and were never in one piece."""
        part = buffers.untouched_zeros(sharding.shard_shape(shape), dtypes.NUMERIC[dtype])
        return _from_parts(shape, sharding, lambda _: part)

    def like(self, array: NDArray[Any], tensor: Any) -> Any:
        """The array, spread as `tensor` is. Unlike `device_put`, this asks no other process."""
        return _from_parts(array.shape, tensor.sharding, array.__getitem__)

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        if _is_on_one_device(tensor) and _is_on_host(tensor.sharding):
            return np.asarray(tensor)
        if self.is_sharded(tensor):
            from jax.experimental import multihost_utils

            require_all_workers()
            with _keeping_64_bits():
                return np.asarray(multihost_utils.process_allgather(tensor, tiled=True))
        if tensor.sharding.num_devices > 1:
            if not tensor.is_fully_replicated:
                return _assembled(tensor)
            tensor = tensor.addressable_data(0)
        if not _is_on_host(tensor.sharding):
            # An array keeps its host copy for as long as it lives, so read through another.
            tensor = jax.make_array_from_single_device_arrays(
                tensor.shape, tensor.sharding, [tensor]
            )
        return np.asarray(tensor)

    def to_tensor(self, array: NDArray[Any]) -> Any:
        tensor = self.to_tensors([array])[0]
        is_cut = tensor.dtype != array.dtype and array.dtype.kind in "iu"
        if is_cut and not np.array_equal(tensor, array):
            raise MismatchError(
                f"A stored array of {array.dtype} has numbers that JAX would cut to 32 bits. "
                f"{X64_ADVICE}"
            )
        return tensor

    def to_tensors(self, arrays: list[NDArray[Any]]) -> list[Any]:
        """Several tensors at once, in a third of the time."""
        with _keeping_64_bits():
            return list(jax.device_put(arrays))

    def placed_like(self, tensor: Any, other: Any) -> Any:
        # An array that is not committed follows whatever it is computed with.
        if not isinstance(tensor, jax.Array) or not getattr(other, "committed", False):
            return tensor
        sharding = other.sharding
        if tensor.shape != other.shape and not sharding.is_fully_replicated:
            return tensor
        if self.key_data(tensor) is not None:
            return jax.device_put(tensor, sharding)
        return self.like(np.asarray(tensor), other)

    def key_data(self, tensor: Any) -> NDArray[Any] | None:
        if not jax.dtypes.issubdtype(tensor.dtype, jax.dtypes.prng_key):
            return None
        if tensor.dtype != jax.random.key(0).dtype:
            raise UnsavableError(
                f"A JAX key of type {tensor.dtype} is not of the default kind. "
                "Save jax.random.key_data(key) in its place."
            )
        return np.asarray(jax.random.key_data(tensor))

    def recipe(self, value: Any) -> Recipe | None:
        if type(value) is type(jax.numpy.float32):
            return "jax.dtype", [value.dtype.name]
        return None

    def full_precision(self) -> contextlib.AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest")  # type: ignore[no-any-return]

    def forget_traces(self, *, constants_changed: bool) -> None:
        if constants_changed:
            jax.clear_caches()
            return
        # Keras passes variables to its functions, but a user's jax.jit may have closed over them.
        for candidate in gc.get_objects():
            if type(candidate) is _Jitted:
                module = getattr(candidate, "__module__", None) or ""
                if module.partition(".")[0] not in ("jax", "jaxlib", "keras"):
                    candidate.clear_cache()


BACKEND = _JaxBackend()
