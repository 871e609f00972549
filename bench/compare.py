"""Time saving and loading beside stock Keras, other libraries and the disk.

The headline is the default call: a first, durable save in a new process.
"""

import argparse
import os
import random
import shutil
import tempfile
from pathlib import Path

import contenders
import first_save
import numpy as np
from timing import spread, timed
from workloads import FLAVOURS, WORKLOADS, import_keras, state_of, tiny_layers

import kerchive

# The ratios that are printed first: what is timed, and whose time is divided by whose.
RATIOS = {
    "A first, default save: .keras / kerchive": ("save", ".keras, first", contenders.FIRST),
    "A first, default save: .h5 / kerchive": ("save", ".h5, first", contenders.FIRST),
    "A first, default save: kerchive / write and fsync": (
        "save",
        contenders.FIRST,
        "write and fsync, first",
    ),
    "A repeated save: .keras / kerchive": ("save", ".keras", "kerchive"),
    "A repeated save: kerchive / plain write": ("save", "kerchive", "plain write, read"),
    "A background save's stall / memory copy": ("save", "kerchive, stall", "memory copy"),
    "A background save's stall / Orbax's": ("save", "kerchive, stall", "Orbax, stall"),
    "A load: .keras / kerchive": ("load", ".keras", "kerchive"),
}


def field(keras, flavour, workload, model, nbytes, options):
    found = contenders.ours(model) | contenders.stock(keras, model)
    # Orbax takes minutes for the tiny layers.
    wants_others = not options.quick and not (options.few and workload == "tiny_layers")
    if flavour == "jax" and wants_others:
        found |= contenders.tensors_alone(model)
    if not options.quick:
        found |= contenders.floors(nbytes)
    if flavour == "tf_keras":
        # Its load reads the zip again from the start at each seek, which takes minutes.
        found[".keras"] = found[".keras"]._replace(load=None)
    # It takes minutes for the tiny layers.
    if flavour == "tf_keras" and workload != "tiny_layers" and wants_others:
        found |= contenders.saved_model(keras, model)
    wanted = {name for ratio in RATIOS.values() for name in ratio} if options.few else found
    return {name: contender for name, contender in found.items() if name in wanted}


def turn(contender, folder, touch):
    """The seconds of a save to a new name, and of a load; None for what it does not do."""
    folder.mkdir()
    path, saving, loading = str(folder / contender.file), None, None
    if contender.prepare:
        contender.prepare(path)
        if contender.save:
            os.remove(path)
    if contender.save:
        saving, result = timed(contender.save, path, touch=touch)
        if contender.finish:
            contender.finish(result)
    if contender.load:
        loading = timed(contender.load, path, flush=False, touch=touch)[0]
    shutil.rmtree(folder)
    return saving, loading


def measure(keras, flavour, workload, folder, options):
    rounds = options.rounds if options.first_rounds is None else options.first_rounds
    firsts = first_save.in_new_processes(flavour, workload, folder, rounds) if rounds else {}
    model = WORKLOADS[workload](keras)
    report = kerchive.save(model, folder / "check.h5", durable=False)
    for ours, theirs in zip(
        state_of(kerchive.load(folder / "check.h5")), state_of(model), strict=True
    ):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
    (folder / "check.h5").unlink()
    entrants = field(keras, flavour, workload, model, report.nbytes, options)
    if ".h5" in entrants:
        # Keras 3 imports TensorFlow for its first .h5 file, which takes seconds.
        tiny_layers(keras, 2).save(folder / "warm.h5")
    times = {name: {"save": [], "load": []} for name in entrants}
    order = random.Random(0)
    for _ in range(options.rounds):
        for name in order.sample(list(entrants), len(entrants)):
            found = turn(entrants[name], folder / "turn", touch=3 * report.nbytes)
            for what, seconds in zip(times[name], found, strict=True):
                times[name][what] += [seconds] * (seconds is not None)
    times = {name: {"save": seconds, "load": []} for name, seconds in firsts.items()} | times
    return {"nbytes": report.nbytes, "tensors": report.tensors, "times": times}


def show(flavour, workload, result):
    times = result["times"]
    print(
        f"\n{workload} on {flavour}: {result['nbytes'] / 1e6:,.0f} MB, {result['tensors']} tensors"
    )
    for label, (what, over, under) in RATIOS.items():
        pairs = zip(*(times.get(name, {what: []})[what] for name in (over, under)), strict=False)
        if ratios := [a / b for a, b in pairs]:
            print(f"{label:<52}{spread(ratios, 2)}")
    line = "{:<23}{:>24}{:>17}{:>24}{:>17}".format
    print(line("", "save, s", "/ kerchive", "load, s", "/ kerchive"))
    for name, found in times.items():
        cells, ours = [], times[contenders.FIRST if name.endswith(", first") else "kerchive"]
        for what, own in found.items():
            ratios = [a / b for a, b in zip(own, ours[what], strict=False)]
            cells += (spread(own), spread(ratios, 1)) if own else ("", "")
        print(line(name, *cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default, all")
    parser.add_argument("--keras", choices=FLAVOURS, default="jax")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="ResNet50, and stock Keras alone")
    parser.add_argument("--first-rounds", type=int, help="new processes; by default, --rounds")
    parser.add_argument("--few", action="store_true", help="only the peers in the first ratios")
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    options = parser.parse_args()
    keras = import_keras(options.keras)
    print(f"Keras {keras.__version__}, {os.cpu_count()} cores, warm cache, checksums on.")
    print(f"Median (range) of {options.rounds} shuffled rounds. Each ratio is within one round.")
    for workload in options.workloads or (["resnet50"] if options.quick else WORKLOADS):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            result = measure(keras, options.keras, workload, Path(folder).absolute(), options)
        show(options.keras, workload, result)


if __name__ == "__main__":
    main()
