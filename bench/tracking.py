"""Time what a data source's unchanged samples add to a `fit` under a Checkpoint, and its memory."""

import resource
import subprocess
import sys
import tempfile
import time

import numpy as np
from workloads import import_keras

import kerchive

EPOCHS = 4


class Sample:
    def __init__(self, number):
        self.path, self.label = f"images/{number}.png", number % 50


def records(count):
    return list(map(Sample, range(count)))


def grouped(count):
    found = records(count)
    return {label: found[label::50] for label in range(50)}


def table(rows):
    import pandas

    # Column by column, so that making it leaves no peak of memory behind.
    frame = pandas.DataFrame({"label": np.arange(rows) % 50, "group": ["a", "b"] * (rows // 2)})
    for number in range(18):
        frame[f"feature {number}"] = np.random.default_rng(number).random(rows)
    return frame


# Each at the usual size and at ten times that. A million rows of the table are 160 MB.
SAMPLES = {"records": (records, 25_000), "by class": (grouped, 25_000), "table": (table, 1_000_000)}


def resident_megabytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize() / 1e6


def measure(keras, samples):
    """The seconds before the first step and for each checkpoint, and the MB that the fit adds."""

    class Data(keras.utils.PyDataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return np.ones((8, 4), "float32"), np.ones((8, 1), "float32")

    model, data, times = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]), Data(), []
    model.compile("sgd", "mse")
    data.samples = samples
    clock = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: times.append(time.perf_counter())
    )
    with tempfile.TemporaryDirectory() as folder, open("/proc/self/clear_refs", "w") as peak:
        print(5, file=peak, flush=True)
        before, started = resident_megabytes(), time.perf_counter()
        model.fit(data, epochs=EPOCHS, verbose=0, callbacks=[clock, kerchive.Checkpoint(folder)])
    with open("/proc/self/status") as file:
        most = next(int(line.split()[1]) for line in file if line.startswith("VmHWM")) * 1024 / 1e6
    return times[0] - started, np.median(np.diff(times)), most - before


def main(name=None, size=None):
    if name is None:
        for name, (_, usual) in SAMPLES.items():
            for size in usual, 10 * usual:
                subprocess.run([sys.executable, __file__, name, str(size)], check=True)
        return
    keras = import_keras("torch")
    measure(keras, [])
    found = measure(keras, SAMPLES[name][0](int(size)))
    print(
        f"{name}, {int(size):,}:", "start {:.2f} s, checkpoint {:.2f} s, {:.0f} MB".format(*found)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
