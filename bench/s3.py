"""Time a save and a load on S3, beside s3fs moving the same bytes. SeaweedFS serves on loopback."""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import s3fs
from timing import ratio, spread, timed, wait_for

import kerchive

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from servers import buckets, processes

WIDTH = 2048


def build(megabytes, backend="jax"):
    os.environ["KERAS_BACKEND"] = backend
    import keras

    depth = max(1, round(megabytes * 1e6 / (4 * WIDTH * WIDTH)))
    layers = [keras.layers.Dense(WIDTH) for _ in range(depth)]
    return wait_for(keras.Sequential([keras.Input((WIDTH,)), *layers]))


def measure(model, server, folder, rounds):
    source, copy, url = folder / "model.h5", folder / "copy.h5", f"{server.url}/model.h5"
    size = kerchive.save(model, source).nbytes
    fs, options = s3fs.S3FileSystem(**server.options), {"storage_options": server.options}
    contenders = {
        "kerchive": (
            lambda: kerchive.save(model, url, **options),
            lambda: wait_for(kerchive.load(url, **options)),
        ),
        "put_file, get_file": (
            lambda: fs.put_file(str(source), url),
            lambda: fs.get_file(url, str(copy)),
        ),
    }
    times = {name: ([], []) for name in contenders}
    order = random.Random(0)
    for number in range(rounds + 1):
        for name in order.sample(list(contenders), len(contenders)):
            save, load = contenders[name]
            saving, _ = timed(save)
            loading, loaded = timed(load)
            if name == "kerchive":
                np.testing.assert_array_equal(loaded.weights[-2], model.weights[-2])
            else:
                assert copy.stat().st_size == size
                copy.unlink()
            del loaded
            fs.rm_file(url)
            # The first round warms imports, connections and compilation caches up.
            if number:
                times[name][0].append(saving)
                times[name][1].append(loading)
    return times, size


def report(times):
    line = "{:<24}{:>22}{:>22}".format
    print(line("", "save, s", "load, s"))
    for name, columns in times.items():
        print(line(name, *map(spread, columns)))
    pairs = zip(*times.values(), strict=True)
    ratios = (ratio(own, plain) for own, plain in pairs)
    print(line("ratio", *(f"{found:.2f}x" for found in ratios)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", default=".", help="a folder for the server's data and a copy")
    options = parser.parse_args()
    os.environ.update(processes.CLIENT_ENVIRONMENT)
    model = build(options.megabytes)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name).absolute()
        with buckets.seaweedfs(folder) as server:
            times, size = measure(model, server, folder, options.rounds)
    print(f"{size / 1e6:,.0f} MB of Dense layers on JAX, and SeaweedFS on loopback.")
    print(f"{os.cpu_count()} cores, {options.rounds} rounds in shuffled order. Median (range).\n")
    report(times)


if __name__ == "__main__":
    main()
