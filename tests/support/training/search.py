"""A KerasTuner search. `python -m training.search TUNER FOLDER KILL` dies before step KILL."""

import json
import os
import signal
import sys
from pathlib import Path

import keras_tuner

import kerchive
from training import fits
from zoo.base import keras, values


def build(hp):
    return fits.network(keras.optimizers.Adam(hp.Float("rate", 1e-3, 1e-1)), dropout=0.0)


def main(kind, folder, kill):
    # This process's own steps, where a Checkpoint does not take them for the run's state.
    os.environ["STEPS"], resumes = "0", []

    class Watch(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if os.environ["STEPS"] == kill:
                os.kill(os.getpid(), signal.SIGKILL)
            os.environ["STEPS"] = str(int(os.environ["STEPS"]) + 1)

    class Noting(kerchive.Checkpoint):
        def on_train_end(self, logs=None):
            if self.resumed and not self.resumed.finished:
                resumes.append([self.resumed.step, self.resumed.reasons])
            super().on_train_end(logs)

    # Once, so that each trial's weights depend on the trials before it.
    keras.utils.set_random_seed(0)
    common = {"objective": "val_loss", "directory": folder, "seed": 1}
    if kind == "Hyperband":
        tuner = keras_tuner.Hyperband(build, max_epochs=3, **common)
    else:
        tuner = keras_tuner.RandomSearch(build, max_trials=2, executions_per_trial=2, **common)
    checkpoint = Noting(Path(folder, "runs"), every_steps=4, background=False, best="best.h5")
    options = {"epochs": 2, "validation_data": fits.VALIDATION, "verbose": 0}
    tuner.search(**fits.batches(), **options, callbacks=[checkpoint, Watch()])
    found = {
        "scores": {name: trial.score for name, trial in tuner.oracle.trials.items()},
        "best": [array.tolist() for array in values(tuner.get_best_models()[0].weights)],
    }
    print(json.dumps({"found": found, "steps": int(os.environ["STEPS"]), "resumes": resumes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
