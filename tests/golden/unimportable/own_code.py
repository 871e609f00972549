"""A user's module, which is on the path only while the golden files are written."""

from zoo.base import keras

POWER = 2


def raised(x):
    return x**POWER


class Gate(keras.layers.Layer):
    def __init__(self, gain, **options):
        super().__init__(**options)
        self.gain = gain

    def build(self, input_shape):
        self.scale = self.add_weight(name="scale", shape=input_shape[-1:], initializer="ones")

    def call(self, x):
        return self.gain * self.scale * keras.activations.sigmoid(x) + raised(x)

    def get_config(self):
        return super().get_config() | {"gain": self.gain}


def lopsided_loss(truth, prediction):
    return raised(prediction - truth) + 0.5 * (prediction - truth)


def network(shift=0.25):
    x = inputs = keras.Input((4,))
    x = Gate(1.5, name="gate")(keras.layers.Dense(3, "tanh", name="hidden")(x))
    x = keras.layers.Lambda(lambda x: x * 0.5 - shift, name="shift")(x)
    model = keras.Model(inputs, keras.layers.Dense(2, name="head")(x))
    model.compile(keras.optimizers.Adam(0.05), lopsided_loss)
    return model
