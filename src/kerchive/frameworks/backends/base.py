"""What every back end offers."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from numpy.typing import NDArray

from kerchive.frameworks.kinds import Cell, Recipe, Role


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

    def key_data(self, tensor: Any) -> NDArray[Any] | None:
        """The bits of a typed random key, which is a tensor that NumPy cannot hold."""
        return None

    def recipe(self, value: Any) -> Recipe | None:
        """How to make one of this library's objects again, if it is a kind that we know."""
        return None

    def cells(self, holder: Any) -> dict[str, Cell]:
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

    def eagerly(self) -> AbstractContextManager[Any]:
        """Leave any function that is being traced."""
        return contextlib.nullcontext()

    def forget_traces(self, *, constants_changed: bool) -> None:
        """Drop compiled functions that would go on using values from before a restore."""
