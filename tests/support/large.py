"""A fresh process that prints how much memory each way of reading a large model adds, in MB."""

import gc
import json
import os
import sys

import numpy as np
import usage

import kerchive
from kerchive.tools.convert import ConvertOptions, convert
from zoo.base import keras, layers, to_numpy

WIDTH, COUNT = 2048, 18
TENSOR_MB = 4 * WIDTH**2 / usage.MB


def network(value):
    fill = keras.initializers.Constant(value)
    stack = (layers.Dense(WIDTH, kernel_initializer=fill, name=f"d{n}") for n in range(COUNT))
    return keras.Sequential([keras.Input((WIDTH,)), *stack])


def holds(model, value):
    return all((to_numpy(layer.kernel) == np.float32(value)).all() for layer in model.layers)


class Stateful:
    """With its own `set_state`, a restore could fail after the variables are set."""

    def get_state(self):
        return 1

    def set_state(self, state):
        pass


def main(folder, *names):
    os.chdir(folder)
    model, added = network(2**-11), {}
    kerchive.save(model, "m.h5", state={"own": Stateful()}, durable=False)
    for name in names:
        if name != "m.h5":
            kerchive.save(model, name, durable=False)
    del model
    gc.collect()
    for name in names:
        model = network(1)
        assert holds(model, 1)
        with usage.measured() as used:
            kerchive.restore(model, name, state={"own": Stateful()} if name == "m.h5" else None)
        assert holds(model, 2**-11)
        added[f"restore {name}"] = used.peak / usage.MB
        del model
    with usage.measured() as used:
        model = kerchive.load(names[-1])
    assert holds(model, 2**-11)
    del model
    added["load"] = used.peak / usage.MB - COUNT * TENSOR_MB
    options = ConvertOptions(None, False, (), False, None, None, None)
    with usage.measured() as used:
        convert(names[-1], "converted.safetensors", options, overwrite=True)
    added["convert"] = used.peak / usage.MB - COUNT * TENSOR_MB
    print(json.dumps(added))


if __name__ == "__main__":
    main(*sys.argv[1:])
