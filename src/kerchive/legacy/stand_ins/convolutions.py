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
    """Computes with the plainest settings alone, which every back end has and agrees on.

    On a CPU, TensorFlow lacks dilation and channels that come first. On PyTorch, earlier releases
    of Keras 3 shift the output where "same" padding is uneven.
    """

    def _beyond_same(self, sizes: Any) -> list[int]:
        """How much "same" padding cuts off each axis of the whole output. Empty if it does not."""
        if self.padding != "same":
            return []
        if self.output_padding is None:
            return [max(size - step, 0) for size, step in zip(sizes, self.strides, strict=True)]
        found = [size // 2 * 2 - n for size, n in zip(sizes, self.output_padding, strict=True)]
        return found if min(found) >= 0 else []

    def call(self, inputs: Any) -> Any:
        kernel = ops.convert_to_tensor(self.kernel)
        for axis, (size, rate) in enumerate(zip(self.kernel_size, self.dilation_rate, strict=True)):
            places = np.arange((size - 1) * rate + 1)
            is_real = np.reshape(places % rate == 0, (-1, *[1] * (self.rank + 1 - axis)))
            kernel = ops.where(is_real, ops.take(kernel, places // rate, axis), 0)
        settings: dict[str, Any] = {
            "dilation_rate": (1,) * self.rank,
            "data_format": "channels_last",
        }
        if extra := self._beyond_same(kernel.shape[: self.rank]):
            settings |= {
                "padding": "valid",
                "output_padding": self.output_padding and (0,) * self.rank,
            }
        plain = View(self, kernel=kernel, activation=None, **settings)
        channels = 1 if self.data_format == "channels_first" else -1
        outputs = original_of(type(self)).call(plain, ops.moveaxis(inputs, channels, -1))
        outputs = outputs[:, *(slice(n // 2, (n // 2 - n) or None) for n in extra)]
        return self.activation(ops.moveaxis(outputs, -1, channels))


LOOKALIKES = [
    lookalike(getattr(keras.layers, name), f"Keras2{name}", _OnAnyDevice)
    for name in ("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose")
]
