"""The model behind the golden pickles, which import its class from here."""

from zoo.base import compiled, functional, keras, layers


class Scale(keras.layers.Layer):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def call(self, x):
        return x * self.gain


def network():
    stack = layers.Dense(3, "tanh"), Scale(1.5), layers.Lambda(lambda x: x - 0.25), layers.Dense(2)
    return compiled(functional(*stack), keras.optimizers.Adam(0.05))
