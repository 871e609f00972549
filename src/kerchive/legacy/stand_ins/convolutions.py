"""Convolutions with settings that Keras 2 could run, and Keras 3 cannot."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kerchive.frameworks.kinds import original_of
from kerchive.legacy.stand_ins.lookalikes import View, lookalike


class Keras2SeparableConv1D(keras.layers.SeparableConv1D):  # type: ignore[misc]
    """A separable convolution with causal padding, which Keras 3 has only for `Conv1D`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"padding": "valid"})

    def _sides(self) -> list[tuple[int, int]]:
        steps, none = (self.dilation_rate[0] * (self.kernel_size[0] - 1), 0), (0, 0)
        return [none, none, steps] if self.data_format == "channels_first" else [none, steps, none]

    def compute_output_shape(self, input_shape: Any) -> Any:
        pairs = zip(input_shape, self._sides(), strict=True)
        return super().compute_output_shape(tuple(size and size + side[0] for size, side in pairs))

    def call(self, inputs: Any) -> Any:
        return super().call(ops.pad(inputs, self._sides()))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "padding": "causal"}


class _OnAnyDevice(keras.layers.Layer):  # type: ignore[misc]
    """Does without dilation and channels that come first, which TensorFlow lacks on a CPU."""

    def call(self, inputs: Any) -> Any:
        kernel = ops.convert_to_tensor(self.kernel)
        for axis, (size, rate) in enumerate(zip(self.kernel_size, self.dilation_rate, strict=True)):
            places = np.arange((size - 1) * rate + 1)
            is_real = np.reshape(places % rate == 0, (-1, *[1] * (self.rank + 1 - axis)))
            kernel = ops.where(is_real, ops.take(kernel, places // rate, axis), 0)
        settings = {"dilation_rate": (1,) * self.rank, "data_format": "channels_last"}
        plain = View(self, kernel=kernel, activation=None, **settings)
        channels = 1 if self.data_format == "channels_first" else -1
        outputs = original_of(type(self)).call(plain, ops.moveaxis(inputs, channels, -1))
        return self.activation(ops.moveaxis(outputs, -1, channels))


LOOKALIKES = [
    lookalike(getattr(keras.layers, name), f"Keras2{name}", _OnAnyDevice)
    for name in ("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose")
]
