"""The `Variables` adapter for Keras 2."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from kerchive.frameworks.backends.tensorflow_backend import is_subclass, whole
from kerchive.frameworks.base.variables import Admit, PendingInitialisers, Variables, zeros
from kerchive.frameworks.keras2.objects import Keras2Objects
from kerchive.snapshot import dtypes


class Keras2Variables(Variables):
    """Reads, writes and makes Keras 2's variables."""

    def __init__(self, objects: Keras2Objects) -> None:
        super().__init__(objects)
        self._autocast = objects.private("mixed_precision.autocast_variable")

    def native(self, variable: Any) -> Any:
        is_wrapped = is_subclass(type(variable), self._autocast.AutoCastVariable)
        return whole(variable._variable if is_wrapped else variable)

    def key(self, variable: Any) -> Any:
        return id(self.native(variable))

    def write(self, variable: Any, array: Any, *, adopt: bool = False) -> None:
        super().write(self.native(variable), array, adopt=adopt)

    def options(self, variable: Any) -> dict[str, Any]:
        native = self.native(variable)
        is_wrapped = isinstance(variable, self._autocast.AutoCastVariable)
        return super().options(native) | {"autocast": is_wrapped}

    def create(self, shape: tuple[int, ...], dtype: str, options: dict[str, Any]) -> Any:
        variable = super().create(shape, dtype, options)
        return (
            self._autocast.create_autocast_variable(variable) if options["autocast"] else variable
        )

    @contextlib.contextmanager
    def without_initialisers(self, admit: Admit) -> Iterator[PendingInitialisers]:
        pending = PendingInitialisers(self)
        to_tensor = self._objects.backend.to_tensor
        placeholder = functools.cache(lambda shape, dtype: to_tensor(zeros(shape, dtype)))

        def skip(create: Any, **arguments: Any) -> Any:
            initialiser, dtype = arguments.get("initial_value"), arguments.get("dtype")
            shape = tf.TensorShape(arguments.get("shape"))
            can_skip = callable(initialiser) and shape.is_fully_defined() and dtype is not None
            if not can_skip or tf.as_dtype(dtype).name not in dtypes.NUMERIC:
                return create(**arguments)
            admit(tuple(shape))
            with tf.init_scope():
                value = placeholder(tuple(shape), tf.as_dtype(dtype).name)
            # Still a function, as a partitioner may call it.
            variable = create(**arguments | {"initial_value": lambda: value})
            pending.add(variable, lambda: variable.assign(initialiser()))  # type: ignore[misc]
            return variable

        with tf.variable_creator_scope(skip):
            yield pending
