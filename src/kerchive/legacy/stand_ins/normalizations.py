"""The normalisations of keras-contrib, whose numbers differ from those of Keras's own."""

from typing import Any

import keras
from keras import ops


class ContribInstanceNormalization(keras.layers.GroupNormalization):  # type: ignore[misc]
    """Adds epsilon to the standard deviation. With `axis=None` it normalises a whole sample."""

    def __init__(self, axis: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"groups": -1})
        self.channel_axis = axis

    def build(self, input_shape: Any) -> None:
        size = 1 if self.channel_axis is None else input_shape[self.channel_axis]
        super().build((None, size))
        self.input_spec = keras.InputSpec(ndim=len(input_shape))

    def call(self, inputs: Any) -> Any:
        x, rank = ops.cast(inputs, self.variable_dtype), len(inputs.shape)
        kept = None if self.channel_axis is None else self.channel_axis % rank
        others = [axis for axis in range(1, rank) if axis != kept]
        x = x - ops.mean(x, others, keepdims=True)
        x = x / (ops.sqrt(ops.mean(ops.square(x), others, keepdims=True)) + self.epsilon)
        shape = [-1 if axis == kept else 1 for axis in range(rank)]
        return ops.cast(_scaled(self, x, shape), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()
        del config["groups"]
        return config | {"axis": self.channel_axis}


class ContribGroupNormalization(keras.layers.GroupNormalization):  # type: ignore[misc]
    """Cuts each sample into groups as it lies in memory, whichever axis has the channels.

    With the channels last, a group is thus a band of the image, and not a set of channels.
    """

    def call(self, inputs: Any) -> Any:
        x, shape = ops.cast(inputs, self.variable_dtype), list(ops.shape(inputs))
        axis = self.axis % len(shape)
        shape[axis] = inputs.shape[axis] // self.groups
        x = ops.reshape(x, (shape[0], self.groups, *shape[1:]))
        within = list(range(2, len(shape) + 1))
        x = x - ops.mean(x, within, keepdims=True)
        x = x * ops.rsqrt(ops.mean(ops.square(x), within, keepdims=True) + self.epsilon)
        sizes = [self.groups, *(-1 if n == axis else 1 for n in range(1, len(shape)))]
        x = ops.reshape(_scaled(self, x, sizes), ops.shape(inputs))
        return ops.cast(x, self.compute_dtype)


def _scaled(layer: Any, x: Any, shape: list[int]) -> Any:
    """Values times a layer's gamma and plus its beta, each of which takes this shape."""
    if layer.scale:
        x = x * ops.reshape(layer.gamma, shape)
    return x + ops.reshape(layer.beta, shape) if layer.center else x
