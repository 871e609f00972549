"""Time how long `save_async` stalls training, and what Checkpoint costs at and between saves."""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from timing import ratio, spread, timed
from workloads import import_keras, resnet50, transformer

import kerchive
from kerchive.training.next_step import WeightSample
from kerchive.training.session import Session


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


def checkpoint_costs(keras, folder, rounds):
    """A checkpoint's stall, and the next-step check's two parts: one at the save, one after it."""
    seconds = {}

    def timing(owner, name):
        method, times = getattr(owner, name), seconds.setdefault(name, [])

        def timed_method(*arguments, **options):
            started = time.perf_counter()
            method(*arguments, **options)
            times.append(time.perf_counter() - started)

        return mock.patch.object(owner, name, timed_method)

    # Steps are computed in the background, and their time is not the checkpoint's.
    def finish_step(batch, logs):
        float(logs["loss"])
        checkpoint.run.wait()

    model, checkpoint = resnet50(keras), kerchive.Checkpoint(folder / "resnet", every_steps=1)
    x, y = np.ones((rounds + 3, 224, 224, 3), "float32"), np.ones((rounds + 3, 1000), "float32")
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=finish_step), checkpoint]
    with (
        timing(Session, "_save"),
        timing(WeightSample, "__init__"),
        timing(Session, "step_computed"),
    ):
        computed = Session.step_computed

        def when_ready(session, logs):
            float(logs["loss"])
            computed(session, logs)

        with mock.patch.object(Session, "step_computed", when_ready):
            model.fit(x, y, batch_size=1, verbose=0, callbacks=callbacks)
    parts = zip(seconds["__init__"][1:], seconds["step_computed"][2:], strict=False)
    check = spread([1e3 * (choosing + reading) for choosing, reading in parts], 2)
    return f"stall {spread(seconds['_save'][1:-1])} s, the next-step check {check} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keras", default="jax")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    keras = import_keras(options.keras)
    print(f"Keras {keras.__version__} ({options.keras}). Median (range).")
    with tempfile.TemporaryDirectory(dir=".") as name:
        print("A small CNN's step:", step_times(keras, Path(name), options.rounds))
        print("A checkpoint of ResNet50:", checkpoint_costs(keras, Path(name), options.rounds))
        for label, make in ("ResNet50", resnet50), ("The transformer", transformer):
            print(f"{label} with Adam state,", stall(make(keras), Path(name), options.rounds))


if __name__ == "__main__":
    main()
