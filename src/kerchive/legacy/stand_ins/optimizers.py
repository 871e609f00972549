"""Optimizers that take Keras 2's steps, and one that holds the place of an unknown optimizer."""

from typing import Any

import keras
from keras import ops

from kerchive.errors import RebuildError
from kerchive.legacy.stand_ins.lookalikes import lookalike

# The pace at which Nadam's momentum grew before Keras 2.11. It has been 1 since.
_OLD_NADAM_PACE = 0.004
_ADAPTIVE = "Adadelta Adafactor Adagrad Adam Adamax AdamW Ftrl Lion Nadam RMSprop"
# The slots that Keras 2 left alone in the rows that a batch did not use.
_SLOTS_BY_ROW = {
    "SGD": ("momentums",),
    "RMSprop": ("_velocities", "_momentums", "_average_gradients"),
    "Adadelta": ("_accumulated_grads", "_accumulated_delta_vars"),
    "Adamax": ("_m", "_u"),
    "Ftrl": ("_accumulators", "_linears"),
    "Nadam": (),
}


class MissingOptimizer(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Refuses to train, and so lets the model keep its losses and metrics for `evaluate`."""

    def __init__(self, reason: str) -> None:
        super().__init__(learning_rate=0.0, name="missing_optimizer")
        self.reason = reason

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        raise RebuildError(self.reason)

    def get_config(self) -> dict[str, Any]:
        return {"reason": self.reason}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        return cls(config["reason"])


def _dense(gradient: Any) -> Any:
    """A gradient as a whole array. On TensorFlow, that of an embedding lists only some rows."""
    if keras.backend.backend() != "tensorflow":
        return gradient
    import tensorflow as tf

    return tf.convert_to_tensor(gradient)


class _Dense(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Adds up the gradients of a row that a batch uses twice, which Keras 3 leaves apart."""

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        super().update_step(_dense(gradient), variable, learning_rate)


class _Lazy(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Updates only the rows of an embedding that the batch used."""

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        gradient, index = _dense(gradient), self._get_variable_index(variable)
        if self._trainable_variables[index].name != "embeddings":
            super().update_step(gradient, variable, learning_rate)
            return
        slots = filter(None, (getattr(self, name) for name in _SLOTS_BY_ROW[type(self).__name__]))
        changing = [variable, *(slot[index] for slot in slots)]
        before = [ops.copy(ops.convert_to_tensor(found)) for found in changing]
        super().update_step(gradient, variable, learning_rate)
        is_used = ops.any(ops.not_equal(gradient, 0), axis=-1, keepdims=True)
        for found, old in zip(changing, before, strict=True):
            self.assign(found, ops.where(is_used, ops.convert_to_tensor(found), old))


class _SlowMomentum(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Nadam as it was before Keras 2.11, whose momentum grew 250 times more slowly."""

    pace = _OLD_NADAM_PACE

    def _momentum(self, steps_ahead: int, dtype: Any) -> Any:
        step = ops.cast(self.iterations + steps_ahead, dtype)
        return self.beta_1 * (1 - 0.5 * ops.power(0.96, self.pace * step))

    def _backend_update_step(self, grads: Any, variables: Any, learning_rate: Any) -> None:
        self.assign(self._u_product, self._u_product * self._momentum(1, self._u_product.dtype))
        keras.optimizers.Optimizer._backend_update_step(self, grads, variables, learning_rate)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        dtype, index = variable.dtype, self._get_variable_index(variable)
        gradient = ops.cast(_dense(gradient), dtype)
        mean, square = self._momentums[index], self._velocities[index]
        self.assign(mean, self.beta_1 * mean + (1 - self.beta_1) * gradient)
        self.assign(square, self.beta_2 * square + (1 - self.beta_2) * ops.square(gradient))
        now, coming = self._momentum(1, dtype), self._momentum(2, dtype)
        product = ops.cast(self._u_product, dtype)
        direction = (1 - now) * gradient / (1 - product) + coming * mean / (1 - product * coming)
        seen = 1 - ops.power(self.beta_2, ops.cast(self.iterations + 1, dtype))
        size = ops.sqrt(square / seen) + self.epsilon
        self.assign_sub(variable, ops.cast(learning_rate, dtype) * direction / size)


LOOKALIKES = [
    *(
        lookalike(getattr(keras.optimizers, name), f"Keras2Dense{name}", _Dense)
        for name in _ADAPTIVE.split()
    ),
    lookalike(keras.optimizers.Nadam, "Keras2Nadam", _SlowMomentum),
    lookalike(keras.optimizers.Nadam, "Keras2LazyNadam", _Lazy, _SlowMomentum),
    *(
        lookalike(getattr(keras.optimizers, name), f"Keras2Lazy{name}", _Lazy)
        for name in _SLOTS_BY_ROW
        if name != "Nadam"
    ),
]
