"""A training script as a user would write it. It waits after each step, for a timely kill."""

import json
import signal
import sys
from pathlib import Path

import numpy as np

import kerchive
from training import fits
from zoo.base import IS_KERAS3, keras


def train(folder, announce=lambda step: None):
    fits.seed_everything()
    model, calls = fits.network(), keras.callbacks
    # Large enough that a kill often meets a write.
    state = {"filler": np.zeros(1_000_000), "steps": 0}

    def count(batch, logs):
        state["steps"] += 1
        announce(state["steps"])

    best = str(folder / ("best.weights.h5" if IS_KERAS3 else "best.h5"))
    callbacks = [
        calls.CSVLogger(str(folder / "new.csv")),
        calls.ModelCheckpoint(best, save_best_only=True, save_weights_only=True),
        kerchive.Checkpoint(folder / "run", every_steps=2, state=state),
        calls.CSVLogger(str(folder / "appended.csv"), append=True),
        calls.ReduceLROnPlateau(patience=1, min_delta=0.05),
        calls.LambdaCallback(on_batch_end=count),
        fits.Noise(),
    ]
    options = {"validation_data": fits.VALIDATION, "callbacks": callbacks, "verbose": 0}
    found = fits.outcome(model, model.fit(**fits.batches(), epochs=10, **options))
    model.load_weights(best)
    found["best"] = [weight.tolist() for weight in model.get_weights()]
    found["logs"] = [(folder / name).read_text() for name in ("new.csv", "appended.csv")]
    if not IS_KERAS3:
        keras.backend.experimental.disable_tf_random_generator()
    return found | {"steps": state["steps"]}


def announce(step):
    print(step, flush=True)
    sys.stdin.readline()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: print("the earlier handler", flush=True))
    Path(sys.argv[1], "outcome.json").write_text(json.dumps(train(Path(sys.argv[1]), announce)))
