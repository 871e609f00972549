"""The PyTorch back end."""

import contextlib
import importlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kerchive.errors import RebuildError
from kerchive.frameworks import generators
from kerchive.frameworks.backends import torch_cuda
from kerchive.frameworks.backends.base import Fetch, VariableBackend, require_all_workers
from kerchive.frameworks.kinds import Recipe, Role, StateAccessor, state_dict_accessor
from kerchive.snapshot import buffers, dtypes, regions
from kerchive.snapshot.regions import Box
from kerchive.snapshot.spill import Keep

# Types that NumPy lacks cross as integers of the same size.
_CARRIERS = {1: "uint8", 2: "int16"}


def _needs_carrier(dtype: str) -> bool:
    return dtype == "bfloat16" or dtype.startswith("float8")


def _is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "placements")


def _local(tensor: Any) -> Any:
    """This process's part of a tensor, sharing its memory."""
    return tensor.detach().to_local() if _is_distributed(tensor) else tensor.detach()


def _is_like_an_array(tensor: Any) -> bool:
    """Whether NumPy can hold all that there is to a tensor."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return is_plain and BACKEND.dtype_of(tensor) in dtypes.ITEM_BYTES


def _spread_like(source: Any, tensor: Any) -> Any:
    """A whole value, placed and sharded as `tensor` is."""
    if not _is_distributed(tensor):
        return source.to(tensor)
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
    # Every process has the whole value, so none needs to send it.
    return distribute_tensor(source, tensor.device_mesh, placements, src_data_rank=None)


def _new_dtype(name: str) -> Any:
    return getattr(torch, dtypes.NUMERIC[name].name)


def _new_generator(device: str) -> Any:
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise RebuildError(
            "The file holds a torch.Generator of a GPU, whose state no other device can take. "
            "Load it where there is a GPU, or read its tensors with kerchive.open."
        )
    return torch.Generator(device)


(_CPU_GENERATOR,) = generators.accessors(torch.default_generator).values()


def _keras_device() -> Any:
    """The device that Keras computes on. Without an index, that is the current one of its kind."""
    return torch.device(importlib.import_module("keras.src.backend.torch.random").get_device())


def _accelerators() -> dict[str, Any]:
    """The devices whose generators may be drawn from, by their names in a file.

    Keras's device comes last and goes by its kind, so that a run can move to another index.
    """
    devices = {
        f"{kind}:{index}": torch.device(kind, index)
        for kind in ("cuda", "xpu")
        if getattr(torch, kind).is_initialized()
        for index in range(getattr(torch, kind).device_count())
    }
    own = _keras_device()
    if hasattr(getattr(torch, own.type, None), "get_rng_state"):
        devices[own.type] = own
    return devices


def _generator_states() -> dict[str, Any]:
    states = {"cpu": _CPU_GENERATOR.get()}
    for name, device in _accelerators().items():
        states[name] = getattr(torch, device.type).get_rng_state(device).numpy()
    return states


def _set_generator_states(states: dict[str, Any]) -> None:
    _CPU_GENERATOR.set(states["cpu"])
    for name, device in _accelerators().items():
        if name in states:
            getattr(torch, device.type).set_rng_state(torch.tensor(states[name]), device)


GLOBAL_GENERATOR = StateAccessor(_generator_states, _set_generator_states)


def _new_sparse(layout: str, shape: Any, is_coalesced: bool, *parts: Any) -> Any:
    *indices, values = map(BACKEND.to_tensor, parts)
    # Unchecked indices from a file could make an operation read outside the tensor's memory.
    try:
        if layout == "sparse_coo":
            return torch.sparse_coo_tensor(
                *indices, values, shape, is_coalesced=is_coalesced, check_invariants=True
            )
        return torch.sparse_compressed_tensor(
            *indices, values, shape, layout=getattr(torch, layout), check_invariants=True
        )
    except RuntimeError as error:
        raise ValueError(error) from error


def _distribution_classes() -> tuple[type, ...]:
    distributions = torch.distributions
    return distributions.Distribution, distributions.Transform, distributions.constraints.Constraint


def _new_distribution(cls: Any, attributes: dict[str, Any]) -> Any:
    """A distribution, or a transform or a constraint of one, made without its constructor."""
    if not issubclass(cls, _distribution_classes()):
        raise TypeError("its class is not one of torch.distributions")
    made = object.__new__(cls)
    vars(made).update(attributes)
    return made


def _has_state_dict(value: Any) -> bool:
    kinds = torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
    return isinstance(value, kinds)


def _dense(tensor: Any) -> Any:
    return tensor.to_dense() if tensor.is_sparse else tensor


def gradient_accessor(parameter: Any) -> StateAccessor:
    """The accessor of a parameter's `.grad`."""

    def get() -> NDArray[Any] | None:
        return None if parameter.grad is None else BACKEND.to_numpy(_dense(parameter.grad))

    def put(array: NDArray[Any] | None) -> None:
        # A gradient that does not fit belongs to a variable that was left out as well.
        if array is None or array.shape != tuple(parameter.shape):
            parameter.grad = None
        else:
            parameter.grad = _spread_like(BACKEND.to_tensor(array), parameter)

    return StateAccessor(get, put)


class _TorchBackend(VariableBackend):
    """PyTorch, with its distributed tensors, modules and generators."""

    name = "torch"
    watched_containers = (torch.Size,)
    pool = torch_cuda.POOL

    def __init__(self) -> None:
        self.makers = {
            "torch.dtype": _new_dtype,
            "torch.device": torch.device,
            "torch.sparse": _new_sparse,
            "torch.distribution": _new_distribution,
            "torch.generator": _new_generator,
        }

    def role(self, value: Any) -> Role | None:
        if isinstance(value, torch.nn.Parameter):
            return Role.VARIABLE
        if isinstance(value, torch.Tensor):
            return Role.TENSOR
        if isinstance(value, torch.Generator) or _has_state_dict(value):
            return Role.HOLDER
        return None

    def is_symbolic(self, tensor: Any) -> bool:
        return bool(tensor.is_meta)

    def parts(self, tensor: Any) -> Recipe | None:
        if tensor.layout is torch.strided:
            return None
        layout, tensor = str(tensor.layout).removeprefix("torch."), tensor.detach()
        if layout == "sparse_coo":
            parts = [tensor._indices(), tensor._values()]
        elif layout in ("sparse_csr", "sparse_bsr"):
            parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        elif layout in ("sparse_csc", "sparse_bsc"):
            parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        else:
            return None
        is_coalesced = layout == "sparse_coo" and tensor.is_coalesced()
        return "torch.sparse", [
            layout,
            tuple(tensor.shape),
            is_coalesced,
            *map(self.to_numpy, parts),
        ]

    def axis_order(self, variable: Any) -> list[int] | None:
        if variable.is_contiguous() or _is_distributed(variable):
            return None
        return sorted(range(variable.ndim), key=variable.stride, reverse=True)

    def set_axis_order(self, variable: Any, order: list[int]) -> None:
        if order != self.axis_order(variable) and not _is_distributed(variable):
            back = sorted(range(variable.ndim), key=order.__getitem__)
            variable.data = variable.data.permute(order).contiguous().permute(back)

    def dtype_of(self, tensor: Any) -> str:
        return str(tensor.dtype).removeprefix("torch.")

    def is_sharded(self, tensor: Any) -> bool:
        return _is_distributed(tensor) and not all(p.is_replicate() for p in tensor.placements)

    def placement(self, tensor: Any) -> str:
        return f"{tensor.device_mesh.shape} {tensor.placements}" if _is_distributed(tensor) else ""

    def local_boxes(self, tensor: Any) -> list[Box] | None:
        if not self.is_sharded(tensor) or (position := tensor.device_mesh.get_coordinate()) is None:
            return None
        from torch.distributed.tensor import Shard

        box = list(regions.whole(tuple(tensor.shape)))
        for placement, at, count in zip(
            tensor.placements, position, tensor.device_mesh.shape, strict=True
        ):
            if type(placement) is Shard:
                # As `torch.chunk` splits: the last parts may be short, or empty.
                start, stop = box[placement.dim]
                step = -(-(stop - start) // count)
                box[placement.dim] = (
                    min(start + at * step, stop),
                    min(start + (at + 1) * step, stop),
                )
            elif not placement.is_replicate():
                return None
        return [tuple(box)] if regions.shape_of(tuple(box)) == _local(tensor).shape else None

    def shard(self, tensor: Any, box: Box) -> NDArray[Any]:
        return self.to_numpy(_local(tensor))

    def has_gpu(self) -> bool:
        return bool(torch.cuda.is_initialized())

    def is_on_gpu(self, tensor: Any) -> bool:
        return bool(tensor.is_cuda)

    def fetchable(self, tensor: Any, box: Box | None) -> Any:
        if not self.is_on_gpu(tensor) or (box is None and self.is_sharded(tensor)):
            return None
        local = _local(tensor)
        return local if _is_like_an_array(local) and local.numel() else None

    def fetch(self, tensors: list[Any], largest: int) -> Fetch:
        self.pool.reserve(max(largest, sum(tensor.nbytes for tensor in tensors)))
        return torch_cuda.Fetch(tensors)

    def with_shards(self, tensor: Any, shards: Mapping[Box, NDArray[Any]], *, adopt: bool) -> Any:
        (array,) = shards.values()
        if adopt and tensor.device.type == "cpu":
            tensor._local_tensor.data = self.to_tensor(array)
        else:
            _local(tensor).copy_(self.to_tensor(array))
        return tensor

    def adopts_arrays(self) -> bool:
        return not (torch.cuda.is_available() or torch.backends.mps.is_available())

    def zeros(self, shape: tuple[int, ...], dtype: str, layout: Any) -> Any:
        """Zeros that are spread over devices, and were never in one piece."""
        from torch.distributed import tensor

        place = {"device_mesh": layout.device_mesh, "placements": layout.placements}
        made = tensor.empty(*shape, dtype=_new_dtype(dtype), **place)
        if made.device.type != "cpu":
            _local(made).zero_()
            return made
        part = buffers.untouched_zeros(tuple(_local(made).shape), dtypes.NUMERIC[dtype])
        return self.with_shards(made, {(): part}, adopt=True)

    def zeros_on_device(self, zeros: Any) -> Any:
        """A tensor of zeros where Keras computes. They are made there, and not sent."""
        device = _keras_device()
        return zeros if device.type == "cpu" else torch.zeros_like(zeros, device=device)

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        flags: list[tuple[Any, str, Any]]
        # From PyTorch 2.9 on. The older flags cannot be read once a script has set these.
        if hasattr(cudnn, "conv"):
            owners = cuda.matmul, cudnn.conv, cudnn.rnn, torch.backends.mkldnn.matmul
            flags = [(owner, "fp32_precision", "ieee") for owner in owners]
        else:
            flags = [(owner, "allow_tf32", False) for owner in (cuda.matmul, cudnn)]
        with contextlib.ExitStack() as undo:
            for owner, name, value in flags:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            yield

    def set_aside(self, tensor: Any, keep: Keep) -> Callable[[], Any]:
        if _is_like_an_array(tensor):
            return super().set_aside(tensor, keep)
        copy = tensor.to("cpu", copy=True)
        return lambda: copy

    def resetter(self, variable: Any, keep: Keep) -> Callable[[], object]:
        value = self.set_aside(_local(variable), keep)
        return lambda: _local(variable).copy_(value())

    def placed_like(self, tensor: Any, other: Any) -> Any:
        if not _is_distributed(other):
            return tensor if other.is_meta else tensor.to(other.device)
        return _spread_like(tensor, other) if tensor.shape == other.shape else tensor

    def refilled(self, tensor: Any, new: Any) -> Any:
        is_plain = type(tensor) is type(new) is torch.Tensor and tensor.is_leaf
        form = operator.attrgetter("shape", "dtype", "layout", "device")
        if not is_plain or form(tensor) != form(new):
            return new
        # Not copied into its memory, which a weight that it was detached from shares.
        tensor.data = new
        return tensor

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        dtype = self.dtype_of(tensor)
        if self.is_sharded(tensor):
            require_all_workers()
            tensor = tensor.detach().full_tensor()
        host = _local(tensor).cpu().resolve_conj()
        if _needs_carrier(dtype):
            host = host.view(getattr(torch, _CARRIERS[host.element_size()]))
        return host.numpy().view(dtypes.NUMERIC[dtype])  # type: ignore[no-any-return]

    def to_tensor(self, array: NDArray[Any]) -> Any:
        # PyTorch takes no reversed view, even along an axis of one item.
        if not array.flags.writeable or any(stride < 0 for stride in array.strides):
            array = np.array(array, order="C")
        if _needs_carrier(array.dtype.name):
            carried = torch.from_numpy(array.view(_CARRIERS[array.itemsize]))
            return carried.view(_new_dtype(array.dtype.name))
        return torch.from_numpy(array)

    def recipe(self, value: Any) -> Recipe | None:
        if isinstance(value, torch.dtype):
            return "torch.dtype", [str(value).removeprefix("torch.")]
        if isinstance(value, torch.device):
            return "torch.device", [str(value)]
        if isinstance(value, torch.Generator):
            return "torch.generator", [str(value.device)]
        if isinstance(value, _distribution_classes()):
            # A transform leaves the weak reference to its inverse out of this.
            state: Any = value.__getstate__()
            attributes = dict(state or {})
            # A tensor that was computed from a parameter would stop following it.
            if all(getattr(item, "grad_fn", None) is None for item in attributes.values()):
                return "torch.distribution", [type(value), attributes]
        return None

    def accessors(self, holder: Any) -> dict[str, StateAccessor]:
        if isinstance(holder, torch.Generator):
            return generators.accessors(holder)
        return state_dict_accessor(holder) if _has_state_dict(holder) else {}

    def variable_options(self, variable: Any) -> dict[str, Any]:
        return {"trainable": variable.requires_grad}

    def new_variable(self, zeros: NDArray[Any], options: dict[str, Any]) -> Any:
        return torch.nn.Parameter(self.to_tensor(zeros), requires_grad=options["trainable"])

    def is_trainable(self, variable: Any) -> bool:
        return bool(variable.requires_grad)

    def assign(self, variable: Any, array: NDArray[Any], *, adopt: bool) -> None:
        if _is_distributed(variable):
            _local(variable).copy_(_local(_spread_like(self.to_tensor(array), variable)))
        elif adopt and variable.device.type == "cpu":
            variable.data = self.to_tensor(array)
        else:
            with torch.no_grad():
                variable.copy_(self.to_tensor(array))


BACKEND = _TorchBackend()
