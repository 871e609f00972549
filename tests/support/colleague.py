"""The layers of the tests of the stock view, and a colleague's script that has no kerchive.

As a program, it opens each file in a folder with stock Keras, and stores what it predicts.
"""

import sys
from pathlib import Path

import numpy as np

from zoo.base import IS_KERAS3, X, Y, keras, layers, ops, to_numpy


class Positions(layers.Layer):
    def __init__(self, width=4, **options):
        super().__init__(**options)
        self.width, self.table = width, np.sin(np.arange(width)).astype("float32")

    def call(self, x):
        return x + ops.convert_to_tensor(self.table)

    def get_config(self):
        return {**super().get_config(), "width": self.width}


class BuiltPositions(layers.Layer):
    def build(self, shape):
        self.table = ops.convert_to_tensor(np.cos(np.arange(shape[-1])).astype("float32"))

    def call(self, x):
        return x + ops.convert_to_tensor(self.table)


class RandomFeatures(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.table = np.random.normal(size=4).astype("float32")

    def call(self, x):
        return x + ops.convert_to_tensor(self.table)


class Annealed(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.temperature = 1.0

    def call(self, x):
        return x / self.temperature

    def get_config(self):
        return super().get_config()


class RandomList(Annealed):
    def __init__(self, **options):
        super().__init__(**options)
        self.gains = np.random.rand(4).tolist()

    def call(self, x):
        return x * self.gains[0]


class OwnStep(keras.Model):
    def train_step(self, data):
        return super().train_step(data)


class GivenTable(layers.Layer):
    def __init__(self, table, **options):
        super().__init__(**options)
        self.table = table

    def call(self, x):
        return x + ops.convert_to_tensor(self.table)


class Block(layers.Layer):
    """It has no `get_config`."""

    def __init__(self, units, gain=1.0, **options):
        super().__init__(**options)
        self.half_gain, self.positions = gain / 2, Positions()
        self.inner = keras.Sequential([layers.Dense(units, "tanh"), layers.Dense(4)])

    def call(self, x):
        return self.inner(self.positions(x)) * self.half_gain


class Forgetful(layers.Layer):
    def __init__(self, gain=1.0, **options):
        super().__init__(**options)
        self.gain = gain

    def call(self, x):
        return x * self.gain

    def get_config(self):
        return {"name": self.name}


class NeedsTuple(layers.Layer):
    def __init__(self, picked=(0, 1), **options):
        super().__init__(**options)
        self.picked = picked

    def call(self, x):
        return x * (2.0 if isinstance(self.picked, tuple) else 3.0)

    def get_config(self):
        return {**super().get_config(), "picked": self.picked}


class OwnLoss(keras.losses.Loss):
    def call(self, y_true, y_pred):
        return ops.square(y_true - y_pred)


LAYERS = Positions, BuiltPositions, RandomFeatures, Block, Forgetful, NeedsTuple, Annealed, OwnStep


def main(folder):
    known = {cls.__name__: cls for cls in LAYERS}
    for file in Path(folder).glob("*.h5"):
        brought = known | ({"OwnLoss": OwnLoss} if "patched" in file.name else {})
        model = keras.models.load_model(str(file), brought, safe_mode=False)
        found = {"predictions": to_numpy(model(X))}
        if getattr(model, "optimizer", None) is not None:
            found["loss"] = model.test_on_batch(X, Y)
            if not IS_KERAS3:
                model.train_on_batch(X, Y)
                found["trained"] = to_numpy(model(X))
        np.savez(file.with_suffix(".npz"), **found)
    assert "kerchive" not in sys.modules


if __name__ == "__main__":
    main(sys.argv[1])
