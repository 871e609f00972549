"""What every back end offers."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from numpy.typing import NDArray

from kerchive.errors import UsageError
from kerchive.frameworks.kinds import Recipe, Role, StateAccessor

_may_gather = contextvars.ContextVar("may_gather", default=False)


@contextlib.contextmanager
def gathering(allowed: bool) -> Iterator[None]:
    """Say whether every worker is making the same call, so that a gather cannot hang."""
    token = _may_gather.set(allowed)
    try:
        yield
    finally:
        _may_gather.reset(token)


def require_all_workers() -> None:
    if not _may_gather.get():
        raise UsageError(
            "A tensor is spread over several processes, so one of them cannot read it. Make the "
            "call on every worker, without cluster=False."
        )


class Backend:
    name: str
    # Makers for the recipes that `recipe` returns.
    makers: dict[str, Callable[..., Any]]
    # The wrappers in which the library watches lists and dicts, and its base class for holders.
    watched_containers: tuple[type, ...] = ()
    cores: tuple[type, ...] = ()

    def role(self, value: Any) -> Role | None:
        """The role of one of this library's objects. It may depend on the type alone."""
        raise NotImplementedError

    def is_symbolic(self, tensor: Any) -> bool:
        """Whether a tensor is left over from tracing, and so has no value."""
        raise NotImplementedError

    def dtype_of(self, tensor: Any) -> str:
        return str(tensor.dtype.name)

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        """A tensor's or a native variable's value: a view, where it is in host memory."""
        raise NotImplementedError

    def to_tensor(self, array: NDArray[Any]) -> Any:
        """A tensor that may share the array's memory."""
        raise NotImplementedError

    def is_sharded(self, tensor: Any) -> bool:
        """Whether `to_numpy` needs every process to call it."""
        return False

    def placement(self, tensor: Any) -> str:
        """How a tensor is spread over devices; empty if it is on one."""
        return ""

    def replicas(self, variable: Any) -> NDArray[Any] | None:
        """A variable's values on this process's devices, stacked, if they need not be equal."""
        return None

    def combined(self, variable: Any, replicas: NDArray[Any]) -> NDArray[Any]:
        """The one value that stands for those on all devices."""
        raise NotImplementedError

    def assign_replicas(self, variable: Any, replicas: NDArray[Any]) -> None:
        """Give each device its own value, if the variable is on as many."""

    def holding(self, variable: Any) -> Callable[[], object]:
        """A function that gives a variable its present value again. It gathers nothing."""
        raise NotImplementedError

    def key_data(self, tensor: Any) -> NDArray[Any] | None:
        """The bits of a typed random key, which is a tensor that NumPy cannot hold."""
        return None

    def recipe(self, value: Any) -> Recipe | None:
        """How to make one of this library's objects again, if it is a kind that we know."""
        return None

    def cells(self, holder: Any) -> dict[str, StateAccessor]:
        """The state of one of this library's objects that is not in variables."""
        return {}

    def variable_options(self, variable: Any) -> dict[str, Any]:
        raise NotImplementedError

    def new_variable(self, zeros: NDArray[Any], options: dict[str, Any]) -> Any:
        raise NotImplementedError

    def is_trainable(self, variable: Any) -> bool:
        raise NotImplementedError

    def assign(self, variable: Any, array: NDArray[Any], *, adopt: bool) -> None:
        """Set a native variable. With `adopt`, it may take over the array's memory."""
        raise NotImplementedError

    def scope_of(self, obj: Any) -> AbstractContextManager[Any]:
        """Where a model's or an optimizer's new variables are spread as its others are."""
        return contextlib.nullcontext()

    def eagerly(self) -> AbstractContextManager[Any]:
        """Leave any function that is being traced."""
        return contextlib.nullcontext()

    def forget_traces(self, *, constants_changed: bool) -> None:
        """Drop compiled functions that would go on using values from before a restore."""
