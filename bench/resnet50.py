"""Time saving and loading ResNet50 with Adam state, beside stock Keras, in one run."""

import argparse
import logging
import os
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
from timing import ratio, spread, timed, wait_for

import kerchive


def import_keras(flavour):
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    if flavour == "tf_keras":
        import tf_keras

        return tf_keras
    os.environ["KERAS_BACKEND"] = flavour
    import keras

    return keras


def build(keras):
    model = keras.applications.ResNet50(weights=None)
    return with_adam_state(model, keras.losses.CategoricalCrossentropy())


def with_adam_state(model, loss="mse"):
    model.compile("adam", loss)
    model.optimizer.build(model.trainable_variables)
    generator = np.random.default_rng(0)
    for slot in model.optimizer.variables:
        if len(slot.shape):
            slot.assign(generator.random(tuple(slot.shape), "float32"))
    return model


def measure(keras, folder, rounds):
    model = build(keras)

    def stock_load(path):
        return wait_for(keras.models.load_model(path))

    def load(path):
        return wait_for(kerchive.load(path))

    contenders = {
        "kerchive, durable=False": ("a.h5", lambda p: kerchive.save(model, p, durable=False), load),
        "kerchive": ("b.h5", lambda p: kerchive.save(model, p), load),
        "stock .keras": ("c.keras", model.save, stock_load),
        "stock .h5": ("d.h5", model.save, stock_load),
    }
    times = {name: ([], []) for name in contenders}
    sizes, order = {}, random.Random(0)
    for number in range(rounds + 1):
        for name in order.sample(list(contenders), len(contenders)):
            file, save, read = contenders[name]
            path = str(folder / file)
            saving, _ = timed(save, path)
            loading, loaded = timed(read, path)
            if name.startswith("kerchive"):
                np.testing.assert_array_equal(
                    loaded.optimizer.variables[-1].numpy(), model.optimizer.variables[-1].numpy()
                )
            del loaded
            sizes[name] = os.path.getsize(path)
            os.remove(path)
            # The first round warms imports and compilation caches up.
            if number:
                times[name][0].append(saving)
                times[name][1].append(loading)
    return times, sizes


def report(times, sizes):
    def cells(name, which):
        own, stock = times[name][which], times["stock .keras"][which]
        return spread(own), f"{ratio(stock, own):.1f}x"

    line = "{:<25}{:>5}  {:>21}{:>7}  {:>21}{:>7}".format
    print(line("", "MB", "save, s", "", "load, s", ""))
    for name in times:
        print(line(name, round(sizes[name] / 1e6), *cells(name, 0), *cells(name, 1)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keras", choices=("jax", "tensorflow", "torch", "tf_keras"), default="jax"
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    options = parser.parse_args()
    keras = import_keras(options.keras)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        results = measure(keras, Path(folder), options.rounds)
    print(f"ResNet50 with Adam state, Keras {keras.__version__} ({options.keras}).")
    print(f"{os.cpu_count()} cores, warm cache, {options.rounds} rounds in shuffled order.")
    print("Median (range), and speed against stock .keras.\n")
    report(*results)


if __name__ == "__main__":
    main()
