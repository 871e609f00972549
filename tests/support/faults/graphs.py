"""Generated models must come back exactly. As a program, this is the half that loads them."""

import collections
import random
import sys
from pathlib import Path

import numpy as np

import flavours
import kerchive
from faults.harness import RIGHT
from zoo.base import X, compiled, data, differ, keras, layers, ops, values


class Scaled(layers.Layer):
    def __init__(self, inner, factor=1.0):
        super().__init__()
        self.parts, self.factor = {"inner": [inner]}, 2 * factor

    def call(self, x):
        return self.parts["inner"][0](x) * self.factor


def _layer(rng, depth):
    return rng.choice(
        [
            lambda: layers.Dense(4, rng.choice(["tanh", None]), use_bias=rng.random() < 0.8),
            lambda: layers.Dense(4, kernel_regularizer="l2", name=f"é {rng.getrandbits(32)}"),
            layers.BatchNormalization,
            layers.LayerNormalization,
            layers.PReLU,
            lambda: Scaled(layers.Dense(4), rng.random()),
            lambda: keras.Sequential([layers.Dense(4), layers.Activation("tanh")]),
            lambda: _graph(rng, depth + 1) if depth < 2 else layers.Dense(4),
        ]
    )()


def _graph(rng, depth, made=None):
    inputs, made = keras.Input((4,)), [] if made is None else made
    tensors = [layers.Dense(4)(inputs)]
    for _ in range(rng.randint(1, 6 - 2 * depth)):
        x, other, kind = tensors[-1], rng.choice(tensors), rng.random()
        if kind < 0.25:
            tensors.append(
                rng.choice([lambda a, b: a * b[:, 1:2], lambda a, b: a - 0.5 * b])(x, other)
            )
        elif kind < 0.35:
            tensors.append(layers.Average()([x, ops.tanh(other)]))
        else:
            made.append(rng.choice(made) if made and kind < 0.55 else _layer(rng, depth))
            tensors.append(made[-1](x))
    for layer in made:
        layer.trainable = layer.trainable and rng.random() < 0.85
    return keras.Model(inputs, tensors[-1])


def _go_on(model):
    predictions = model.predict_on_batch(X)
    model.train_on_batch(X, data(8, 4, seed=3))
    return [predictions, *values(model.weights)]


def generated(folder, _, count):
    for seed in range(count):
        rng = random.Random(seed)
        model = compiled(_graph(rng, 0), rng.choice(["adam", "rmsprop", "adagrad"]))
        _go_on(model)
        kerchive.save(model, folder / f"{seed}.h5", durable=False)
        np.savez(folder / f"{seed}.npz", *_go_on(model))
    return collections.Counter(flavours.run("-m", __name__, folder, count).splitlines())


if __name__ == "__main__":
    for seed in range(int(sys.argv[2])):
        file = Path(sys.argv[1], f"{seed}.h5")
        found = _go_on(kerchive.load(file, trusted=["faults"]))
        is_wrong = differ(found, list(np.load(file.with_suffix(".npz")).values()))
        print(f"wrong for the seed {seed}" if is_wrong else RIGHT)
