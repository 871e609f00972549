"""Wrote v2/, on PyTorch, with each kind of value that format version 1 cannot hold.

Run it with the folder as its argument, in the environment of the tests on that flavour.
"""

import sys
from pathlib import Path

import jax
import keras
import numpy as np
import torch

import kept
import kerchive
from zoo.base import X, functional


class Propagate(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(4)
        self.dense.build((None, 4))
        self.adjacency = torch.eye(4).flip(0).to_sparse()
        self.prior = torch.distributions.Normal(torch.arange(4.0), 2.0)
        self.raw = [self.dense.bias.value]
        self.layer_ids = {id(self.dense)}

    def call(self, x):
        assert id(self.dense) in self.layer_ids and self.raw[0] is self.dense.bias.value
        return self.prior.log_prob(self.dense(x) @ self.adjacency.to_dense())


folder, model = Path(sys.argv[1]), functional(Propagate())
state = kept.plain() | {"jax": jax.numpy.arange(3)}
kerchive.save(model, folder / "values.h5", state=state, metadata=kept.plain(), code=True)
np.save(folder / "values.npy", model.predict_on_batch(X))
