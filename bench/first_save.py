"""Time the call that a user makes first: a default, durable save in a new process.

The time includes kerchive's imports. Its peers are timed in the same process, in shuffled order.
"""

import json
import math
import random
import subprocess
import sys
from pathlib import Path

import contenders
from timing import timed
from workloads import WORKLOADS, import_keras, state_of, tiny_layers

import kerchive


def in_new_processes(flavour, workload, folder, rounds):
    """Each contender's seconds, with one process for each round."""
    command = sys.executable, __file__, flavour, workload, str(folder)
    found = [json.loads(subprocess.check_output([*command, str(n)])) for n in range(rounds)]
    return {name: [seconds[name] for seconds in found] for name in sorted(found[0])}


def main(flavour, workload, folder, seed):
    keras = import_keras(flavour)
    model = WORKLOADS[workload](keras)
    # Keras's first save imports TensorFlow if that is installed, which is not counted against it.
    for warm in Path(folder, "warm.keras"), Path(folder, "warm.h5"):
        tiny_layers(keras, 2).save(str(warm))
        warm.unlink()
    nbytes = sum(4 * math.prod(variable.shape) for variable in state_of(model))
    stock = contenders.stock(keras, model)
    entrants = {
        contenders.FIRST: contenders.Contender("a.h5", lambda path: kerchive.save(model, path)),
        ".keras, first": stock[".keras"],
        ".h5, first": stock[".h5"],
        "write and fsync, first": contenders.floors(nbytes)["write and fsync"],
    }
    seconds = {}
    for name in random.Random(int(seed)).sample(list(entrants), len(entrants)):
        path = Path(folder, entrants[name].file)
        seconds[name] = timed(entrants[name].save, str(path), touch=3 * nbytes)[0]
        path.unlink()
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
