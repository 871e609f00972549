"""Time the save and the restore of a replay buffer of 100,000 transitions, beside pickle."""

import collections
import pickle
import tempfile
from pathlib import Path

import numpy as np
from timing import ratio, spread, timed
from workloads import import_keras

import kerchive

Transition = collections.namedtuple("Transition", "state action reward next_state done")


def main(folder, rounds=5):
    keras, rng = import_keras("jax"), np.random.default_rng(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    buffer = collections.deque(
        Transition(rng.random(4, "f4"), n % 3, 0.5, rng.random(4, "f4"), False)
        for n in range(100_000)
    )
    ours, theirs = folder / "model.h5", folder / "buffer.pickle"
    actions = {
        "save": lambda: kerchive.save(model, ours, state={"buffer": buffer}, durable=False),
        "dump": lambda: theirs.write_bytes(pickle.dumps(buffer)),
        "restore": lambda: kerchive.restore(model, ours, state={"buffer": collections.deque()}),
        "load": lambda: pickle.loads(theirs.read_bytes()),
    }
    seconds = collections.defaultdict(list)
    for _ in range(rounds):
        for name, action in actions.items():
            seconds[name].append(timed(action)[0])
    for own, peer in ("save", "dump"), ("restore", "load"):
        found = spread(seconds[own]), spread(seconds[peer]), ratio(seconds[own], seconds[peer])
        print("{}: {} s, pickle {} s, {:.2f}x".format(own, *found))
    print(f"size: {ours.stat().st_size / 1e6:.1f} MB, pickle {theirs.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
