"""Compare generated Keras 2 graphs with tf_keras's results. As a program, it is Keras 3's half."""

import functools
import gc
import json
import sys
import warnings
from pathlib import Path

import numpy as np

import flavours
import forks
import kerchive

RIGHT, REFUSED = "right", "clear error"
# The old file, and the two copies that are saved of its model.
OLD, COPIES = "old", ("h5", "keras")


def outcomes(folder, seeds, flavour=None):
    """The outcome for each of a range of seeds. Each part runs in a process of its own."""
    bounds = folder, seeds.start, seeds.stop
    flavours.run("-m", "legacy.generated", *bounds, flavour="tf_keras")
    run = functools.partial(flavours.run, flavour=flavour) if flavour else forks.run
    parts = [run("-m", __name__, *bounds, *kinds) for kinds in ([OLD], COPIES)]
    pairs = zip(*(part.splitlines() for part in parts), strict=True)
    return [copies if old == RIGHT else old for old, copies in pairs]


def _is_close(found, expected):
    limit = 1e-3 * max(1, np.abs(expected).max())
    return np.shape(found) == np.shape(expected) and np.allclose(found, expected, 0, limit)


def _difference(model, recorded, kind):
    """The first thing that the model does not do as it did under tf_keras, or None."""
    import keras

    def listed(key):
        return [recorded[name] for name in sorted(recorded) if name[:-1] == key]

    def predicts(key):
        found = keras.tree.flatten(model.predict(x, verbose=0))
        return len(found) == len(listed(key)) and all(map(_is_close, found, listed(key)))

    x, y, weights = listed("x"), listed("t"), recorded.get("w0")
    x = x[0] if len(x) == 1 else x
    y = y[0] if len(y) == 1 else keras.tree.pack_sequence_as(model.output, y)
    if not predicts("y"):
        return "predict"
    logs = model.evaluate(x, y, sample_weight=weights, verbose=0, return_dict=True)
    expected = json.loads(str(recorded["logs"]))
    if kind == "keras":
        expected["loss"] -= recorded["penalty"]
    # The two name some metrics differently, and Keras 3 does not repeat a lone output's loss.
    scores = [
        sorted(value for name, value in found.items() if not name.endswith("loss"))
        for found in (logs, expected)
    ]
    if not _is_close([logs["loss"], *scores[0]], [expected["loss"], *scores[1]]):
        return f"evaluate: {logs} for {expected}"
    model.train_on_batch(x, y, weights)
    return None if predicts("next") else "a training step"


def _outcome(folder, seed, kind):
    file = next(folder.glob(f"{seed}.{OLD}.*")) if kind == OLD else folder / f"{seed}.{kind}"
    recorded = dict(np.load(folder / f"{seed}.npz"))
    try:
        model = kerchive.load(file)
        for ending in COPIES if kind == OLD else ():
            kerchive.save(model, folder / f"{seed}.{ending}", durable=False)
    except kerchive.KerchiveError as error:
        print(f"{file.name}: {error}", file=sys.stderr)
        # What has been saved must open.
        return REFUSED if kind == OLD else f"{file.name} does not open"
    try:
        found = _difference(model, recorded, kind)
    except Exception as error:
        return f"{file.name} fails: {error!r}"
    return RIGHT if found is None else f"{file.name} is wrong in {found}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gc.set_threshold(flavours.GC_THRESHOLD)
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        found = (_outcome(Path(sys.argv[1]), seed, kind) for kind in sys.argv[4:])
        print(next((outcome for outcome in found if outcome != RIGHT), RIGHT), flush=True)
