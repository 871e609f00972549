"""Time how long `save_async` stalls training, and what Checkpoint costs between saves."""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import ratio, spread, timed
from workloads import import_keras, resnet50, transformer

import kerchive


def stall(model, folder, rounds):
    size = kerchive.save(model, folder / "model.h5", durable=False).nbytes
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    stalls, copies = [], []
    for _ in range(rounds + 1):
        copies.append(timed(np.copyto, target, source)[0])
        seconds, future = timed(kerchive.save_async, model, folder / "model.h5")
        stalls.append(seconds)
        future.result()
    # The first save takes the memory that later ones use again.
    found = spread(stalls[1:]), spread(copies[1:]), ratio(stalls[1:], copies[1:])
    return "{:,.0f} MB: stall {} s, one memory copy {} s, {:.2f}x".format(size / 1e6, *found)


def step_times(keras, folder, rounds):
    class Timer(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.started = time.perf_counter()

        def on_epoch_end(self, epoch, logs=None):
            self.seconds = time.perf_counter() - self.started

    stack = [keras.layers.Conv2D(8, 3, activation="relu"), keras.layers.Flatten()]
    model = keras.Sequential([keras.Input((8, 8, 1)), *stack, keras.layers.Dense(10)])
    model.compile("adam", "mse")
    steps, order = 300, random.Random(0)
    x, y = np.ones((32 * steps, 8, 8, 1), "float32"), np.ones((32 * steps, 10), "float32")
    times = {False: [], True: []}
    for number in range(30 * rounds + 1):
        for is_on in order.sample(list(times), 2):
            timer, checkpoint = (
                Timer(),
                kerchive.Checkpoint(folder / str(number), every_steps=10**6),
            )
            model.fit(x, y, verbose=0, callbacks=[timer, *[checkpoint] * is_on])
            times[is_on].append(1e3 * timer.seconds / steps)
    plain, watched = times[False][1:], times[True][1:]
    change = statistics.median(a / b for a, b in zip(watched, plain, strict=True)) - 1
    return (
        f"{spread(plain)} ms without, {spread(watched)} ms with Checkpoint, {change:+.1%} in pairs"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keras", default="jax")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    keras = import_keras(options.keras)
    print(f"Keras {keras.__version__} ({options.keras}). Median (range).")
    with tempfile.TemporaryDirectory(dir=".") as name:
        print("A small CNN's step:", step_times(keras, Path(name), options.rounds))
        for label, make in ("ResNet50", resnet50), ("The transformer", transformer):
            print(f"{label} with Adam state,", stall(make(keras), Path(name), options.rounds))


if __name__ == "__main__":
    main()
