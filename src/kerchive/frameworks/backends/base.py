"""The abstract back end: what kerchive needs of JAX, TensorFlow and PyTorch."""

import contextlib
import contextvars
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from numpy.typing import NDArray

from kerchive.errors import UsageError
from kerchive.frameworks.kinds import Recipe, Role, StateAccessor
from kerchive.snapshot.pool import Pool
from kerchive.snapshot.regions import Box
from kerchive.snapshot.spill import Keep

# Waits for copies to the host that have begun, and gives them.
Fetch: TypeAlias = Callable[[], list[NDArray[Any]]]

_may_gather = contextvars.ContextVar("may_gather", default=False)

X64_ADVICE = "For JAX to hold 64 bits, set KERAS_X64_MODE=explicit_x64 or JAX_ENABLE_X64=1."


@contextlib.contextmanager
def gathering(allowed: bool) -> Iterator[None]:
    """Within the block, say whether all workers make the same call, so that a gather can end."""
    token = _may_gather.set(allowed)
    try:
        yield
    finally:
        _may_gather.reset(token)


def require_all_workers() -> None:
    """Refuse a gather that would hang, as other workers are not making the call."""
    if not _may_gather.get():
        raise UsageError(
            "A tensor is spread over several processes, so one of them cannot read it. Make the "
            "call on every worker, without cluster=False."
        )


class Backend(ABC):
    """One tensor library: its types, and how their values move to and from NumPy."""

    name: str
    # Makers for the recipes that `recipe` returns.
    makers: dict[str, Callable[..., Any]]
    # The wrappers in which the library watches lists and dicts, and its base class for holders.
    watched_containers: tuple[type, ...] = ()
    cores: tuple[type, ...] = ()
    # The host memory through which values go to a GPU, if `has_gpu`.
    pool: Pool

    @abstractmethod
    def role(self, value: Any) -> Role | None:
        """The role of one of this library's objects, by its type alone. None for any other."""

    @abstractmethod
    def is_symbolic(self, tensor: Any) -> bool:
        """Whether a tensor is left over from tracing, and so has no value."""

    def is_freed(self, tensor: Any) -> bool:
        """Whether a tensor has given up its memory, and has only a shape, a type and a place."""
        return False

    def dtype_of(self, tensor: Any) -> str:
        return str(tensor.dtype.name)

    @abstractmethod
    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        """A tensor's or a native variable's value: a view, where it is in host memory."""

    @abstractmethod
    def to_tensor(self, array: NDArray[Any]) -> Any:
        """A tensor that may share the array's memory."""

    def set_aside(self, tensor: Any, keep: Keep) -> Callable[[], Any]:
        """A function that gives a tensor with this one's present value. It gathers nothing.

        The value waits with `keep`, so that it takes no memory on a device.
        """
        kept = keep(self.to_numpy(tensor))
        return lambda: self.to_tensor(kept())

    def has_gpu(self) -> bool:
        """Whether any tensor may be on a GPU. Only JAX's and PyTorch's count."""
        return False

    def is_on_gpu(self, tensor: Any) -> bool:
        return False

    def fetchable(self, tensor: Any, box: Box | None) -> Any:
        """What `fetch` takes for a tensor, or one of its `local_boxes`. None if not on one GPU."""
        return None

    def fetch(self, tensors: list[Any], largest: int) -> Fetch:
        """Begin to copy what `fetchable` gave into pinned memory, as it is after all work so far.

        `largest` is the size of the largest tensor that will follow.
        """
        raise NotImplementedError

    def finish_sending(self, tensors: list[Any]) -> None:
        """Wait until tensors on a GPU no longer hold the arrays that they were given."""

    def most_pinned_bytes(self) -> float:
        """How much one `fetch` may be given."""
        return math.inf

    def is_sharded(self, tensor: Any) -> bool:
        """Whether `to_numpy` needs every process to call it."""
        return False

    def local_boxes(self, tensor: Any) -> list[Box] | None:
        """The distinct shards of a tensor on this process's devices.

        None if it is not split, or not into boxes.
        """
        return None

    def shard(self, tensor: Any, box: Box) -> NDArray[Any]:
        """The value in one of a tensor's `local_boxes`. It asks no other process."""
        raise NotImplementedError

    def with_shards(self, tensor: Any, shards: Mapping[Box, NDArray[Any]], *, adopt: bool) -> Any:
        """The tensor, or one that is spread as it is, with a value for each of `local_boxes`.

        With `adopt`, it may take over the arrays' memory.
        """
        raise NotImplementedError

    def in_own_memory(self, tensor: Any) -> Any:
        """A new tensor, once it no longer needs the array that it was made from."""
        return tensor

    def adopts_arrays(self) -> bool:
        """Whether new variables are on one CPU, where they take over the memory of an array."""
        return True

    def placement(self, tensor: Any) -> str:
        """How a tensor is spread over devices; empty if it is on one."""
        return ""

    def replicas(self, variable: Any) -> NDArray[Any] | None:
        """A variable's values on this process's devices, stacked, if they need not be equal."""
        return None

    def combined(self, variable: Any, replicas: NDArray[Any]) -> NDArray[Any]:
        """The one value that stands for those on all devices."""
        return replicas[0, ...]

    def assign_replicas(self, variable: Any, replicas: NDArray[Any]) -> None:
        """Give each device its own value, if the variable is on as many."""

    def key_data(self, tensor: Any) -> NDArray[Any] | None:
        """The bits of a typed random key, which is a tensor that NumPy cannot hold."""
        return None

    def parts(self, tensor: Any) -> Recipe | None:
        """For a sparse or ragged tensor, the maker and the dense parts that make it again."""
        return None

    def placed_like(self, tensor: Any, other: Any) -> Any:
        """`tensor` on the devices that `other` is on, and split alike if the shapes agree."""
        return tensor

    def refilled(self, tensor: Any, new: Any) -> Any:
        """`tensor` with the value of `new`, if this library's tensors can change. Else `new`."""
        return new

    def is_sampler(self, function: Any) -> bool:
        """Whether a function draws random numbers from a state that cannot be read."""
        return False

    def axis_order(self, variable: Any) -> list[int] | None:
        """A variable's axes from the slowest in memory to the fastest, unless that is row order."""
        return None

    def set_axis_order(self, variable: Any, order: list[int]) -> None:
        """Lay a variable out as `axis_order` gave, as the order of its sums can depend on that."""

    def arguments(self, value: Any) -> dict[str, Any] | None:
        """The constructor's arguments, for a class of this library that has no `get_config`."""
        return None

    def recipe(self, value: Any) -> Recipe | None:
        """How to make one of this library's objects again, if it is a kind that we know."""
        return None

    def accessors(self, holder: Any) -> dict[str, StateAccessor]:
        """The state of one of this library's objects that is not in variables."""
        return {}

    def scope_of(self, obj: Any) -> AbstractContextManager[Any]:
        """Where a model's or an optimizer's new variables are spread as its others are."""
        return contextlib.nullcontext()

    def eagerly(self) -> AbstractContextManager[Any]:
        """Leave any function that is being traced."""
        return contextlib.nullcontext()

    def full_precision(self) -> AbstractContextManager[Any]:
        """Multiply float32 with all its bits, which GPUs and TPUs by default do not."""
        return contextlib.nullcontext()

    def forget_traces(self, *, constants_changed: bool) -> None:
        """Drop compiled functions that would go on using values from before a restore."""

    def with_variables(self) -> "VariableBackend":
        """This back end, if it has variables of its own. JAX has none."""
        raise NotImplementedError


class VariableBackend(Backend):
    """A back end that has variables of its own, apart from Keras's."""

    def with_variables(self) -> "VariableBackend":
        return self

    @abstractmethod
    def variable_options(self, variable: Any) -> dict[str, Any]:
        """The plain data, beside its value, from which `new_variable` makes a variable again."""

    @abstractmethod
    def new_variable(self, zeros: NDArray[Any], options: dict[str, Any]) -> Any:
        """A variable that holds `zeros`, with the options that `variable_options` returned."""

    @abstractmethod
    def is_trainable(self, variable: Any) -> bool:
        """Whether the library computes gradients for the variable."""

    @abstractmethod
    def assign(self, variable: Any, array: NDArray[Any], *, adopt: bool) -> None:
        """Set a native variable. With `adopt`, it may take over the array's memory."""

    @abstractmethod
    def resetter(self, variable: Any, keep: Keep) -> Callable[[], object]:
        """A function that gives a variable its present value again. See `set_aside`."""
