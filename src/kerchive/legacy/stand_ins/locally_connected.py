"""Convolutions with a kernel of their own at each position, in Keras 2's three weight layouts."""

import math
from typing import Any

import numpy as np
from keras import ops
from numpy.typing import NDArray

from kerchive.legacy.stand_ins.weighted import Weighted


class _LocallyConnected(Weighted):
    """A convolution of any rank whose kernel is not shared between positions."""

    rank: int
    settings = ("filters", "kernel_size", "strides", "padding", "data_format", "implementation")

    def __init__(
        self,
        filters: int,
        kernel_size: Any,
        strides: Any = 1,
        padding: str = "valid",
        data_format: str | None = None,
        implementation: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters, self.padding, self.implementation = filters, padding, implementation
        self.kernel_size = tuple(np.broadcast_to(kernel_size, self.rank).tolist())
        self.strides = tuple(np.broadcast_to(strides, self.rank).tolist())
        self.data_format = data_format or "channels_last"

    def _windows(self, shape: Any) -> tuple[NDArray[Any], tuple[int, ...]]:
        """For each output position, the flat indices of its inputs, or -1 outside the image."""
        is_first = self.data_format == "channels_first"
        indices = np.arange(math.prod(shape)).reshape(shape)
        indices = np.moveaxis(indices, 0, -1) if is_first else indices
        if self.padding == "same":
            sides = [(size // 2, (size - 1) // 2) for size in self.kernel_size]
            indices = np.pad(indices, [*sides, (0, 0)], constant_values=-1)
        view = np.lib.stride_tricks.sliding_window_view(indices, self.kernel_size, range(self.rank))  # type: ignore[call-overload]
        view = view[tuple(slice(None, None, stride) for stride in self.strides)]
        view = view if is_first else np.moveaxis(view, self.rank, -1)
        return view.reshape(math.prod(view.shape[: self.rank]), -1), view.shape[: self.rank]

    def _with_channels(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        is_first = self.data_format == "channels_first"
        return (self.filters, *sizes) if is_first else (*sizes, self.filters)

    def _connections(self, shape: Any) -> NDArray[np.bool_]:
        """Whether each output, down the rows, depends on each input."""
        windows, _ = self._windows(shape)
        linked = np.zeros((len(windows), math.prod(shape) + 1), bool)
        np.put_along_axis(linked, windows, True, 1)
        if self.data_format == "channels_first":
            return np.tile(linked[:, :-1], (self.filters, 1))
        return np.repeat(linked[:, :-1], self.filters, 0)

    def build(self, input_shape: Any) -> None:
        shape = tuple(input_shape[1:])
        windows, sizes = self._windows(shape)
        if self.implementation == 1:
            kernel: tuple[int, ...] = (*windows.shape, self.filters)
        elif self.implementation == 2:
            kernel = (*shape, *self._with_channels(sizes))
        else:
            kernel = (int((windows >= 0).sum()) * self.filters,)
        self.kernel = self.weight("kernel", kernel)
        self.bias = self.weight("bias", (*sizes, self.filters))

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (input_shape[0], *self._with_channels(self._windows(tuple(input_shape[1:]))[1]))

    def call(self, x: Any) -> Any:
        shape = tuple(x.shape[1:])
        (windows, sizes), flat = self._windows(shape), ops.reshape(x, (-1, math.prod(shape)))
        if self.implementation == 1:
            result = "bfp" if self.data_format == "channels_first" else "bpf"
            y = ops.einsum(f"bpi,pif->{result}", ops.take(flat, windows, axis=1), self.kernel)
        else:
            linked = self._connections(shape)
            if self.implementation == 2:
                matrix = ops.reshape(self.kernel, linked.T.shape)
            else:
                matrix = ops.take(
                    self.kernel, (linked.cumsum().reshape(linked.shape).T - 1).clip(0)
                )
            y = ops.matmul(flat, ops.where(linked.T, matrix, 0.0))
        y = ops.reshape(y, (-1, *self._with_channels(sizes)))
        if self.bias is not None:
            # With the channels first, Keras 2 reshaped the bias, and did not transpose it.
            y = y + ops.reshape(self.bias, self._with_channels(sizes))
        return self.activation(y)


class LocallyConnected1D(_LocallyConnected):
    """The stand-in for Keras 2's LocallyConnected1D."""

    rank = 1


class LocallyConnected2D(_LocallyConnected):
    """The stand-in for Keras 2's LocallyConnected2D."""

    rank = 2
