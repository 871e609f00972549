"""Models that the same code makes in Keras 2 and 3, to be passed in TensorFlow's own formats."""

import numpy as np

from zoo.base import keras, layers

X = np.random.default_rng(0).random((4, 5, 3)).astype("float32")
Y = np.random.default_rng(1).random((4, 2)).astype("float32")


class Scale(layers.Layer):
    """Its weight has another name than its attribute, and it has no `get_config`."""

    def build(self, shape):
        self.factor = self.add_weight(name="by", shape=shape[-1:], initializer="random_normal")

    def call(self, x):
        return x * self.factor


class Stack(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.pool = layers.GlobalAveragePooling1D()
        self.blocks = [layers.Dense(3, "tanh"), layers.Dense(3, "tanh")]
        self.heads = {"z": layers.Dense(2), "a": layers.Dense(2)}
        self.tracker = keras.metrics.Mean()

    def call(self, x):
        x = self.blocks[1](self.blocks[0](self.pool(x)))
        return self.heads["z"](x) - 2 * self.heads["a"](x)


def plain():
    parts = [layers.Flatten(), layers.Dense(3, "tanh"), layers.Dense(3, "tanh"), layers.Dense(2)]
    return keras.Sequential([keras.Input(X.shape[1:]), *parts])


def branches():
    """Has a shared layer, a nested model, a frozen layer, and twins that only their order tells."""
    x = inputs = keras.Input(X.shape[1:])
    shared, frozen = layers.Dense(3, "tanh"), layers.Dense(3, trainable=False)
    inner = keras.Sequential(
        [keras.Input(X.shape[1:]), layers.DepthwiseConv1D(1), layers.LayerNormalization()]
    )
    x = layers.Subtract()([layers.Dense(3)(shared(x)), layers.Dense(3)(inner(frozen(x)))])
    x = layers.MultiHeadAttention(1, 2)(x, shared(x))
    x = layers.Bidirectional(layers.GRU(2, unroll=True))(Scale()(x))
    return keras.Model(inputs, layers.Dense(2)(x))


def subclass():
    (model := Stack())(X)
    return model


MODELS = {"plain": plain, "branches": branches, "subclass": subclass}
