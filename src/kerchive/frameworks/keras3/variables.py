"""The `Variables` adapter for Keras 3."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.errors import UnsavableError
from kerchive.frameworks.backends.base import VariableBackend
from kerchive.frameworks.base.variables import (
    Admit,
    PendingInitialisers,
    TensorValue,
    Variables,
    VariableSpec,
    zeros,
)
from kerchive.frameworks.hooks import Hook
from kerchive.frameworks.keras3.objects import Keras3Objects
from kerchive.snapshot import dtypes, spill
from kerchive.snapshot.regions import Box


class Keras3Variables(Variables):
    """Reads, writes and makes Keras 3's variables."""

    _objects: Keras3Objects

    def __init__(self, objects: Keras3Objects) -> None:
        super().__init__(objects)
        self._backend = objects.backend
        self._initialisers = Hook()
        variable = objects.private("backend").Variable
        self._initialisers.attach_to_method(variable, "_initialize_with_initializer")

    def _is_keras(self, variable: Any) -> bool:
        return isinstance(variable, self._objects.variable)

    def native(self, variable: Any) -> Any:
        if not isinstance(variable, self._objects.variable):
            return variable
        value = variable._value
        if value is None:
            raise UnsavableError(
                f"The variable {printable(variable.path)} has no value now. During fit on JAX, "
                "use `self.model` in a callback, which brings the variables up to date."
            )
        return value

    def is_freed(self, variable: Any) -> bool:
        return self._is_keras(variable) and self._backend.is_freed(self.native(variable))

    def require_value(self, variable: Any) -> None:
        if self.is_freed(variable):
            raise UnsavableError(
                f"The variable {printable(variable.path)} has no value now: its array was deleted, "
                "or donated to a compiled function. Assign it a value first."
            )

    def read_between_steps(self, model: Any, variables: Mapping[int, Any]) -> list[NDArray[Any]]:
        # On JAX, `fit` holds the values, and handing all back to the variables is slow.
        held = vars(model).get("_jax_state")
        if held and not model._jax_state_synced:
            return [self._backend.to_numpy(held["trainable_variables"][i]) for i in variables]
        return super().read_between_steps(model, variables)

    def spec(self, variable: Any) -> VariableSpec:
        if not self._is_keras(variable):
            return super().spec(variable)
        return VariableSpec(self._dtype_of(self.native(variable)), tuple(variable._shape))

    def write(self, variable: Any, array: NDArray[Any], *, adopt: bool = False) -> None:
        if not self._is_keras(variable):
            super().write(variable, array, adopt=adopt)
        elif isinstance(self._backend, VariableBackend):
            self._backend.assign(variable._value, array, adopt=adopt)
        elif variable._value is not None and self._backend.placement(variable._value):
            self._replace(variable, self._backend.like(array, variable._value), adopt=adopt)  # type: ignore[attr-defined]
        else:
            self._replace(variable, self._backend.to_tensor(array), adopt=adopt)

    def write_shards(
        self, variable: Any, shards: Mapping[Box, NDArray[Any]], *, adopt: bool
    ) -> None:
        if isinstance(self._backend, VariableBackend) or not self._is_keras(variable):
            super().write_shards(variable, shards, adopt=adopt)
        else:
            value = self._backend.with_shards(variable._value, shards, adopt=adopt)
            self._replace(variable, value, adopt=adopt)

    def _replace(self, variable: Any, value: Any, *, adopt: bool) -> None:
        variable._direct_assign(value if adopt else self._backend.in_own_memory(value))

    def adopts_arrays(self) -> bool:
        return super().adopts_arrays() and self._objects.keras.distribution.distribution() is None

    def _layout(self, variable: Any) -> Any:
        """How the back end is to spread a new variable over devices. None if it is not to."""
        layout = getattr(variable, "_layout", None)
        if layout is None and (spread := self._objects.keras.distribution.distribution()):
            layout = spread.get_variable_layout(variable)
        if self._backend.name == "torch" and not any(getattr(layout, "axes", [True])):
            return None
        layout = getattr(layout, "backend_layout", layout)
        return layout if hasattr(layout, "shard_shape") or hasattr(layout, "placements") else None

    def resetter(self, variable: Any, keep: spill.Keep = spill.in_memory) -> Callable[[], object]:
        if isinstance(self._backend, VariableBackend) or not self._is_keras(variable):
            return super().resetter(variable, keep)
        value = self._backend.set_aside(self.native(variable), keep)
        # Keras's own assignment would lay the value out again, which fails for a freed one.
        return lambda: setattr(variable, "_value", value())

    def write_all(self, pairs: list[tuple[Any, NDArray[Any]]], *, adopt: bool) -> None:
        if self._backend.name != "jax" or not adopt:
            super().write_all(pairs, adopt=adopt)
            return
        # Sharded ones must not all meet on one device.
        together = [(v, a) for v, a in pairs if self._is_keras(v) and v._layout is None]
        values = self._backend.to_tensors([array for _, array in together])  # type: ignore[attr-defined]
        for (variable, _), value in zip(together, values, strict=True):
            variable._direct_assign(value)
        rest = [(v, a) for v, a in pairs if not self._is_keras(v) or v._layout is not None]
        super().write_all(rest, adopt=adopt)

    def is_trainable(self, variable: Any) -> bool:
        return (
            bool(variable.trainable) if self._is_keras(variable) else super().is_trainable(variable)
        )

    def set_trainable(self, variable: Any, trainable: bool) -> None:
        if self._is_keras(variable) and variable.trainable != trainable:
            variable.trainable = trainable

    def is_seed(self, variable: Any) -> bool:
        return self._is_keras(variable) and variable.name == "seed_generator_state"

    def options(self, variable: Any) -> dict[str, Any]:
        if not self._is_keras(variable):
            options = super().options(variable)
            if self._is_kept_on_host(variable):
                options["on_host"] = True
            return options
        names = ("name", "path", "trainable", "aggregation", "regularizer", "constraint")
        options = {name: getattr(variable, name) for name in names}
        options["synchronization"] = getattr(variable, "synchronization", "auto")
        options["overwrite_with_gradient"] = variable.overwrite_with_gradient
        return {"library": "keras", "autocast": variable._autocast, **options}

    def create(self, shape: tuple[int, ...], dtype: str, options: dict[str, Any]) -> Any:
        if options["library"] != "keras":
            native = super().create(shape, dtype, options)
            if self._is_torch(native) and not options.get("on_host"):
                native.data = self._backend.zeros_on_device(native.data)  # type: ignore[attr-defined]
            return native
        arguments = {k: options[k] for k in ("name", "autocast", "aggregation", "synchronization")}
        # It may be unfrozen later, and TensorFlow decides at creation what a tape can watch.
        is_float = "float" in dtype
        trainable = options["trainable"] or (is_float and options["synchronization"] != "on_read")
        variable = self._objects.keras.Variable("zeros", shape, dtype, trainable, **arguments)
        variable.trainable = options["trainable"]
        variable._path = options["path"]
        for name in ("regularizer", "constraint", "overwrite_with_gradient"):
            setattr(variable, name, options[name])
        return variable

    def _is_torch(self, tensor: Any) -> bool:
        return self._backend.name == "torch" and self._backend.role(tensor) is not None

    def _torch_device(self) -> Any:
        return self._objects.keras.ops.convert_to_tensor(0).device

    def _is_kept_on_host(self, tensor: Any) -> bool:
        """Whether a PyTorch tensor is on the CPU though Keras's are not, as a generator's is."""
        return self._is_torch(tensor) and tensor.is_cpu and self._torch_device().type != "cpu"

    def from_tensor(self, tensor: Any) -> TensorValue | None:
        found = super().from_tensor(tensor)
        if found is not None and self._is_kept_on_host(tensor):
            return TensorValue(found.array, "host_tensor")
        return found

    def on_device(self, tensor: Any) -> Any:
        return tensor.to(self._torch_device()) if self._is_torch(tensor) else tensor

    @contextlib.contextmanager
    def without_initialisers(self, admit: Admit) -> Iterator[PendingInitialisers]:
        pending = PendingInitialisers(self)

        def placeholder(shape: tuple[int, ...], dtype: str) -> Any:
            return self._backend.to_tensor(zeros(shape, dtype))

        def own_zeros(shape: tuple[int, ...], dtype: str) -> Any:
            return self._backend.zeros_on_device(placeholder(shape, dtype))  # type: ignore[attr-defined]

        # PyTorch alone writes in place, so the others can share one tensor of each shape.
        make = own_zeros if self._backend.name == "torch" else functools.cache(placeholder)

        def skip(original: Any, variable: Any, initializer: Any) -> None:
            shape, dtype = tuple(variable._shape), variable._dtype
            admit(shape)
            if dtype not in dtypes.NUMERIC:
                original(variable, initializer)
                return
            with self._backend.eagerly():
                if (layout := self._layout(variable)) is None:
                    variable._initialize(make(shape, dtype))
                else:
                    variable._initialize(self._backend.zeros(shape, dtype, layout))  # type: ignore[attr-defined]
            pending.add(variable, lambda: variable.assign(initializer(shape, dtype=dtype)))

        with self._initialisers.handled_by(skip):
            yield pending
