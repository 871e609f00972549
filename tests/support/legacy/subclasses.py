"""Subclasses whose layers all have one shape, so that only their places tell the weights apart.

Run as a program, it writes each one's files with the Keras of its process, into a folder.
"""

import sys
from pathlib import Path

import numpy as np

from zoo.base import X, data, keras, layers

Y = data(8, 4, seed=1)


def dense():
    return layers.Dense(4, "tanh")


class Chain(keras.Model):
    """Calls what `steps` lists in turn."""

    def call(self, x):
        for step in self.steps():
            x = step(x)
        return x


class AroundLayers(Chain):
    """Keras meets some of these before its own attribute `layers`, and some after."""

    def __init__(self):
        super().__init__()
        self.stem, self.body, self.head = dense(), dense(), dense()
        self.top, self._inner = dense(), dense()

    def steps(self):
        return [self.stem, self.body, self.head, self.top, self._inner]


class InContainers(Chain):
    def __init__(self):
        super().__init__()
        self.blocks = [dense(), dense()]
        self.first = dense()
        self.towers = [dense(), dense()]
        self.branches = {"right": dense(), "left": dense()}
        # Keys that look like the names which Keras gives a container's members.
        self.named = {"dense_1": dense(), "dense": dense()}

    def steps(self):
        branches = self.branches["left"], self.branches["right"]
        named = self.named["dense"], self.named["dense_1"]
        return [*self.blocks, self.first, *self.towers, *branches, *named]


class FilledLate(Chain):
    def __init__(self):
        super().__init__()
        self.blocks, self.towers = [], []
        self.body, self.stem = dense(), dense()
        for _ in range(2):
            self.blocks.append(dense())
            self.towers.append(dense())

    def steps(self):
        return [self.stem, *self.blocks, self.body, *self.towers]


class Block(layers.Layer):
    def __init__(self, shared):
        super().__init__()
        self.parts = [shared, dense(), dense()]

    def build(self, shape):
        self.shift = self.add_weight(name="shift", shape=(4,), initializer="random_normal")

    def call(self, x):
        return self.parts[2](self.parts[1](self.parts[0](x))) + self.shift


class Block1(Block):
    pass


class NestedAndShared(Chain):
    def __init__(self):
        super().__init__()
        self.shared = dense()
        self.all = [Block(self.shared), Block(self.shared), Block1(self.shared)]
        self.inner, self.outer = AroundLayers(), InContainers()
        self.grid = [[dense(), dense()], [dense()]]
        self._last = dense()
        self.gain = self.add_weight(name="gain", shape=(4,), initializer="random_normal")

    @property
    def readout(self):
        return self._last

    def steps(self):
        grid = [layer for row in self.grid for layer in row]
        return [self.shared, *self.all, self.inner, self.outer, *grid, self._last, self.scale]

    def scale(self, x):
        return x + self.gain


def graph_with_shared_layers():
    shared, x = dense(), keras.Input((4,))
    inner = keras.Sequential([keras.Input((4,)), shared, dense(), dense()])
    return keras.Model(x, dense()(dense()(inner(shared(x)))))


MODELS = {
    make.__name__: make
    for make in (AroundLayers, InContainers, FilledLate, NestedAndShared, graph_with_shared_layers)
}


def made(name):
    model = MODELS[name]()
    model(X)
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
    model.compile(optimizer, "mse", run_eagerly=True, jit_compile=False)
    return model


def write(folder):
    for name in MODELS:
        model = made(name)
        model.train_on_batch(X, Y)
        model.save_weights(str(folder / f"{name}.weights.h5"))
        model.save(str(folder / f"{name}.keras"))
        now = model.predict_on_batch(X)
        model.train_on_batch(X, Y)
        np.savez(folder / f"{name}.npz", now=now, next=model.predict_on_batch(X))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
