"""Measure the memory of a save and a load, and how it and the time grow with the model."""

import argparse
import ctypes
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import workloads
from timing import timed, touch_memory, wait_for

import kerchive


def one_tensor(keras, rows):
    layer = keras.layers.Embedding(rows, 1024, embeddings_initializer="ones")
    return keras.Sequential([keras.Input((1,), dtype="int32"), layer])


MODELS = {
    "transformer": workloads.transformer,
    "200 layers": lambda keras: workloads.tiny_layers(keras, 200),
    "2,000 layers": workloads.tiny_layers,
    "one tensor": lambda keras: one_tensor(keras, 110_000),
    "one tensor, 10x": lambda keras: one_tensor(keras, 1_100_000),
}


def resident(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))


def measured(action, nbytes):
    """The seconds, and by how much the resident memory's peak lay above its start."""
    touch_memory(2 * nbytes)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    seconds, result = timed(action, flush=False)
    return [seconds, resident("VmHWM") - before], result


def half(flavour, name, path, what):
    keras = workloads.import_keras(flavour)
    kerchive.save(workloads.tiny_layers(keras, 2), warm := f"{path}.warm")
    kerchive.load(warm)
    if what == "save":
        model = wait_for(MODELS[name](keras))
        nbytes = sum(4 * math.prod(variable.shape) for variable in workloads.state_of(model))
        figures, _ = measured(lambda: kerchive.save(model, path, durable=False), nbytes)
        figures += measured(lambda: kerchive.save(model, path, durable=False), nbytes)[0]
    else:
        figures, model = measured(lambda: wait_for(kerchive.load(path)), Path(path).stat().st_size)
        assert np.any(model.weights[0][-1:] != 0)
    print(json.dumps(figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--keras", choices=workloads.FLAVOURS, default="jax")
    parser.add_argument("--half", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.half:
        half(options.keras, options.models[0], *options.half)
        return
    print(f"Two saves in a fresh process on {options.keras}, and a load in another.")
    line = ("{:<17}{:>8}{:>9}{:>12}" + "{:>10}" * 6).format
    columns = "save, s", "extra MB", "again, s", "extra MB", "load, s", "added MB"
    print(line("", "tensors", "MB", "largest MB", *columns))
    for name in options.models:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            command = sys.executable, __file__, name, "--keras", options.keras, "--half"
            cells = []
            for what in "save", "load":
                said = subprocess.check_output([*command, path := f"{folder}/a.h5", what])
                figures = json.loads(said)
                for seconds, nbytes in zip(figures[::2], figures[1::2], strict=True):
                    cells += f"{seconds:.2f}", f"{nbytes / 1e6:,.0f}"
            with kerchive.open(path) as archive:
                sizes = [info.nbytes / 1e6 for info in archive.tensor_info.values()]
        print(
            line(name, len(sizes), f"{sum(sizes):,.1f}", f"{max(sizes):,.0f}", *cells), flush=True
        )


if __name__ == "__main__":
    main()
