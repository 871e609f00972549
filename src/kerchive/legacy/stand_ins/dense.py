"""Keras 1's other dense layers."""

from typing import Any

from keras import ops

from kerchive.legacy.stand_ins.weighted import Weighted


def _plus(x: Any, bias: Any) -> Any:
    return x if bias is None else x + bias


class Highway(Weighted):
    """Keras 1's dense layer whose gate mixes its result with its input."""

    def build(self, input_shape: Any) -> None:
        width = input_shape[-1]
        self.kernel = self.weight("kernel", (width, width))
        self.carry_kernel = self.weight("kernel", (width, width), "carry_kernel")
        self.bias = self.weight("bias", (width,))
        self.carry_bias = self.weight("bias", (width,), "carry_bias")

    def call(self, x: Any) -> Any:
        gate = ops.sigmoid(_plus(ops.matmul(x, self.carry_kernel), self.carry_bias))
        return gate * self.activation(_plus(ops.matmul(x, self.kernel), self.bias)) + (1 - gate) * x


class MaxoutDense(Weighted):
    """Keras 1's layer that takes the maximum of several dense layers."""

    settings = ("units", "nb_feature")

    def __init__(self, units: int, nb_feature: int = 4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units, self.nb_feature = units, nb_feature

    def build(self, input_shape: Any) -> None:
        self.kernel = self.weight("kernel", (self.nb_feature, input_shape[-1], self.units))
        self.bias = self.weight("bias", (self.nb_feature, self.units))

    def call(self, x: Any) -> Any:
        return ops.max(_plus(ops.einsum("bi,fio->bfo", x, self.kernel), self.bias), axis=1)
